"""graph.batches, and the epochs of the ids that go into a graph."""

import threading
from itertools import islice

import numpy as np
import pytest
from faulty_link import FaultyLink
from test_batches import one, transport, until  # noqa: F401 (fixtures)
from test_interrupts import ctrl_c, every_moment, signal_at

import replayring


def ranked(client):
    table = client.create_table(
        "t", capacity=8, fields={"x": "int64"}, sampler={"kind": "prioritized", "alpha": 1}
    )
    table.append({"x": [0, 1]}, priority=[1, 4])
    return table


def counting(client):
    """Returns a counter, and a graph that adds to it and gives the sum, unless that would pass 1,000."""
    count = client.variable("count", dtype="int64")

    @client.graph("add", inputs={"by": "int64"})
    def add(by):
        total = count.assign_add(by).new
        replayring.check(total <= 1000, "too many")
        return total

    return count, add


def test_results_come_as_the_function_returned_them_and_inputs_may_change(one):  # noqa: F811
    table = ranked(one)

    @one.graph("draw", inputs={"beta": "float32", "n": "int32"})
    def draw(beta, n):
        return table.sample(n, beta=beta), n * 2

    n = np.array(64)
    with draw.batches({"n": n}, beta=1, prefetch=2) as results:
        n[()] = 0  # it was copied
        batch, twice = next(results)
        assert (len(batch["x"]), twice, batch.ids.epoch) == (64, 128, table.info()["timeline"])
        until(lambda: table.info()["sampled"] == 3 * 64)
        results.set_inputs(n=5000)  # which outgrows the shared buffers
        held = [batch for batch, _ in islice(results, 14)]
    assert [len(batch.ids) for batch in held] == [64, 64] + [5000] * 12
    assert all(np.array_equal(batch["x"], batch.ids) for batch in held)
    assert next(results, None) is None


def test_closing_leaves_the_runs_made_ahead_and_drain_returns_them(one):  # noqa: F811
    count, add = counting(one)
    with add.batches(by=1) as results:
        assert list(islice(results, 5)) == [1, 2, 3, 4, 5]
        until(lambda: count.read() == 8)
    assert count.read() == 8
    results = add.batches(by=1, prefetch=6)
    got = [*islice(results, 20), *results.drain()]
    assert got == list(range(9, count.read() + 1))
    assert (results.drain(), list(results)) == ([], [])


@pytest.mark.parametrize("prefetch", [0, 3])
def test_each_run_is_applied_once_and_in_order_whatever_is_lost(client, server, remote, prefetch):
    count, _ = counting(client)
    with FaultyLink(server) as link:
        results = replayring.connect(link.url, transport=remote).graph("add").batches(by=1, prefetch=prefetch)
        link.faults += [
            None,
            "reply",
            None,
            None,
            "request",
            "half",
            None,
            None,
            None,
            "reply",
            "reply",
            None,
        ]
        got = [int(result["result"]) for result in [*islice(results, 15), *results.drain()]]
    assert (got, link.lost) == (list(range(1, count.read() + 1)), 5)


def test_results_that_were_never_read_survive_a_broken_session(client):
    count, add = counting(client)
    with add.batches(by=1) as results:
        next(results)
        until(lambda: count.read() == 4)
        results._stream._drop_pipeline()
        assert list(islice(results, 6)) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_refused_run_raises_once_and_the_others_keep_their_inputs(one, prefetch, writes):  # noqa: F811
    total, bad = one.variable("total", dtype="int64"), {3, 7, 8, 11}

    @one.graph("g", inputs={"k": "int64", "is_good": "bool"})
    def step(k, is_good):
        if writes:
            total.assign_add(k)
        replayring.check(is_good, "bad")
        return k

    got = []
    with step.batches(k=0, is_good=True, prefetch=prefetch) as results:
        for k in range(20):
            results.set_inputs(k=k, is_good=k not in bad)
            try:
                got.append(int(next(results)))
            except replayring.AbortedError as error:
                got.append("replayring.check" in str(error) and "refused")
        rest = results.drain()
    assert got == [0] * prefetch + ["refused" if k in bad else k for k in range(20 - prefetch)]
    assert total.read() == writes * sum(k for k in got + rest if k != "refused")


