"""Gives the threads that work for `replayring.aio` what Ctrl-C gives the main thread.

A cancelled call gets `Interrupted` once, at its next wait. So it is cleaned up by the code that cleans up
after Ctrl-C, which may itself make calls. Outside a `Scope`, these functions only wait.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar
from weakref import WeakSet

if TYPE_CHECKING:
    from .exits import Holder

_T = TypeVar("_T")

CANCEL, FORCE = 1, 2  # the second also ends the cleaning up


class Interrupted(BaseException):
    """Like KeyboardInterrupt, it is no failure of the server or of the caller."""


class Scope:
    """The waits of one call, or those of all the threads that a client's calls leave running."""

    def __init__(self, background: "Scope | None" = None) -> None:
        self.background = background or self
        self.threads: WeakSet[threading.Thread] = WeakSet()
        self.holders: WeakSet[Holder] = WeakSet()
        self.undos: list[Callable[[], object]] = []
        self.level = 0
        self.lock = threading.RLock()  # the garbage collector may run a finalizer under it
        self.wakers: dict[Callable[[], object], int] = {}  # with the level that each heeds

    def run(self, work: Callable[[], _T], heeds: int) -> _T:
        """Runs `work` on this thread, to be interrupted from that level on."""

        def enter() -> _T:
            _current.set((self, heeds))
            return work()

        return copy_context().run(enter)

    def interrupt(self, level: int) -> None:
        """Any thread may call it, and it does not wait."""
        with self.lock:
            self.level = max(self.level, level)
            for wake, heeds in self.wakers.items():
                if level >= heeds:
                    wake()


_current: ContextVar[tuple[Scope, int] | None] = ContextVar("replayring.scope", default=None)

current = _current.get
resume = _current.set  # given what `current` returned before an interrupt, it lets that come again


def check() -> None:
    """Raises if the call has been cancelled, and has not been told yet."""
    if (state := current()) and state[0].level >= state[1]:
        _current.set((state[0], FORCE))
        raise Interrupted


@contextmanager
def woken_by(wake: Callable[[], object]) -> Iterator[None]:
    """Surrounds a wait that `wake` ends from another thread. It is never called after the block."""
    if not (state := current()):
        yield
        return
    scope, heeds = state
    with scope.lock:
        check()
        scope.wakers[wake] = heeds
    try:
        yield
    finally:
        with scope.lock:
            del scope.wakers[wake]


def get(queue: "SimpleQueue[_T | None]", timeout: float | None = None) -> _T | None:
    """Is `queue.get`. An interrupt may leave a None in the queue."""
    if not current():
        return queue.get(timeout=timeout)
    with woken_by(lambda: queue.put(None)):
        item = queue.get(timeout=timeout)
    if item is None:
        check()
    return item


def sleep(seconds: float) -> None:
    if not current():
        time.sleep(seconds)
        return
    with suppress(Empty):
        get(SimpleQueue(), seconds)


def defer() -> None:
    """Lets the rest of this call run even if it is cancelled, since half of it would be worse.

    Code that a wait may follow must `resume` when it is done.
    """
    if state := current():
        _current.set((state[0], FORCE))


def if_dropped(undo: Callable[[], object]) -> None:
    """Says how to give back what this call has taken, should it return to a caller who has cancelled it.

    `undo` may make calls. It does not run if the call raises.
    """
    if (state := current()) and state[0] is not state[0].background:
        state[0].undos.append(undo)


def has_undo() -> bool:
    return bool((state := current()) and state[0].undos)
