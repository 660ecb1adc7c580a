"""Helpers for the tests of replayring.aio."""

import asyncio
import functools
import json
import time
import urllib.request

import pytest
from faulty_link import Delay

HANG_SECONDS = 60

# When a call is cancelled, relative to its being applied.
BEFORE, AFTER, AT_THE_END = "request on its way", "reply on its way", "result not handed over"


def in_loop(test):
    """Lets pytest run a test that is a coroutine."""

    @functools.wraps(test)
    def run(*args, **fixtures):
        asyncio.run(asyncio.wait_for(test(*args, **fixtures), HANG_SECONDS))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def waiters(server):
    """Returns how many requests wait on the server."""
    with urllib.request.urlopen(f"{server.url}/v1/waiters") as reply:
        return json.load(reply)["total"]


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def cancel_at(moment, link, client, call):
    """Cancels a call whose first request is its change. It returns once the server has answered that."""
    if moment == AT_THE_END:
        task = asyncio.ensure_future(call)
        await asyncio.sleep(0)
        assert not task.done()
        while client._runner._jobs:  # with the loop held up, the task cannot take its result
            time.sleep(0.001)
        await cancel(task)
        return
    link.faults.append(delay := Delay("request" if moment == BEFORE else "reply"))
    task = asyncio.ensure_future(call)
    await until(delay.has_come.is_set)
    await cancel(task)
    delay.go.set()
    await until(delay.is_answered.is_set)
