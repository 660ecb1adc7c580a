"""Ctrl-C and signal handlers, at every point of a call in turn."""

import itertools
import sys
from contextlib import contextmanager, suppress

import pytest
from test_batches import make, one, transport  # noqa: F401 (fixtures)

import replayring

NEVER = float("inf")


def ctrl_c():
    raise KeyboardInterrupt


@contextmanager
def signal_at(moment, handler):
    """Runs the handler at that one of the package's function entries and returns from C, which is where
    Python runs signal handlers. The list that it gives stays empty if the block has too few."""
    fired, moments = [], itertools.count()

    def watch(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("replayring")
        if event in ("call", "c_return") and is_ours and next(moments) == moment:
            fired.append(frame.f_code.co_name)
            handler()

    sys.setprofile(watch)
    try:
        with suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.setprofile(None)


def every_moment(trial):
    """Runs trial(moment) until the moment is past its end."""
    assert next(moment for moment in itertools.count() if not trial(moment)) > 5


@pytest.fixture
def table(client):
    return client.create_table("t", capacity=100, fields={"x": "int64"})


@pytest.mark.parametrize("before", [[], [0]], ids=["first row", "later row"])
@pytest.mark.parametrize("method", ["add", "extend"])
def test_ctrl_c_in_a_writer_adds_the_row_or_not_and_harms_no_other(table, before, method):
    def trial(moment):
        table.clear()
        with table.writer(interval=NEVER) as writer:
            for x in before:
                writer.add({"x": x})
            with signal_at(moment, ctrl_c) as fired:
                getattr(writer, method)({"x": 1})
            writer.flush()
            writer.add({"x": 2})
        assert table.scan()["x"].tolist() in ([*before, 2], [*before, 1, 2]), fired
        return fired

    every_moment(trial)


def test_a_signal_handler_may_close_a_writer_anywhere_in_add(table):
    def trial(moment):
        table.clear()
        writer, accepted = table.writer(interval=NEVER), [0]
        writer.add({"x": 0})
        with signal_at(moment, writer.close) as fired, suppress(replayring.Error):
            writer.add({"x": 1})
            accepted.append(1)
        writer.close()
        assert table.scan()["x"].tolist() == accepted, fired
        return fired

    every_moment(trial)


@pytest.mark.parametrize("updates", [1, 2])
@pytest.mark.parametrize("step", [next, replayring.Batches.close])
def test_ctrl_c_in_an_iterator_loses_no_priority(one, step, updates):  # noqa: F811
    table = make(one, 1, sampler="prioritized")

    def trial(moment):
        with table.batches(1) as batches:
            batch = next(batches)
            for priority in range(updates):
                batch.update_priorities(10 * moment + priority + 2)
            with signal_at(moment, ctrl_c) as fired:
                step(batches)
        assert table.scan().priorities.tolist() == [10 * moment + updates + 1], fired
        return fired

    every_moment(trial)
