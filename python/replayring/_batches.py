"""An endless iterator of samples, drawn ahead of their use."""

import operator
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np

from ._batch import Batch, with_epoch
from ._cuda.fallback import Detour
from ._cuda.slots import HOST_IDS
from ._data.arrays import Columns, as_array
from ._data.priorities import Part, Update, arrive_by, have_arrived, join, make_update
from ._data.torch import find_device, to_torch
from ._errors import ConflictError, Error, InvalidError, UnavailableError
from ._transport import fork
from ._transport.orders import Feed, Order, ThreadFeed
from ._transport.pipeline import Pipeline, WantedGpu, open_pipeline
from ._transport.resource import Reply, Store
from ._transport.server import Cancel, Policy, deadline_after, logger

_DEFAULT_PREFETCH, _MOST_PREFETCH = 3, 64
_PARTING_SECONDS = 10.0  # for priorities that are still on a GPU, whose stream may be stuck for good


class DrawnBatch(Batch):
    """A batch from `Table.batches`. It stays as it is for as long as any part of it is held."""

    __slots__ = ("_epoch", "_ids", "_stream")

    def __init__(self, tensors: Mapping[str, Any], ids: Any, epoch: str | None, stream: "_Stream") -> None:
        self._tensors, self._ids, self._epoch, self._stream = tensors, ids, epoch, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._tensors,)

    def update_priorities(self, priorities: Any) -> None:
        """Sets a priority for each row or window. They are copied now, and go with the next request.

        A CUDA array is read in the background, so a bad value in it raises from a later `next` or `close`.
        """
        ids = self._ids if type(self._ids) is np.ndarray else as_array("_id", self._ids)  # from the GPU
        self._stream.queue(make_update(ids if ids.ndim == 1 else ids[:, 0], priorities, self._epoch))


