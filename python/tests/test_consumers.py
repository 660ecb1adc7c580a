"""A consumer's batches: their values, and what becomes of their leases."""

import asyncio
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from consuming import FRAGILE, LEASED, eventually, figures, make, make_ragged, token_rows, xs
from faulty_link import FaultyLink
from loops import in_loop, waiters

import replayring
from replayring import InvalidError, LeaseWarning, NotReadyError, aio
from replayring._consumers.terms import lease_seconds

pytestmark = pytest.mark.filterwarnings("error::replayring.LeaseWarning")

SCORER = {**FRAGILE, "needs": []}
REWARD = {"reward": {"dtype": "float32", "late": True}}


def test_a_scorer_writes_ragged_values_and_priorities_with_its_ack(any_client):
    fields = {
        "ids": {"dtype": "int32", "ragged": "tokens"},
        "ref": {"dtype": "float32", "ragged": "tokens", "late": True},
        "text": "string",
    }
    ragged = {"tokens": {"capacity": 1000}}
    table = make(any_client, SCORER, fields=fields, ragged=ragged, sampler="prioritized")
    for x in range(6):
        table.append(token_rows([x], length=x + 1))
    with table.consume("c", 6) as batch:
        assert sorted(xs(batch)) == list(range(6))
        assert batch.ack({"ref": [ids / 2 for ids in batch["ids"]]}, batch["x"] + 1).all()
    rows = table.scan()
    assert [ref.tolist() for ref in rows["ref"]] == [[x / 2] * (x + 1) for x in xs(rows)]
    assert (rows.priorities == rows["x"] + 1).all()
    assert figures(table) == (0, 0, 6, 0)


@pytest.mark.parametrize(
    ("error", "after"),
    [
        (None, (0, 0, 3, 0)),
        (ValueError, (0, 0, 1, 2)),
        *[(kind, (2, 0, 1, 0)) for kind in (KeyboardInterrupt, SystemExit, asyncio.CancelledError)],
    ],
)
def test_how_a_block_ends_decides_the_rows_that_were_not_acked(client, error, after):
    table = make(client, FRAGILE, 3)
    with suppress(error or ()), table.consume("c", 3) as batch:
        assert batch.ack(rows=[1]).tolist() == [True]
        if error:
            raise error
    assert figures(table) == after


def test_rows_are_picked_by_a_slice_a_mask_or_indexes(client):
    table = make(client, SCORER, 6, fields=REWARD)
    batch = table.consume("c", 6)
    for wrong in ([6], [0, 0], [True], 1, [0.5]):
        with pytest.raises(InvalidError, match="rows"):
            batch.release(rows=wrong)
    assert batch.ack({"reward": [5, 1]}, rows=[-1, 1]).all()
    assert batch.ack({"reward": [2]}, rows=batch["x"] == 2).all()
    assert batch.ack({"reward": []}, rows=[]).shape == (0,)
    assert batch.release(rows=slice(3, 5)).all()
    assert batch.release(failed=True).tolist() == [True] + [False] * 5
    assert table.scan()["reward"].tolist() == [1, 2, 0, 0, 5]
    assert figures(table) == (2, 0, 3, 1)


@pytest.mark.parametrize("values", [{"rewrad": [1, 2]}, {"reward": [1]}, {"reward": None}, {"_id": [0, 1]}])
def test_a_refused_ack_is_not_followed_by_one_that_leaves_the_field_unset(client, values):
    table = make(client, {**SCORER, "attempts": 2}, 2, fields=REWARD)
    with pytest.warns(LeaseWarning, match="2 rows .* released as failed"), table.consume("c", 2) as batch:  # noqa: SIM117
        with pytest.raises(InvalidError, match=next(iter(values))):
            batch.ack(values)
    assert figures(table) == (2, 0, 0, 0)


def test_rows_that_a_scorer_skips_are_not_finished_without_their_reward(client):
    table = make(client, {**SCORER, "attempts": 2}, 2, fields=REWARD)
    table.append({"x": 2, "reward": 9})
    with pytest.warns(LeaseWarning, match="1 rows .* from id 1"), table.consume("c", 3) as batch:
        batch.ack({"reward": [7]}, rows=[0])
    assert xs(table.consume("c", 3, at_least=1)) == [1]


