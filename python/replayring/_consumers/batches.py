"""An endless iterator of a consumer's batches."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from .._errors import Error, InvalidError, UnavailableError, logger
from .._transport import fork, interrupts, threads
from .._transport.retry import LAST_TRY, LEAST_SILENCE_SECONDS, Cancel, Options
from .batch import ConsumedBatch, Holding, is_failure
from .order import Order, Taken


class _Stream:
    """Holds the batch that is in use, and those that were taken ahead.

    A prefetch never waits on the server. So it cannot hold up an ack, take rows from a process that is
    waiting for them, or make the server think that a held append can never go on.
    """

    def __init__(self, order: Order, depth: int, timeout: float | None) -> None:
        self._order, self._depth, self._timeout = order, depth, timeout
        self._is_closed, self._step = False, 0
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self.current: ConsumedBatch | None = None
        self.left: ConsumedBatch | None = None  # a loop has ended on it, perhaps by an exception
        self._ahead: deque[Taken] = deque()
        self._cancel, self._is_fetching, self._fetched = Cancel(), False, SimpleQueue[None]()

    @property
    def depth(self) -> int:
        """Without a lease, which an alter may add or remove, rows that were taken ahead could be lost."""
        return self._depth if self._order.is_leased else 0

    def next(self) -> ConsumedBatch:
        if self._is_closed:
            raise StopIteration
        options = Options(self._timeout, cancel=self._cancel)
        try:
            if self._order.is_leased or self._ahead or _holding(self.current):  # an alter may end leases
                batch = self._next_leased(options)
            else:
                batch = self._order.take(options, self._step)
                self._step += 1
        except UnavailableError:
            if self._is_closed:
                raise StopIteration from None
            raise
        self.current = batch  # last, or an interrupt could have a batch acked that nobody has seen
        return batch

    def _next_leased(self, options: Options) -> ConsumedBatch:
        self._await_prefetch(None)  # before the ack, so that a seed's batches do not depend on timing
        if holding := _holding(self.current):
            if self.left is self.current:
                holding.leases.give_back()
            else:
                holding.finish()
        self.current = self.left = None
        if (batch := self._take_ahead()) is None:
            batch = self._order.take(options, self._step)
            self._step += 1
        if self._is_closed:
            self.close()
            batch._give_back()
            raise StopIteration
        if len(self._ahead) < self.depth:
            start = threads.starter("replayring-consume", self._prefetch)
            try:
                self._is_fetching = True
                start()
            except RuntimeError:  # Python is exiting
                self._is_fetching = False
        return batch

    def _take_ahead(self) -> ConsumedBatch | None:
        """Returns a prefetched batch, unless some of its rows were expired, removed or given to another."""
        while self._ahead:
            taken = self._ahead[0]
            try:
                is_whole = not taken.leases or taken.leases.are_all_held()
            except Error:  # the ordinary call meets it too
                is_whole = False
            batch = self._order.present(taken) if is_whole else None
            if not is_whole:
                taken.give_back()
            with suppress(ValueError):  # another thread may have closed this
                self._ahead.remove(taken)
            if batch is not None:
                return batch
        return None

    def _prefetch(self) -> None:
        try:
            while len(self._ahead) < self.depth and not self._is_closed:
                self._ahead.append(self._order.take_ahead(LAST_TRY, self._step))
                self._step += 1
        except InvalidError as error:  # a full batch may be more than the table can ever have
            logger.debug("cannot prefetch: %s", error)
            self._depth = 0
        except Exception as error:
            logger.debug("nothing was prefetched: %s", error)
        finally:
            try:
                if self._is_closed:
                    self._release_ahead()
            finally:
                self._is_fetching = False
                self._fetched.put(None)

    def _await_prefetch(self, timeout: float | None) -> None:
        with suppress(Empty):
            while self._is_fetching:
                interrupts.get(self._fetched, timeout)
        if not self._fetched.empty():
            with suppress(Empty):
                self._fetched.get_nowait()
        if self._is_closed:  # a `next` and a `close` may both be waiting
            self._fetched.put(None)

    def _release_ahead(self) -> None:
        with suppress(IndexError):
            while True:
                self._ahead.popleft().give_back()

    def close(self, *, failed: bool = False) -> None:
        self._is_closed = True
        self._cancel.set()
        if holding := _holding(self.current):
            holding.leases.give_back(failed=failed)
        self._await_prefetch(LEAST_SILENCE_SECONDS)
        self._release_ahead()
        self.current = self.left = None


def _holding(batch: ConsumedBatch | None) -> Holding | None:
    return None if batch is None else batch._holding


class ConsumerBatches:
    """Get one from `Consumer.batches`, for one loop at a time. It goes on after an error.

    Each batch is acked when the next is asked for. The one that a loop ends on is not: it is released at no
    cost, as prefetched ones are on `close`. If an exception leaves a `with` block, it is released as failed.
    """

    def __init__(self, order: Order, depth: int, timeout: float | None) -> None:
        self._stream = _Stream(order, depth, timeout)
        weakref.finalize(self, self._stream.close)

    def __iter__(self) -> Iterator[ConsumedBatch]:
        return _Loop(self)

    def __next__(self) -> ConsumedBatch:
        return self._stream.next()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "an iterator of batches cannot be pickled: pass its consumer, and call batches() there"
        )

    def __enter__(self) -> "ConsumerBatches":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stream.close(failed=kind is not None and is_failure(kind))

    @property
    def prefetch(self) -> int:
        """How many batches are taken beyond the one last returned, if the table has them."""
        return self._stream.depth

    def close(self) -> None:
        """Releases the rows that were not acked, at no cost, and ends a `next`. Any thread may call it."""
        self._stream.close()


class _Loop(Iterator[ConsumedBatch]):
    """What a `for` statement holds. It marks the batch that the loop ends on, so that nothing acks it."""

    def __init__(self, batches: ConsumerBatches) -> None:
        self._batches, self._stream = batches, batches._stream
        self._last: ConsumedBatch | None = None

    def __next__(self) -> ConsumedBatch:
        self._last = None  # its body has run to the end
        self._last = self._stream.next()
        return self._last

    def __del__(self) -> None:
        if self._last is not None and self._last is self._stream.current:
            self._stream.left = self._last
