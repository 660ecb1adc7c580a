"""Runs one client's calls off the event loop, and ends all that they have started."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

from .._client import Client
from .._errors import Error, InvalidError, logger
from .._transport import exits, fork, threads
from .._transport.interrupts import CANCEL, FORCE, Interrupted, Scope
from .job import Job

_T = TypeVar("_T")

SETTLE_SECONDS = 1.0  # that a cancelled coroutine waits for its call to be withdrawn. That then goes on alone
_CLOSE_SECONDS = 3.0  # that closing waits for calls to be withdrawn
_FORCED_SECONDS = 6.0  # and then for threads to end. Only connecting, which takes 5 s, cannot be interrupted


class Runner:
    """Each call has a thread for as long as it lasts, so none waits behind another."""

    def __init__(self, client: Client) -> None:
        self.client, self.is_closed = client, False
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._background, self._jobs = Scope(), set[Job]()
        self.iterators: WeakSet[exits.Holder] = WeakSet()
        self._loops: dict[asyncio.AbstractEventLoop, AsyncGenerator[None, None]] = {}
        self._closer: threading.Thread | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.client,)

    async def call(self, work: Callable[[], _T], heeds: int = CANCEL) -> _T:
        """Returns what `work` does on another thread. With `heeds` at FORCE, a cancel leaves it running."""
        self._check_open()
        if (loop := asyncio.get_running_loop()) not in self._loops:
            self._loops[loop] = self._last_until(loop)
            await anext(self._loops[loop])
        job = Job(work, heeds, self._background, self._jobs)
        try:
            await job.wait()
        except BaseException as error:
            last = job.drop()
            if isinstance(error, asyncio.CancelledError):
                await last.wait(SETTLE_SECONDS)
            raise
        result: _T = job.outcome()
        return result

    def call_here(self, work: Callable[[], _T]) -> _T:
        """Runs work that sends nothing. Closing the client closes what it makes."""
        self._check_open()
        scope = Scope(self._background)
        scope.interrupt(FORCE)  # so that a request is never made on the loop
        try:
            return scope.run(work, FORCE)
        except Interrupted:
            raise InvalidError("the table has been altered since it was opened: open it again") from None

    def start(self, work: Callable[[], object]) -> None:
        """Starts work that nobody waits for. Any thread may call it."""
        with suppress(Error):  # Python is exiting
            Job(work, FORCE, self._background, self._jobs)

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._begin_ending()
        await self._await_ending()
        if watcher := self._loops.pop(asyncio.get_running_loop(), None):
            await watcher.aclose()

    def _check_open(self) -> None:
        if self.is_closed:
            raise Error("the client is closed")

    async def _last_until(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """A loop closes its generators as it ends, and that is the only notice that it gives."""
        try:
            yield
        finally:
            self._loops.pop(loop, None)
            if not self.is_closed and all(other.is_closed() for other in list(self._loops)):
                self._begin_ending()
            await self._await_ending()

    def _begin_ending(self) -> None:
        """It has a thread of its own, so that it outlasts a cancel, and can wait for the workers."""
        end = partial(self._end, self._background, self._jobs, list(self.iterators))
        self._background, self._jobs, self.iterators = Scope(), set(), WeakSet()
        self._closer = threading.Thread(target=end, name="replayring-close", daemon=False)
        self._closer.start()

    async def _await_ending(self) -> None:
        pause = 0.001
        while self._closer and self._closer.is_alive():
            await asyncio.sleep(pause := min(2 * pause, 0.02))

    def _end(self, background: Scope, jobs: set[Job], iterators: list[exits.Holder]) -> None:
        _interrupt(jobs, CANCEL, time.monotonic() + _CLOSE_SECONDS)
        background.run(partial(_close_each, iterators), FORCE)
        with background.lock:
            holders = list(background.holders)
        background.run(partial(_close_each, holders), FORCE)
        background.interrupt(FORCE)
        _interrupt(jobs, FORCE, deadline := time.monotonic() + _FORCED_SECONDS)
        with background.lock:
            started = list(background.threads)
        for thread in started:
            thread.join(max(0.0, deadline - time.monotonic()))
        self.client._close_idle()
        threads.end_idle_workers()


def _interrupt(jobs: set[Job], level: int, deadline: float) -> None:
    """Returns when they have ended, with those that give back their results, or at the deadline."""
    while some := jobs.copy():
        for job in some:
            job.scope.interrupt(level)
        if not all(job.ended.wait(max(0.0, deadline - time.monotonic())) for job in some):
            return


def _close_each(holders: Iterable[exits.Holder]) -> None:
    for outcome in threads.run_all([holder._close_quietly for holder in holders]):
        if isinstance(outcome, Exception):
            logger.warning("closing the client: %s", outcome)
