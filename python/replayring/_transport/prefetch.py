"""Makes an endless series of calls ahead of their use."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from .._cuda.slots import WantedGpu
from .._data.arrays import Columns
from .._errors import Error, UnavailableError, logger
from . import fork
from .call import Call, Reply
from .http import CONNECTION_ERRORS
from .retry import Cancel, Options, deadline_after, wait_until
from .server import Target
from .session import Session, SlotMemory
from .slots import slot_size

_JOIN_SECONDS = 2.0
_NO_ROOM = "no shared memory for batches of %d bytes, so they are slower; see --max-shared"


class DeferredCall(Protocol):
    """A call whose inputs may not have arrived yet, from a GPU for example."""

    def is_ready(self) -> bool: ...

    def resolve(self) -> Call:
        """Waits for the inputs."""


class Prefetcher(ABC):
    """Keeps `depth` calls under way beyond the one whose reply was returned last. A subclass makes the calls.

    While all goes well a pipeline runs them in order: a session, or else a thread. A pipeline never retries
    and never reports. After any failure it is dropped, and the oldest call is run as an ordinary one, which
    waits, retries and raises. A new pipeline then takes the rest. So a call that is made ahead may run twice,
    and its verb must not be one that `changes`. With a depth of 0 and no GPU, every call is an ordinary one.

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
        self._lock, self._cancel = threading.RLock(), Cancel()  # reentrant, since a signal handler may close
        self.pipeline: Session | _ThreadPipeline | None = None
        self._late_errors: deque[Error] = deque()  # found after their cause had returned, and not yet raised

    @property
    def slot_memory(self) -> SlotMemory:
        """Where the server now puts the replies."""
        return pipeline.slot_memory if (pipeline := self.pipeline) else "none"

    @abstractmethod
    def _new_call(self) -> Call | DeferredCall:
        """Returns the next call of the series."""

    def next(self) -> Reply:
        """Returns the oldest call's reply. After an exception, it can be asked for again."""
        with self._lock:
            if self._closed:
                raise StopIteration
            if self._late_errors:  # before anything changes, so that the series stays the same
                raise self._late_errors.popleft()
            began, pipeline, reply = time.monotonic(), self.pipeline, None
            try:
                if pipeline:
                    self._calls.append(call := self._new_call())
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
            except BaseException:  # Ctrl-C too
                self._drop_pipeline()
                raise
            self._calls.popleft()
            return reply

    def stop(self) -> None:
        """Withdraws the calls, and ends a `next` that is waiting. Any thread may call it."""
        self._closed = True
        self._cancel.set()
        if pipeline := self.pipeline:
            pipeline.interrupt()
        with self._lock:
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
            call = self._calls[index] = call.resolve()
        return call

    def _restart(self, began: float) -> Reply:
        self._drop_pipeline()
        if self._closed:  # by another thread, or by a signal handler
            raise StopIteration
        while len(self._calls) <= self.depth:
            self._calls.append(self._new_call())
        call = self._resolve(0)
        timeout = None if self._timeout is None else max(0.0, began + self._timeout - time.monotonic())
        try:
            reply = self._run(call, Options(timeout, cancel=self._cancel))
        except UnavailableError:
            if self._closed:
                raise StopIteration from None
            raise
        if self.depth or self._gpu:
            try:
                self._start_pipeline(call, reply.result)
            except (Error, *CONNECTION_ERRORS) as error:  # the next ordinary call meets it too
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
            session.start_pipeline(wait_until(deadline_after(self._timeout)))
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
        pipeline, self.pipeline = self.pipeline, None
        if pipeline:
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
        self._thread = threading.Thread(target=work, name="replayring-batches", daemon=True)
        self._thread.start()

    def interrupt(self) -> None:
        self._cancel.set()
        self._calls.put(None)
        self._replies.put(None)

    def finish(self) -> None:
        self.interrupt()
        if self._thread is not threading.current_thread():  # the garbage collector may close us from there
            self._thread.join(_JOIN_SECONDS)

    def _work(self, target: Target, options: Options) -> None:
        try:
            while (call := self._calls.get()) and not self._cancel.is_set:
                self._replies.put(target.call(call, options))
        except Exception:  # the caller runs the call again, and so gets the error where it can handle it
            self._replies.put(None)
