"""Ctrl-C, signal handlers and forks, at every point of a call in turn."""

import itertools
import os
import sys
import traceback
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from test_batches import make

import replayring

NEVER = float("inf")
STATELESS = ("http.client", "email", "json", "numpy")  # one moment in these is as good as any other
LONG_STRIDE = 3 if os.environ.get("QUICK") else 1  # for the two longest sweeps


def ctrl_c():
    raise KeyboardInterrupt


@contextmanager
def signal_at(moment, handler):
    """Runs the handler at that one of the function entries and returns from C, which is where Python runs
    signal handlers, in the package or in what it calls. It gives a list, empty if there are too few."""
    fired, moments = [], itertools.count()

    def watch(frame, event, _):
        if event not in ("call", "c_return") or frame.f_globals.get("__name__", "").startswith(STATELESS):
            return
        if fired or next(moments) < moment:
            return
        modules = [caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame)]
        is_ours = any(name.startswith("replayring") for name in modules)
        is_finalizer = any("weakref" in name for name in modules)  # where Python ignores exceptions
        if is_ours and not is_finalizer:
            fired.append(f"{frame.f_code.co_name}:{frame.f_lineno}")
            handler()

    sys.setprofile(watch)
    try:
        with suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.setprofile(None)


def every_moment(trial, stride=1):
    """Runs trial(moment) until the moment is past its end."""
    assert next(moment for moment in itertools.count(step=stride) if not trial(moment)) > 5


@pytest.fixture
def table(client):
    return client.create_table("t", capacity=100, fields={"x": "int64"})


# Each adds the row 1, or waits for the row 0. The second row of a writer with `max_pending=1` has to wait.
WRITER_CALLS = {
    "add": lambda writer: writer.add({"x": 1}),
    "extend": lambda writer: writer.extend({"x": [1]}),
    "flush": replayring.Writer.flush,
    "close": replayring.Writer.close,
}


@pytest.mark.parametrize("before", [[], [0]], ids=["first row", "later row"])
@pytest.mark.parametrize("max_pending", [1, 8])
@pytest.mark.parametrize("method", ["add", "extend"])
def test_ctrl_c_in_a_writer_adds_the_row_or_not_and_harms_no_other(table, before, max_pending, method):
    def trial(moment):
        table.clear()
        with table.writer(interval=NEVER, max_pending=max_pending) as writer:
            for x in before:
                writer.add({"x": x})
            with signal_at(moment, ctrl_c) as fired:
                WRITER_CALLS[method](writer)
            writer.flush()
            writer.add({"x": 2})
        assert table.scan()["x"].tolist() in ([*before, 2], [*before, 1, 2]), fired
        return fired

    every_moment(trial)


@pytest.mark.parametrize("method", ["flush", "close"])
def test_ctrl_c_while_a_writer_flushes_loses_no_row(table, method):
    def trial(moment):
        table.clear()
        with table.writer(interval=NEVER) as writer:
            writer.add({"x": 0})
            with signal_at(moment, ctrl_c) as fired:
                WRITER_CALLS[method](writer)
        assert table.scan()["x"].tolist() == [0], fired
        return fired

    every_moment(trial)


@pytest.mark.parametrize("before", [[], [0]], ids=["first row", "later row"])
@pytest.mark.parametrize("max_pending", [1, 8])
@pytest.mark.parametrize("method", ["add", "extend"])
def test_a_signal_handler_that_closes_a_writer_sends_exactly_the_accepted_rows(
    table, before, max_pending, method
):
    def trial(moment):
        table.clear()
        writer, accepted, at_close = table.writer(interval=NEVER, max_pending=max_pending), list(before), []
        for x in before:
            writer.add({"x": x})

        def close():
            writer.close()
            at_close.append(table.scan()["x"].tolist())

        with signal_at(moment, close) as fired, suppress(replayring.Error):
            WRITER_CALLS[method](writer)
            accepted.append(1)
        writer.close()
        assert [table.scan()["x"].tolist(), *at_close] == [accepted] * (1 + len(fired)), fired
        return fired

    every_moment(trial)


