"""One blocking call, on a thread of its own."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from .._errors import Error, logger
from .._transport import threads
from .._transport.interrupts import CANCEL, FORCE, Interrupted, Scope


class Job:
    """Its result either reaches the coroutine that waits for it, or is given back."""

    def __init__(self, work: Callable[[], Any], heeds: int, background: Scope, running: set["Job"]) -> None:
        """Starts the work, to be interrupted from the level `heeds` on. It is in `running` until it ends."""
        self.scope, self.ended, self._running = Scope(background), threading.Event(), running
        self._result: Any = None
        self._error: BaseException | None = None
        self._has_returned = self._is_dropped = False
        self._waiter: asyncio.Future[None] | None = None
        running.add(self)
        try:
            threads.submit(partial(copy_context().run, self._run, work, heeds), self._end)
        except RuntimeError as error:
            running.discard(self)
            raise Error(
                f"cannot start a thread for the call, with {len(running)} under way: {error}"
            ) from error

    async def wait(self, timeout: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        self._waiter = waiter = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, _wake, waiter)
        try:
            if not self.ended.is_set():
                await waiter
        finally:
            if timer:
                timer.cancel()

    def outcome(self) -> Any:
        """Returns or raises what the work did. It keeps neither, since a batch holds shared memory."""
        try:
            if isinstance(self._error, Interrupted):
                raise Error("the client was closed during the call") from None
            if self._error:
                raise self._error
            return self._result
        finally:
            self._result = self._error = None
            self.scope.undos.clear()

    def drop(self) -> "Job":
        """Cancels the work, and returns the job whose end means that nothing is left of it."""
        with self.scope.lock:
            self._is_dropped, has_returned = True, self._has_returned
        if has_returned and self.scope.undos:
            return Job(self._give_back, FORCE, self.scope.background, self._running)
        self.scope.interrupt(CANCEL)
        return self

    def _run(self, work: Callable[[], Any], heeds: int) -> None:
        try:
            self._result = self.scope.run(work, heeds)
        except BaseException as error:
            self._error = error
            self.scope.undos.clear()
        with self.scope.lock:
            self._has_returned, is_dropped = True, self._is_dropped
        if is_dropped:
            self.scope.run(self._give_back, FORCE)

    def _give_back(self) -> None:
        undos, self.scope.undos = self.scope.undos, []
        for undo in reversed(undos):
            try:
                undo()
            except (Exception, Interrupted) as error:
                logger.warning("what a cancelled call had taken was not given back: %r", error)
        self._result = self._error = None

    def _end(self) -> None:
        self._running.discard(self)
        self.ended.set()
        if waiter := self._waiter:
            with suppress(RuntimeError):  # the loop has closed
                waiter.get_loop().call_soon_threadsafe(_wake, waiter)


def _wake(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)
