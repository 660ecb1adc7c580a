"""The commands that look at a server or a configuration."""

import math
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import trustme
from commands import result, run
from conftest import BINARY

import replayring

ROOT = Path(__file__).parents[2]
CONFIG = """
tables:
  replay:
    capacity: 100000
    fields: {obs: {dtype: float32, shape: [17]}, reward: {dtype: float32}}
    sampler: {kind: prioritized}
variables:
  epsilon: {dtype: float32, shape: [1000]}
"""


@pytest.fixture
def table(client, server, monkeypatch):
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    rows = {
        "obs": np.arange(30, dtype=np.uint8).reshape(3, 2, 5),
        "big": np.arange(3) + 2**62,
        "x": [math.nan] * 3,
    }
    made = client.create_table(
        "replay", capacity=1500, like={name: column[0] for name, column in rows.items()}
    )
    made.append(rows)
    return made


def words(done):
    return [line.split() for line in done.stdout.splitlines()]


def test_version_is_the_packages():
    assert result("version")["version"] == replayring.__version__
    assert run("version").stdout.startswith(f"replayring {replayring.__version__} (")


def test_every_command_and_flag_is_in_the_manual():
    names = "reference/cli", "guide/offline", "guide/parquet", "guide/lerobot"
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in names)
    commands = re.findall(r"^  ([a-z]+) ", run().stdout.partition("Commands:")[2], re.MULTILINE)
    assert {"tables", "describe", "sample", "export", "import", "snapshot", "check", "version"} < set(
        commands
    )
    for command in set(commands) - {"serve"}:
        flags = re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", run(command, "--help").stdout, re.MULTILINE)
        assert "--json" in flags
        assert [word for word in [f"`{command}", *flags] if word not in pages and "--max-" not in word] == []


def test_tables_and_describe(table, client):
    assert words(run("tables"))[1][:5] == ["replay", "3", "1,500", "3", "0"]
    assert result("tables") == {"tables": [table.info()]}
    assert "EVICTED EARLY" not in run("tables").stdout
    frames = {"fields": ["x"], "stack": 1, "capacity": 2}
    client.create_table("small", capacity=9, fields={"x": "int8"}, frames=frames).append({"x": range(7)})
    assert [line[-1] for line in words(run("tables"))] == ["EARLY", "0", "5"]
    assert result("describe", "replay") == table.info()
    assert ["field", "obs", "uint8", "[2", "5]"] in words(run("describe", "replay"))
    client.variable("epsilon", 0.5)
    assert ["dtype", "float32"] in words(run("describe", "epsilon", "--kind", "variable"))
    client.weights("policy", {f"layer{i}": 0.5 for i in range(1000)})
    described = words(run("describe", "policy", "--kind", "variable"))
    assert described[-2:] == [["tensors", "1,000"], ["version", "0"]]
    assert result("describe", "epsilon", status=1)["code"] == "not_found"


def test_sample_gives_the_clients_batch(table):
    want = table.sample(4, seed=7)
    got = result("sample", "replay", "-n", 4, "--seed", 7)
    assert (got["obs"], got["big"], got["x"]) == (want["obs"].tolist(), want["big"].tolist(), ["NaN"] * 4)
    header, row = words(run("sample", "replay", "-n1", "--param", "newest=1", "--fields", "obs, big"))
    assert header == ["_id", "_probability", "_weight", "big", "obs"]
    assert row == ["2", "1.0", "1.0", str(2**62 + 2), "[20,21,22,23,24,25,...]", "of", "[2", "5]"]
    assert "n_stpe" in result("sample", "replay", "--param", "n_stpe=3", status=1)["detail"]


def test_sample_takes_steps(table, client):
    walk = client.create_table(
        "walk", capacity=4, like={"x": 1, "y": 1}, episodes={"terminated": "", "truncated": ""}
    )
    walk.append({"x": [4, 5], "y": [6, 7]}, stream=0)
    got = result("sample", "walk", "-n1", "--param", "newest=1", "--steps", "x:-1:2,y:-1", "--pad", "edge")
    assert (got["x"], got["_mask.x"], got["y"]) == ([[4, 5, 5]], [[True, True, False]], [6])


def test_sample_mixes_several_tables(table, client):
    client.create_table("other", capacity=4, like={"big": 1}).append({"big": 7})
    header, *rows = words(run("sample", "other,replay", "-n2", "--param", "newest=1"))
    assert header[2::2] == ["_table", "big"]
    assert [row[2::2] for row in rows] == [["0", "7"]] * 2 + [["1", str(2**62 + 2)]] * 2


