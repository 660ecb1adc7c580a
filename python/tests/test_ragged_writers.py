"""The writers, with ragged fields, late fields and groups."""

import threading
import uuid
from contextlib import closing

import numpy as np
import pytest
from rollouts import FIELDS, check, create, row, rows
from topics import MockCluster, header, read_topic, rows_of

import replayring
from replayring import Field, InvalidError, kafka

NEVER = float("inf")
OPTIONAL = {
    "reward": Field("float32", late=True),
    "ref": Field("float32", ragged="tokens", late=True),
    "weight": {"dtype": "float32", "ragged": "tokens", "default": 2},
    "note": {"dtype": "string", "default": "none"},
}


def by_group(table):
    stored, found = table.scan(), {}
    for x, group, version in zip(
        check(stored), stored.groups.tolist(), stored.versions.tolist(), strict=True
    ):
        found.setdefault((group, version), []).append(x)
    return sorted((numbers, version) for (_, version), numbers in found.items())


def test_rows_that_leave_different_fields_out_share_a_batch(any_client):
    table = create(any_client, more=OPTIONAL)
    with table.writer(interval=NEVER) as writer:
        given = row(2) | {"reward": 0.5, "ref": np.array([1.0, 2.0], np.float32), "note": "own"}
        writer.add(row(1))
        writer.add(given)
        given["ref"][:] = given["turn.ids"][:] = 0
        for bad in {"turn.ids": [1]}, {"text": "\udc80"}, {"_has.reward": True}, row(5000), {"reward": [1]}:
            with pytest.raises(InvalidError):
                writer.add(row(2) | bad)
        writer.extend(
            rows([0, 3]) | {"weight": [[], [7, 8, 9]], "reward": [3, 4], "_has.reward": [False, True]}
        )
        writer.extend(rows([]))
        writer.extend(row(1))
    stored = table.scan()
    assert check(stored) == [1, 2, 0, 3, 1]
    assert (stored["reward"].tolist(), stored.has["reward"].tolist()) == ([0, 0.5, 0, 4, 0], [0, 1, 0, 1, 0])
    assert (stored["ref"][1].tolist(), stored.has["ref"].tolist()) == ([1, 2], [0, 1, 0, 0, 0])
    assert stored["weight"].tolist() == [[2], [2, 2], [], [7, 8, 9], [2]]
    assert stored["note"] == ["none", "own", "none", "none", "none"]


def test_batches_and_the_queue_are_bounded_by_bytes(client, monkeypatch):
    table = client.create_table(
        "t", capacity=64, fields={"blob": Field("uint8", ragged="b")}, ragged={"b": 8 << 20}
    )
    sizes, go, call, blob = [], threading.Event(), table._target.call, bytes(1 << 20)

    def held(request, *options):
        go.wait()
        sizes.append(len(request.inputs["blob"]))
        return call(request, *options)

    with monkeypatch.context() as patch, table.writer(interval=NEVER) as writer:
        patch.setattr(table._target, "call", held)
        try:
            while writer._can_add():
                writer.add({"blob": blob})
        finally:
            go.set()
    assert 32 <= sum(sizes) <= 35
    assert max(sizes) == 3


def test_groups_stay_whole_and_keep_their_versions(any_client, caplog):
    table = create(any_client, groups={"size": 3})
    group, ended = table.open(2, version=4)
    table.seal(ended)
    with table.writer(batch_size=2) as writer:
        writer.add(row(0), group=group)
        writer.extend(rows(range(10, 16)), streams=np.arange(6), version=7)
        writer.extend(rows([1, 2, 3]), groups=[group, ended, group])
        writer.extend(rows([20, 21, 22]))
        with pytest.raises(InvalidError, match="1 rows with no group, and a group has 3"):
            writer.add(row(4))
        with pytest.raises(InvalidError, match="both a group and a version"):
            writer.extend(rows([4]), groups=group, version=1)
        with pytest.raises(InvalidError, match="version is -1"):
            writer.extend(rows([4, 5, 6]), version=-1)
        writer.flush()
        assert by_group(table) == [([0, 1, 3], 4), ([10, 11, 12], 7), ([13, 14, 15], 7), ([20, 21, 22], 0)]
        table.expire(5)
        writer.extend(rows([30, 31, 32]), version=4)
        writer.extend(rows([40, 41, 42]), version=5)
    assert [numbers[0] for numbers, _ in by_group(table)] == [10, 13, 40]
    assert (writer.refused, caplog.text.count("turned away")) == (4, 2)  # once for each reason


