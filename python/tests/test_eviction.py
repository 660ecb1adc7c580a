"""Tables that evict other rows than the oldest. The odds are tested in Go."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import replayring


def best(client, capacity=3, **options):
    return client.create_table("best", capacity=capacity, fields={"x": "int64"}, evict="lowest", **options)


def test_a_uniform_table_that_evicts_the_lowest_takes_priorities_in_every_way(any_client):
    table = best(any_client, capacity=100)
    table.append({"x": [0, 1]}, priority=[5, 6])
    with table.writer() as writer:
        writer.add({"x": 2}, priority=7)
    rows = table.scan()
    assert dict(zip(rows["x"], rows.priorities, strict=True)) == {0: 5, 1: 6, 2: 7}

    with table.batches(200) as batches:
        batch = next(batches)
        assert_allclose(batch.probabilities, 1 / 3, rtol=1e-6)
        assert (batch.weights == 1).all()
        batch.update_priorities(batch["x"] + 10)
    rows = table.scan()
    assert rows.priorities.tolist() == (rows["x"] + 10).tolist()


def test_shards_that_evict_the_lowest_are_drawn_from_by_their_sizes(client, server, start_server):
    cluster = replayring.connect([server.url, start_server().url])
    table = best(cluster)
    cluster.shards[0].table("best").append({"x": [0, 1, 2, 3, 4]}, priority=[5, 1, 7, 0, 6])
    cluster.shards[1].table("best").append({"x": [5]}, priority=1000)
    batch = table.sample(400, normalize="table")
    assert set(batch["x"]) == {0, 2, 4, 5}
    assert_allclose(batch.probabilities, 1 / 4, rtol=1e-6)
    assert (batch.weights == 1).all()

    cluster.shards[1].table("best").delete()
    cluster.shards[1].create_table("best", capacity=3, fields={"x": "int64"})
    with pytest.raises(replayring.ConflictError, match="evict"):
        cluster.table("best")


def test_a_traced_graph_reads_the_priorities_of_a_table_that_evicts_the_lowest(client):
    table = best(client)
    table.append({"x": [0, 1, 2, 3]}, priority=[5, 1, 7, 6])

    @client.graph("ranks", inputs={})
    def ranks():
        return {"ranks": table.scan()["_priority"]}

    assert ranks()["ranks"].tolist() == [5, 7, 6]


@pytest.mark.parametrize("evict", ["random", "reservoir"])
def test_a_seed_gives_the_same_batch_after_a_kill(start_server, tmp_path, evict):
    server = start_server("--data-dir", str(tmp_path), "--fsync", "always")
    client = replayring.connect(server.url)
    table = client.create_table("t", capacity=50, fields={"x": "int64"}, sampler="prioritized", evict=evict)
    table.append({"x": np.arange(2000)}, priority=np.arange(2000) % 7)
    before = table.sample(100, seed=1)
    assert before["x"].tolist() == before.ids.tolist()
    assert np.ptp(table.scan().ids) > 50
    server.restart()
    assert table.sample(100, seed=1)["x"].tolist() == before["x"].tolist()
