"""An endless iterator of samples, drawn ahead of their use."""

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ._batch import Batch, RecentIds, with_epoch
from ._cuda.fallback import FallbackWarning
from ._cuda.slots import HOST_IDS, WantedGpu
from ._data.arrays import as_array
from ._data.axes import RaggedFields
from ._data.spec import TableSpec
from ._data.torch import find_device, to_torch
from ._draws.table import Source, TableStream, Updatable
from ._errors import InvalidError, UnavailableError
from ._transport.call import Reply
from ._transport.queue import QueueReader
from ._transport.retry import NO_WAIT, Options
from ._transport.samples import Pace

_DEFAULT_PREFETCH, _MOST_PREFETCH = 3, 64


class DrawnBatch(Batch):
    """A batch from `Table.batches` or a mix. Its memory is not reused while any part of it is referenced.

    Its updates are checked and copied at once, and go with the iterator's next request. A CUDA array is read
    in the background, so a bad value in it raises from a later `next` or `close`.
    """

    __slots__ = ("_epoch", "_ids", "_stream")

    def __init__(self, tensors: Mapping[str, Any], ids: Any, epoch: str | None, stream: Source) -> None:
        self._tensors, self._ids, self._epoch, self._stream = tensors, ids, epoch, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._tensors,)

    def update_priorities(self, priorities: Any) -> None:
        """Sets a priority for each row or window. In a mix, the rows of a table that has none are skipped."""
        ids = self._ids if type(self._ids) is np.ndarray else as_array("_id", self._ids)  # from the GPU
        self._stream.set_priorities(ids if ids.ndim == 1 else ids[:, 0], priorities, self._epoch)

    def update(self, values: Mapping[str, Any]) -> None:
        """Rewrites some fields of the batch's rows. Padding and rows that are gone are skipped."""
        self._stream.set_fields(self._ids, values, self._tensors, self._epoch)


class Wrapper:
    """Makes batches of a source's replies."""

    def __init__(self, source: Source, table: Updatable, place: Any, recent: RecentIds | None = None) -> None:
        """`table` has all the fields. `place` is a torch device, or None. `recent` hears of new epochs."""
        self.source, self._table, self._recent = source, table, recent
        self._convert = None if place is None else to_torch(place, table.spec.fields)
        self._epoch: str | None = None
        self._ragged: RaggedFields | None = None

    def wrap(self, reply: Reply) -> DrawnBatch:
        tensors, epoch = reply.result, reply.epoch
        ids = tensors["_id"]
        is_on_host = isinstance(ids, np.ndarray)
        if epoch != self._epoch:
            self._ragged = self._table.ragged_in(reply)
            if self._recent and is_on_host:
                self._recent.note(with_epoch(ids, epoch))
            self._epoch = epoch
        if self._ragged:
            tensors = self._ragged.present(tensors, self._convert if is_on_host else None)
        if self._convert is None:
            tensors["_id"] = with_epoch(ids, epoch)
            if "_group" in tensors:
                tensors["_group"] = with_epoch(tensors["_group"], epoch)
            return DrawnBatch(tensors, ids, epoch, self.source)
        if is_on_host:
            tensors, ids = tensors if self._ragged else self._convert(tensors), ids.copy()
        else:  # the batch is on the GPU already
            ids = tensors.pop(HOST_IDS, ids)
        tensors["_id"].epoch = epoch  # for Table.update and Table.get
        return DrawnBatch(tensors, ids, epoch, self.source)


class Batches(Iterator[DrawnBatch]):
    """Get one from `Table.batches` or `Mix.batches`.

    It goes on after an error, and ends when it is closed or dropped.
    """

    def __init__(self, wrapper: Wrapper) -> None:
        self._stream, self._wrap = wrapper.source, wrapper.wrap
        weakref.finalize(self, self._stream._close_quietly)  # batches keep the stream alive, but not this

    def __next__(self) -> DrawnBatch:
        return self._wrap(self._stream.next())

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator of batches cannot be pickled: pass its table, and call batches() there")

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stream._close_quietly()

    @property
    def prefetch(self) -> int:
        """How many batches are drawn beyond the one last returned."""
        return self._stream.depth

    @property
    def is_shared(self) -> bool:
        """Whether batches are now prefetched straight into shared memory. That starts with the first."""
        return self._stream.slot_memory != "none"

    @property
    def is_on_gpu(self) -> bool:
        """Whether that memory is the GPU's, so that the rows never leave it."""
        return self._stream.slot_memory == "gpu"

    @property
    def beta(self) -> float | None:
        """Set it to anneal every table's weights. Batches that are already drawn keep the old value."""
        return self._stream.beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        if beta is not None and not 0 <= beta <= np.finfo(np.float32).max:
            raise InvalidError(f"beta is {beta}, want a finite number that is not negative")
        self._stream.beta = beta

    def close(self) -> None:
        """Stops drawing, and sends the updates that have not gone yet. Any thread may call it."""
        self._stream.close(NO_WAIT)


class _QueueBatches(Batches):
    """Takes each batch when it is asked for. The stream only lends its call and its way to cancel."""

    def __init__(
        self, wrapper: Wrapper, stream: TableStream, queue: QueueReader, timeout: float | None
    ) -> None:
        super().__init__(wrapper)
        self._draws, self._queue, self._timeout = stream, queue, timeout

    def __next__(self) -> DrawnBatch:
        cancel = self._draws.cancel
        try:
            if not cancel.is_set:
                return self._queue.take(self._draws.call, Options(self._timeout, cancel=cancel), self._wrap)
        except UnavailableError:
            if not cancel.is_set:
                raise
        raise StopIteration


def table_batches(
    table: Updatable,
    queue: QueueReader | None,
    recent: RecentIds,
    params: Mapping[str, Any],
    pace: Pace,
    device: Any,
) -> Batches:
    place = None if device is None else find_device(device)
    stream = TableStream(table, params, pace, wanted_gpu(place, [table.spec]))
    wrapper = Wrapper(stream, table, place, recent)
    return _QueueBatches(wrapper, stream, queue, pace.timeout) if queue else Batches(wrapper)


def checked_depth(prefetch: int | None, is_queue: bool = False) -> int:
    if prefetch is None:
        return 0 if is_queue else _DEFAULT_PREFETCH
    if not 0 <= operator.index(prefetch) <= _MOST_PREFETCH:
        raise InvalidError(f"prefetch is {prefetch}, want 0 to {_MOST_PREFETCH}")
    if is_queue and prefetch:
        raise InvalidError(f"prefetch is {prefetch}, want 0 for a queue: rows taken ahead could be lost")
    return operator.index(prefetch)


def wanted_gpu(place: Any, specs: Sequence[TableSpec]) -> WantedGpu | None:
    """Returns the GPU that the server should gather these tables' rows into, if any.

    A queue's batches always go through the host, because the server keeps them there for a retry.
    """
    if (
        place is None
        or place.type != "cuda"
        or not any(s.is_on_gpu and not s.draws_remove_rows for s in specs)
    ):
        return None
    what = f"batches of table {' and '.join(repr(spec.name) for spec in specs)}"
    return WantedGpu(place.index, FallbackWarning(what), any(spec.has_priorities for spec in specs))