@pytest.mark.parametrize("method", ["flush", "close"])
def test_a_signal_handler_may_close_a_writer_while_it_flushes(table, method):
    def trial(moment):
        table.clear()
        writer = table.writer(interval=NEVER)
        writer.add({"x": 0})
        with signal_at(moment, writer.close) as fired, suppress(replayring.Error):
            WRITER_CALLS[method](writer)
        assert table.scan()["x"].tolist() == [0], fired
        return fired

    every_moment(trial)


@pytest.mark.parametrize("updates", [1, 2])
@pytest.mark.parametrize("handler", ["Ctrl-C", "close"])
@pytest.mark.parametrize("step", [next, replayring.Batches.close])
def test_an_interrupted_iterator_neither_loses_a_priority_nor_sets_it_again(
    any_client, step, handler, updates
):
    table = make(any_client, 1, sampler="prioritized")

    def trial(moment):
        want = 10 * moment + updates + 1
        with table.batches(1, prefetch=1) as batches:
            batch = next(batches)
            for priority in range(updates):
                batch.update_priorities(10 * moment + priority + 2)
            with (
                signal_at(moment, batches.close if handler == "close" else ctrl_c) as fired,
                suppress(StopIteration),
            ):
                step(batches)
            if table.scan().priorities[0] == want:
                table.update(batch.ids, priority=(want := 0.5))
        assert table.scan().priorities.tolist() == [want], fired
        return fired

    every_moment(trial, LONG_STRIDE)


@pytest.mark.parametrize("way", ["sample", "next", "next with a handler that closes"])
def test_the_rows_that_an_interrupted_call_takes_from_a_queue_go_to_the_next(any_client, way):
    queue = any_client.create_table("q", capacity=8, fields={"x": "int64"}, sampler="fifo")

    def trial(moment):
        queue.append({"x": np.arange(6)})
        batches, taken = queue.batches(3), []
        with (
            signal_at(moment, batches.close if "closes" in way else ctrl_c) as fired,
            suppress(StopIteration),
        ):
            taken.append(queue.sample(3) if way == "sample" else next(batches))
        for n in (2, 4) if not taken else (3,):
            taken.append(queue.sample(n, timeout=0))
        assert ([x for batch in taken for x in batch["x"]], queue.size()) == (list(range(6)), 0), fired
        return fired

    every_moment(trial)


def test_an_interrupted_change_is_never_applied_after_the_next(any_client):
    table = any_client.create_table("t", capacity=1, fields={"x": "int64"})
    ids = table.append({"x": 0})

    def trial(moment):
        old = table.update(ids, {"x": [moment]})["x"].tolist()
        assert old == [max(0, moment - 1)]
        with signal_at(moment, ctrl_c) as fired:
            table.update(ids, {"x": [-1]})
        table.update(ids, {"x": [moment]})
        return fired

    every_moment(trial)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("call", ["add", "flush", "next"])
def test_after_a_fork_each_process_sends_its_own_rows_and_priorities(client, table, call):
    ranked = client.create_table("ranked", capacity=1, fields={"x": "int64"}, sampler="prioritized")
    ranked.append({"x": 0})

    def trial(moment):
        def fork():
            if child := os.fork():
                statuses.append(os.waitpid(child, 0)[1])
                return
            try:
                writer.add({"x": 2})
                writer.close()
                next(batches)
                batches.close()
                os._exit(0)
            finally:
                os._exit(1)

        table.clear()
        statuses = []
        with table.writer(interval=NEVER) as writer, ranked.batches(1) as batches:
            next(batches).update_priorities(moment + 2)
            writer.add({"x": 0})
            with signal_at(moment, fork) as fired:
                next(batches) if call == "next" else WRITER_CALLS[call](writer)
        assert statuses == [0] * len(fired)
        assert sorted(table.scan()["x"]) == [0] + [1] * (call == "add") + [2] * len(fired), fired
        assert ranked.scan().priorities.tolist() == [moment + 2]
        return fired

    every_moment(trial, LONG_STRIDE)
