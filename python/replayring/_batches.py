"""An endless iterator of samples, drawn ahead of their use."""

import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ._batch import Batch, with_epoch
from ._cuda.fallback import FallbackWarning
from ._cuda.slots import HOST_IDS, WantedGpu
from ._data.arrays import as_array
from ._data.priorities import make_update
from ._data.spec import TableSpec
from ._data.torch import find_device, to_torch
from ._errors import InvalidError, UnavailableError
from ._transport.call import Reply
from ._transport.queue import QueueReader
from ._transport.retry import NO_WAIT, Options, deadline_after
from ._transport.samples import SampleStream
from ._transport.server import Target

_DEFAULT_PREFETCH, _MOST_PREFETCH = 3, 64


class DrawnBatch(Batch):
    """A batch from `Table.batches`. Its memory is not reused while any part of it is referenced."""

    __slots__ = ("_epoch", "_ids", "_stream")

    def __init__(self, tensors: Mapping[str, Any], ids: Any, epoch: str | None, stream: SampleStream) -> None:
        self._tensors, self._ids, self._epoch, self._stream = tensors, ids, epoch, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._tensors,)

    def update_priorities(self, priorities: Any) -> None:
        """Sets a priority for each row or window. They are copied now, and go with the next request.

        A CUDA array is read in the background, so a bad value in it raises from a later `next` or `close`.
        """
        ids = self._ids if type(self._ids) is np.ndarray else as_array("_id", self._ids)  # from the GPU
        self._stream.add_update(make_update(ids if ids.ndim == 1 else ids[:, 0], priorities, self._epoch))


class Batches(Iterator[DrawnBatch]):
    """Get one from `Table.batches`. It goes on after an error, and ends when it is closed or dropped."""

    def __init__(
        self,
        target: Target,
        spec: TableSpec,
        queue: QueueReader | None,
        params: Mapping[str, Any],
        prefetch: int | None,
        seed: int | None,
        rank: int,
        device: Any,
        timeout: float | None,
    ) -> None:
        deadline_after(timeout)
        place = None if device is None else find_device(device)
        self._convert = None if place is None else to_torch(place, spec.fields)
        self._queue, self._timeout = queue, timeout
        depth, gpu = _depth(prefetch, spec), _wanted_gpu(place, spec)
        self._stream = SampleStream(target, spec, params, depth, seed, rank, gpu, timeout)
        weakref.finalize(self, self._stream._close_quietly)  # batches keep the stream alive, but not this

    def __next__(self) -> DrawnBatch:
        if not self._queue:
            return self._wrap(self._stream.next())
        cancel = self._stream.cancel
        try:
            if not cancel.is_set:
                return self._queue.take(self._stream.call, Options(self._timeout, cancel=cancel), self._wrap)
        except UnavailableError:
            if not cancel.is_set:
                raise
        raise StopIteration

    def _wrap(self, reply: Reply) -> DrawnBatch:
        tensors, epoch = reply.result, reply.epoch
        ids = tensors["_id"]
        if self._convert is None:
            tensors["_id"] = with_epoch(ids, epoch)
            return DrawnBatch(tensors, ids, epoch, self._stream)
        if isinstance(ids, np.ndarray):
            tensors, ids = self._convert(tensors), ids.copy()
        else:  # the batch is on the GPU already
            ids = tensors.pop(HOST_IDS, ids)
        tensors["_id"].epoch = epoch  # for Table.update and Table.get
        return DrawnBatch(tensors, ids, epoch, self._stream)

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
        """Set it to anneal the weights. The batches that are already drawn keep the old value."""
        beta: float | None = self._stream.call.params["beta"]
        return beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        if beta is not None and not 0 <= beta <= np.finfo(np.float32).max:
            raise InvalidError(f"beta is {beta}, want a finite number that is not negative")
        call = self._stream.call
        self._stream.call = call.replace(params={**call.params, "beta": beta})

    def close(self) -> None:
        """Stops drawing, and sends the priorities that have not gone yet. Any thread may call it."""
        self._stream.close(NO_WAIT)


def _depth(prefetch: int | None, spec: TableSpec) -> int:
    if prefetch is None:
        return 0 if spec.draws_remove_rows else _DEFAULT_PREFETCH
    if not 0 <= operator.index(prefetch) <= _MOST_PREFETCH:
        raise InvalidError(f"prefetch is {prefetch}, want 0 to {_MOST_PREFETCH}")
    if spec.draws_remove_rows and prefetch:
        raise InvalidError(f"prefetch is {prefetch}, want 0 for a queue: rows taken ahead could be lost")
    return operator.index(prefetch)


def _wanted_gpu(place: Any, spec: TableSpec) -> WantedGpu | None:
    """Returns the GPU that the server should gather into, if any.

    A queue's batches always go through the host, because the server keeps them there for a retry.
    """
    if place is None or place.type != "cuda" or not spec.is_on_gpu or spec.draws_remove_rows:
        return None
    return WantedGpu(place.index, FallbackWarning(f"batches of table {spec.name!r}"), spec.has_priorities)
