"""Each example runs briefly against a real server. None of these tests needs an agent to learn."""

import contextlib
import math
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import BINARY
from examples import atari_frames, offline_to_online, pendulum_td3, recurrent_sequences
from examples.cartpole import service
from examples.cartpole.dqn import PARAMETERS, Learner, QNetwork

import replayring

ROOT = Path(__file__).parents[2]


def figures(pattern, text):
    found = [float(number) for number in re.findall(pattern, text)]
    assert found, text
    assert all(map(math.isfinite, found)), text
    return found


def test_td3_records_every_step_and_samples_for_each_update(client, server, capsys):
    pendulum_td3.main(["--url", server.url, "--steps", "20"])
    info = client.table("pendulum").info()
    assert (info["appended"], info["sampled"]) == (pendulum_td3.WARM_UP + 20, 20 * 256)
    assert len(figures(r"return +(\S+)", capsys.readouterr().out)) == 2


def test_atari_rows_take_little_more_than_one_frame(client, server, capsys):
    atari_frames.main(["--url", server.url, "--capacity", "1000", "--steps", "50"])
    output = capsys.readouterr().out
    assert client.table("atari-breakout").size() == 200
    assert 84 * 84 < figures(r"at (\d+) bytes a row", output)[0] < 2 * 84 * 84
    assert "next_obs (32, 4, 84, 84)" in output


def test_the_recurrent_learner_reads_windows_and_writes_their_priorities(client, server, capsys):
    recurrent_sequences.main(["--url", server.url, "--rows", "300", "--steps", "3"])
    table = client.table("windows")
    assert table.info()["sampled"] == 3 * 64
    assert len(set(table.scan().priorities.tolist())) > 10
    figures(r"with history (\S+)", capsys.readouterr().out)


def test_half_of_each_online_batch_comes_from_the_demonstrations(client, server, capsys):
    offline_to_online.main(["--url", server.url, "--rows", "200", "--steps", "5"])
    demos, online = client.table("cartpole-demos"), client.table("cartpole-online")
    assert demos.info()["sampled"] == online.info()["sampled"] >= 5 * 64
    assert (demos.size(), online.size()) == (200, offline_to_online.BATCH + 5)
    assert len(set(online.scan().priorities.tolist())) > 10
    assert len(figures(r"return +(\S+)", capsys.readouterr().out)) == 1


def test_a_killed_learner_resumes_from_its_checkpoint_while_its_actors_play_on():
    with demo("--steps=500", "--every=50", module="examples.resuming", REPLAYRING_BIN=BINARY) as run:
        output, _ = run.communicate()
    assert run.returncode == 0, output
    before, after = output.split("killed the learner")
    resumed = figures(r"resumed at step (\d+)", after)[0]
    assert figures(r"saved step (\d+)", before) == [50, 100]
    assert [resumed, *figures(r"saved step (\d+)", after)] == list(range(int(resumed), 501, 50))
    assert figures(r"(\d+) rows", after)[-1] > figures(r"(\d+) rows", before)[-1]
    assert resumed >= 100
    assert "2 actors are still playing" in after


def test_a_saved_learner_learns_as_the_original_does():
    rng = np.random.default_rng(0)
    learner, obs, ones = Learner(rng), rng.normal(size=(4, 4)), np.ones(4)
    batch = {"obs": obs, "next_obs": obs, "action": np.zeros(4, int), "reward": ones}
    batch |= {"_discount": ones, "_weight": ones}
    saved = pickle.loads(pickle.dumps(learner))
    assert [saved.learn(batch).tolist() for _ in "ab"] == [learner.learn(batch).tolist() for _ in "ab"]


def test_the_dqn_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network = QNetwork.random(rng)
    obs, slope = rng.normal(size=(5, 4)), rng.normal(size=(5, 2))
    gradient = network.gradient(network.activations(obs), slope)
    for index in [*range(0, PARAMETERS, 37), PARAMETERS - 1]:
        nudged = QNetwork(network.weights)
        nudged.weights[index] += 1e-5
        change = ((nudged.values(obs) - network.values(obs)) * slope).sum()
        nudge = float(nudged.weights[index]) - float(network.weights[index])
        assert change / nudge == pytest.approx(gradient[index], abs=1e-6)


@contextlib.contextmanager
def demo(*flags, module="examples.cartpole.demo", **variables):
    """Runs the demo in a process group of its own, and checks that it leaves nothing in the group."""
    command = [sys.executable, "-m", module, *flags]
    if module.endswith("demo"):
        command += ["--server", BINARY]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | variables, start_new_session=True, **pipes
    ) as run:
        try:
            yield run
            with pytest.raises(ProcessLookupError):
                os.killpg(run.pid, 0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def test_the_demo_fails_when_it_has_not_learned_and_keeps_off_other_servers_data(tmp_path):
    with demo("--steps", "1", REPLAYRING_DATA_DIR=str(tmp_path)) as run:
        output, _ = run.communicate()
    assert run.returncode == 1, output
    assert figures(r"evaluation return: (\S+)", output)[0] < 195
    assert "did not learn" in output
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupted_demo_ends_all_its_processes(send, number):
    with demo() as run:
        assert any("TD error" in line for line in run.stdout)
        send(run.pid, number)
        output, _ = run.communicate()
    assert run.returncode == 128 + number, output
    assert "Traceback" not in output


@pytest.mark.device
@pytest.mark.cudasim
@pytest.mark.parametrize(
    ("trouble", "words"), [("", "cuda:0: simulated driver"), ("no-gpu", "cpu: .*no GPU is visible")]
)
def test_the_demo_takes_a_gpu_where_there_is_one_and_says_so(trouble, words, monkeypatch):
    monkeypatch.delenv("REPLAYRING_DEVICE")
    with demo("--steps", "1", CUDASIM_TROUBLE=trouble) as run:
        output, _ = run.communicate()
    assert re.search(f"the table is on {words}", output)
    figures(r"evaluation return: (\S+)", output)


def test_the_demo_says_why_its_server_did_not_start():
    with demo(REPLAYRING_DEVICE="abacus") as run:
        output, _ = run.communicate()
    assert run.returncode == 1
    assert "abacus" in output
    assert "the server ended" in output


@contextlib.contextmanager
def configured(start_server, tmp_path, path):
    """Starts a server on a committed configuration, with a closed port of our own for its broker."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        broker = f"127.0.0.1:{closed.getsockname()[1]}"
        (tmp_path / "server.yaml").write_text((ROOT / path).read_text().replace("kafka:9092", broker))
        server = start_server("--config", tmp_path / "server.yaml")
        with replayring.connect(server.url) as client:
            yield client
        server.kill()


def test_the_demos_configuration_defines_the_table_that_its_agents_do(client, start_server, tmp_path):
    ours = service.open_table(client).info()
    with configured(start_server, tmp_path, "examples/cartpole/server.yaml") as other:
        theirs = other.table(service.NAME).info()
        assert other.source(service.NAME)["rows"] == 0
    assert theirs | {"epoch": ours["epoch"], "timeline": ours["timeline"]} == ours


def test_the_kubernetes_configuration_starts(start_server, tmp_path):
    with configured(start_server, tmp_path, "deploy/base/server.yaml") as client:
        assert client.tables() == ["replay"]
        assert client.source("actors")["rows"] == 0
