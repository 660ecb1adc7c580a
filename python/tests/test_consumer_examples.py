"""The examples and guides of GRPO, PPO and world models."""

import importlib
import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tiny_lm
import torch
from conftest import BINARY
from examples import ppo, world_model
from examples.grpo import demo
from test_examples import ROOT, figures

import replayring
from replayring import gym


def blocks(guide):
    page = (ROOT / f"docs/guide/{guide}.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)


def run_demo(*flags):
    """Forks the demo's processes, which spares each the import of torch and transformers."""
    sys.argv[1:], sys.stdout, os.environ["REPLAYRING_BIN"] = flags, sys.__stdout__, BINARY
    torch.set_num_threads(1)
    importlib.import_module("examples.grpo.trainer")
    demo.main("fork")


def test_grpo_learns_though_its_scorer_is_killed(tmp_path, capfd):
    flags = "--steps=24", "--groups=2", "--tokens=4", "--learning-rate=0.03", "--lease=2s"
    folders = f"--model={tiny_lm.save(tmp_path / 'random')}", f"--output={tmp_path / 'trained'}"
    run = multiprocessing.get_context("fork").Process(target=run_demo, args=flags + folders)
    run.start()
    try:
        run.join()
    finally:
        run.terminate()
    output, errors = capfd.readouterr()
    assert run.exitcode == 0, output + errors
    rewards = figures(r"reward (\S+)", output)
    assert np.mean(rewards[-4:]) > np.mean(rewards[:2]) + 0.15, output
    assert max(figures(r"staleness (\d+)", output)) <= 1
    assert figures(r"(\d+) groups trained on", output) == [48]
    assert figures(r"killing the scorer, which holds (\d+) rows", output)[0] > 0
    assert sum(figures(r"(\d+) (?:leases expired|dropped)", output)) > 0  # what became of those rows
    assert (tmp_path / "trained/model.safetensors").exists()


def test_the_scorer_imports_no_torch():
    code = "import sys, examples.grpo.scorer; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_ppo_learns_cartpole(client, server, capsys):
    ppo.main(["--url", server.url, "--rollouts", "15"])
    returns = figures(r"return +(\S+)", capsys.readouterr().out)
    assert returns[0] < 30 < 70 < returns[-1]
    assert client.table("ppo").consumer("learn").info()["available"] == 0


def test_the_world_model_gets_each_fresh_window_once_and_replays_the_rest(client, server, capsys):
    world_model.main(["--url", server.url, "--updates", "40"])
    output, table = capsys.readouterr().out, client.table("world")
    fresh, errors = figures(r"(\d+) fresh", output)[-1], figures(r"error (\S+)", output)
    rows = table.scan(n=table.size())
    lengths = np.diff(np.flatnonzero(rows["terminated"]), prepend=-1)
    whole, unfinished = np.ceil(lengths / 16).sum(), (len(rows.ids) - lengths.sum()) // 16
    assert fresh == whole + unfinished
    assert table.info()["sampled"] == 40 * world_model.BATCH - fresh
    assert errors[-1] < errors[0]


def test_the_grpo_guides_code_runs(client, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *workers, trainer = blocks("grpo")
    code = "\n".join(workers).replace("http://127.0.0.1:7420", server.url)
    exec(code, names := {})
    names["MODEL"] = tiny_lm.save(tmp_path / "random")
    exec(trainer.replace("max_steps=100", "max_steps=2").replace("trainer.train()", ""), names)
    with ThreadPoolExecutor() as pool:
        generator = pool.submit(names["generator"], [("1 + 1?", "2")] * 4)
        scorer = pool.submit(names["scorer"])
        try:
            names["trainer"].train()
            assert names["table"].consumer("train").info()["finished"] == 4
        finally:
            names["table"].delete()
    assert generator.exception() is None
    assert isinstance(scorer.exception(), replayring.Error)


def test_the_ppo_guides_code_gives_each_row_once_an_epoch(client):
    actor, batches = ppo.Actor(0), []
    names = {"rollouts": 2, "collect": lambda: actor.rollout(ppo.Agent()), "learn": batches.append}
    exec(blocks("on-policy")[0], names | {"client": client})
    epochs = np.concatenate([batch.ids for batch in batches]).reshape(8, 1024)
    np.testing.assert_array_equal(np.sort(epochs), np.arange(2048).reshape(2, 1024).repeat(4, axis=0))
    assert len({tuple(epoch) for epoch in epochs}) == 8


def test_the_world_model_guides_code_runs(client):
    (_, create, draw), env = blocks("on-policy"), world_model.positions_only()
    exec(create, names := {"client": client, "env": env, "replayring": replayring, "np": np})
    with names["table"].writer() as writer:
        env = gym.record(env, writer)
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass
    for windows in [1, 15], [16]:
        exec(draw, names)
        assert [len(part.ids) for part in names["parts"]] == windows
        assert names["batch"]["obs"].shape == (16, 16, 2)
