"""Copying and altering a table, and what happens to the handles that others hold."""

import math
import signal
import socket
import subprocess

import numpy as np
import pytest
from commands import result, run
from conftest import BINARY
from test_shards import eventually

import replayring
from replayring import ConflictError, Field, InvalidError, PartlyAppliedError

FIELDS = {"x": "int32", "old": ("float32", 3)}


def filled(client, n=40, **options):
    """Returns a table in which old is a function of x, with rows on every shard."""
    table = client.create_table("t", capacity=100, fields=FIELDS, **options)
    table.append(rows(0, n), stream=np.arange(n))
    return table


def rows(first, n):
    x = np.arange(first, first + n)
    return {"x": x, "old": np.stack([x, -x, x / 2], axis=1)}


def fields_of(batch):
    return {name for name in batch if not name.startswith("_")}


def test_a_copy_has_the_same_rows_and_is_its_own(any_client):
    table = filled(any_client, sampler="prioritized")
    table.update(table.scan().ids, priority=np.arange(1, 41))
    fork = table.copy("fork")
    for name, column in table.sample(32, seed=1).items():
        np.testing.assert_array_equal(fork.sample(32, seed=1)[name], column)
    fork.clear()
    assert (fork.name, fork.size(), table.size()) == ("fork", 0, 40)
    for taken in ("fork", "t"):
        with pytest.raises(ConflictError, match="exists"):
            table.copy(taken)
    plain = table.copy("plain", sampler=None, drop="old")
    assert (set(plain.scan()), dict(plain.fields)) == ({"_id", "x"}, {"x": Field("int32")})


def test_an_alter_changes_the_table_and_its_handle_and_keeps_ids_good(any_client):
    table = filled(any_client)
    before = table.scan()
    table.alter(capacity=200, add={"value": 0.5}, drop=["old"], sampler="prioritized")
    assert table.update(before.ids, priority=3).found.all()
    with table.writer() as writer:
        writer.add({"x": 40, "value": 2})
    table.append({"x": 41})
    after = table.scan()
    assert dict(zip(after["x"], after["value"], strict=True)) == dict.fromkeys(range(42), 0.5) | {40: 2}
    assert dict(table.fields) == {"value": Field("float32"), "x": Field("int32")}
    assert table.info()["capacity"] == 200 * len(any_client.shards)
    with pytest.raises(ConflictError, match="was altered"):
        filled(any_client)


def test_a_new_field_takes_its_dtype_and_shape_from_its_default(client):
    table = filled(client, n=1)
    spec = {"dtype": "uint8", "shape": 2, "default": 7}
    table.alter(
        add={"n": 2**60 + 1, "flag": True, "in": {"latent": np.full((2, 1), math.nan, "f2"), "code": spec}}
    )
    row = table.scan()
    got = {name: (row[name].dtype.name, row[name][0].tolist()) for name in ("n", "flag", "in.code")}
    assert got == {"n": ("int64", 2**60 + 1), "flag": ("bool", True), "in.code": ("uint8", [7, 7])}
    assert table.fields["in.latent"] == Field("float16", (2, 1))
    assert np.isnan(row["in.latent"]).all()
    table.alter(drop="in")
    assert set(table.fields) == {"x", "old", "n", "flag"}


def test_a_field_is_given_a_default_and_loses_it(any_client):
    table = filled(any_client, n=1)
    table.alter(defaults={"old": 0.5})
    table.append({"x": 1})
    stored = table.scan()
    assert dict(zip(stored["x"], stored["old"].tolist(), strict=True)) == {0: [0] * 3, 1: [0.5] * 3}
    assert table.copy("fork", defaults={"x": 3}).defaults == {"x": 3, "old": 0.5}
    table.alter(defaults={"old": None})
    assert table.defaults == {}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"drop": "olde"}, "cannot drop 'olde': the fields are old, x"),
        ({"add": {"x": 0}}, "a field already"),
        ({"add": {"v": [1, 2]}}, "2 different numbers"),
        ({"add": {"v": {"dtype": "int8"}}}, 'needs a "default"'),
        ({"add": {"h": "float32"}}, "needs a default.*'h': {'dtype': 'float32', 'shape': .., 'default': 0}"),
        ({"add": {"h": ("float32", [3])}}, "needs a default.*'dtype': 'float32', 'shape': .3., 'default'"),
        ({"add": {"h": np.int8}}, "needs a default.*'dtype': 'int8'"),
        ({"add": ["h"]}, "want each new field's name with its default"),
        ({"defaults": {"h": 1}}, "default for 'h', but the fields are old, x"),
        ({"defaults": {"old": 1}, "drop": "old"}, "default for 'old', but the fields are x"),
        ({"defaults": {"x": 0.5}}, "default"),
        ({"defaults": ["x"]}, "want each field's name with its default"),
        ({"drop": ["x", "old"]}, '"fields" is missing or empty'),
        ({"fields": {"x": "int64"}}, "cannot become int64"),
        ({"capacty": 5}, 'unknown key "capacty"'),
    ],
)
def test_a_bad_change_is_refused_and_changes_nothing(client, changes, words):
    table = filled(client)
    before = table.info()
    with pytest.raises(InvalidError, match=words):
        table.alter(**changes)
    assert table.info() == before


