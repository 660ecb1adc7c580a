"""A buffer's calls that set priorities."""

from typing import Any

import numpy as np
import torch
from torchrl.data import PrioritizedSampler, RandomSampler

from .._data.arrays import Array, as_array
from .._errors import InvalidError
from .buffer import BufferBase
from .indexes import flat_slots
from .sampler import REDUCTIONS, TableSampler


class PriorityCalls(BufferBase):
    def update_priority(self, index: Any, priority: Any) -> None:
        """Skips the rows that have been overwritten since the buffer gave out this index."""
        if isinstance(self.sampler, PrioritizedSampler):
            priority = torch.as_tensor(priority)
            if self.dim_extend > 0 and priority.ndim > 1:
                priority = self._transpose(priority)
            slots = flat_slots(index, self._storage.lanes)
            self._set_priorities(slots, self._ids(index, slots), priority.reshape(-1))
        elif type(self._sampler) is not RandomSampler:
            super().update_priority(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets a sample's priorities from its `priority_key`, and skips rows that have been overwritten."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return
        if self._sample_unit is not None:
            super().update_tensordict_priority(data)
            return
        rows = data if data.ndim else data.unsqueeze(0)
        index, ids = rows.get("index"), rows.get("_id", None)
        # Slices that are reshaped have an index for each step, and a row with more axes repeats its own.
        axes = rows.ndim - self._storage.row_axes()
        if (priorities := self._priorities(rows, max(axes, 1))) is None:
            raise InvalidError(f"the TensorDict has no {self.priority_key!r} to take priorities from")
        if self._storage.ndim > 1:
            slots = flat_slots(
                index.reshape(len(priorities), -1)[:, : self._storage.ndim], self._storage.lanes
            )
        else:
            slots = flat_slots(index.reshape(len(priorities), -1)[:, 0], ())
        if ids is not None:
            ids = np.array(as_array("_id", ids.reshape(len(priorities), -1)[:, 0]))
        if ids is None or not self._storage.rows.were_in(slots, ids):
            ids = self._ids(index, slots)
        self._set_priorities(slots, ids, priorities)

    def _priorities(self, data: Any, axes: int) -> torch.Tensor | None:
        """Returns one number for each item of the first axes."""
        if not isinstance(self._sampler, PrioritizedSampler) or data.ndim < axes:
            return None
        if (values := data.get(self.priority_key, None)) is None or not values.numel():
            return None
        return REDUCTIONS[self._sampler.reduction](
            values.detach().reshape(data.shape[:axes].numel(), -1).float()
        )

    def _set_priorities(self, slots: Array, ids: Array, priorities: torch.Tensor) -> None:
        if isinstance(self._sampler, TableSampler):
            self._sampler.set_priorities(ids, priorities)
            return
        with self._replay_lock, self._storage.sampling(is_strict=False):
            is_held = (self._storage.rows.extent().ids_of(slots) == ids) & (ids >= 0)
            if is_held.any():
                values = priorities[torch.from_numpy(is_held)] if len(priorities) > 1 else priorities
                self._sampler.update_priority(torch.from_numpy(slots[is_held]), values, storage=self._storage)