class Batches(Iterator[DrawnBatch]):
    """Get one from `Table.batches`. It goes on after an error, and ends when it is closed or dropped."""

    def __init__(
        self,
        store: Store,
        description: Mapping[str, Any],
        params: Mapping[str, Any],
        prefetch: int | None,
        seed: int | None,
        rank: int,
        device: Any,
        timeout: float | None,
    ) -> None:
        deadline_after(timeout)
        seeds = None if seed is None else _seeds(operator.index(seed), operator.index(rank))
        place = None if device is None else find_device(device)
        self._convert = None if place is None else to_torch(place, description["fields"])
        depth, gpu = _depth(prefetch, description), _wanted_gpu(place, description)
        self._stream = _Stream(store, description, params, depth, seeds, timeout, gpu)
        weakref.finalize(self, self._stream.part)  # batches hold the stream, but not the iterator

    def __next__(self) -> DrawnBatch:
        tensors, epoch = self._stream.next()
        ids = tensors["_id"]
        if self._convert is None:
            tensors["_id"] = with_epoch(ids, epoch)
            return DrawnBatch(tensors, ids, epoch, self._stream)
        if isinstance(ids, np.ndarray):
            tensors, ids = self._convert(tensors), ids.copy()
        else:  # the batch is on the GPU already
            ids = tensors.pop(HOST_IDS, ids)
        tensors["_id"].epoch = epoch  # type: ignore[attr-defined]  # for Table.update and Table.get
        return DrawnBatch(tensors, ids, epoch, self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator of batches cannot be pickled: pass its table, and call batches() there")

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stream.part()

    @property
    def prefetch(self) -> int:
        """How many batches are drawn beyond the one last returned."""
        return self._stream.prefetch

    @property
    def is_shared(self) -> bool:
        """Whether batches are now prefetched straight into shared memory. That starts with the first."""
        return self._stream.pipeline() is not None

    @property
    def is_on_gpu(self) -> bool:
        """Whether that memory is the GPU's, so that the rows never leave it."""
        pipeline = self._stream.pipeline()
        return pipeline is not None and pipeline.is_on_gpu

    @property
    def beta(self) -> float | None:
        """Set it to anneal the weights. The batches that are already drawn keep the old value."""
        beta: float | None = self._stream.params["beta"]
        return beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        if beta is not None and not 0 <= beta <= np.finfo(np.float32).max:
            raise InvalidError(f"beta is {beta}, want a finite number that is not negative")
        self._stream.params = {**self._stream.params, "beta": beta}

    def close(self) -> None:
        """Stops drawing, and sends the priorities that have not gone yet. Any thread may call it."""
        self._stream.close(Policy())


def _depth(prefetch: int | None, description: Mapping[str, Any]) -> int:
    is_queue = description["sampler"]["kind"] == "fifo"
    if prefetch is None:
        return 0 if is_queue else _DEFAULT_PREFETCH
    if not 0 <= operator.index(prefetch) <= _MOST_PREFETCH:
        raise InvalidError(f"prefetch is {prefetch}, want 0 to {_MOST_PREFETCH}")
    if is_queue and prefetch:
        raise InvalidError(f"prefetch is {prefetch}, want 0 for a queue: rows taken ahead could be lost")
    return operator.index(prefetch)


def _wanted_gpu(place: Any, description: Mapping[str, Any]) -> WantedGpu | None:
    """A queue's batch passes through the host in any case, where the server keeps it for a retry."""
    if place is None or place.type != "cuda" or description["device"] == "cpu":
        return None
    if description["sampler"]["kind"] == "fifo":
        return None
    return WantedGpu(place.index, Detour(f"batches of table {description['name']!r}"))


def _seeds(seed: int, rank: int) -> Callable[[int], int]:
    def of_step(step: int) -> int:
        return int.from_bytes(blake2b(b"%d %d %d" % (seed, rank, step), digest_size=8).digest(), "little")

    return of_step


class _Stream:
    """Keeps the orders that are not yet delivered.

    A feed runs them while all goes well. Otherwise the oldest is run as an ordinary call, which waits,
    retries and raises, and a new feed takes the rest.

    Which order carries an update never depends on timing. If its priorities are still on a GPU, that order
    and the later ones are held back until they have arrived, or until its batch is asked for.
    """

    def __init__(
        self,
        store: Store,
        description: Mapping[str, Any],
        params: Mapping[str, Any],
        prefetch: int,
        seeds: Callable[[int], int] | None,
        timeout: float | None,
        gpu: WantedGpu | None,
    ) -> None:
        self.params, self.prefetch = params, prefetch
        self._store, self._seeds, self._timeout, self._gpu = store, seeds, timeout, gpu
        self._name, self._kind = description["name"], description["sampler"]["kind"]
        self._step = 0
        self._closed = False
        self._orders: deque[Order] = deque()
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._lock, self._cancel = threading.RLock(), Cancel()
        self._feed: Feed | None = None
        self._unsent = 0  # how many of the newest orders the feed lacks
        self._pending: deque[Part] = deque()  # the parent sends its own
        self._refusals: deque[Error] = deque()  # of updates from a GPU, not yet raised
        for order in self._orders:
            order.update, order.parts = None, []

    def next(self) -> Reply:
        with self._lock:
            if self._closed:
                raise StopIteration
            if self._refusals:  # before anything changes, so that the batches stay the same
                raise self._refusals.popleft()
            began, orders, feed = time.monotonic(), self._orders, self._feed
            try:
                while len(orders) <= self.prefetch:
                    self._add_order()
                if feed:
                    self._send_ready(feed)
                reply = (feed and feed.receive()) or self._restart(began)
            except BaseException:  # Ctrl-C too
                self._drop_feed()
                raise
            orders.popleft()
            return reply

    def pipeline(self) -> Pipeline | None:
        feed = self._feed
        return feed if isinstance(feed, Pipeline) else None

    def queue(self, update: Part) -> None:
        if self._kind != "prioritized":
            raise InvalidError(
                f"table {self._name!r} is {self._kind}, and only a prioritized one has priorities"
            )
        self._pending.append(update)
        if self._closed:
            self.close(Policy())

    def close(self, policy: Policy) -> None:
        self._closed = True
        self._cancel.set()
        if feed := self._feed:
            feed.interrupt()
        with self._lock:
            self._drop_feed()
            for order in reversed(self._orders):  # their updates may not have been applied
                self._pending.extendleft([order.update] if order.update else reversed(order.parts))
                order.update, order.parts = None, []
            deadline = time.monotonic() + _PARTING_SECONDS
            while self._pending:
                parts = self._take_pending()
                try:
                    self._send_alone(self._in_time(parts, deadline) if policy.hasty else parts, policy)
                except KeyboardInterrupt:  # a later close sends them
                    self._pending.extendleft(reversed(parts))
                    raise
            refusals, self._refusals = self._refusals, deque()
            if refusals:
                raise refusals[0]

    def part(self) -> None:
        """Closes on the way out, when the caller can neither wait long nor take another exception."""
        try:
            self.close(Policy(hasty=True))
        except (Error, RuntimeError) as error:  # the latter from the shards' threads, as Python exits
            logger.warning("the last priorities for table %r were not sent: %s", self._name, error)

    def _in_time(self, parts: list[Part], deadline: float) -> list[Part]:
        arrived = arrive_by(deadline, parts)
        if len(arrived) < len(parts):
            logger.warning("the last priorities for table %r were not sent: their GPU is busy", self._name)
        return arrived

    def _send_alone(self, parts: list[Part], policy: Policy) -> None:
        if update := self._join(parts):
            try:
                self._store.call("update", update.columns(), {"epoch": update.epoch}, policy)
            except ConflictError as error:
                _note_stale(error)

    def _add_order(self) -> None:
        seed = self._seeds(self._step) if self._seeds else None
        self._orders.append(Order(self.params, seed, self._take_pending() if self._pending else []))
        self._step += 1
        self._unsent += 1

    def _take_pending(self) -> list[Part]:
        """Takes the oldest updates that have one epoch."""
        pending = self._pending
        parts = [pending.popleft()]
        while pending and pending[0].epoch == parts[0].epoch:
            parts.append(pending.popleft())
        return parts

    def _join(self, parts: list[Part]) -> Update | None:
        update, refusals = join(parts)
        self._refusals += refusals
        return update

    def _settle(self, order: Order) -> Order:
        """Waits for the order's priorities."""
        if order.parts:
            order.update, order.parts = self._join(order.parts), []
        return order

    def _send_ready(self, feed: Feed) -> None:
        """Sends orders in turn. It waits only for the priorities of the one whose batch is due."""
        while self._unsent:
            order = self._orders[-self._unsent]
            if order.parts:
                if order is not self._orders[0] and not have_arrived(order.parts):
                    return
                self._settle(order)
            feed.send(order)
            self._unsent -= 1

    def _restart(self, began: float) -> Reply:
        self._drop_feed()
        if self._closed:  # by another thread, or by a signal handler
            raise StopIteration
        order = self._settle(self._orders[0])
        timeout = None if self._timeout is None else max(0.0, began + self._timeout - time.monotonic())
        try:
            reply = self._run(order, Policy(timeout, self._kind == "fifo", cancel=self._cancel))
        except UnavailableError:
            if self._closed:
                raise StopIteration from None
            raise
        self._unsent = len(self._orders) - 1
        if self.prefetch or self._gpu:
            self._feed = self._open_feed(reply.tensors)
            self._send_ready(self._feed)
        return reply

    def _run(self, order: Order, policy: Policy) -> Reply:
        try:
            return order.run(self._store, policy)
        except ConflictError as error:
            if order.update is None:
                raise
            _note_stale(error)
        stale = order.update.epoch
        for later in self._orders:
            if later.update and later.update.epoch == stale:
                later.update = None
            later.parts = [part for part in later.parts if part.epoch != stale]
        return order.run(self._store, policy)

    def _open_feed(self, example: Columns) -> Feed:
        pipeline = open_pipeline(self._store, example, self.prefetch, self._timeout, self._gpu)
        return pipeline or ThreadFeed(self._store, self._timeout)

    def _drop_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()


def _note_stale(error: ConflictError) -> None:
    logger.warning("dropping priorities for rows that are gone: %s", error)
