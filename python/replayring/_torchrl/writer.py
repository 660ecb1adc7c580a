"""TorchRL's round-robin writer, whose cursor is the table's."""

import math
from typing import Any

import numpy as np
import torch
from torchrl.data import TensorDictRoundRobinWriter

from .._data.arrays import Array
from .storage import TableStorage


class TableWriter(TensorDictRoundRobinWriter):  # type: ignore[misc]
    """Appends, so that any number of processes can write with no lock between them."""

    _storage: TableStorage

    def add(self, data: Any) -> torch.Tensor:
        index = self.extend(data.unsqueeze(0))
        return index[0] if self._storage.ndim == 1 else index

    def extend(self, data: Any) -> torch.Tensor:
        return self.append(data, None)[0]

    def append(self, data: Any, priorities: Any) -> tuple[torch.Tensor, Array, Array]:
        """Returns the rows' index, slots and ids."""
        storage = self._storage
        slots, ids = storage.append(data, priorities)
        if not len(slots):
            return torch.zeros((0, storage.ndim)[: min(storage.ndim, 2)], dtype=torch.int64), slots, ids
        step = math.prod(storage.lanes)
        self._bump_generation(torch.from_numpy(slots[::step] // step), data)
        index = storage.index_of(slots.copy())
        for buffer in storage._attached_entities:
            if not getattr(buffer.sampler, "is_in_table", False):  # the append gave those their priorities
                buffer.mark_update(index)
        return index, slots, ids

    @property
    def _cursor(self) -> int:
        return self._storage.rows.extent().cursor // math.prod(self._storage.lanes)

    @_cursor.setter
    def _cursor(self, cursor: int) -> None:
        """Makes the row at the cursor the oldest, as when a state is loaded."""
        storage = self._storage
        extent, oldest = storage.rows.extent(), int(cursor) * math.prod(storage.lanes)
        if extent.is_dense and oldest < extent.size and oldest != extent.cursor % extent.size:
            storage.replace(storage.columns(), oldest)

    @property
    def _write_count(self) -> int:
        return self._storage.rows.count // math.prod(self._storage.lanes)

    @_write_count.setter
    def _write_count(self, count: int) -> None:
        self._storage.rows.count = int(count) * math.prod(self._storage.lanes)

    def write_at(self, index: Any, data: Any) -> Any:
        count = self._write_count
        self._storage.set(index, data, set_cursor=False)
        self._write_count = count + np.size(
            index if np.isscalar(index) else torch.as_tensor(index).cpu().numpy()
        )
        self._bump_generation(index, data)
        index = self._replicate_index(index)
        self._mark_update_entities(index)
        return index

    def _empty(self, empty_write_count: bool = True) -> None:
        if (generation := self._generation) is not None:
            generation[generation >= 0] += 1
        if empty_write_count:
            self._write_count = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rng": None}
