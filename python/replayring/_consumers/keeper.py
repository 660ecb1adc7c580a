"""One thread for each client, which renews leases and gives back what no caller has got."""

import math
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol
from weakref import WeakKeyDictionary

from .._errors import logger
from .._transport import exits, fork, interrupts, threads
from .._transport.retry import Cancel
from .._transport.server import Server, Target

RETRY_SECONDS = 0.25  # after a chore has failed
# The thread's longest sleep. It lingers for one, so that a loop of short batches does not start it for each.
NAP_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0  # with a silent server, as the client closes


class Chore(Protocol):
    def due(self) -> float | None:
        """Returns when to tend it next, by `time.monotonic`, or None if it is finished."""

    def tend(self) -> None:
        """Makes one brief try, and moves `due` on even if it raises."""

    def wind_up(self) -> None:
        """Gives back all that it holds, as the client closes or the process ends."""


class Keeper:
    """`watch` takes no lock and makes no request, so a finalizer or a signal handler may call it."""

    def __init__(self) -> None:
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._chores: set[Chore] = set()
        self._alarm: SimpleQueue[None] = SimpleQueue()
        self._running, self._wakes_at = threading.Lock(), math.inf
        self._thread: threading.Thread | None = None
        self._lingers = True
        self.waits: set[Cancel] = set()  # of the consumes and opens under way

    def watch(self, chore: Chore) -> None:
        """Call it whenever a chore has become due sooner."""
        if (due := chore.due()) is None:
            self._drop(chore)
            return
        self._chores.add(chore)
        self._lingers = True
        if not self._running.locked():
            exits.watch(self)
            with suppress(RuntimeError):  # Python is exiting, and will wind the chores up
                threads.starter("replayring-leases", self._work)()
        elif due < self._wakes_at:
            self._alarm.put(None)

    def _drop(self, chore: Chore) -> None:
        self._chores.discard(chore)
        if chore.due() is not None:  # another thread has given it more to do
            self.watch(chore)

    def _work(self) -> None:
        running = self._running
        while self._chores and running.acquire(blocking=False):
            try:
                self._thread = threading.current_thread()
                self._tend_all()
            finally:
                running.release()

    def _tend_all(self) -> None:
        """Returns once there have been no chores for a while."""
        while True:
            self._wakes_at = math.inf  # until it is known again, every new chore sounds the alarm
            wakes_at = min(map(self._tend, self._chores.copy()), default=math.inf)
            self._wakes_at = wakes_at = min(wakes_at, time.monotonic() + NAP_SECONDS)
            if not (self._chores or self._lingers):
                return
            try:
                interrupts.get(self._alarm, max(0.0, wakes_at - time.monotonic()))
            except Empty:
                if not self._chores:
                    return

    def _tend(self, chore: Chore) -> float:
        """Tends a chore if it is due, and returns when it is due next."""
        if (due := chore.due()) is not None and due <= time.monotonic():
            try:
                chore.tend()
            except Exception as error:  # the batch's own next call meets it too
                logger.debug("cannot renew or give back rows now: %s", error)
            due = chore.due()
        if due is None:
            self._drop(chore)
        return math.inf if due is None else due

    def close(self) -> None:
        """Ends the waits, gives back all that is held, and lets the thread go. It can be used again."""
        for cancel in self.waits.copy():
            cancel.set()
        self._close_quietly()
        for chore in self._chores.copy():
            if chore.due() is None:
                self._drop(chore)
        self._lingers = False
        self._alarm.put(None)
        if not self._chores and (thread := self._thread) and thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)

    def _close_quietly(self) -> None:
        silent_since = time.monotonic()
        for chore in self._chores.copy():
            try:
                chore.wind_up()
                silent_since = time.monotonic()
            except Exception as error:
                logger.warning("some rows were not given back, and stay leased for now: %s", error)
                if time.monotonic() - silent_since > _PATIENCE_SECONDS:  # or each batch would wait as long
                    return


_by_server: WeakKeyDictionary[Server, Keeper] = WeakKeyDictionary()


def keeper_of(target: Target) -> Keeper:
    server = target.servers[0]
    return _by_server.get(server) or _by_server.setdefault(server, Keeper())
