"""Groups, on one server and on shards."""

import asyncio
import pickle

import numpy as np
import pytest
from consuming import LEASED, make, xs
from loops import in_loop, until, waiters

import replayring
from replayring import AbortedError, ConflictError, GroupId, InvalidError, NotReadyError, aio

BY_GROUP = {**LEASED, "by": "group"}


def test_groups_are_opened_filled_sealed_and_consumed_whole(any_client):
    table = make(any_client, BY_GROUP, groups={"size": 3, "min": 2})
    full, short, dropped, removed = [table.open(version=v) for v in range(4)]
    members = [full, short, dropped, full, removed, short, full]
    assert (table.append({"x": np.arange(7)}, group=members) >= 0).all()
    assert table.seal([short, dropped, full]).found.tolist() == [True, True, False]
    assert table.remove(group=removed).found.tolist() == [True]
    assert table.append({"x": np.arange(5)}, group=[full, dropped, removed, 999, 2**60]).tolist() == [-1] * 5
    with table.consume("c", 2) as batch:
        groups = batch.by_group()
        assert {group: batch["x"][rows].tolist() for group, rows in groups.items()} == {
            full: [0, 3, 6],
            short: [1, 5],
        }
        assert batch.versions[groups[short]].tolist() == [1, 1]
        with pytest.raises(InvalidError, match="group"):
            batch.ack(rows=groups[full][:1])
        assert batch.ack(rows=groups[full]).all()
    info = table.info()
    assert (info["consumers"]["c"]["finished"], info["groups"]["dropped"], info["groups"]["live"]) == (
        2,
        2,
        0,
    )
    assert (info["groups"]["size"], info["dropped"]["incomplete"], info["dropped"]["removed"]) == (3, 1, 1)


def test_expire_drops_old_versions_everywhere(any_client):
    table = make(any_client, BY_GROUP, groups={"size": 2})
    for version in range(8):
        table.append({"x": [version] * 4}, version=version)
    table.expire(7)
    assert xs(table.consume("c", 16, at_least=1)) == [7] * 4
    with pytest.raises(AbortedError):
        table.open(version=6)


def test_open_waits_only_when_no_server_has_room(any_client):
    table = make(any_client, BY_GROUP, groups={"size": 1, "max_open": 2})
    groups = [group for _ in any_client.shards for group in table.open(2, timeout=0)]
    assert len(set(groups)) == 2 * len(any_client.shards)
    with pytest.raises(NotReadyError):
        table.open(timeout=0)


@pytest.mark.parametrize("carry", [int, np.int64, lambda group: pickle.loads(pickle.dumps(group))])
def test_a_group_id_works_in_another_table_object(client, carry):
    group = make(client, BY_GROUP, groups={"size": 2}).open()
    assert isinstance(group, GroupId)
    assert client.table("t").append({"x": [1, 2]}, group=carry(group)).tolist() == [0, 1]


def test_a_group_of_an_earlier_table_does_not_join_its_namesake(client):
    old = make(client, BY_GROUP, groups={"size": 9})
    stale, bystander = old.open(), client.table("t")
    old.delete()
    table = make(client, BY_GROUP, groups={"size": 9})
    fresh = table.open()
    assert fresh == stale
    for user, group in (table, pickle.loads(pickle.dumps(stale))), (old, int(stale)):
        assert user.append({"x": [1, 2]}, group=group).tolist() == [-1, -1]
    with pytest.raises(ConflictError):
        bystander.append({"x": 1}, group=int(fresh))
    assert bystander.append({"x": 1}, group=int(fresh)).tolist() == [0]


@pytest.fixture
def restored(client, tmp_path):
    """A table, and two groups that it opened before a restore. The next ones get the same ids."""
    table = make(client, BY_GROUP, groups={"size": 2})
    client.checkpoint(tmp_path / "saved")
    stale = table.open(2, version=7)
    client.restore(tmp_path / "saved", replace=True)
    return table, stale


def test_groups_from_before_a_restore_count_as_dropped(restored):
    table, (stale, other) = restored
    assert table.append({"x": [1, 2]}, group=other).tolist() == [-1, -1]
    fresh = table.open()
    assert fresh == stale
    assert table.seal(stale).found.tolist() == table.remove(group=[stale]).found.tolist() == [False]
    assert table.append({"x": [3, 4]}, group=[stale, fresh]).tolist() == [-1, 0]
    with table.writer() as writer:
        writer.add({"x": 5}, group=stale)
        writer.extend({"x": [6, 7]}, groups=[stale, fresh])
    assert (xs(table.consume("c", 1)), writer.refused) == ([4, 7], 2)


