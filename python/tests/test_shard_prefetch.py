"""Samples and prefetched batches from shards that change meanwhile, and what they cost in requests."""

import warnings
from itertools import islice

import numpy as np
import pytest
from faulty_link import FaultyLink
from numpy.testing import assert_allclose
from test_shards import PRIORITIES, ROWS, SIZES, fits, unequal

import replayring
from replayring._shards import draw

ADDED = 20


def changes(client, prioritized):
    """Changes one shard after another for ever, each in one call. Yields each row's chance after that."""
    small, large = client.shards[0].table("t"), client.shards[2].table("t")
    priorities = np.append(PRIORITIES if prioritized else np.ones(ROWS), np.zeros(ADDED))
    large_ids, in_large = large.scan().ids, slice(ROWS - SIZES[2], ROWS)

    def chances():
        return np.sqrt(priorities) / np.sqrt(priorities).sum()

    def scale(factor):
        if prioritized:
            priorities[in_large] *= factor
            large.update(large_ids, priority=priorities[in_large])
            yield chances()

    while True:
        priorities[ROWS:] = 16 if prioritized else 1
        added = small.append(
            {"x": ROWS + np.arange(ADDED)}, priority=priorities[ROWS:] if prioritized else None
        )
        yield chances()
        yield from scale(64)
        priorities[ROWS:] = 0
        small.remove(added)
        yield chances()
        yield from scale(1 / 64)


def pools_fit(client, prioritized, prefetch):
    """Checks each batch's probabilities, weights and age. Reports whether the rows have those chances."""
    table, pools = unequal(client, prioritized), {}
    with table.batches(200, prefetch=prefetch, beta=0.7, normalize="none", seed=0) as batches:
        for new in islice(changes(client, prioritized), 12):
            for step, batch in enumerate(islice(batches, 2 * prefetch + 2)):
                is_new = np.allclose(batch.probabilities, new[batch["x"]], rtol=1e-5, atol=0)
                assert is_new or step < prefetch, "it is staler than the prefetch"
                if is_new:
                    true = new
                assert_allclose(batch.probabilities, true[batch["x"]], rtol=1e-5)
                weights = (true[batch["x"]] * np.count_nonzero(true)) ** -0.7
                assert_allclose(batch.weights, weights, rtol=1e-5)
                pools.setdefault(true.tobytes(), []).append(batch["x"])
    return all(fits(np.concatenate(xs), np.frombuffer(true)) for true, xs in pools.items())


@pytest.mark.parametrize(("prioritized", "prefetch"), [(False, 3), (True, 1), (True, 3), (True, 16)])
def test_shards_that_change_during_prefetch_pass_the_distribution_test(cluster, prioritized, prefetch):
    assert pools_fit(cluster, prioritized, prefetch)


def test_a_stale_guess_left_uncorrected_fails_that_test(cluster, monkeypatch):
    def keep_all(self, replies, totals):
        return [draw.Part(i, reply.epoch, totals[i], reply.result) for i, reply in replies.items()], {}

    monkeypatch.setattr(draw.Draw, "_correct", keep_all)
    assert not pools_fit(cluster, True, 3)


def test_a_single_sample_sees_the_change_before_it(cluster):
    table = unequal(cluster, prioritized=True)
    table.sample(1)
    for true in islice(changes(cluster, True), 4):
        batch = table.sample(20_000)
        assert_allclose(batch.probabilities, true[batch["x"]], rtol=1e-5)
        assert np.abs(np.bincount(batch["x"], minlength=len(true)) / 20_000 - true).max() < 0.03  # 9 sigmas


def test_a_shard_that_was_emptied_or_filled_since_the_last_sample(cluster):
    table = unequal(cluster)
    table.sample(1)
    table.clear()
    with pytest.raises(replayring.NotReadyError, match="0 rows ready"):
        table.sample(50, timeout=0)
    for index in (1, 2):
        cluster.shards[index].table("t").append({"x": index})
        cluster.shards[index - 1].table("t").clear()
        batch = table.sample(50, timeout=0)
        assert (set(batch["x"]), set(batch.probabilities)) == ({index}, {1})


