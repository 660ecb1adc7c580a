"""Makes an endless series of calls ahead of their use."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Protocol

from .._cuda.slots import WantedGpu
from .._data.arrays import Columns
from .._errors import Error, logger
from . import fork, threads
from .call import Call, Reply
from .http import CONNECTION_ERRORS
from .retry import SILENCE_SECONDS, Cancel, Options, deadline_after, wait_until
from .server import Target
from .session import Session, SlotMemory
from .slots import slot_size

_JOIN_SECONDS = 2.0
_NO_ROOM = "no shared memory for batches of %d bytes, so they are slower; see --max-shared"


class DeferredCall(Protocol):
    """A call that may not be ready to go: its inputs are still on a GPU, for example."""

    def is_ready(self) -> bool: ...


class Prefetcher(ABC):
    """Keeps `depth` calls under way beyond the one whose reply was returned last. A subclass makes the calls.

    While all goes well a pipeline runs them in order: a session, or else a thread. A pipeline never retries
    and never reports. After any failure it is dropped, and the oldest call is run as an ordinary one, which
    waits, retries and raises. A new pipeline then takes the rest. So a call that is made ahead may run twice,
    and may change only what its stamp covers. With a depth of 0 and no GPU, every call is an ordinary one.

    A deferred call holds back those behind it, until it is ready or its reply is asked for. So the order in
    which the server sees the calls never depends on timing.
    """

    def __init__(self, target: Target, depth: int, timeout: float | None, gpu: WantedGpu | None) -> None:
        self._target, self.depth, self._timeout, self._gpu = target, depth, timeout, gpu
        self._calls: deque[Call | DeferredCall] = deque()  # not yet returned. Between steps there are `depth`
        self._held_back = 0  # how many of the newest the pipeline has not been sent
        self._closed = False
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._lock, self.cancel = threading.RLock(), Cancel()  # reentrant, since a signal handler may close
        self.cancel.is_set, self._is_in_next = self._closed, False
        self.pipeline: Session | _ThreadPipeline | None = None
        self._late_errors: deque[Error] = deque()  # found after their cause had returned, and not yet raised

    @property
    def slot_memory(self) -> SlotMemory:
        """Where the server now puts the replies."""
        return pipeline.slot_memory if (pipeline := self.pipeline) else "none"

    @abstractmethod
    def _add_call(self) -> None:
        """Appends the next call of the series to `_calls`."""

    @abstractmethod
    def _resolve_deferred(self, call: DeferredCall, options: Options) -> Call:
        """Waits until the call can go. Unless it is ready, every earlier one has been answered."""

    def next(self) -> Reply:
        """Returns the oldest call's reply. After an exception, it can be asked for again."""
        with self._lock:
            if self._closed:
                raise StopIteration
            if self._late_errors:  # before anything changes, so that the series stays the same
                raise self._late_errors.popleft()
            began, pipeline, reply = time.monotonic(), self.pipeline, None
            try:
                self._is_in_next = True
                if pipeline:
                    self._add_call()
                    call = self._calls[-1]
                    try:
                        if self._held_back or type(call) is not Call:
                            self._send_ready(pipeline, self._held_back + 1)
                        else:
                            pipeline.send(call)
                        reply = pipeline.receive()
                    except OSError:
                        pass  # the ordinary call below finds out what is wrong
                if type(reply) is not Reply:
                    reply = self._restart(began)
                if self._closed:
                    self._drop_pipeline()
            except BaseException as error:  # Ctrl-C too
                self._drop_pipeline()
                if self._closed and isinstance(error, Error):  # by another thread, or by a signal handler
                    raise StopIteration from None
                raise
            finally:
                self._is_in_next = False
            del self._calls[0]
            return reply

    def stop(self) -> None:
        """Withdraws the calls, and ends a `next` that is waiting. Any thread may call it."""
        self._closed = True
        self.cancel.set()
        if pipeline := self.pipeline:
            pipeline.interrupt()
        with self._lock:
            # A `next` that a signal handler has interrupted still uses the socket, and drops it itself.
            if not self._is_in_next:
                self._drop_pipeline()

    def _send_ready(self, pipeline: "Session | _ThreadPipeline", count: int) -> None:
        """Sends the newest `count` calls, as far as they are ready. It waits only for the oldest of all."""
        while count:
            call = self._calls[-count]
            if not (isinstance(call, Call) or count == len(self._calls) or call.is_ready()):
                break
            pipeline.send(self._resolve(-count))
            count -= 1
        self._held_back = count

    def _resolve(self, index: int) -> Call:
        call = self._calls[index]
        if not isinstance(call, Call):
            call = self._calls[index] = self._resolve_deferred(call, Options(cancel=self.cancel))
        return call

    def _restart(self, began: float) -> Reply:
        self._drop_pipeline()
        if self._closed:
            raise StopIteration
        while len(self._calls) <= self.depth:
            self._add_call()
        call = self._resolve(0)
        timeout = None if self._timeout is None else max(0.0, began + self._timeout - time.monotonic())
        reply = self._run(call, Options(timeout, cancel=self.cancel))
        if self.depth or self._gpu:
            try:
                self._start_pipeline(call, reply.result)
            except (Error, RuntimeError, *CONNECTION_ERRORS) as error:  # the next ordinary call meets it too
                logger.debug("cannot prefetch: %s", error)
                self._drop_pipeline()
        return reply

    def _run(self, call: Call, options: Options) -> Reply:
        """Runs the oldest call as an ordinary one. A subclass may recover from a refusal here."""
        return self._target.call(call, options)

    def _start_pipeline(self, call: Call, example: Columns) -> None:
        session = self._target.open_session()
        if isinstance(session, Session):
            self.pipeline = session
            self._map_slots(session, call, example)
            session.start_pipeline(wait_until(deadline_after(self._timeout)), SILENCE_SECONDS)
        elif self._gpu:
            self._gpu.fallback.warn(session)
        if self.pipeline is None or self.pipeline.slot_memory == "none":
            self._drop_pipeline()
            self.pipeline = _ThreadPipeline(self._target, self._timeout)
        self._send_ready(self.pipeline, self.depth)

    def _map_slots(self, session: Session, call: Call, example: Columns) -> None:
        """Gives the session slots for replies like the example: on the GPU if it can, or else on the host."""
        size = slot_size(example)
        if gpu := self._gpu:
            try:
                session.use_slots(self.depth, size, partial(gpu.map_slot, session, call.route, example))
                return
            except Error as error:
                gpu.fallback.warn(error)
        try:
            session.use_slots(self.depth, size)
        except Error:
            logger.warning(_NO_ROOM, size)

    def _drop_pipeline(self) -> None:
        if pipeline := self.pipeline:
            pipeline.interrupt()  # first, so that its calls end even if Ctrl-C stops the rest
            self.pipeline = None
            pipeline.finish()


