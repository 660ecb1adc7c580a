"""Ragged fields, strings and late fields on every path of a table."""

import pickle
import re
import tracemalloc
from collections import UserList, deque
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from faulty_link import FaultyLink
from rollouts import check, create, row, rows

import replayring
from replayring import Field, InvalidError, Ragged
from replayring._adapters.home import Home
from replayring._transport.shared import SharedSession

LATE = {"reward": Field("float32", late=True), "ref": Field("bfloat16", ragged="tokens", late=True)}
FLAGS = {"reward": "float32", "terminated": "bool", "truncated": "bool"}


def test_the_guides_examples_run(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/ragged.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://127.0.0.1:7420", server.url), {})
    assert client.tables() == ["completions", "turns"]


def test_a_tables_own_fields_and_its_description_declare_it_again(client):
    table = create(client, more=LATE | {"note": {"dtype": str, "default": "NaN"}})
    info = table.info()
    client.create_table("t", capacity=64, fields=info["fields"], ragged=info["ragged"])
    client.create_table("t", capacity=64, fields=table.fields, defaults=table.defaults, ragged=info["ragged"])
    assert table.get(table.append(row(1)))["note"] == ["NaN"]


@pytest.mark.device
def test_rows_come_back_from_every_read(any_client):
    table = create(any_client)
    ids = np.append(table.append(rows(range(9)), stream=np.arange(9)), table.append(row(1003)))
    assert table.append(rows([])).size == 0
    assert sorted(check(table.scan())) == [*range(9), 1003]
    got = table.get([ids[9], -1, ids[2], ids[2], ids[4]])
    assert check(got, got.found) == [1003, -1, 2, 2, 4]
    assert check(pickle.loads(pickle.dumps(table.sample(20))))
    assert check(table.get([])) == check(table.sample(0)) == []
    assert {*table.get(ids, fields="text")} == {"text", "_length.text", "_found"}
    with table.batches(3) as batches:
        assert len([check(batch) for batch in list(islice(batches, 12))]) == 12
    assert check(table.get(table.append(table.get(ids[:4]).fields))) == [0, 1, 2, 3]


@pytest.mark.device
def test_an_update_gives_the_old_values_and_keeps_the_lengths(any_client):
    table = create(any_client)
    ids = table.append(rows([1, 2, 3, 4]), stream=np.arange(4))
    old = table.update(ids, rows([31, 32, 33, 34]) | {"text": rows([1, 2, 3, 4])["text"]})
    assert check(old) == [1, 2, 3, 4]
    assert table.get(ids)["turn.ids"].tolist() == [[31], [32, 33], [33, 34, 35], [34, 35, 36, 37]]
    assert table.update(ids[1], {"turn.ids": [7, 8]})["turn.ids"].tolist() == [[32, 33]]
    with pytest.raises(InvalidError, match="tokens"):
        table.update(ids[:1], {"turn.ids": [[7, 8]]})


def test_a_bad_batch_is_refused_before_it_is_sent(client, server):
    create(client, ragged={"tokens": {"capacity": 100, "max": 3}, "text": {"max": 4}})
    with FaultyLink(server) as link:
        table = replayring.connect(link.url, transport="http").table("t")
        for batch, message in [
            (rows([1, 4]), "'turn.ids' has 4 steps in row 1, and the axis 'tokens' has a max of 3"),
            (rows([1]) | {"text": ["ééé"]}, "'text' has 6 bytes in row 0"),
            (rows([1]) | {"turn.ids": [[]]}, "share the axis 'tokens'"),
        ]:
            with pytest.raises(InvalidError, match=message):
                table.append(batch)
        assert not [request for request in link.requests if "append" in request]


@pytest.mark.device
def test_late_fields_say_which_rows_have_them(any_client):
    table = create(any_client, more=LATE)
    ids = table.append(rows([1, 2, 3]), stream=np.arange(3))
    old = table.update(ids[1:2], {"reward": [0.5], "ref": [[1, 2]]})
    assert (old.has["reward"].tolist(), old["ref"].tolist()) == ([False], [[0, 0]])
    copies = table.get(table.append(table.get(ids).fields, stream=np.arange(3)))
    assert copies.has["reward"].tolist() == copies.has["ref"].tolist() == [False, True, False]
    assert copies["ref"].tolist() == [[0], [1, 2], [0, 0, 0]]
    drawn = table.sample(4)
    assert check(drawn) == [2] * 4
    assert not [name for name in drawn.fields if name.startswith("_")]


def test_windows_and_episodes(any_client):
    table = create(any_client, more=FLAGS, episodes={}, sequence={"length": 3, "ends": "pad"})
    flags = {"reward": np.zeros(4), "terminated": np.arange(4) == 3, "truncated": np.zeros(4, bool)}
    ids = [table.append(rows(range(4 * s, 4 * s + 4)) | flags, stream=s) for s in range(3)]
    assert check(table.episode(ids[1][2])) == [4, 5, 6, 7]
    with table.batches(8, seed=0) as batches:
        batch = next(batches)
        assert -1 in np.ravel(check(batch, batch.mask))
        batch.update({"turn.ids": [[-row for row in window] for window in batch["turn.ids"]]})
    stored = table.get(batch.ids)
    assert stored["turn.ids"].values.tolist() == (-batch["turn.ids"].values).tolist()
    table.update(batch.ids, {"turn.ids": batch["turn.ids"], "text": batch["text"]})
    assert check(table.get(batch.ids), batch.mask)


def test_batches_update_ragged_fields_and_hold_tensors(any_client):
    table = create(any_client, more={"ref": {"dtype": "bfloat16", "ragged": "tokens", "default": 1}})
    table.append(rows(range(10)), stream=np.arange(10))
    seen = set()
    with table.batches(3, device="cpu") as batches:
        for batch in islice(batches, 6):
            seen.update(check(batch))
            assert str(batch["ref"].dtype) == "torch.bfloat16"
            assert batch["ref"].lengths is batch["_length.tokens"]
            for _ in "joined":
                batch.update({"ref": Ragged(batch["turn.ids"].values, batch["ref"].lengths)})
        with pytest.raises(InvalidError, match="the batch and its new 'ref' share the axis"):
            batch.update({"ref": np.ones((3, 5))})
    stored = table.scan()
    for x, ids, ref in zip(stored["x"], stored["turn.ids"], stored["ref"], strict=True):
        assert ref.tolist() == (ids.tolist() if x in seen else [1] * len(ids))


def test_a_queue_cuts_and_joins_the_rows_of_a_lost_reply(client, server):
    create(client, sampler="fifo").append(rows(range(9)))
    with FaultyLink(server) as link:
        queue = replayring.connect(link.url, transport="tcp", retry=0).table("t")
        assert check(queue.sample(1)) == [0]
        link.faults.append("reply")
        with pytest.raises(replayring.UnavailableError):
            queue.sample(4)
        assert [check(queue.sample(n)) for n in (3, 3)] == [[1, 2, 3], [4, 5, 6]]
        assert check(next(queue.batches(2))) == [7, 8]


@pytest.mark.parametrize("apart", [False, True])
def test_a_mix_joins_ragged_rows(client, start_server, apart):
    other = replayring.connect(start_server().url) if apart else client
    a = create(client, "a", LATE | {"own": "string"}, groups={"size": 2})
    b = create(other, "b", {"reward": "float32"})
    a.append(rows([1, 2]) | {"reward": [1, 1], "ref": [[0], [0, 0]], "own": ["", "a"]})
    b.append(rows([13, 14]) | {"reward": [2, 2]})
    both = replayring.mix({a: 2, b: 3})
    assert "text" not in both.sample(fields="x")
    with both.batches() as batches:
        for batch in both.sample(), next(batches):
            assert [x > 10 for x in check(batch)] == [False, False, True, True, True]
            assert {*batch} - {"_has.reward"} == {*b.sample(1), "_table"}
        batch.update({"turn.ids": [np.zeros_like(ids) for ids in batch["turn.ids"]]})
    assert not b.get(batch.ids[2:].tolist())["turn.ids"].values.any()


def test_an_alter_adds_fields_that_other_clients_and_iterators_then_see(client):
    table, other = create(client), client.table("t")
    table.append(rows([3]))
    with other.batches(1) as batches:
        check(next(batches))
        added = {"note": {"dtype": "string", "default": "none"}, "ref": LATE["ref"]}
        table.alter(add=added, ragged={"tokens": 1 << 14}, consumers={"c": {"lease": 1.5, "needs": "ref"}})
        table.update([0], {"ref": [[1, 2, 3]]})
        assert list(islice(batches, 6))[-1]["note"] == ["none"]
    other.append(row(5000) | {"note": "long"})
    copy = table.copy("u", drop="turn.logp")
    assert (copy.scan()["note"], copy.info()["consumers"]["c"]["lease"]) == (["none", "long"], "1.5s")
    with pytest.raises(InvalidError, match="'dtype': 'string', 'default': 'hello'"):
        table.alter(add={"greeting": "hello"})


def test_a_scan_takes_fewer_rows_than_would_pass_the_limit(start_server):
    table = create(replayring.connect(start_server("--max-body", "128KiB").url), capacity=1000)
    for _ in range(20):
        table.append(row(2000))
    assert check(table.scan()) == [2000] * 4
    with pytest.raises(replayring.TooLargeError):
        table.scan(n=20)


@pytest.fixture
def misfits(monkeypatch):
    """The sizes of the replies that came through the socket of a shared session."""
    sizes, read = [], SharedSession._read_results
    monkeypatch.setattr(SharedSession, "_read_results", lambda s, size: sizes.append(size) or read(s, size))
    return sizes


@pytest.mark.parametrize("prefetch", [0, 3])
def test_slots_grow_with_the_rows_and_outlast_a_size_that_is_refused(start_server, misfits, prefetch):
    table = create(replayring.connect(start_server("--max-shared", "1MiB").url), capacity=1)
    with table.batches(8, prefetch=prefetch) as batches:
        for x, fits in (1, True), (1000, True), (4000, False), (1100, True):
            table.append(row(x))
            for _ in range(20):
                next(batches)
            misfits.clear()
            assert {len(next(batches)["turn.ids"].values) for _ in range(10)} == {8 * len(row(x)["turn.ids"])}
            assert fits == (not misfits), x


@pytest.mark.parametrize("form", [lambda rows: rows, list])
def test_ragged_values_go_to_shared_memory_with_no_copy_between(client, form):
    fields = {"ids": Field("int32", ragged="tokens")}
    table = client.create_table("t", capacity=64, fields=fields, ragged={"tokens": 1 << 20})
    ragged = Ragged(np.arange(1 << 19, dtype=np.int32), np.full(32, 1 << 14))
    given = {"ids": form(ragged)}
    for _ in range(2):  # the second maps a slot
        table.append(given)
    tracemalloc.start()
    try:
        ids = table.append(given)
        assert tracemalloc.get_traced_memory()[1] < ragged.nbytes / 10
    finally:
        tracemalloc.stop()
    assert np.array_equal(table.get(ids)["ids"].values, ragged.values)


def test_the_drop_in_buffers_refuse_such_tables(client, server):
    create(client, more=LATE, groups={"size": 2})
    late = client.create_table("late", capacity=8, fields={"x": "int64", "reward": LATE["reward"]})
    with pytest.raises(InvalidError, match=r"has ragged fields or strings \(.*\) and late .* and groups"):
        Home(server.url, "t", None).open_table(capacity=8, fields={"x": "int64"})
    with pytest.raises(InvalidError, match=r"late fields \(reward\), which this buffer cannot hold"):
        Home(server.url, "late", None).open_table(capacity=8, fields=late.fields)


def test_a_dataset_gives_ragged_rows(client):
    from replayring.torch import Dataset

    table = create(client)
    table.append(rows([3]))
    assert [batch["turn"]["ids"].tolist() for batch in Dataset(table, 1, steps=1)] == [[[3, 4, 5]]]


@pytest.mark.parametrize(
    ("wrong", "why"),
    [
        ({"r": 1.0}, "'r' has one row with no batch axis, but '[sx]' has a batch"),
        ({"x": [None, [1]]}, "'x' has None for row 0"),
        ({"s": ["a", None]}, "'s' has None for row 1"),
        ({"s": "a", "x": [None, [1]], "r": 1.0}, "'x' has a batch"),
        ({"r": deque([[1], [1, 2]])}, "'r' is ragged"),
        ({"r": UserList([[1], [1, 2]])}, "'r' is a UserList that makes no array"),
    ],
)
def test_a_mistaken_batch_blames_the_right_field(client, wrong, why):
    fields = {"s": "string", "x": {"dtype": "int32", "ragged": "k"}, "r": "float32"}
    table = client.create_table("t", capacity=8, fields=fields, ragged={"k": 99})
    right = {"s": deque("ab"), "x": deque([deque([1]), np.array([2, 3])]), "r": deque([1, 2])}
    with pytest.raises(InvalidError, match=why):
        table.append(right | wrong)
    assert table.get(table.append(right))["x"].tolist() == [[1], [2, 3]]
    assert table.size() == 2
