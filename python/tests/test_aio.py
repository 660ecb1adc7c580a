"""The asyncio client: that it has every call, and leaves nothing behind."""

import asyncio
import inspect
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from loops import in_loop, until, waiters
from test_connections import serve_https

import replayring
from replayring import aio
from replayring._transport.wire import Wire

X = {"x": "int64"}
TWINS = {getattr(replayring, name): getattr(aio, name) for name in aio.__all__ if name[0].isupper()}
MAKE_NO_CALLS = {"Batch", "Ragged", "GroupId", "PrivateClient"}  # or none that a Client lacks


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def result_of(method):
    result = method.__annotations__["return"]
    return getattr(result, "__name__", result)


def test_every_class_that_makes_calls_has_a_twin():
    exported = [getattr(replayring, name) for name in set(replayring.__all__) - MAKE_NO_CALLS]
    classes = {
        kind for kind in exported if isinstance(kind, type) and not issubclass(kind, tuple | Exception)
    }
    assert classes - {replayring.Value} == set(TWINS)


@pytest.mark.parametrize("kind", TWINS, ids=lambda kind: kind.__name__)
def test_a_twin_has_every_method_with_its_signature(kind):
    twin = TWINS[kind]
    assert public_names(kind) - public_names(twin) == set()
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if name.startswith("_") or hasattr(replayring.Batch, name):
            continue
        own = getattr(twin, name)
        if own.__qualname__ != "Table.copy":  # which passes all its keywords on
            assert list(inspect.signature(own).parameters) == list(inspect.signature(method).parameters), name
        if (result := result_of(method)) in aio.__all__:  # unless that is wrapped too, it blocks the loop
            assert (own.gives.__name__ if hasattr(own, "gives") else result_of(own)) == result, name


@pytest.fixture(params=["shared", "tcp", "http", "sharded"])
def connect(request, client, server, start_server):
    if request.param == "sharded":
        urls = [server.url, start_server().url]
        return lambda: aio.connect(urls)
    return lambda: aio.connect(server.url, transport=request.param)


@pytest.fixture
def sends_on_the_loop(monkeypatch):
    """Lists what the main thread sends."""
    sent, send = [], Wire.send

    def note(wire, pieces, size):
        if threading.current_thread() is threading.main_thread():
            sent.append(bytes(pieces[0][:80]))
        send(wire, pieces, size)

    monkeypatch.setattr(Wire, "send", note)
    return sent


@in_loop
async def test_tables_writers_and_iterators_send_nothing_on_the_loop(connect, sends_on_the_loop):
    async with connect() as client:
        table = await client.create_table("t", capacity=100, fields=X, sampler="prioritized")
        async with table.writer() as writer:
            for x in range(4):
                await writer.add({"x": x})
        ids = await table.append({"x": [4, 5]})
        assert (table.name, await table.size(), await client.tables()) == ("t", 6, ["t"])
        assert (await table.get(ids))["x"].tolist() == [4, 5]
        async for batch in table.batches(3):
            await batch.update_priorities([7, 7, 7])
            break  # which drops the iterator, with an update to send
        while not ((await table.get(batch.ids)).priorities == 7).all():
            pass
        assert isinstance(batch, replayring.Batch)
        mixed = await aio.mix({table: 2, await table.copy("u"): 3}).sample()
        assert mixed.tables.tolist() == [0, 0, 1, 1, 1]
        with pytest.raises(replayring.InvalidError, match="y"):
            await table.append({"y": 1})
        assert await client.transport in ("shared", "tcp", "http")
    assert sends_on_the_loop == []


@in_loop
async def test_a_seed_gives_the_synchronous_clients_batches(client, server):
    table = client.create_table("t", capacity=100, fields=X)
    table.append({"x": np.arange(100)})
    async with aio.connect(server.url) as own, (await own.table("t")).batches(8, seed=3) as batches:
        with table.batches(8, seed=3) as wanted:
            for _ in range(5):
                assert (await anext(batches))["x"].tolist() == next(wanted)["x"].tolist()
        batches.beta = 0.5
        assert (batches.beta, batches.prefetch) == (0.5, 3)
    assert [batch async for batch in batches] == []


@in_loop
async def test_variables_weights_and_graphs(client, server):
    async with aio.connect(server.url) as own:
        count, policy = await own.variable("count", 0), await own.weights("policy", {"w": np.zeros(2)})
        newer = asyncio.create_task(policy.fetch(after=0))
        await policy.publish({"w": np.ones(2)})
        assert (await newer).state["w"].tolist() == [1, 1]

        @own.graph("add", inputs=X)
        def add(x):
            return count.assign_add(x).new

        add = await add
        assert (await add(2), await count.read(), count.dtype) == (2, 2, "int64")
        async with add.batches(x=1, prefetch=0) as results:
            assert [await anext(results), await anext(results)] == [3, 4]
        async for result in (await own.graph("add")).batches(x=10, prefetch=0):
            assert [*result.values()] == [14]
            break

        async def awaiting(x):
            return x

        with pytest.raises(replayring.InvalidError, match="is async"):
            own.graph("wrong", awaiting, inputs=X)