class _ThreadPipeline:
    """Runs calls one after another on a thread, where no session can. It stops at the first that fails."""

    slot_memory: SlotMemory = "none"

    def __init__(self, target: Target, timeout: float | None) -> None:
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()
        self.send, self.receive = self._calls.put, self._replies.get
        self._cancel = Cancel()
        options = Options(timeout, fail_fast=True, cancel=self._cancel)
        work = partial(self._work, target, options)
        self._has_ended, self._joiners = False, list[SimpleQueue[None]]()
        self._thread: int | None = None
        threads.starter("replayring-batches", work)()

    def interrupt(self) -> None:
        self._cancel.set()
        self._calls.put(None)
        self._replies.put(None)

    def finish(self) -> None:
        self.interrupt()
        ended: SimpleQueue[None] = SimpleQueue()
        self._joiners.append(ended)
        # The garbage collector may close us from the thread itself.
        if not self._has_ended and self._thread != threading.get_ident():
            with suppress(Empty):
                ended.get(timeout=_JOIN_SECONDS)

    def _work(self, target: Target, options: Options) -> None:
        self._thread = threading.get_ident()
        try:
            while (call := self._calls.get()) and not self._cancel.is_set:
                self._replies.put(target.call(call, options))
        except Exception:  # the caller runs the call again, and so gets the error where it can handle it
            self._replies.put(None)
        self._has_ended = True
        for ended in self._joiners:
            ended.put(None)