def test_sample_spares_a_queue(table, client):
    queue = client.create_table("queue", capacity=10, like={"x": 1}, sampler="fifo")
    queue.append({"x": [4, 5, 6]})
    assert "--consume" in run("sample", "queue", "-n2", status=1).stderr
    assert result("sample", "queue", "-n2", "--consume")["x"] == [4, 5]
    assert result("sample", "queue", "-n2", "--consume", status=1)["code"] == "not_ready"


def test_control_characters_never_reach_the_terminal(table):
    for flags in ([], ["--json"]):
        done = run("import", "replay", "\x1b[2J\u202e.npz", *flags, status=1)
        assert "\\u001b[2J\\u202e.npz" in done.stderr
        assert not {"\x1b", "\u202e"} & set(done.stdout + done.stderr)


def test_snapshot(start_server, server, tmp_path):
    assert "--data-dir" in run("snapshot", "--url", server.url, status=1).stderr
    durable = start_server("--data-dir", tmp_path)
    replayring.connect(durable.url).create_table("t", capacity=1000, like={"x": 1}).append({"x": range(1000)})
    assert result("snapshot", "--url", durable.url)["bytes"] > 8000
    assert run("snapshot", "--url", durable.url).stdout.startswith("Took a snapshot of ")


def test_an_absent_server_is_named_with_the_next_step(tmp_path):
    url = f"unix:{tmp_path}/absent"
    for command in (
        "tables",
        "describe t",
        "sample t",
        "snapshot",
        "import t a.npz",
        f"export t {tmp_path}/a.npz",
    ):
        refusal = result(*command.split(), "--url", url, "--retry=0s", status=1)
        assert refusal["code"] == "unavailable"
        assert re.fullmatch(f"no answer from {url}: .*`replayring serve`.*--url", refusal["detail"])
    assert "want http://HOST:PORT" in run("tables", "--url", "127.0.0.1:1", status=1).stderr


def test_tokens_and_tls(start_server, server, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    url = start_server("--tls-cert", pem, "--tls-key", pem, "--token", "secret").url
    assert result("tables", REPLAYRING_URL=url, REPLAYRING_CA_FILE=ca, REPLAYRING_TOKEN="secret\n") == {
        "tables": []
    }
    for advice, flags in {
        "--ca-file names": [url],
        "set REPLAYRING_TOKEN": [url, "--ca-file", ca, "--token", "guess"],
        "no PEM certificate": [url, "--ca-file", __file__],
        "with http://": [server.url.replace("http", "https")],
    }.items():
        assert advice in run("tables", "--url", *flags, status=1).stderr


def test_check_gives_the_memory_that_a_server_takes(start_server, tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text(CONFIG)
    checked = result("check", config, "--device=cpu")
    needed = checked["memory"]["cpu"]
    served = start_server("--config", config, "--device=cpu", "--memory-limit", needed)
    assert (
        checked["definitions"][0]["bytes"] == replayring.connect(served.url).table("replay").info()["bytes"]
    )
    assert needed == sum(thing["bytes"] for thing in checked["definitions"])
    for command in (["check"], ["serve", "--listen=127.0.0.1:0", "--config"]):
        assert (
            "memory" in run(*command, config, "--device=cpu", "--memory-limit", needed - 1, status=1).stderr
        )
    assert result("check", config, "--device=cuda:1")["memory"]["cuda:1"] >= 100_000 * 72


def test_check_reserves_nothing_and_gives_a_mistakes_line(tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text(CONFIG.replace("[17]", "[17000000]"))
    assert re.search(r"needs 6\.2 TiB on cpu.\nThat is above", run("check", config, "--device=cpu").stdout)
    config.write_text(CONFIG.replace("sampler", "samplr"))
    assert re.search("line 6: .*samplr", run("check", config, status=1).stderr)
    config.write_text(CONFIG + "tokens:\n  actor: {rights: everything}\n")
    assert "line 10: a token" in run("check", config, status=1).stderr
    assert result("check", tmp_path / "absent.yaml", status=1)["code"] == "invalid"


def test_the_manuals_commands_run(start_server, tmp_path):
    (tmp_path / "server.yaml").write_text(CONFIG)
    served = start_server("--config", tmp_path / "server.yaml", "--data-dir", tmp_path / "data")
    replayring.connect(served.url).table("replay").append({"obs": np.ones((9, 17)), "reward": np.ones(9)})
    (tmp_path / "replayring").symlink_to(BINARY)
    names = "reference/cli", "guide/offline", "guide/parquet", "guide/lerobot"
    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in names)
    blocks = re.findall(r"```sh\n(replayring (?:tables|check|export) .*?)```", pages, re.DOTALL)
    assert len(blocks) == 3
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "REPLAYRING_URL": served.url}
    subprocess.run(["sh", "-ec", "".join(blocks)], cwd=tmp_path, env=environment, check=True)
    assert replayring.connect(served.url).table("copy").size() == 9
