"""The rows that an index meant when a buffer gave it out. Its slots may have other rows by now."""

import weakref
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from .._data.arrays import Array

_RECENT_SAMPLES = 256


class GivenIndexes:
    """Knows an index by its memory while that lives, and a recent sample's also by its values."""

    def __init__(self) -> None:
        self._by_memory: weakref.WeakKeyDictionary[Any, tuple[Array, Array]] = weakref.WeakKeyDictionary()
        self._by_value: OrderedDict[bytes, Array] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return GivenIndexes, ()

    def note(self, index: torch.Tensor, slots: Array, ids: Array, is_drawn: bool) -> None:
        values, ids = slots.tobytes(), ids.copy()
        self._by_memory[index.untyped_storage()] = np.frombuffer(values, slots.dtype), ids
        self._by_value.pop(values, None)  # these values now mean the newer rows
        if is_drawn:
            self._by_value[values] = ids
            if len(self._by_value) > _RECENT_SAMPLES:
                self._by_value.popitem(last=False)

    def ids_of(self, index: Any, slots: Array) -> Array | None:
        """Returns None for an index that it does not know."""
        given = self._by_memory.get(index.untyped_storage()) if isinstance(index, torch.Tensor) else None
        ids = _among(slots, *given) if given else None  # a sampler may cut several from one tensor
        return self._by_value.get(slots.tobytes()) if ids is None else ids


def _among(slots: Array, held: Array, ids: Array) -> Array | None:
    """Returns the ids of some of the held slots."""
    if np.array_equal(slots, held):
        return ids
    places = dict(zip(held.tolist(), range(len(held)), strict=True))
    found = [places.get(slot, -1) for slot in slots.tolist()]
    return None if -1 in found else ids[found]
