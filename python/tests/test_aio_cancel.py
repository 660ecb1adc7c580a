"""Cancelling a call of the asyncio client withdraws it, and loses no row."""

import asyncio
import signal

import numpy as np
import pytest
from faulty_link import FaultyLink
from loops import AFTER, AT_THE_END, BEFORE, cancel, cancel_at, in_loop, until, waiters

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
