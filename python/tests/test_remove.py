"""Removing rows."""

import numpy as np
import pytest
from faulty_link import FaultyLink

import replayring
from replayring import _table, offline


def numbered(client, count=6):
    table = client.create_table("t", capacity=100, fields={"x": "int64"})
    return table, table.append({"x": np.arange(count)})


def test_removed_rows_are_gone_and_found_is_as_before_the_call(client):
    table, ids = numbered(client)
    assert table.remove([ids[1], ids[4], ids[4], 99]).found.tolist() == [True, True, True, False]
    assert table.remove(ids[:2]).found.tolist() == [True, False]
    assert table.size() == 3
    assert table.scan(newest=2)["x"].tolist() == [3, 5]
    assert set(table.sample(200)["x"].tolist()) == {2, 3, 5}


def test_ids_of_an_earlier_table_remove_nothing(client):
    table, old_ids = numbered(client)
    table.delete()
    table, _ = numbered(client)
    with pytest.raises(replayring.ConflictError):
        table.remove(old_ids)
    assert table.size() == 6


def test_a_graph_removes_the_rows_that_it_picks(client):
    table, _ = numbered(client)

    @client.graph("prune", inputs={"limit": "int64"})
    def prune(limit):
        rows = table.scan()
        return table.remove(rows.ids[rows["x"] > limit]).found

    assert prune(3).tolist() == [True, True]
    assert table.scan()["x"].tolist() == [0, 1, 2, 3]


def test_each_id_is_removed_from_its_own_shard(client, server, start_server):
    cluster = replayring.connect([server.url, start_server().url])
    table = cluster.create_table("t", capacity=100, fields={"x": "int64"})
    for index, shard in enumerate(cluster.shards):
        shard.table("t").append({"x": 10 * index + np.arange(3)})
    rows = table.scan()
    assert table.remove(rows.ids[[4, 0]]).found.tolist() == [True, True]
    assert table.scan()["x"].tolist() == [1, 2, 10, 12]
    assert table.scan(newest=1)["x"].tolist() == [2, 12]
    assert table.info()["holes"] == 1


def test_a_retry_after_a_lost_reply_still_finds_the_rows(client, server, remote):
    with FaultyLink(server) as link:
        table, ids = numbered(replayring.connect(link.url, transport=remote))
        link.faults.append("reply")
        assert table.remove(ids[:2]).found.tolist() == [True, True]
        assert table.size() == 4


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("verb", ["remove", "get", "update"])
def test_a_mask_is_not_taken_for_the_ids_0_and_1(client, server, start_server, shards, verb):
    table, _ = numbered(replayring.connect([server.url, *(start_server().url for _ in range(shards - 1))]))
    with pytest.raises(replayring.InvalidError, match="holds booleans"):
        getattr(table, verb)(table.scan()["x"] > 4)
    assert table.size() == 6


def test_an_import_does_not_count_holes_as_room(client, tmp_path):
    table, ids = numbered(client, 100)
    table.remove(ids[4:7])
    assert table.info()["holes"] == 3
    np.savez(path := tmp_path / "rows.npz", x=np.arange(3))
    with pytest.raises(replayring.ConflictError, match="has room for 0"):
        offline.import_file(client, "t", path)
    table.remove(ids[:4])
    assert "holes" not in table.info()
    assert offline.import_file(client, "t", path).size() == 96


def test_a_shard_that_lacks_the_route_is_not_taken_for_down(client, server, start_server, monkeypatch):
    table, ids = numbered(replayring.connect([server.url, start_server().url]))
    monkeypatch.setattr(_table, "REMOVE", _table.REMOVE._replace(name="from_a_later_release"))
    with pytest.raises(replayring.Error, match="too old"):
        table.remove(ids)
    assert table.size() == 6
