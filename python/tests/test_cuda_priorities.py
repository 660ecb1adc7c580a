"""Priorities that are CUDA arrays, on the simulated driver."""

import signal
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
from gpu.kit.sharing import gpu_batches, numbered_table, on_host, rows_of
from on_cudasim import bfloat16, late
from test_batches import until

import replayring
from replayring._cuda import driver
from replayring._transport import samples

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


def prioritized(client, name="t", **settings):
    return numbered_table(client, name, sampler="prioritized", **settings)


def priorities_of(ids):
    return (ids % 7 * 100).astype(np.float32)


def test_they_are_read_in_the_background_as_they_were_given(client, kind):
    table = prioritized(client, device="cpu")
    others = kind.upload(np.full(8, 99, np.float32))
    with table.batches(8) as batches:
        batch = next(batches)
        priorities = late(kind, priorities_of(batch.ids))
        step = priorities.stream.record_event()
        batch.update_priorities(priorities)
        (priorities.donate() if hasattr(priorities, "donate") else priorities).queue_copy(others)
        del priorities
        reusers = [others.queue_clone() for _ in range(4)]  # they take any memory that was freed
        for _ in range(batches.prefetch):
            next(batches)
        assert not step.query()
        assert all(reuser.peek().min() == 99 for reuser in reusers)
    assert np.array_equal(table.get(batch.ids).priorities, priorities_of(batch.ids))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_cuda_trainer_is_not_waited_for(client, torch, device):
    with prioritized(client, device=device).batches(8, device="cuda") as batches:
        batch = list(islice(batches, 2))[-1]
        batch.update_priorities(late(torch.Tensor, np.ones(8, np.float32)))
        step = torch.cuda.current_stream(0).record_event()
        batch.update_priorities(batch.weights.clone())
        for _ in range(batches.prefetch):
            next(batches)
        assert not step.query()
        next(batches)
        assert step.query()


def test_an_order_goes_as_soon_as_its_priorities_have_arrived(client, torch):
    table = prioritized(client)
    with table.batches(8, prefetch=2) as batches:
        (batch := next(batches)).update_priorities(late(torch.Tensor, np.full(8, 5.0)))
        torch.cuda.synchronize()
        next(batches)
        until(lambda: table.get(batch.ids).priorities.min() == 5)


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize(("device", "transport"), [("cuda", "shared"), ("cpu", "shared"), ("cpu", "http")])
def test_the_batches_are_those_of_host_priorities(client, server, torch, device, transport, prefetch):
    """The GPU lags, and catches up every fifth step. All the batches are held."""
    connected = replayring.connect(server.url, transport=transport)

    def train(name, place):
        table, held = prioritized(connected, name, device=device), []
        given = [place(np.random.default_rng(step).random(16) * 1000) for step in range(24)]
        with table.batches(16, seed=0, prefetch=prefetch, device="cuda") as batches:
            for step, (priorities, batch) in enumerate(zip(given, batches, strict=False)):
                held.append(batch)
                batch.update_priorities(priorities)
                if step % 4 == 1:
                    batch.update_priorities(np.full(16, step))
                if step % 5 == 4:
                    torch.cuda.synchronize()
                if step == 0:
                    torch.moved.up = 0
        assert (torch.moved.up == 0) == (device == "cuda")
        assert all(np.array_equal(on_host(batch["x"]), rows_of(on_host(batch.ids))) for batch in held)
        return [(on_host(batch.ids), on_host(batch.weights)) for batch in held], table.scan().priorities

    np.testing.assert_equal(train("gpu", torch.Tensor.upload), train("host", np.array))


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize(("bad", "why"), [(np.nan, "holds nan"), (-1, "holds -1"), (1e300, "does not fit")])
def test_a_bad_one_raises_later_and_loses_only_its_own_update(client, kind, bad, why, prefetch):
    def train(name, spoil):
        table, drawn, errors = prioritized(client, name), [], []
        with table.batches(2, seed=0, prefetch=prefetch) as batches:
            while len(drawn) < 12:
                try:
                    batch = next(batches)
                except replayring.InvalidError as error:
                    errors.append(str(error))
                    continue
                drawn.append(batch.ids.tolist())
                batch.update_priorities(late(kind, priorities_of(batch.ids)))
                if spoil and len(drawn) == 3:
                    batch.update_priorities(late(kind, [12345.0, bad]))
        assert [why in error for error in errors] == [True] * spoil
        return drawn, table.scan().priorities

    np.testing.assert_equal(train("spoilt", True), train("sound", False))


