"""The commands, exports and imports on a table with ragged fields, strings, consumers and groups."""

import re
import unicodedata

import numpy as np
import pytest
import safetensors.numpy
from commands import result, run

import replayring
from replayring import offline

HOSTILE = 'a\x1b[2J\x9b\u202e\u2066\u2028\r\n\t"\\ é'
LONG = "é" * 5000
IDS = [[1, 2, 3], [], list(range(100)), [7]]
ANSWERS = [HOSTILE, "", LONG, "NaN"]
LOAD = {"safetensors": safetensors.numpy.load_file, "npz": lambda path: dict(np.load(path))}


@pytest.fixture
def table(client, server, monkeypatch):
    """Has a scored group of version 3, and a sealed one of version 5 whose last row lacks its reward."""
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    made = client.create_table(
        "rollouts",
        capacity=64,
        ragged={"tokens": {"capacity": 1000, "max": 200}},
        fields={
            "ids": {"dtype": "int32", "ragged": "tokens"},
            "answer": "string",
            "reward": {"dtype": "float32", "late": True},
        },
        groups={"size": 2, "timeout": "20m", "max_open": 9},
        consumers={"score": {"needs": [], "lease": "1h"}, "train": {"by": "group"}},
    )
    made.append({"ids": IDS[:2], "answer": ANSWERS[:2]}, version=3)
    made.append({"ids": IDS[2:], "answer": ANSWERS[2:]}, version=5)
    with made.consume("score", 3) as batch:
        batch.ack({"reward": [0.5, 1.5, 2.5]})
    return made


def cells(done):
    return [re.split("  +", line.rstrip()) for line in done.stdout.splitlines()]


def test_tables_and_describe_show_axes_consumers_and_groups(table, client):
    table.open(version=6)
    client.create_table("plain", capacity=1, like={"x": 0})
    assert [line[7:] for line in cells(run("tables"))] == [
        ["AXES", "AVAILABLE", "GROUPS"],
        ["-", "-", "-"],
        ["answer 61%, tokens 10%", "score 1, train 1", "1 open, 2 sealed, 3 live"],
    ]
    lines = cells(run("describe", "rollouts"))
    for line in (
        ["field answer", "string"],
        ["field ids", "int32 [], ragged on tokens"],
        ["field reward", "float32 [], late"],
        ["axis tokens", "104 of 1,000 steps used, at most 200 in a row"],
        ["consumer score", "by row, needs [], order oldest, passes 1, hold true, lease 1h, attempts 3"],
        ["", "1 available, 0 leased; 3 finished, 0 expired"],
        ["groups", "size 2, min 2, timeout 20m, max_open 9"],
        ["", "1 open, 2 sealed, 3 live; 0 dropped"],
        ["dropped rows", "0"],
    ):
        assert line in lines
    assert any("lack" in line[-1] and "reward" in line[-1] for line in lines)


def test_expire_drops_the_old_groups(table, client):
    assert (
        "It holds 2 rows. Groups: 0 open, 1 sealed, 1 live." in run("expire", "rollouts", "--below=4").stdout
    )
    assert cells(run("tables"))[1][-1] == "stale 2"
    assert ["", "versions below 4 have expired"] in cells(run("describe", "rollouts"))
    assert result("expire", "rollouts", "--below=old", status=1)["code"] == "invalid"
    assert "--below" in run("expire", "rollouts", status=80).stderr
    client.create_table("plain", capacity=1, like={"x": 0})
    assert "groups" in run("expire", "plain", "--below=4", status=1).stderr
    assert table.size() == 2