@pytest.mark.parametrize("end", ["ack", "renew", "release", "__exit__"])
def test_a_lost_lease_is_never_silent(client, end):
    table = make(client, LEASED, 3)
    batch = table.consume("c", 3)
    table.remove([1])
    with pytest.warns(LeaseWarning, match="missed 1 rows of consumer 'c', from id 1") as caught:
        found = batch.__exit__(None) if end == "__exit__" else getattr(batch, end)()
    assert found is None or found.tolist() == [True, False, True]
    assert caught[0].filename == __file__


def test_values_for_rows_that_were_acked_already_are_reported(client):
    batch = make(client, SCORER, 1, fields=REWARD).consume("c", 1)
    assert [batch.ack().item(), batch.ack().item()] == [True, False]
    with pytest.warns(LeaseWarning, match="wrote nothing"):
        assert not batch.ack({"reward": [1]}).any()


def test_values_that_come_after_an_automatic_ack_do_not_pass_for_written(client):
    table = make(client, SCORER, 3, fields=REWARD)
    with table.consume("c", 1) as ended:
        pass
    with table.consumer("c").batches(1) as batches:
        passed, _ = next(batches), next(batches)
    for batch in ended, passed:
        with pytest.warns(LeaseWarning, match="wrote nothing"):
            assert batch.ack({"reward": [1]}).tolist() == [False]
    assert not table.scan().has["reward"].any()


@pytest.mark.parametrize("in_loop_body", [False, True])
@in_loop
async def test_an_ack_that_is_cancelled_before_it_starts_leaves_its_rows_unfinished(
    client, server, in_loop_body
):
    watcher = make(client, {**SCORER, "attempts": 2}, 2, fields=REWARD)
    async with aio.connect(server.url) as own:
        batches = (await own.table("t")).consumer("c").batches(2, prefetch=0)
        batch = await anext(batches)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(batch.ack({"reward": [1, 1]}), 0)
        with pytest.warns(LeaseWarning, match="released as failed"):
            await (anext(batches) if in_loop_body else batch.__aexit__(None))
    assert figures(watcher) == (2, 0, 0, 0)


def test_closing_the_client_releases_what_it_holds_and_ends_its_waits(any_client, server):
    table = make(any_client, FRAGILE, groups={"size": 1, "max_open": 2})
    groups = [table.open() for _ in any_client.shards * 2]
    table.append({"x": 0}, group=groups[0])
    batch, batches = table.consume("c", 1), table.consumer("c").batches(2)
    keeper = replayring._consumers.keeper.keeper_of(table._target)
    any_client.shards[0].close()
    assert figures(table) == (0, 1, 0, 0)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(table.consume, "c", 2), pool.submit(table.open), pool.submit(next, batches)]
        eventually(lambda: len(keeper.waits) == 3 and waiters(server) >= 1)
        any_client.close()
        assert {str(call.exception()) for call in calls} == {"the client was closed during the call"}
    assert figures(table) == (1, 0, 0, 0)
    with pytest.warns(LeaseWarning, match="closing the client"), batch:
        pass
    assert table.consume("c", 1).ack().all()
    eventually(lambda: not keeper._chores)
    any_client.close()
    eventually(lambda: not keeper._thread.is_alive())


def test_leases_from_a_table_that_was_made_again_are_lost(client):
    batch = make(client, LEASED, 1).consume("c", 1)
    client.table("t").delete()
    table = make(client, LEASED, 1)
    with pytest.warns(LeaseWarning):
        assert not batch.ack().any()
    assert figures(table) == (1, 0, 0, 0)


def test_one_thread_renews_every_batch_until_it_ends(client, server):
    def renewals():
        return sum("/renew" in request for request in link.requests)

    def keepers():
        return {thread for thread in threading.enumerate() if thread.name == "replayring-leases"}

    watcher, others = make(client, {"lease": "60ms", "attempts": 10**6, "order": "newest"}), keepers()
    with FaultyLink(server) as link:
        table, batches = replayring.connect(link.url, transport="http").table("t"), []
        for x in range(4):
            table.append({"x": x})
            batches.append(table.consume("c", 1))
        eventually(lambda: renewals() > 12)
        assert len(keepers() - others) == 1
        assert all(batch.ack().all() for batch in batches)
        assert not replayring._consumers.keeper.keeper_of(table._target)._chores
    assert figures(watcher) == (0, 0, 4, 0)


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("20m", 1200), ("1m30.5s", 90.5), ("1.5ms", 0.0015)]
)
def test_a_lease_is_read_as_the_server_writes_it(client, text, seconds):
    assert lease_seconds(make(client, {"lease": text}).consumer("c").info()["lease"]) == seconds