def test_a_queue_goes_on_where_it_was(any_client):
    table = filled(any_client, sampler="fifo")
    taken = [table.sample(1)["x"].item() for _ in range(15)]
    table.alter(capacity=50)
    taken += [table.sample(1, timeout=0)["x"].item() for _ in range(25)]
    assert sorted(taken) == list(range(40))


def test_another_clients_handles_go_on_after_a_field_is_added_or_dropped(any_client):
    table, owner = filled(any_client), any_client.table("t")
    writer, batches = table.writer(), table.batches(64)

    def settles_on(names):
        """The batches that were drawn ahead are the old table's."""
        for _ in range(2 * batches.prefetch + 4):
            for batch in (table.sample(64), next(batches)):
                if "old" in batch:
                    np.testing.assert_array_equal(batch["old"][:, 1], -batch["x"])
                if "wide" in batch:
                    np.testing.assert_array_equal(batch["wide"], np.full((64, 500), 9))
                assert batch["x"].max() < 42
        assert fields_of(batch) == names

    settles_on({"x", "old"})
    writer.extend(rows(40, 1))
    owner.alter(add={"wide": np.full(500, 9, "int16")})
    writer.extend(rows(41, 1))
    writer.flush()
    settles_on({"x", "old", "wide"})
    owner.alter(drop="old")
    settles_on({"x", "wide"})
    assert sorted(table.scan()["x"]) == list(range(42))
    for send in (lambda: table.append(rows(42, 1)), lambda: table.sample(1, fields="old")):
        with pytest.raises(InvalidError, match=r"\bold\b"):
            send()
    writer.extend(rows(42, 1))
    writer.close()
    batches.close()
    assert sorted(table.scan()["x"]) == list(range(43))


@pytest.mark.parametrize("by_its_own_handle", [True, False])
def test_a_writer_leaves_out_just_what_the_table_keeps_no_longer(any_client, by_its_own_handle, caplog):
    table = filled(any_client, n=0, sampler="prioritized", episodes={"terminated": "", "truncated": ""})
    owner = table if by_its_own_handle else any_client.table("t")
    with table.writer() as writer:
        for first, changes in [
            (0, {"sampler": "uniform", "episodes": None, "drop": "old"}),
            (10, {"sampler": "prioritized", "add": {"old": 5}}),
        ]:
            owner.alter(**changes)
            writer.extend(rows(first, 10), streams=np.arange(10), priorities=7)
            writer.flush()
    stored = any_client.table("t").scan()
    got = sorted(zip(stored["x"], stored.priorities, stored["old"], strict=True))
    assert got == [(x, 1 if x < 10 else 7, 5) for x in range(20)]
    assert caplog.text.count("leaves out _priority, old") == 1


def test_a_writer_splits_its_batches_for_a_smaller_queue(client):
    table = client.create_table("t", capacity=500, fields=FIELDS, sampler="fifo")
    with table.writer() as writer:
        client.table("t").alter(capacity=10)
        writer.extend(rows(0, 35))
        assert [x for _ in range(7) for x in table.sample(5, timeout=30)["x"]] == list(range(35))


def test_a_writer_drops_no_field_for_another_table_of_the_same_name(client):
    writer = filled(client).writer()
    client.table("t").delete()
    table = client.create_table("t", capacity=9, fields={"x": "int32"})
    writer.extend(rows(0, 1))
    with pytest.raises(InvalidError, match='no field "old"'), writer:
        writer.flush()
    assert table.size() == 0


def test_a_writer_of_frames_never_fills_another_field(client):
    stacks = dict.fromkeys("ab", ("uint8", (2, 4096)))
    table = client.create_table("t", capacity=9, fields=stacks, frames={"fields": ["a"], "stack": 2})
    row = {"a": np.zeros((2, 4096), "uint8"), "b": np.ones((2, 4096), "uint8")}
    writer = table.writer()
    client.table("t").alter(drop="a", frames={"fields": ["b"], "stack": 2})
    writer.add(row)
    writer.close()
    np.testing.assert_array_equal(table.scan()["b"], [row["b"]])