def test_a_batch_that_is_too_large_is_split_between_groups(start_server):
    table = create(replayring.connect(start_server("--max-body", "64KiB").url), groups={"size": 3})
    with table.writer() as writer:
        writer.extend(rows(range(1000, 1009)))
    assert table.scan(n=9, fields=[]).groups.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_a_row_above_the_largest_body_is_refused_and_the_rest_go_on(start_server, caplog):
    table = create(replayring.connect(start_server("--max-body", "32KiB").url))
    with table.writer() as writer:
        writer.extend(rows([1, 4000, 2, 4001]))
        writer.flush()
        writer.add(row(3))
    assert (check(table.scan()), writer.refused, caplog.text.count("--max-body")) == ([1, 2, 3], 2, 1)


def test_what_its_axis_cannot_hold_is_refused_and_the_rest_go_on(any_client):
    table = create(any_client, groups={"size": 2}, ragged={"tokens": 1500}, consumers={"c": {}})
    with table.writer() as writer:
        writer.extend(rows([1, 2, 1000, 1001, 3, 4]))
        writer.flush()
        any_client.table("t").alter(ragged={"tokens": {"capacity": 1500, "max": 10}})
        writer.extend(rows([5, 1000, 6, 7]))
    assert (sorted(check(table.scan())), writer.refused) == ([1, 2, 3, 4, 6, 7], 4)


def test_none_stands_for_a_row_that_lacks_a_late_ragged_field(any_client):
    table = create(any_client, more=OPTIONAL)
    ids = table.append({"ref": [None, [5, 6], None]} | rows([1, 2, 3]))
    with table.writer() as writer:
        writer.extend(rows([4, 6]) | {"ref": [None, np.array([7.0])]})
    stored = table.scan()
    written = {
        x: ref
        for x, ref, has in zip(check(stored), stored["ref"].tolist(), stored.has["ref"], strict=True)
        if has
    }
    assert (len(stored.ids), written) == (5, {2: [5, 6], 6: [7]})
    with pytest.raises(InvalidError, match="false where 'ref' is None"):
        table.append(rows([1]) | {"ref": [None], "_has.ref": [True]})
    with pytest.raises(InvalidError, match="'ref' has None for row 0"):
        table.update(ids[:1], {"ref": [None]})


def test_more_groups_than_the_table_holds_go_in_several_appends(client):
    table = client.create_table("t", capacity=4, fields={"x": "int64"}, groups={"size": 2})
    with table.writer() as writer:
        writer.extend({"x": np.arange(10)})
    assert table.scan()["x"].tolist() == [6, 7, 8, 9]


def test_rows_never_join_the_groups_of_a_table_that_was_made_again(client):
    table = create(client, groups={"size": 2})
    old, writer = table.open(), table.writer()
    table.delete()
    new = (table := create(client, groups={"size": 2})).open()
    with writer:
        writer.add(row(1), group=old)
        writer.add(row(2), group=new)
    assert (int(old), check(table.scan()), writer.refused) == (new, [2], 1)


def test_a_table_without_groups_refuses_them(client):
    for table in create(client), client.create_table("u", capacity=8, fields={"x": "int64"}):
        given = {name: value for name, value in row(1).items() if name in table.fields}
        with table.writer() as writer:
            for call, keys in (writer.add, {"group": 0}), (writer.extend, {"version": 0}):
                with pytest.raises(InvalidError, match="not made from a table that has groups"):
                    call(given, **keys)


def test_kafka_records_are_cut_by_bytes_and_between_groups(client):
    table, topics = create(client, groups={"size": 2}), [uuid.uuid4().hex for _ in "ab"]
    group, config = table.open(version=1), {"message.max.bytes": 60_000}
    with closing(MockCluster()) as cluster:
        with kafka.writer(cluster.brokers, topics[0], table, config=config) as writer:
            writer.extend(rows(range(1000, 1012)), streams=np.arange(12), version=3)
            writer.extend(rows([1, 2]), groups=group)
            with pytest.raises(replayring.TooLargeError, match="a group of 2 rows takes"):
                writer.extend(rows([3000, 3000]))
        with kafka.writer(cluster.brokers, topics[1], FIELDS) as writer:
            writer.add(row(4))
        records, (single,) = (read_topic(cluster.brokers, topic) for topic in topics)
    for record in records:
        assert len(record.value()) < 60_000
        if "_group" in (values := rows_of(record)):
            assert header(record, "epoch") == group.epoch
        del values["_step"], values["_stream"]
        table.append(values, version=None if "_group" in values else int(header(record, "version")))
    assert by_group(table) == [([1, 2], 1)] + [([x, x + 1], 3) for x in range(1000, 1012, 2)]
    assert rows_of(single)["_length.tokens"].tolist() == [4]