def test_a_plain_number_never_takes_rows_to_the_namesake_of_their_group(restored):
    table, stale = restored
    assert table.append({"x": [1, 2]}, group=np.repeat(stale[:1], 2)).tolist() == [-1, -1]
    assert table.append({"x": [1, 2]}, group=stale[1]).tolist() == [-1, -1]
    fresh = table.open(2)
    assert table.append({"x": [3, 4]}, group=np.repeat(fresh[:1], 2)).tolist() == [
        0,
        1,
    ]  # the first is done with
    with table.writer() as writer:
        for call in (table.seal, lambda group: writer.add({"x": 5}, group=group)):
            with pytest.raises(ConflictError, match="GroupId"):
                call(int(stale[1]))
    with pytest.raises(ConflictError, match="GroupId"):
        table.append({"x": [5, 6]}, group=np.repeat(stale[1:], 2))
    table.append({"x": [7, 8]}, group=fresh[1])
    assert table.append({"x": [5, 6]}, group=int(stale[1])).tolist() == [-1, -1]
    assert xs(table.scan()) == [3, 4, 7, 8]


def test_a_writer_of_plain_numbers_goes_on_after_a_restore(client, restored):
    table, _ = restored
    with table.writer() as writer:
        writer.add({"x": 1}, group=2)
        writer.flush()
        writer.extend({"x": [2, 3]}, groups=int(client.table("t").open(3)[2]))
    assert (xs(table.scan()), writer.refused) == ([2, 3], 1)


def test_stale_groups_on_shards_count_as_dropped(cluster, tmp_path):
    table = make(cluster, BY_GROUP, groups={"size": 1, "max_open": 1})
    cluster.checkpoint(tmp_path / "saved")
    stale = [table.open() for _ in cluster.shards]
    cluster.restore(tmp_path / "saved", replace=True)
    fresh = [table.open() for _ in cluster.shards]
    assert (table.append({"x": np.arange(6)}, group=stale + fresh) >= 0).tolist() == [False] * 3 + [True] * 3
    with pytest.warns(replayring.ShardWarning):
        assert table.append({"x": 9}, group=stale[0]).tolist() == [-1]


@pytest.mark.parametrize("by_writer", [False, True])
def test_whole_groups_wait_only_when_no_shard_has_room(cluster, by_writer):
    table = make(cluster, BY_GROUP, groups={"size": 2, "max_open": 3})
    with table.writer(timeout=0, batch_size=2) as writer:
        for x in range(9):
            if by_writer:
                writer.extend({"x": [x, x]}, version=0)
            else:
                table.append({"x": [x, x]}, version=0, timeout=0)
    assert [shard["groups"]["live"] for shard in table.info()["shards"]] == [3, 3, 3]
    with pytest.raises(NotReadyError):
        table.append({"x": [9, 9]}, version=0, timeout=0.01)


@in_loop
async def test_hundreds_of_coroutines_wait_to_open_and_each_gets_its_own_group(client, server):
    make(client, BY_GROUP, capacity=512, groups={"size": 1, "max_open": 20})
    async with aio.connect(server.url) as own:
        table = await own.table("t")

        async def generate(x):
            await table.append({"x": x}, group=await table.open())

        tasks, found = [asyncio.create_task(generate(x)) for x in range(300)], []
        await until(lambda: waiters(server) == 280)
        for _ in range(15):
            async with table.consume("c", 20) as batch:
                found += xs(batch)
        await asyncio.gather(*tasks)
        groups = (await table.info())["groups"]
    assert (sorted(found), groups["live"], groups["dropped"]) == (list(range(300)), 0, 0)


def test_groups_from_both_sides_of_a_restart_go_in_one_append(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    table = make(replayring.connect(server.url), BY_GROUP, groups={"size": 1})
    before = table.open()
    server.restart()
    assert table.append({"x": [1, 2]}, group=[before, table.open()]).tolist() == [0, 1]


def test_mistaken_ids_are_refused(client):
    table = make(client, BY_GROUP, groups={"size": 1})
    group = table.open()
    table.append({"x": 0}, group=group)
    for call in (table.remove, lambda: table.remove(group), lambda: table.remove([0], group=group)):
        with pytest.raises(InvalidError, match="group="):
            call()
    for wrong in (True, 0.5, [[0]]):
        with pytest.raises(InvalidError, match="group"):
            table.seal(wrong)
    assert table.size() == 1
