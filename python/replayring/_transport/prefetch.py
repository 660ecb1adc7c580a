"""Makes an endless series of calls ahead of their use."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Protocol

from .._cuda.slots import WantedGpu
from .._errors import Error, logger
from . import fork
from .call import Call, Reply
from .http import CONNECTION_ERRORS
from .pipeline import Pipeline, Series
from .retry import Cancel, Options
from .server import Target
from .session import SlotMemory


class DeferredCall(Protocol):
    """A call that may not be ready to go: its inputs are still on a GPU, for example."""

    def is_ready(self) -> bool: ...


class Receipt:
    """Keeps a reply from the moment that its call is forgotten, since Ctrl-C can lose a returned value."""

    reply: Reply | None = None
    user: object = None  # the one call that is now filling it or handing it over


class Prefetcher(ABC):
    """Keeps `depth` calls under way beyond the one whose reply was returned last. A subclass makes the calls.

    While all goes well a pipeline runs them. After any failure it is dropped, and the oldest call is run as
    an ordinary one, which waits, retries and raises. A new pipeline then takes the rest. So a call that is
    made ahead may run twice, and may change only what its stamp covers. With a depth of 0 and no GPU, every
    call is an ordinary one.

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
        self.cancel.was_set, self._is_in_next = self._closed, False
        self.pipeline: Pipeline | None = None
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

    def next(self, receipt: Receipt | None = None) -> Reply:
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
            if receipt is not None:
                receipt.reply = reply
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

    def _send_ready(self, pipeline: Pipeline, count: int) -> None:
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
                series = Series(call, reply.result, self.depth, self._timeout, self._gpu)
                self.pipeline = pipeline = self._target.open_pipeline(series)
                self._send_ready(pipeline, self.depth)
            except (Error, RuntimeError, *CONNECTION_ERRORS) as error:  # the next ordinary call meets it too
                logger.debug("cannot prefetch: %s", error)
                self._drop_pipeline()
        return reply

    def _run(self, call: Call, options: Options) -> Reply:
        """Runs the oldest call as an ordinary one. A subclass may recover from a refusal here."""
        return self._target.call(call, options)

    def _drop_pipeline(self) -> None:
        if pipeline := self.pipeline:
            pipeline.interrupt()  # first, so that its calls end even if Ctrl-C stops the rest
            self.pipeline = None
            pipeline.finish()