def test_shards_that_are_partly_altered_give_what_they_share_until_the_alter_is_finished(cluster):
    table = filled(cluster)
    last, writer = cluster.shards[-1], table.writer()
    graph = last.graph("g", lambda: {"old": last.table("t").scan(fields="old")["old"]})
    with pytest.raises(PartlyAppliedError, match="first 2 shards"):
        table.alter(add={"value": 1.0}, drop="old")
    for handle in (table, cluster.table("t")):
        everything = handle.scan()
        for batch in (everything, handle.get(everything.ids), handle.sample(200, seed=0)):
            assert fields_of(batch) == {"x"}
    with writer:
        writer.extend(rows(40, 20), streams=np.arange(20))
    graph.delete()
    cluster.table("t").alter(add={"value": 1.0}, drop="old")
    assert table.scan()["value"].tolist() == [1] * 60
    assert [shard["altered"] for shard in table.info()["shards"]] == [1, 1, 1]

    last.create_table("fork", capacity=1, fields=FIELDS)
    with pytest.raises(ConflictError, match="exists"):
        table.copy("fork")
    assert [shard.tables() for shard in cluster.shards] == [["t"], ["t"], ["fork", "t"]]


def test_shards_with_windows_of_different_lengths_are_not_joined(cluster):
    episodes = {"terminated": "", "truncated": ""}
    table = cluster.create_table("t", capacity=100, fields=FIELDS, episodes=episodes, sequence={"length": 1})
    table.append(rows(0, 60), stream=np.arange(60) // 3)
    cluster.shards[0].table("t").alter(sequence={"length": 2})
    with pytest.raises(ConflictError, match="different lengths"):
        table.sample(200, seed=0)


def test_a_shard_that_lost_its_table_gets_the_altered_one(cluster, servers):
    table = filled(cluster)
    cluster.table("t").alter(capacity=300, add={"value": 1.0})
    servers[1].restart()
    with pytest.warns(replayring.ShardWarning):
        table.scan()
    eventually(cluster.shards[1].tables)
    described = cluster.shards[1].table("t").info()
    assert (described["capacity"], set(described["fields"])) == (300, {"x", "old", "value"})


def test_the_command_line_copies_and_alters(client, server, monkeypatch):
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    table = filled(client, defaults={"old": math.inf})
    said = run(
        "copy", "t", "fork", "--capacity", "1e1", "--set", 'sampler={"kind": "prioritized", "alpha": 1}'
    )
    assert said.stdout.startswith('Table "fork" has 10 of 10 rows')
    assert client.table("fork").info()["mass"] == pytest.approx(10, abs=1e-3)
    adds = ["--add", "latent:float16:2x3=NaN", "--add", "n:int64=9007199254740993"]
    described = result("alter", "t", *adds, "--drop", "x", "--set", "evict=random")
    assert (described["altered"], described["evict"]) == (1, "random")
    assert described["fields"] == {
        "latent": {"dtype": "float16", "shape": [2, 3], "default": "NaN"},
        "n": {"dtype": "int64", "shape": [], "default": 2**53 + 1},
        "old": {"dtype": "float32", "shape": [3], "default": "Infinity"},
    }
    for words, code in [
        ("copy t t", "invalid"),
        ("copy t fork", "conflict"),
        ("alter t --drop x", "invalid"),
        ("alter t --default x=1", "invalid"),
    ]:
        assert result(*words.split(), status=1)["code"] == code
    assert "NAME:DTYPE=DEFAULT" in run("alter", "t", "--add", "v=0", status=80).stderr
    assert table.info()["altered"] == 1
    fields = result("alter", "t", "--default", "old=0.5", "--default", "n=null")["fields"]
    assert (fields["old"]["default"], fields["n"]) == (0.5, {"dtype": "int64", "shape": []})


def test_ctrl_c_on_the_command_line_says_what_it_has_done():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        words = [BINARY, "alter", "t", "--capacity=9", f"--url=http://127.0.0.1:{silent.getsockname()[1]}"]
        with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as command, silent.accept()[0]:
            command.send_signal(signal.SIGINT)
            assert "interrupted; the server gives up" in command.communicate(timeout=30)[1]
    assert command.returncode == 1


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_an_iterator_takes_no_row_from_a_queue_that_gets_its_tables_name(any_client):
    table = filled(any_client)
    iterators = [table.batches(1, prefetch=0), table.batches(1), replayring.mix({table: 1}).batches()]
    next(iterators[0])
    any_client.table("t").delete()
    queue = filled(any_client, sampler="fifo")
    for batches in iterators:
        with batches, pytest.raises(replayring.Error, match=r"queue|differ"):
            next(batches)
    assert queue.size() == 40
