"""Checks a batch's new priorities, and makes updates of them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._cuda.arrays import Download, can_copy, cuda_ordinal
from .._fields import ROW_EXTRAS, check_shape, conform
from . import safetensors
from .arrays import Array, Columns, as_array

_FLOAT32, _BITS = np.dtype("<f4"), np.dtype("<u4")
_INFINITY_BITS = 0x7F800000  # read as integers, only finite floats with no minus sign are below this


@dataclass(slots=True)  # quicker to make than a NamedTuple
class Update:
    """New priorities, as little-endian int64 and float32, and the epoch of the ids."""

    ids: bytes
    priorities: bytes
    epoch: str | None

    def encode(self, _channel: Any) -> tuple[tuple[bytes], str]:
        return (_header(len(self.ids) // 8) + self.ids + self.priorities,), ""

    def columns(self) -> Columns:
        return {"_id": np.frombuffer(self.ids, "<i8"), "_priority": np.frombuffer(self.priorities, "<f4")}


class LateUpdate(NamedTuple):
    """An update whose priorities are on their way from a GPU, and are not yet checked."""

    ids: bytes
    priorities: Download
    epoch: str | None

    def arrive(self) -> Update:
        shape = (len(self.ids) // 8,)
        return Update(self.ids, _checked(self.priorities.result(), shape), self.epoch)


def make_update(ids: Array, priorities: Any, epoch: str | None) -> Update | LateUpdate:
    """Takes a priority for each id, or one for all. The caller may change them as soon as this returns."""
    if type(priorities) is np.ndarray and priorities.dtype is _FLOAT32:  # the usual case
        return Update(ids.tobytes(), _checked(priorities, ids.shape), epoch)
    ordinal = cuda_ordinal(priorities)
    if ordinal is None or not ids.size or not can_copy(priorities):
        return Update(ids.tobytes(), _checked(as_array("_priority", priorities), ids.shape), epoch)
    if shape := tuple(priorities.shape):
        check_shape("_priority", shape, ids.shape)
    return LateUpdate(ids.tobytes(), Download("_priority", priorities, ordinal), epoch)


@lru_cache(maxsize=64)
def _header(count: int) -> bytes:
    """Returns what goes before the ids and the priorities in an update's body."""
    entries = ("_id", np.dtype("<i8"), (count,)), ("_priority", _FLOAT32, (count,))
    return safetensors.write_header(entries)[0]


def _checked(array: Array, shape: tuple[int, ...]) -> bytes:
    """Returns the priorities as float32 bytes, or raises if any is negative or not finite."""
    if array.dtype == _FLOAT32 and array.shape == shape and array.size:
        bits = array.view(_BITS)
        if bits.item(bits.argmax()) < _INFINITY_BITS:
            return array.tobytes()
    array = np.full(shape, array) if array.ndim == 0 else array
    return conform("_priority", array, ROW_EXTRAS["_priority"], shape).astype(_FLOAT32, copy=False).tobytes()