@in_loop
async def test_tls_and_tokens(start_server, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYRING_TOKEN", token := "a-token-that-is-long-enough")
    server, ca_file = serve_https(start_server, tmp_path), tmp_path / "ca.pem"
    async with aio.connect(server.url, token=token, ca_file=ca_file, transport="tcp") as client:
        queue = await client.create_table("q", capacity=4, fields=X, sampler="fifo")
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(queue.sample(1), 0.05)
        await queue.append({"x": 5})
        assert (await queue.sample(1))["x"].tolist() == [5]
    async with aio.connect(server.url, ca_file=ca_file) as client:
        with pytest.raises(replayring.UnauthorizedError):
            await client.tables()
    async with aio.connect(server.url, token=token) as client:
        with pytest.raises(replayring.Error, match="cannot trust"):
            await client.tables()


def test_a_table_works_in_one_loop_after_another_and_when_pickled(client, server):
    table = asyncio.run(aio.connect(server.url).create_table("t", capacity=4, fields=X))
    asyncio.run(table.append({"x": 1}))
    assert asyncio.run(pickle.loads(pickle.dumps(table)).size()) == 1


LEAVING = """
import asyncio, os, sys, threading, warnings
import replayring
warnings.simplefilter("ignore", replayring.ShardWarning)

async def main(client):
    table = await client.create_table("t", capacity=8, fields={"x": "int64"})
    empty = await client.create_table("empty", capacity=8, fields={"x": "int64"})
    await table.append({"x": 0})
    kept.extend([table.writer(interval=60), table.batches(1)])
    await kept[0].add({"x": 1})
    await anext(kept[1])
    kept.extend(asyncio.create_task(call) for call in (empty.sample(1), anext(empty.batches(1))))
    await table.size()
    if ending == "close":
        await client.close()
        for call in (*kept[2:], table.size()):
            try:
                await call
            except replayring.Error as error:
                print(error)
        report()

def report():
    print(threading.active_count() - 1, "threads", count_files() - files, "files")

def count_files():
    return sum("socket" in os.readlink(f) for f in os.scandir("/proc/self/fd"))

ending, kept, files = sys.argv[1], [], count_files()
client = replayring.aio.connect(sys.argv[2:])
if ending == "exit":
    asyncio.new_event_loop().run_until_complete(main(client))
else:
    files += 2 * (ending == "close")  # the loop's own
    asyncio.run(main(client))
if ending == "loop":
    report()
"""
CLOSED = "the client was closed during the call\n" * 2 + "the client is closed\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("ending", "has_shards", "printed"),
    [
        ("close", False, f"{CLOSED}0 threads 0 files\n"),
        ("loop", True, "0 threads 0 files\n"),
        ("exit", False, ""),
    ],
)
def test_the_end_sends_a_writers_rows_and_leaves_nothing(
    client, server, start_server, ending, has_shards, printed
):
    urls = [server.url]
    if has_shards:  # one that is down has a thread to probe it
        urls.append((down := start_server()).url)
        down.kill()
    code = f"import replayring.aio\n{LEAVING}"
    done = subprocess.run(
        [sys.executable, "-c", code, ending, *urls], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (0, printed), done.stderr
    assert sorted(client.table("t").scan()["x"].tolist()) == [0, 1]


@in_loop
async def test_hundreds_of_held_appends_starve_nobody(client, server):
    async with aio.connect(server.url) as own:
        queue = await own.create_table("q", capacity=1, fields=X, sampler="fifo")
        other = await own.create_table("other", capacity=1, fields=X)
        files = len(os.listdir("/dev/fd"))
        appends = asyncio.gather(*(queue.append({"x": x}) for x in range(201)))
        await until(lambda: waiters(server) == 200)
        assert len(os.listdir("/dev/fd")) - files < 240
        await other.append({"x": 0})
        assert sorted([int((await queue.sample(1))["x"][0]) for _ in range(201)]) == list(range(201))
        await appends


def test_the_guides_example_runs(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/asyncio.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://127.0.0.1:7420", server.url), {})
    assert client.table("rollouts").info()["consumers"]["train"]["finished"] == 8


@in_loop
async def test_functions_that_cannot_await_say_so(client, server, tmp_path):
    import gymnasium

    from replayring import gym, offline

    async with aio.connect(server.url) as own:
        table = await own.create_table("t", capacity=4, fields={"x": "int64"})
        for function in offline.export_table, offline.import_file, offline.import_d4rl, offline.import_minari:
            with pytest.raises(replayring.InvalidError, match="want one from replayring"):
                function(own, "t", tmp_path / "t.npz")
        with pytest.raises(replayring.InvalidError, match="a table's fields"):
            replayring.encode({"x": 1}, fields=table)
        with pytest.raises(TypeError, match="cannot await"):
            gym.record(gymnasium.make("CartPole-v1"), table.writer())