@pytest.mark.parametrize("transport", ["tcp", "http"])
def test_one_request_draws_for_several_batches_and_carries_their_priorities(servers, transport):
    with FaultyLink(servers[0]) as link:
        client = replayring.connect([link.url, *(server.url for server in servers[1:])], transport=transport)
        table = unequal(client)
        table.sample(100)
        link.requests.clear()
        table.sample(100)
        assert len(link.requests) == 1

        table.delete()
        table = unequal(client, prioritized=True)
        with table.batches(100, prefetch=8) as batches:
            for step, batch in enumerate(islice(batches, 80)):
                batch.update_priorities(PRIORITIES[batch["x"]])  # as they are, so that each guess is right
                if step == 19:
                    link.requests.clear()
            assert 9 <= len(link.requests) <= 11
            assert all("/sample?" in line and "&seq=" in line for line in link.requests)


def test_a_blocks_priorities_are_set_in_order_and_its_betas_kept(cluster):
    table, want = unequal(cluster, prioritized=True), {}
    with table.batches(16, prefetch=8, beta=0) as batches:
        for step, batch in enumerate(islice(batches, 40)):
            batches.beta = (step + 1) / 100
            ratios = batch.probabilities / batch.probabilities.min()
            assert_allclose(batch.weights, ratios ** -(max(0, step - 8) / 100), rtol=1e-5)
            batch.update_priorities(step + 1)
            want.update(dict.fromkeys(batch.ids.tolist(), step + 1))
    assert table.get(list(want)).priorities.tolist() == list(want.values())


def test_a_seed_gives_the_same_batches_whatever_else_was_sampled(cluster):
    table = unequal(cluster, prioritized=True)

    def run():
        with table.batches(8, seed=1, prefetch=5) as batches:
            return [batch.ids.tolist() for batch in islice(batches, 20)]

    first = run()
    table._target._shards.masses = {0: 1.0}  # as a sample with other parameters might leave them
    assert run() == first


def test_blocks_shrink_to_what_a_reply_may_hold(start_server):
    client = replayring.connect([start_server("--max-body", "64KiB").url for _ in range(2)])
    table = unequal(client)
    with table.batches(1000, prefetch=16) as batches:
        list(islice(batches, 20))
        pipeline = batches._stream.pipeline
        assert all(len(batch.ids) == 1000 for batch in islice(batches, 40))
        assert batches._stream.pipeline is pipeline


def test_a_shard_that_dies_during_prefetch_is_left_out(cluster, servers):
    table = unequal(cluster)
    with table.batches(64, prefetch=4) as batches, warnings.catch_warnings():
        warnings.simplefilter("ignore", replayring.ShardWarning)
        next(batches)
        servers[2].kill()
        for batch in islice(batches, 4, 12):
            assert set(batch.ids >> 48) <= {0, 1}
            assert_allclose(batch.probabilities, 1 / 13, rtol=1e-6)


@pytest.mark.parametrize("steps", range(8, 12))
def test_priorities_that_are_sent_again_are_not_joined_to_new_ones(cluster, steps):
    table = unequal(cluster, prioritized=True)
    with table.batches(1, prefetch=4, seed=0) as batches:
        old = next(batches)
        new = next(
            batch for batch in batches if batch.ids[0] != old.ids[0] and batch.ids >> 48 == old.ids >> 48
        )
        for step in range(steps):
            old.update_priorities(step + 1)
            next(batches)
        applied = table.update(old.ids, priority=99)["_priority"][0]
        batches._stream.pipeline.interrupt()  # as a lost connection would
        for _ in range(8):
            new.update_priorities(7)
            next(batches)
    assert table.get([*old.ids, *new.ids]).priorities.tolist() == [99 if applied == steps else steps, 7]