def test_a_refused_run_is_not_taken_for_a_rewind(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    client = replayring.connect(server.url)
    fields = {"x": "int8", "terminated": "bool", "truncated": "bool", "reward": "float32"}
    table = client.create_table("t", capacity=8, fields=fields, episodes={})

    @client.graph("g", inputs={"x": ("int8", [1])})
    def add(x):
        replayring.check(x > 0, "bad")
        return table.append({"x": x, "terminated": x < 0, "truncated": x < 0, "reward": [0.0]}, stream=[0])

    with add.batches(x=[1], prefetch=0) as results:
        first = next(results)
        results.set_inputs(x=[0])
        for _ in range(2):
            with pytest.raises(replayring.AbortedError):
                next(results)
        server.restart()
        results.set_inputs(x=[2])
        next(results)
    assert table.episode(first)["x"].tolist() == [1, 2]


@pytest.mark.parametrize(("then", "stride"), [("next", 1), ("drain", 5)])
def test_ctrl_c_at_any_moment_loses_no_result(client, then, stride):
    count, add = counting(client)

    def trial(moment):
        count.assign(0)
        results = add.batches(by=1, prefetch=1)
        got = [next(results)]
        with signal_at(moment * stride, ctrl_c) as fired:
            got.append(results.__next__() if then == "next" else results.drain())
        got += [*islice(results, moment % 2), *results.drain()]
        assert np.hstack(got).tolist() == list(range(1, count.read() + 1)), fired
        return fired

    every_moment(trial)


def test_a_result_that_a_restart_has_lost_is_reported_and_not_run_again(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    count, add = counting(client := replayring.connect(server.url))
    with add.batches(by=1, prefetch=1) as results:
        next(results)
        until(lambda: count.read() == 2)
        results._stream._drop_pipeline()
        client.variable("later", 0)  # so the log has the second run too
        server.restart()
        with pytest.raises(replayring.AlreadyAppliedError, match="result was lost"):
            next(results)
        assert list(islice(results, 3)) == [3, 4, 5]


def test_a_graph_that_takes_rows_out_is_not_run_ahead(one):  # noqa: F811
    table, queue = ranked(one), one.create_table("q", capacity=8, fields={"x": "int8"}, sampler="fifo")
    queue.append({"x": [1, 2, 3]})
    take = one.graph(
        "take",
        lambda: replayring.cond(queue.size() >= 0, lambda: queue.sample(1)["x"], lambda: queue.scan()["x"]),
    )
    with take.batches() as results:
        assert [x.tolist() for x in islice(results, 2)] == [[1], [2]]
    assert queue.size() == 1
    with pytest.raises(replayring.InvalidError, match="want 0 for a queue"):
        take.batches(prefetch=1)
    assert one.graph("pop", lambda: table.remove(table.scan(n=1).ids).found).batches().prefetch == 0


def test_closing_withdraws_a_run_that_waits(one):  # noqa: F811
    table, count = (
        one.create_table("t", capacity=8, fields={"x": "int8"}),
        one.variable("count", dtype="int64"),
    )
    results = one.graph("g", lambda: (count.assign_add(1).new, table.sample(1))).batches()
    waiter = threading.Thread(target=list, args=[results])
    waiter.start()
    until(lambda: table.info()["waiting"])
    results.close()
    table.append({"x": 1})
    waiter.join()
    assert count.read() == 0


@pytest.mark.parametrize("lose", [lambda ids: ids, list, np.array], ids=["kept", "list", "array"])
@pytest.mark.parametrize("giver", ["table", "batches", "graph"])
def test_ids_go_into_a_graph_with_their_epoch(client, lose, giver):
    def define(table):
        step = client.graph(
            "g", lambda ids: (table.get(ids).found, table.sample(2).ids), inputs={"ids": ("int64", [-1])}
        )
        return step, {
            "table": lambda: table.sample(2).ids,
            "batches": lambda: next(table.batches(2)).ids,
        }.get(giver, lambda: step([])[1])

    step, draw = define(old := ranked(client))
    ids = lose(draw())
    assert step(ids)[0].all()
    step.delete()
    old.delete()
    define(ranked(client))
    with pytest.raises(replayring.ConflictError, match="made anew"):
        step(ids)
    assert step(lose(draw()))[0].all()
