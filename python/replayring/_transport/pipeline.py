"""Pipelines, which run a series of calls in order and ahead of their use."""

import threading
from collections import deque
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .._cuda.fallback import NOT_LOCAL
from .._cuda.slots import WantedGpu
from .._data.arrays import Columns
from .._errors import Error, logger
from . import interrupts, threads
from .call import Call, Refusal, Reply
from .retry import SILENCE_SECONDS, Cancel, Options, deadline_after, wait_until
from .session import Session, SlotMemory
from .shared import SharedSession
from .slots import slot_size

if TYPE_CHECKING:
    from .server import Target

_JOIN_SECONDS = 2.0
_SMALL_BYTES = 256 << 10  # of a reply that is read sooner than a thread could hand it over
SOCKET_BYTES = 4 << 20  # what a connection's buffers grow to hold
_NO_ROOM = "no shared memory for batches of %d bytes, so they are slower; see --max-shared"


class Pipeline(Protocol):
    """It never retries and never reports. After anything but a `Reply` it must be finished."""

    slot_memory: SlotMemory  # where the server puts the replies

    def send(self, call: Call) -> None:
        """Does not wait for the call's answer."""

    def receive(self) -> Reply | Refusal | None:
        """Returns the answer to the oldest call. It may raise an OSError."""

    def interrupt(self) -> None:
        """Withdraws the calls that wait, and ends a `receive`. Any thread may call it."""

    def finish(self) -> None: ...


class Series(NamedTuple):
    """What a pipeline is for."""

    call: Call  # one of the calls
    example: Columns  # its results
    depth: int  # how many are sent ahead
    timeout: float | None
    gpu: WantedGpu | None

    @property
    def is_small(self) -> bool:
        """Whether the replies can wait in the socket. If not, a thread reads them while the caller works."""
        size = slot_size(self.example)
        return size <= _SMALL_BYTES and self.depth * size <= SOCKET_BYTES


def on_session(session: Session, series: Series) -> Pipeline:
    """Takes a new session, and closes it on failure."""
    try:
        if isinstance(session, SharedSession):
            _map_slots(session, series)
        elif series.gpu:
            series.gpu.fallback.warn(NOT_LOCAL)
        session.start_pipeline(wait_until(deadline_after(series.timeout)), SILENCE_SECONDS)
        return session if session.slot_memory != "none" or series.is_small else ThreadPipeline(session)
    except BaseException:
        session.abandon()
        raise


def _map_slots(session: SharedSession, series: Series) -> None:
    """Gives the session slots for replies like the example: on the GPU if it can, or else on the host."""
    size = slot_size(series.example)
    if gpu := series.gpu:
        try:
            make = partial(gpu.map_slot, session, series.call.route, series.example)
            session.use_slots(series.depth, size, make)
            return
        except Error as error:
            gpu.fallback.warn(error)
    try:
        session.use_slots(series.depth, size)
    except Error:
        logger.warning(_NO_ROOM, size)


class SerialPipeline:
    """Runs each call as an ordinary one when its reply is asked for. It is meant for a `ThreadPipeline`."""

    slot_memory: SlotMemory = "none"

    def __init__(self, target: "Target", timeout: float | None) -> None:
        self._target, self._calls, self._cancel = target, deque[Call](), Cancel()
        self._options = Options(timeout, fail_fast=True, cancel=self._cancel)

    def send(self, call: Call) -> None:
        self._calls.append(call)

    def receive(self) -> Reply:
        return self._target.call(self._calls.popleft(), self._options)

    def interrupt(self) -> None:
        self._cancel.set()

    finish = interrupt


class ThreadPipeline:
    """Drives another pipeline from a thread, which the first call starts."""

    slot_memory: SlotMemory = "none"

    def __init__(self, inner: Pipeline) -> None:
        self._inner = inner
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._replies: SimpleQueue[Reply | Refusal | None] = SimpleQueue()
        self._is_running, self._joiners = False, list[SimpleQueue[None]]()
        self._has_started = self._is_interrupted = False
        self._thread: int | None = None

    def send(self, call: Call) -> None:
        self._calls.put(call)
        if not self._has_started:
            start = threads.starter("replayring-batches", self._work)
            try:
                self._has_started = self._is_running = True
                start()
            except RuntimeError:  # Python is exiting
                self._is_running = False
                self._replies.put(None)

    def receive(self) -> Reply | Refusal | None:
        return interrupts.get(self._replies)

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._calls.put(None)
        self._replies.put(None)
        self._inner.interrupt()

    def finish(self) -> None:
        self.interrupt()
        ended: SimpleQueue[None] = SimpleQueue()
        self._joiners.append(ended)
        if not self._is_running:
            self._inner.finish()
        elif self._thread != threading.get_ident():  # the garbage collector may close us from the thread
            with suppress(Empty):
                ended.get(timeout=_JOIN_SECONDS)

    def _work(self) -> None:
        self._thread = threading.get_ident()
        with suppress(Exception):  # the caller runs the call again, and gets the error where it can handle it
            self._relay()
        self._replies.put(None)
        self._inner.finish()
        self._is_running = False
        for ended in self._joiners:
            ended.put(None)

    def _relay(self) -> None:
        """Sends all the calls that have come before it waits for a reply, until one fails."""
        unanswered = 0
        while not self._is_interrupted:
            if unanswered and self._calls.empty():
                if type(reply := self._inner.receive()) is not Reply:
                    return
                self._replies.put(reply)
                unanswered -= 1
            elif call := self._calls.get():
                self._inner.send(call)
                unanswered += 1