def test_sample_keeps_strings_as_text_and_cuts_long_values(table):
    draw = ["sample", "rollouts", "-n3", "--param=replace=false"]
    shown, whole = run(*draw), run(*draw, "--json")
    for done in shown, whole:
        assert {c for c in done.stdout if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp")} == {"\n"}
    heads, *lines = cells(shown)
    rows = sorted((dict(zip(heads, line, strict=True)) for line in lines), key=lambda row: row["_id"])
    assert [row["ids"] for row in rows] == ["[1,2,3]", "[]", "[0,1,2,3,4,5,...] of [100]"]
    assert [row["answer"] for row in rows] == [
        r'"a\x1b[2J\u009b\u202e\u2066\u2028\r\n\t\"\\ é"',
        '""',
        f'"{"é" * 48}"... of 10,000 bytes',
    ]
    batch = result(*draw)
    assert sorted(zip(batch["_id"], batch["ids"], batch["answer"], strict=True)) == list(
        zip(range(3), IDS, ANSWERS, strict=False)
    )


def test_sample_shows_windows_and_mixes_of_strings(client, server, monkeypatch):
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    keys = {"capacity": 4, "fields": {"s": "string"}}
    windows = {"episodes": {"terminated": "", "truncated": ""}, "sequence": {"length": 3}}
    client.create_table("turns", **keys, **windows).append({"s": ["a", "bc", "d"]}, stream=0)
    assert cells(run("sample", "turns", "-n1"))[1][-1] == '["a","bc",...] of 3 rows'
    for name in "one", "two":
        client.create_table(name, **keys).append({"s": [name]})
    assert [line[-1] for line in cells(run("sample", "one,two", "-n1"))] == ["s", '"one"', '"two"']


def test_alter_adds_late_ragged_and_string_fields(table, client):
    run("alter", "rollouts", "--add=ref:float32:2@tokens=late", "--add=note:string=1=2")
    assert result("describe", "rollouts")["fields"]["ref"] == {
        "dtype": "float32",
        "shape": [2],
        "ragged": "tokens",
        "late": True,
    }
    assert client.table("rollouts").scan()["note"] == ["1=2"] * 4
    assert ["field note", 'string, default "1=2"'] in cells(run("describe", "rollouts"))
    assert 'no axis "words"' in run("alter", "rollouts", "--add=x:int8@words=0", status=1).stderr
    assert "want NAME:DTYPE" in run("alter", "rollouts", "--add=x:int8@=0", status=80).stderr


def test_check_counts_the_memory_of_axes_consumers_and_groups(start_server, tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text("""
        tables:
          t:
            capacity: 1000
            ragged: {tokens: {capacity: 1e6}}
            fields: {ids: {dtype: int32, ragged: tokens}, s: {dtype: string}, r: {dtype: float32, late: true}}
            groups: {size: 8, timeout: 20m}
            consumers: {score: {needs: [], lease: 60s}, train: {by: group}}""")
    needed = result("check", config, "--device=cpu")["memory"]["cpu"]
    served = start_server("--config", config, "--device=cpu", "--memory-limit", needed)
    assert replayring.connect(served.url).table("t").info()["bytes"] == needed > 4_256_000


@pytest.mark.parametrize("suffix", LOAD)
def test_an_export_has_no_padding_and_comes_back(table, client, tmp_path, suffix):
    table.append({"ids": [[8, 9]], "answer": ["open"]}, group=table.open(version=6))
    path = tmp_path / f"a.{suffix}"
    assert offline.export_table(client, "rollouts", path) == 5
    arrays = LOAD[suffix](path)
    assert arrays["ids"].tolist() == [*(token for row in IDS for token in row), 8, 9]
    assert arrays["_length.tokens"].tolist() == [3, 0, 100, 1, 2]
    assert arrays["answer"].tobytes().decode() == "".join(ANSWERS) + "open"
    assert arrays["_has.reward"].tolist() == [True, True, True, False, False]
    assert arrays["_version"].tolist() == [3, 3, 5, 5, 6]

    with pytest.warns(UserWarning, match="1 of the file's 3 groups"):
        copy = offline.import_file(client, "copy", path)
    with copy.consume("train", 1) as batch:
        assert (batch["answer"], batch["reward"].tolist()) == (ANSWERS[:2], [0.5, 1.5])
    offline.export_table(client, "copy", path, overwrite=True)
    np.testing.assert_equal(LOAD[suffix](path), arrays)
