"""Batches and iterators that are running when an alter changes their consumer."""

import time

import numpy as np
import pytest
from consuming import FRAGILE, LEASED, eventually, figures, make, make_ragged, token_rows, xs
from test_consumer_batches import drain, prefetched

import replayring
from replayring import InvalidError, LeaseWarning

pytestmark = pytest.mark.filterwarnings("error::replayring.LeaseWarning")


def test_an_iterator_follows_a_lease_that_goes_and_comes_back(any_client):
    table, other = make(any_client, FRAGILE, 10), any_client.table("t")
    batches = table.consumer("c").batches(2, prefetch=1, timeout=0)
    assert xs(next(batches)) == [0, 1]
    prefetched(batches)
    other.alter(consumers={"c": {}})
    with pytest.warns(LeaseWarning, match="missed 2 rows"):
        assert xs(next(batches)) == [0, 1]
    assert (xs(next(batches)), batches.prefetch, figures(table)) == ([2, 3], 0, (6, 0, 4, 0))
    other.alter(consumers={"c": FRAGILE})
    assert (drain(batches), batches.prefetch) == ([[4, 5], [6, 7], [8, 9]], 1)
    assert figures(table) == (0, 0, 10, 0)


def test_an_iterator_says_that_its_consumer_has_gone_and_goes_on_when_it_is_back(client):
    batches = make(client, LEASED, 2).consumer("c").batches(2, timeout=0)
    next(batches)
    client.table("t").alter(consumers={"d": {}})
    with pytest.warns(LeaseWarning), pytest.raises(InvalidError, match="consumer"):
        next(batches)
    client.table("t").alter(consumers={"c": {}})
    assert drain(batches) == [[0, 1]]


def test_an_iterator_cuts_no_group_once_that_is_its_unit(client):
    table = make(client, LEASED, groups={"size": 2})
    table.append({"x": np.arange(12)}, version=0)
    batches = table.consumer("c").batches(3, prefetch=0, timeout=0)
    next(batches)
    client.table("t").alter(consumers={"c": {**LEASED, "by": "group"}})
    with pytest.warns(LeaseWarning):
        assert drain(batches) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_finished_rows_that_no_call_has_got_outlast_a_new_lease(client):
    table = make_ragged(client, {})
    table.append(token_rows(range(3)))
    table.consume("c", 1)._give_back()
    table.alter(consumers={"c": FRAGILE})
    table.consume("c", 2)._give_back()
    eventually(lambda: figures(table) == (2, 0, 1, 0))
    with table.consume("c", 3) as batch:
        assert xs(batch) == [0, 1, 2]
    assert figures(table) == (0, 0, 3, 0)


@pytest.mark.parametrize("altered", [0, 1])
def test_a_batch_joins_shards_of_which_only_one_has_the_lease_yet(client, server, start_server, altered):
    both = replayring.connect([server.url, start_server().url])
    table = make(both, FRAGILE)
    for x, shard in enumerate(both.shards):
        shard.table("t").append({"x": x})
    both.shards[altered].table("t").alter(consumers={"c": {}})
    with table.consume("c", 2) as batch:
        assert xs(batch) == [0, 1]
    assert figures(table) == (0, 0, 2, 0)


def test_held_batches_learn_of_a_shorter_lease(client):
    table = make(client, LEASED, 2)
    held = [table.consume("c", 1) for _ in "ab"]
    client.table("t").alter(consumers={"c": {"lease": "300ms", "attempts": 10**6}})
    for leases in (batch._holding.leases for batch in held):
        eventually(lambda: leases._terms.seconds == 0.3)  # noqa: B023
        assert leases.due() <= time.monotonic() + 0.1
    assert all(batch.ack().all() for batch in held)
