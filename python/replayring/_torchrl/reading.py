"""A buffer's calls that read or draw rows."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torchrl.data import PrioritizedSampler, SliceSampler
from torchrl.data.replay_buffers.utils import pin_memory_output

from .._data.arrays import Array
from .._errors import ConflictError, NotReadyError
from .._transport.retry import deadline_after
from .buffer import BufferBase
from .draws import EmptyError
from .indexes import flat_slots, lists_slots
from .sampler import TableSampler, draw_seed
from .storage import OverwrittenError, is_key

_POLL_SECONDS = 0.05
_MOST_REDRAWS = 100

_patience = ContextVar("_patience", default=0.0)  # the seconds that the current draw may wait on the server


class _TimedOutError(NotReadyError, TimeoutError):
    """TorchRL raises TimeoutError for this."""


class ReadingCalls(BufferBase):
    def __getitem__(self, index: Any) -> Any:
        """Returns copies. It reads only the rows, or the key, that the index names."""
        if is_key(index):
            if len(self.transform):
                return self[:][index]
            return self._transposed(self._storage.read(..., [index]))[index]
        if isinstance(index, tuple) and len(index) > 1 and not (self.dim_extend or len(self.transform)):
            return self.storage.read(index)
        is_all = isinstance(index, slice) and index == slice(None)
        return super().__getitem__(slice(0, None) if is_all else index)  # `storage[:]` would read later

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Raises NotReadyError if the buffer is empty, or if its wait times out."""
        deadline = deadline_after(timeout)
        while True:
            left = max(0.0, min(_POLL_SECONDS, deadline - (start := time.monotonic()))) if wait else 0.0
            token = _patience.set(left)
            try:
                must_ask = (
                    wait and self.sampler and not self._is_drawn_by_server() and not self._prefetch_queue
                )
                if not must_ask or super().wait_until_sampleable(batch_size, timeout=left):
                    return super().sample(batch_size, return_info, include_info)
            except NotReadyError:
                if not wait:
                    raise
            finally:
                _patience.reset(token)
            if cancel_event is not None and cancel_event.is_set():
                raise RuntimeError("Replay-buffer sampling was cancelled.")
            if time.monotonic() >= deadline:
                raise _TimedOutError(f"the buffer did not become sampleable within {timeout} seconds")
            time.sleep(max(0.0, start + left - time.monotonic()))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Also sees rows that other processes add, which wake nobody here."""
        deadline = deadline_after(timeout)
        while True:
            left = min(_POLL_SECONDS, max(deadline - time.monotonic(), min(timeout or 0, 0)))
            if super().wait_until_sampleable(min_items, left, cancel_event):
                return True
            if time.monotonic() >= deadline or (cancel_event is not None and cancel_event.is_set()):
                return False

    def _sample(self, batch_size: int) -> Any:
        sampler = self._sampler
        is_in_table = isinstance(sampler, TableSampler)
        if self._is_drawn_by_server() and (not is_in_table or sampler.has_tables_alpha()):
            return self._sample_on_server(batch_size)
        storage, is_strict = self._storage, isinstance(sampler, SliceSampler) or self._sample_unit is not None
        for _ in range(_MOST_REDRAWS):
            try:
                with self._replay_lock, storage.sampling(is_strict):
                    if not len(storage):
                        raise EmptyError
                    data, info = super()._sample(batch_size)
                    if isinstance(sampler, PrioritizedSampler) or lists_slots(info["index"]):
                        self._note_ids(info, storage.rows.extent().ids_of)
                    return data, info
            except OverwrittenError:  # the slice would join two trajectories
                continue
        raise ConflictError("writers overwrite the rows faster than slices are read: raise the capacity")

    def _note_ids(self, info: dict[str, Any], ids_of: Callable[[Array], Array]) -> None:
        """Remembers which rows a sample's index means. A prioritized sample also gets their ids."""
        index, lanes = info["index"], self._storage.lanes
        slots = flat_slots(index, lanes)
        ids, given = ids_of(slots), index[0] if isinstance(index, tuple) else torch.as_tensor(index)
        self._given.note(given, slots, ids, is_drawn=True)
        if isinstance(self._sampler, PrioritizedSampler):
            has_coordinates = lanes and not isinstance(index, tuple)
            shape = given.shape[:-1] if has_coordinates else given.shape
            info["_id"] = torch.from_numpy(np.array(ids)).reshape(shape)

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample_on_server(self, n: int) -> Any:
        storage, is_prioritized = self._storage, isinstance(self._sampler, TableSampler)
        batch, ids = self._draws.draw(
            storage.rows,
            n,
            float(self._sampler.beta) if is_prioritized else None,
            lambda: draw_seed(self._rng),
            is_usual=n == self._batch_size,
            timeout=_patience.get(),
        )
        slots = storage.rows.slots_of(ids)
        index = storage.index_of(slots.copy()).to(storage.device or "cpu")
        info = {"index": index.unbind(-1) if index.ndim > 1 else index}
        if is_prioritized:
            info["priority_weight"] = torch.as_tensor(batch.weights)
        self._note_ids(info, lambda _: ids)
        data = self._collate_fn(storage.to_tensordict(batch, slots))
        return self._transform(data) if len(self._transform) else data, info
