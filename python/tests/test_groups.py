"""Groups, on one server and on shards."""

import pickle

import numpy as np
import pytest
from consuming import LEASED, make, xs

import replayring
from replayring import AbortedError, ConflictError, GroupId, InvalidError, NotReadyError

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
    for user, group in [
        (table, pickle.loads(pickle.dumps(stale))),
        (table, [stale, fresh]),
        (old, int(stale)),
    ]:
        with pytest.raises(ConflictError):
            user.append({"x": [1, 2]}, group=group)
    with pytest.raises(ConflictError):
        bystander.append({"x": 1}, group=int(fresh))
    assert bystander.append({"x": 1}, group=int(fresh)).tolist() == [0]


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