def test_a_dropped_batch_is_released_at_no_cost(client):
    table = make(client, FRAGILE, 2)
    table.consume("c", 2)
    assert xs(table.consume("c", 2)) == [0, 1]


def test_detached_leases_can_be_acked_from_a_pickled_batch(client):
    table = make(client, SCORER, 2, fields=REWARD)
    with table.consume("c", 2) as batch:
        batch.detach()
    other, copy = pickle.loads(pickle.dumps((table, batch)))
    assert other.renew("c", copy.ids, copy.leases).found.all()
    assert other.release("c", copy.ids[:1], copy.leases[:1], failed=True).found.all()
    assert other.ack("c", copy.ids, copy.leases, {"reward": [1, 2]}).found.tolist() == [False, True]
    assert table.scan()["reward"].tolist() == [2]


def test_a_batch_without_a_lease_has_nothing_to_ack(client):
    table = make(client, {}, 2)
    with table.consume("c", 2) as batch, pytest.raises(InvalidError, match="no lease"):
        batch.ack()
    assert not batch.is_leased
    with pytest.raises(InvalidError, match="could be lost"):
        table.consumer("c").batches(1, prefetch=1)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({"consumer": "d"}, "no consumer 'd', only c"),
        ({"n": 1.5}, "n is 1.5"),
        ({"at_least": 3}, "at_least is 3"),
        ({"budget": 5}, "one axis"),
        ({"budget": {"tokens": 0}}, "budget is 0"),
        ({"budget": {"words": 5}}, "words"),
        ({"fields": "y"}, "y"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_arguments_take_nothing(client, arguments, why):
    table = make(client, {}, 2)
    with pytest.raises(InvalidError, match=why):
        table.consume(**{"consumer": "c", "n": 2, **arguments})
    assert figures(table) == (2, 0, 0, 0)


def test_a_budget_counts_an_axis_whose_fields_are_left_out(client):
    table = make_ragged(client, {})
    table.append(token_rows(range(5)))
    assert xs(table.consume("c", 5, budget={"tokens": 7}, fields="x")) == [0, 1]
    with pytest.raises(NotReadyError):
        table.consume("c", 5, timeout=0)


def test_windows_come_as_tensors_and_are_acked_by_their_first_rows(client):
    torch = pytest.importorskip("torch")
    steps = {"reward": "float32", "terminated": "bool", "truncated": "bool"}
    table = make(
        client, LEASED, fields=steps, episodes={}, sequence={"length": 2, "stride": 2, "ends": "stop"}
    )
    table.append({"x": np.arange(6), **dict.fromkeys(steps, np.zeros(6, bool))}, stream=1)
    with table.consume("c", 3, device="cpu") as batch:
        assert torch.equal(batch["x"], torch.arange(6).reshape(3, 2))
        assert batch.renew().tolist() == [True] * 3
        assert batch.ack({"reward": batch["x"][1:2]}, rows=[1]).tolist() == [True]
    assert table.scan()["reward"].tolist() == [0, 0, 2, 3, 0, 0]
    assert figures(table) == (0, 0, 3, 0)


def test_a_consumer_that_an_alter_adds_is_found(client):
    table = make(client, {}, 1)
    client.table("t").alter(consumers={"d": LEASED})
    assert table.consumer("d").consume(1).ack().all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_leaves_its_parents_leases_alone_and_keeps_its_own(client):
    table = make(client, FRAGILE, 3)
    batches = table.consumer("c").batches(1, prefetch=0)
    batch = next(batches)
    if not (child := os.fork()):
        try:
            batch.__exit__(ValueError)
            batch.__exit__(None)
            next(batches).ack()
            table.consume("c", 1)  # which only a thread of the child's can release
            eventually(lambda: figures(table) == (1, 1, 1, 0))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert batch.ack().all()


def test_an_exit_releases_all_that_is_held_at_no_cost(client, server):
    table = make(client, FRAGILE, 4)
    code = """
import sys, replayring
table = replayring.connect(sys.argv[1]).table("t")
batch, batches = table.consume("c", 1), table.consumer("c").batches(1)
next(batches)
"""
    assert (
        subprocess.run([sys.executable, "-c", code, server.url], capture_output=True, check=True).stderr
        == b""
    )
    assert figures(table) == (4, 0, 0, 0)