def test_closing_sends_the_sound_ones_and_then_raises(client, kind):
    table = prioritized(client)
    batches = table.batches(1, seed=0)
    first, second, third = islice(batches, 3)
    first.update_priorities(late(kind, bfloat16([2]), "bfloat16"))
    next(batches)
    second.update_priorities(late(kind, [np.nan]))
    third.update_priorities(late(kind, 4))
    with pytest.raises(replayring.InvalidError, match="holds nan"):
        batches.close()
    batches.close()
    assert [table.get(batch.ids).priorities[0] for batch in (first, second, third)] == [2, 1, 4]
    second.update_priorities(late(kind, [3.0, 0.0]).viewed(lambda x: x[::2]))
    assert table.get(second.ids).priorities[0] == 3


def test_an_exception_does_not_hang_on_a_stuck_gpu(client, torch, monkeypatch, caplog):
    """Simulated work never runs unless something waits for it."""
    monkeypatch.setattr(samples, "_LAST_WAIT_SECONDS", 0)
    table = prioritized(client)
    with suppress(ZeroDivisionError), table.batches(1, seed=0) as batches:
        first, second = islice(batches, 2)
        first.update_priorities(late(torch.Tensor, [2.0]))
        torch.cuda.synchronize()
        second.update_priorities(stuck := late(torch.Tensor, [3.0]))
        step = stuck.stream.record_event()
        raise ZeroDivisionError
    assert not step.query()
    assert [table.get(batch.ids).priorities[0] for batch in (first, second)] == [2, 1]
    assert caplog.messages == ["the last updates for table 't' were not sent: their GPU is busy"]


def test_a_close_that_is_interrupted_while_it_waits_loses_nothing(client, torch, monkeypatch):
    table = prioritized(client)
    batches = table.batches(1, seed=0)
    first, second = islice(batches, 2)
    first.update_priorities(2)
    second.update_priorities(late(torch.Tensor, [3.0]))
    with monkeypatch.context() as patch:
        patch.setattr(driver.Event, "wait", lambda event: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            batches.close()
    batches.close()
    assert [table.get(batch.ids).priorities[0] for batch in (first, second)] == [2, 3]


def test_a_wrong_shape_or_dtype_raises_at_once(client, kind):
    with prioritized(client).batches(2) as batches:
        batch = next(batches)
        for wrong, why in [([1.0], r"shape \[1\], want \[2\]"), ([[1], [2]], "shape"), ([1j, 1j], "dtype")]:
            with pytest.raises(replayring.InvalidError, match=why):
                batch.update_priorities(late(kind, wrong))


def test_those_on_their_way_outlast_a_restart(start_server, tmp_path, torch):
    server = start_server("--data-dir", tmp_path, "--fsync", "always")
    table = prioritized(replayring.connect(server.url))
    with gpu_batches(table, 8) as batches:
        ids = on_host((batch := next(batches)).ids)
        batch.update_priorities(late(torch.Tensor, priorities_of(ids)))
        next(batches)
        server.restart()
        list(islice(batches, 5))
        assert np.array_equal(table.get(ids).priorities, priorities_of(ids))


@pytest.mark.parametrize("length", [None, 600])
def test_no_ids_are_read_from_the_gpu(client, torch, bytes_read, length):
    """The ids of long windows take more room than their update does."""
    settings = {"episodes": {}, "sequence": {"length": length}} if length else {}
    rows = {"reward": np.zeros(900), "terminated": np.zeros(900, bool), "truncated": np.zeros(900, bool)}
    like = {name: column[0] for name, column in rows.items()}
    table = client.create_table("t", capacity=900, like=like, sampler="prioritized", **settings)
    table.append(rows, stream=1)
    with gpu_batches(table, 4) as batches:
        held = list(islice(batches, 8))  # the later ones are clones
        bytes_read()
        for batch in held:
            batch.update_priorities(5)
        assert bytes_read() == 0
    assert set(held[0]) == set(table.sample(4))
    firsts = {int(ids.flat[0]) for batch in held for ids in on_host(batch.ids)}
    assert set(np.flatnonzero(table.scan().priorities == 5)) == firsts
