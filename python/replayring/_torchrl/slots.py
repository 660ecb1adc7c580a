"""TorchRL counts slots, which are reused. A table counts ids, which are not. This maps each to the other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array
from .._shards.ids import global_ids, shard_of


class Extent(NamedTuple):
    """The ids that a table held at one moment. Shard i has the slots from i * capacity on."""

    capacity: int  # of each shard
    origins: Array  # for each shard, an id that lay in its first slot
    ends: Array  # for each shard, its next id
    size: int = 0
    has_holes: bool = False

    @classmethod
    def of_nothing(cls, capacity: int, shards: int) -> "Extent":
        starts = np.array([global_ids(np.array(0), shard) for shard in range(shards)])
        return cls(capacity, starts, starts)

    def following(self, info: Mapping[str, Any]) -> "Extent":
        """Returns the extent in a table's info. A ring that is not full has its oldest row in slot 0."""
        capacity, origins, ends, holes = self.capacity, self.origins.copy(), self.ends.copy(), 0
        for i, shard in enumerate(info.get("shards") or [info]):
            if shard is None:  # it is down
                continue
            capacity, holes = shard["capacity"], holes + shard.get("holes", 0)
            ends[i] = global_ids(shard["appended"], i)
            span = shard["size"] + shard.get("holes", 0)
            if span < capacity or origins[i] > ends[i] - span:
                origins[i] = ends[i] - span
        return Extent(capacity, origins, ends, info["size"], holes > 0)

    @property
    def is_dense(self) -> bool:
        """Whether the rows are in the slots from 0 to size - 1."""
        return len(self.ends) == 1 and not self.has_holes

    @property
    def cursor(self) -> int:
        """The slot of the next row."""
        return int(self.ends[0] - self.origins[0]) % self.capacity if self.is_dense else 0

    def slots_of(self, ids: Array) -> Array:
        ids = np.asarray(ids)
        shards = shard_of(ids)
        slots: Array = shards * self.capacity + (ids - self.origins[shards]) % self.capacity
        return slots

    def ids_of(self, slots: Array) -> Array:
        """Returns the id that was last written to each slot, or -1 if none was."""
        shards, places = np.divmod(slots, self.capacity)
        exists = (shards >= 0) & (shards < len(self.ends))
        shards = np.where(exists, shards, 0)
        origins, newest = self.origins[shards], self.ends[shards] - 1
        ids = newest - (newest - origins - places) % self.capacity
        return np.where(exists & (ids >= origins), ids, -1)

    def agrees(self, slots: Array, ids: Array, any_origin: bool) -> bool:
        """Reports whether these ids were in these slots, or are from before the table was last emptied."""
        shards = shard_of(ids)
        if ids.shape != slots.shape or ((shards < 0) | (shards >= len(self.ends))).any():
            return False
        is_current = ids >= self.origins[shards]
        shifts, shards = ((self.slots_of(ids) - slots) % self.capacity)[is_current], shards[is_current]
        if not shifts.any():
            return True
        return any_origin and all(np.ptp(shifts[shards == shard]) == 0 for shard in np.unique(shards))
