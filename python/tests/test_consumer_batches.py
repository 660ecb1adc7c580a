"""The iterator of a consumer's batches."""

import itertools
import threading
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from consuming import FRAGILE, LEASED, eventually, figures, make, xs

import replayring
from replayring import LeaseWarning, NotReadyError

pytestmark = pytest.mark.filterwarnings("error::replayring.LeaseWarning")


def drain(batches):
    found = []
    with suppress(NotReadyError):
        for batch in batches:
            found.append(xs(batch))
    return found


def prefetched(batches):
    batches._stream._await_prefetch(None)


def test_each_batch_is_acked_at_the_next_and_closing_costs_nothing(client):
    table = make(client, FRAGILE, 10)
    batches = table.consumer("c").batches(2, prefetch=2)
    assert [xs(next(batches)), xs(last := next(batches))] == [[0, 1], [2, 3]]
    eventually(lambda: figures(table) == (2, 6, 2, 0))
    batches.close()
    assert figures(table) == (8, 0, 2, 0)
    assert list(batches) == []
    with pytest.warns(LeaseWarning):
        assert not last.ack().any()


def test_without_a_lease_nothing_is_taken_ahead(client):
    table = make(client, {}, 6)
    with table.consumer("c").batches(2) as batches:
        assert (xs(next(batches)), batches.prefetch) == ([0, 1], 0)
    assert figures(table) == (4, 0, 2, 0)


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_block", [False, True])
def test_the_batch_that_a_loop_ends_on_is_not_acked(client, in_block, error):
    def loop(make_batches):
        for batch in make_batches():
            if xs(batch) == [1]:
                if error:
                    raise error
                break

    table = make(client, FRAGILE, 4)
    with suppress(error or ()):
        if in_block:
            with table.consumer("c").batches(1) as batches:
                loop(lambda: batches)
        else:
            loop(lambda: table.consumer("c").batches(1))
    assert figures(table) == ((2, 0, 1, 1) if in_block and error is ValueError else (3, 0, 1, 0))


def test_a_later_loop_does_not_ack_the_batch_whose_body_raised(client):
    batches = make(client, FRAGILE, 3).consumer("c").batches(1, timeout=0)
    with suppress(ValueError):
        for _ in batches:
            raise ValueError
    assert sorted(drain(batches)) == [[0], [1], [2]]


def test_it_goes_on_after_a_timeout_and_never_prefetches_a_short_batch(client):
    table = make(client, FRAGILE, 3)
    batches = table.consumer("c").batches(2, prefetch=1, at_least=1, timeout=0)
    assert xs(next(batches)) == [0, 1]
    prefetched(batches)
    table.append({"x": 3})
    assert drain(batches) == [[2, 3]]
    table.append({"x": 4})
    assert drain(batches) == [[4]]
    assert figures(table) == (0, 0, 5, 0)


@pytest.mark.parametrize("transport", ["shared", "tcp", "http"])
def test_a_prefetch_does_not_hold_up_the_ack_that_the_next_rows_wait_for(client, server, transport):
    """Each pass waits for the last one's ack, and each append for the last pass."""
    make(client, {**FRAGILE, "passes": 2, "by": "group"}, capacity=2, groups={"size": 2, "max_open": 1})
    table = replayring.connect(server.url, transport=transport).table("t")
    writer = threading.Thread(target=lambda: [table.append({"x": [x, x]}, version=0) for x in range(3)])
    writer.start()
    with table.consumer("c").batches(1, prefetch=3) as batches:
        assert [xs(batch)[0] for batch in itertools.islice(batches, 6)] == [0, 0, 1, 1, 2, 2]
    writer.join()


def test_a_prefetched_group_that_has_expired_is_not_yielded(client):
    table = make(client, {**FRAGILE, "by": "group"}, groups={"size": 1})
    for x, version in enumerate([1, 1, 0, 1, 1]):
        table.append({"x": [x]}, version=version)
    batches = table.consumer("c").batches(2, prefetch=1, timeout=0)
    assert xs(next(batches)) == [0, 1]
    eventually(lambda: figures(table)[1] == 4)
    table.expire(1)
    assert drain(batches) == [[3, 4]]


def test_a_seed_gives_the_same_epochs_and_each_has_every_row(client):
    def epochs(seed):
        table = make(client, {**LEASED, "passes": 3, "order": "random"}, 8)
        found = np.reshape(drain(table.consumer("c").batches(2, seed=seed, timeout=0)), (3, 8)).tolist()
        table.delete()
        return found

    first = epochs(1)
    assert first == epochs(1) != epochs(2)
    assert first[0] != first[1]
    assert Counter(np.ravel(first).tolist()) == dict.fromkeys(range(8), 3)


@pytest.mark.parametrize("consumer", [{}, FRAGILE], ids=["no lease", "lease"])
def test_closing_from_another_thread_ends_a_wait(any_client, consumer):
    table, got = make(any_client, consumer), []
    batches = table.consumer("c").batches(1)
    thread = threading.Thread(target=lambda: got.extend(batches))
    thread.start()
    eventually(lambda: batches._stream._cancel.channels)
    batches.close()
    thread.join()
    table.append({"x": 7})
    with table.consume("c", 1) as batch:
        assert (got, xs(batch)) == ([], [7])


def test_by_default_no_rank_holds_the_rows_that_another_waits_for(client):
    consumer = make(client, LEASED, 4).consumer("c")
    with consumer.batches(2) as first, consumer.batches(2, timeout=0) as second:
        assert xs(next(first)) == [0, 1]
        prefetched(first)
        assert xs(next(second)) == [2, 3]


def test_a_scorer_that_skips_a_batch_does_not_leave_its_rows_unscored_for_good(client):
    table = make(client, {**FRAGILE, "needs": []}, 4, fields={"reward": {"dtype": "int8", "late": True}})
    batches = table.consumer("c").batches(2, timeout=0)
    next(batches).ack({"reward": [1, 1]})
    next(batches)
    with pytest.warns(LeaseWarning, match="released as failed"), pytest.raises(NotReadyError):
        next(batches)
    assert xs(table.scan()) == [0, 1]
