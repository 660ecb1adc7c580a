"""Cancelling a call of the asyncio client withdraws it, and loses no row."""

import asyncio
import signal

import numpy as np
import pytest
from faulty_link import Delay, FaultyLink
from loops import AFTER, AT_THE_END, BEFORE, cancel, cancel_at, in_loop, until, waiters

import replayring
from replayring import aio
from replayring._aio import runner

X = {"x": "int64"}

at_each_moment = pytest.mark.parametrize("moment", [BEFORE, AFTER, AT_THE_END])


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine too, a cancelled call has been settled when it raises."""
    monkeypatch.setattr(runner, "SETTLE_SECONDS", 60)


@pytest.fixture
def link(client, server):
    with FaultyLink(server) as opened:
        yield opened


def xs(batch):
    return batch["x"].tolist()


@pytest.mark.parametrize("transport", ["shared", "tcp", "http"])
@in_loop
async def test_every_kind_of_wait_is_withdrawn(client, server, transport):
    async with aio.connect(server.url, transport=transport) as own:
        table = await own.create_table("t", capacity=4, fields=X)
        full = await own.create_table("full", capacity=1, fields=X, sampler="fifo")
        await full.append({"x": 0})
        variable, weights = await own.variable("v", 0), await own.weights("w", {"w": np.zeros(1)})
        graph, batches = await own.graph("g", lambda: table.sample(1)["x"]), table.batches(1)
        calls = [table.sample(1), full.append({"x": 1}), variable.get(after=0), weights.fetch(after=0)]
        tasks = [asyncio.create_task(call) for call in [*calls, graph(), anext(batches)]]
        await until(lambda: waiters(server) == len(tasks))
        await asyncio.gather(*map(cancel, tasks))
        await until(lambda: waiters(server) == 0)
        assert (xs(await full.sample(1)), await full.size()) == ([0], 0)
        await table.append({"x": 7})
        assert xs(await anext(batches)) == [7]
        client.graph("g").delete()


@pytest.mark.parametrize("shards", [1, 2])
@in_loop
async def test_an_iterator_whose_prefetch_waits_is_cancelled_and_goes_on(start_server, remote, shards):
    async with aio.connect([start_server().url for _ in range(shards)], transport=remote) as own:
        table = await own.create_table("t", capacity=4, fields=X)
        await table.append({"x": 1})
        batches = table.batches(1)
        await anext(batches)
        await table.clear()
        with pytest.raises(asyncio.TimeoutError):  # noqa: PT012
            while True:
                await asyncio.wait_for(anext(batches), 0.05)
        await table.append({"x": 2})
        while xs(await anext(batches)) != [2]:
            pass


@in_loop
async def test_a_seeded_iterator_skips_no_batch(client, server):
    table = client.create_table("t", capacity=100, fields=X)
    table.append({"x": np.arange(100)})
    async with aio.connect(server.url) as own:
        batches = (await own.table("t")).batches(8, seed=1)
        await cancel_at(AT_THE_END, None, own, anext(batches))
        assert xs(await anext(batches)) == xs(next(table.batches(8, seed=1)))


@at_each_moment
@in_loop
async def test_an_append_is_whole_or_absent_for_good(link, remote, moment):
    async with aio.connect(link.url, transport=remote) as own:
        table = await own.create_table("t", capacity=8, fields=X)
        await table.append({"x": 0})
        await cancel_at(moment, link, own, table.append({"x": [1, 2, 3]}))
        await table.append({"x": 4})
        assert xs(await table.scan()) == ([0, 4] if moment == BEFORE else [0, 1, 2, 3, 4])


@in_loop
async def test_an_append_that_one_shard_has_applied_goes_on_to_the_other(start_server, monkeypatch):
    monkeypatch.setattr(runner, "SETTLE_SECONDS", 0)
    servers = [start_server(), start_server()]
    async with aio.connect([server.url for server in servers]) as own:
        queue = await own.create_table("q", capacity=16, fields=X, sampler="fifo")
        second = await own.shards[1].table("q")
        await second.append({"x": np.full(16, -1)})
        rows = np.arange(16)
        task = asyncio.create_task(queue.append({"x": rows}, stream=np.arange(16)))
        await until(lambda: waiters(servers[1]))
        assert 0 < await (await own.shards[0].table("q")).size() < 16
        await cancel(task)
        rows[:] = 0
        await second.sample(16)
        assert sorted([xs(await queue.sample(1))[0] for _ in range(16)]) == list(range(16))


@at_each_moment
@pytest.mark.parametrize("is_iterator", [False, True])
@in_loop
async def test_a_queues_rows_go_to_the_next_sample(link, remote, moment, is_iterator):
    async with aio.connect(link.url, transport=remote) as own:
        queue = await own.create_table("q", capacity=8, fields=X, sampler="fifo")
        await queue.append({"x": np.arange(6)})
        async with queue.batches(3) as batches:
            await cancel_at(moment, link, own, anext(batches) if is_iterator else queue.sample(3))
        assert await queue.size() == (6 if moment == BEFORE else 3)
        assert [xs(await queue.sample(n, timeout=0)) for n in (2, 4)] == [[0, 1], [2, 3, 4, 5]]


@in_loop
async def test_a_queues_rows_go_to_a_sample_that_is_waiting_already(link, server, monkeypatch):
    monkeypatch.setattr("replayring._transport.queue.LOOK_BACK_SECONDS", 0.1)
    async with aio.connect(link.url, transport="tcp") as own:
        queue = await own.create_table("q", capacity=8, fields=X, sampler="fifo")
        await queue.append({"x": 5})
        link.faults.append(delay := Delay("reply"))
        first = asyncio.create_task(queue.sample(1))
        await until(delay.has_come.is_set)
        second = asyncio.create_task(queue.sample(1))
        await until(lambda: waiters(server))
        await cancel(first)
        delay.go.set()
        assert xs(await second) == [5]


@pytest.mark.parametrize("moment", [AFTER, AT_THE_END])
@in_loop
async def test_a_graphs_iterator_keeps_the_result_of_its_run(client, link, moment):
    async with aio.connect(link.url, transport="tcp") as own:
        count = await own.variable("count", 0)
        results = await (await own.graph("add", lambda: count.assign_add(1).new)).batches(prefetch=0)
        assert await anext(results) == 1
        await cancel_at(moment, link, own, anext(results))
        assert await results.drain() == [2]


@in_loop
async def test_a_writer_that_is_held_up_is_cancelled_and_keeps_its_rows(client, server):
    async with aio.connect(server.url) as own:
        queue = await own.create_table("q", capacity=1, fields=X, sampler="fifo")
        writer = queue.writer(max_pending=1)
        for x in range(2):
            await writer.add({"x": x})
        for call in (writer.flush(), writer.add({"x": -1})):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(call, 0.02)
        assert [xs(await queue.sample(1)) for _ in range(2)] == [[0], [1]]
        await writer.close()
        assert await queue.size() == 0


@in_loop
async def test_a_cancel_does_not_wait_for_a_silent_server(start_server, monkeypatch):
    monkeypatch.setattr(runner, "SETTLE_SECONDS", 0.01)
    server = start_server()
    async with aio.connect(server.url) as own:
        queue = await own.create_table("q", capacity=4, fields=X, sampler="fifo")
        await queue.append({"x": [0, 1]})
        server.stop()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(queue.sample(1), 0.05)
        server.process.send_signal(signal.SIGCONT)
        await until(lambda: not own._runner._jobs)
        assert xs(await queue.sample(2, timeout=0)) == [0, 1]


@in_loop
async def test_a_cancel_ends_the_retries_for_an_absent_server(start_server):
    (server := start_server()).kill()
    async with aio.connect(server.url, retry=1e6) as own:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(own.tables(), 0.05)
        assert not own._runner._jobs


async def rollouts(client, rows=0, lease="1h", **definition):
    consumer = {"lease": lease, "attempts": 1} if lease else {}  # so a failed attempt removes the row
    table = await client.create_table("t", capacity=512, fields=X, consumers={"c": consumer}, **definition)
    if rows:
        await table.append({"x": np.arange(rows)})
    return table


async def figures(table, *names):
    consumer = await table.consumer("c").info()
    return [consumer[name] for name in names]


@at_each_moment
@pytest.mark.parametrize("is_iterator", [False, True])
@in_loop
async def test_leased_rows_are_back_at_no_cost_when_a_consume_raises(link, remote, moment, is_iterator):
    async with aio.connect(link.url, transport=remote) as own:
        table = await rollouts(own, 4)
        async with table.consumer("c").batches(3, prefetch=0) as batches:
            await cancel_at(moment, link, own, anext(batches) if is_iterator else table.consume("c", 3))
            assert await figures(table, "available", "leased") == [4, 0]
            assert xs(await anext(batches)) == [0, 1, 2]
            assert await figures(table, "finished") == [0]


@at_each_moment
@in_loop
async def test_rows_with_no_lease_go_to_the_next_consume(link, remote, moment):
    async with aio.connect(link.url, transport=remote) as own:
        table = await rollouts(own, 6, lease=None)
        await cancel_at(moment, link, own, table.consume("c", 3))
        assert await figures(table, "finished") == [0 if moment == BEFORE else 3]
        assert [xs(await table.consume("c", n, timeout=0)) for n in (2, 4)] == [[0, 1], [2, 3, 4, 5]]


@at_each_moment
@in_loop
async def test_an_open_leaves_no_group_live(link, remote, moment):
    async with aio.connect(link.url, transport=remote) as own:
        table = await rollouts(own, groups={"size": 2, "max_open": 2})
        await cancel_at(moment, link, own, table.open(2))
        groups = (await table.info())["groups"]
        assert (groups["live"], groups["dropped"]) == (0, 0 if moment == BEFORE else 2)
        assert len(await table.open(2, timeout=0)) == 2


@at_each_moment
@in_loop
async def test_an_ack_stands_or_its_rows_are_released(link, moment):
    async with aio.connect(link.url, transport="tcp") as own:
        table = await rollouts(own, 2)
        batch = await table.consume("c", 2)
        await cancel_at(moment, link, own, batch.ack({"x": [7, 8]}))
        await batch.__aexit__(asyncio.CancelledError, None, None)
        outcome = xs(await table.scan()), await figures(table, "available", "finished")
        assert outcome == (([0, 1], [2, 0]) if moment == BEFORE else ([7, 8], [0, 2]))


@in_loop
async def test_a_block_acks_and_only_an_error_costs_an_attempt(client, server):
    async def hold(then):
        async with table.consume("c", 1):
            await then()

    async def fail():
        raise KeyError

    async with aio.connect(server.url) as own:
        table, has_come = await rollouts(own, 3), asyncio.Event()
        task = asyncio.create_task(hold(lambda: has_come.set() or asyncio.Future()))
        await has_come.wait()
        await cancel(task)
        assert await figures(table, "available", "leased") == [3, 0]
        with pytest.raises(KeyError):
            await hold(fail)
        await hold(table.size)
        assert (xs(await table.scan()), await figures(table, "available", "finished")) == ([1, 2], [1, 1])
        with pytest.raises(replayring.Error, match="closed first"):
            await hold(own.close)
    assert client.table("t").consumer("c").info()["available"] == 1


@in_loop
async def test_a_loop_does_not_ack_the_batch_that_it_ends_on(client, server):
    async with aio.connect(server.url) as own:
        table, seen = await rollouts(own, 3), []
        batches = table.consumer("c").batches(1, prefetch=0)
        for last in (1, 2):
            async for batch in batches:
                seen += xs(batch)
                if seen[-1] == last:
                    break
        assert seen == [0, 1, 1, 2]


@in_loop
async def test_a_loop_is_cancelled_after_it_has_acked_a_batch(client, server):
    async with aio.connect(server.url) as own:
        table = await rollouts(own, 1)
        batches = table.consumer("c").batches(1)
        await anext(batches)
        task = asyncio.create_task(anext(batches))
        await until(lambda: waiters(server))
        await cancel(task)
        await until(lambda: not waiters(server))
        assert await figures(table, "finished") == [1]


@pytest.mark.parametrize("shards", [1, 2])
@in_loop
async def test_hundreds_wait_and_half_are_cancelled_as_rows_come(start_server, shards):
    servers, count = [start_server() for _ in range(shards)], 500 if shards == 1 else 40

    async def take():
        async with table.consume("c", 1) as batch:
            taken.extend(xs(batch))

    async with aio.connect([server.url for server in servers]) as own:
        table, taken = await rollouts(own), []
        tasks = [asyncio.create_task(take()) for _ in range(count)]
        await until(lambda: sum(map(waiters, servers)) >= (count if shards == 1 else 1))
        append = asyncio.create_task(table.append({"x": np.arange(count)}))
        await until(lambda: taken)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.wait([append, *tasks])
        while len(taken) < count:
            await take()
        assert sorted(taken) == list(range(count))
        assert await figures(table, "finished", "leased") == [count, 0]
