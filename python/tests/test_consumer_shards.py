"""A consumer whose table is on several servers."""

import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from consuming import FRAGILE, LEASED, eventually, figures, make, make_ragged, token_rows, xs
from faulty_link import FaultyLink

import replayring
from replayring import LeaseWarning, NotReadyError, PartlyAppliedError, ShardWarning

pytestmark = [
    pytest.mark.filterwarnings("error::replayring.LeaseWarning"),
    pytest.mark.filterwarnings("ignore::replayring.ShardWarning"),
]
both_kinds = pytest.mark.parametrize("consumer", [{}, FRAGILE], ids=["no lease", "lease"])


@pytest.fixture
def durable(start_server, tmp_path):
    return start_server("--data-dir", tmp_path)


def stock(cluster, *rows, **options):
    """Appends to each shard its own rows."""
    for shard, own in zip(cluster.shards, rows, strict=True):
        if own:
            shard.table("t").append(token_rows(own), **options)


def take(table, n, **options):
    with table.consume("c", n, timeout=0, **options) as batch:
        return xs(batch)


@both_kinds
def test_the_shards_take_turns_and_an_empty_one_is_passed_over(cluster, consumer):
    table = make_ragged(cluster, consumer)
    stock(cluster, range(8), [], range(20, 28))
    assert Counter(take(table, 2)[0] // 10 for _ in range(6)) == {0: 2, 2: 4}
    assert [len(take(table, 2)) for _ in range(2)] == [2, 2]


@both_kinds
def test_shards_that_each_have_too_few_make_a_batch_together(cluster, consumer):
    table = make_ragged(cluster, consumer)
    stock(cluster, [0, 1], [10, 11], [20, 21])
    with pytest.raises(NotReadyError, match="even together"):
        take(table, 7)
    assert figures(table) == (6, 0, 0, 0)
    first = take(table, 5)
    assert len(first) == 5
    stock(cluster, [2], [12], [22])
    assert sorted(first + take(table, 9, at_least=1)) == [0, 1, 2, 10, 11, 12, 20, 21, 22]
    assert figures(table) == (0, 0, 9, 0)


@both_kinds
def test_a_budget_is_for_the_whole_batch_and_counts_whole_groups(cluster, consumer):
    table = make_ragged(cluster, {**consumer, "by": "group"}, groups={"size": 2})
    stock(cluster, [0, 1], [10, 11], [20, 21], version=0)
    first = take(table, 3, budget={"tokens": 17})
    assert len(first) == 4
    assert sorted(first + take(table, 1)) == [0, 1, 10, 11, 20, 21]
    assert figures(table) == (0, 0, 3, 0)


def test_leased_rows_that_pass_a_budget_only_together_go_short_of_at_least(cluster):
    table = make_ragged(cluster, FRAGILE)
    stock(cluster, [0], [10], [])
    with pytest.raises(NotReadyError):
        take(table, 9, budget={"tokens": 8})
    assert figures(table) == (2, 0, 0, 0)
    stock(cluster, [], [11], [])
    assert len(take(table, 9, budget={"tokens": 8})) == 2
    assert figures(table) == (1, 0, 2, 0)


def test_a_bad_ack_changes_no_shard(cluster):
    table = make_ragged(cluster, FRAGILE)
    stock(cluster, [0], [10], [20])
    batch = table.consume("c", 3)
    with pytest.raises(replayring.InvalidError, match=r"0\.5"):
        batch.ack({"x": [1, 2, 0.5]})
    assert figures(table) == (0, 3, 0, 0)
    assert batch.release().all()


def test_processes_that_race_for_parts_finish_each_row_once(cluster, servers):
    table, got = make_ragged(cluster, FRAGILE), []
    stock(cluster, range(13), range(20, 31), range(40, 52))

    def work():
        own = replayring.connect([server.url for server in servers]).table("t")
        while len(got) < 36:
            with suppress(NotReadyError):
                got.extend(take(own, 9))

    workers = [threading.Thread(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (len(set(got)), figures(table)) == (36, (0, 0, 36, 0))


@both_kinds
def test_rows_whose_reply_a_shard_loses_hold_up_no_others_and_come_later(client, server, durable, consumer):
    with FaultyLink(durable) as link:
        cluster = replayring.connect([server.url, link.url], transport="tcp")
        table = make_ragged(cluster, consumer)
        stock(cluster, [0], [10])
        link.faults.append("reply")
        with table.consume("c", 2, at_least=1) as first, table.consume("c", 1, timeout=60) as second:
            assert (xs(first), xs(second), link.lost) == ([0], [10], 1)


def test_an_ack_and_a_groups_rows_wait_for_their_shard(client, server, durable):
    cluster = replayring.connect([server.url, durable.url])
    table = make_ragged(cluster, FRAGILE, groups={"size": 2, "max_open": 2})
    groups = sorted(table.open(2) + table.open(2))
    table.append(token_rows(range(4)), group=groups)
    batch = table.consume("c", 4)
    durable.kill()
    with pytest.warns(ShardWarning):
        assert figures(table) == (0, 2, 0, 0)
    found = []
    acker = threading.Thread(target=lambda: found.extend(batch.ack()))
    acker.start()
    threading.Thread(target=durable.start).start()
    assert (table.append(token_rows(range(4, 8)), group=groups) >= 0).all()
    acker.join()
    assert (found, figures(table)) == ([True] * 4, (4, 0, 4, 0))


def test_a_shard_that_stays_down_loses_no_row_and_misses_no_expire(client, server, durable):
    cluster = replayring.connect([server.url, durable.url], retry=0)
    table = make_ragged(cluster, FRAGILE, groups={"size": 1})
    stock(cluster, [0, 1], [10, 11], version=1)
    stock(cluster, [], [12], version=0)
    ended = table.consume("c", 5)
    rows = np.isin(ended["x"], [0, 10])
    ended.release(rows=ended["x"] == 12)
    durable.kill()
    with pytest.raises(PartlyAppliedError, match="down"):
        ended.ack(rows=rows)
    with pytest.warns(LeaseWarning, match="may come again"):
        ended.__exit__(None)
    with pytest.warns(ShardWarning, match="its groups expire when"):
        table.expire(1)
    stock(cluster, [2], [], version=1)
    assert take(table, 1) == [2]
    durable.start()
    eventually(lambda: None not in table.info()["shards"])
    assert table.info()["dropped"]["stale"] == 1
    eventually(lambda: figures(table) == (2, 0, 3, 0))
    assert sorted(take(table, 2)) == [10, 11]


def test_a_shard_that_has_lost_its_groups_refuses_their_rows(cluster, servers):
    table = make(cluster, LEASED, groups={"size": 1, "max_open": 1})
    groups = sorted(table.open() for _ in servers)
    servers[1].restart()
    with pytest.warns(ShardWarning):
        assert (table.append({"x": [0, 1, 2]}, group=groups) >= 0).tolist() == [True, False, True]


def test_shards_whose_consumers_differ_are_refused(cluster):
    for shard, passes in zip(cluster.shards, [1, 1, 2], strict=True):
        make(shard, {"passes": passes})
    with pytest.raises(replayring.ConflictError, match="consumers"):
        cluster.table("t")


def test_a_shard_that_is_made_again_gets_the_altered_consumers_and_axes(cluster, servers):
    table = make_ragged(cluster, LEASED, groups={"size": 1})
    stock(cluster, [0], [10], [20], version=0)
    table.alter(consumers={"c": {**LEASED, "passes": 2}}, ragged={"tokens": {"capacity": 500}})
    held = table.consume("c", 3)
    servers[1].restart()
    with pytest.warns(LeaseWarning, match="missed 1 rows"):
        assert (held.ack() == (held["x"] != 10)).all()
    info = table.info()
    assert [shard["consumers"]["c"]["passes"] for shard in info["shards"]] == [2, 2, 2]
    assert info["ragged"]["tokens"] == {"capacity": 1500, "max": 500, "used": 6}
