"""Checks a batch's new priorities, and makes updates of them."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._cuda.arrays import can_copy, cuda_ordinal
from .._cuda.download import Download
from .._errors import Error
from .._fields import ROW_EXTRAS, check_shape, conform
from .arrays import Array, Columns, as_array

_FLOAT32, _BITS = np.dtype("<f4"), np.dtype("<u4")
_INFINITY_BITS = 0x7F800000  # below these lie just the floats that are finite and have no minus sign
_POLL_SECONDS = 0.001


class Update(NamedTuple):
    """New priorities, as little-endian int64 and float32, and the life of the table that gave out the ids."""

    ids: bytes
    priorities: bytes
    epoch: str | None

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


Part = Update | LateUpdate


def make_update(ids: Array, priorities: Any, epoch: str | None) -> Part:
    """Takes a priority for each id, or one for all. The caller may change them as soon as this returns."""
    ordinal = None if type(priorities) is np.ndarray else cuda_ordinal(priorities)
    if ordinal is None or not ids.size or not can_copy(priorities):
        return Update(ids.tobytes(), _checked(as_array("_priority", priorities), ids.shape), epoch)
    if shape := tuple(priorities.shape):
        check_shape("_priority", shape, ids.shape)
    return LateUpdate(ids.tobytes(), Download("_priority", priorities, ordinal), epoch)


def have_arrived(parts: Sequence[Part]) -> bool:
    return all(isinstance(part, Update) or part.priorities.is_done() for part in parts)


def arrive_by(deadline: float, parts: Sequence[Part]) -> list[Part]:
    """Returns those that are on the host by a time of `time.monotonic`, for a caller that must not hang."""
    while not have_arrived(parts) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return [part for part in parts if have_arrived([part])]


def join(parts: Sequence[Part]) -> tuple[Update | None, list[Error]]:
    """Waits for updates that have one epoch. Returns the sound ones as one, and the errors of the others."""
    sound, refusals = [], []
    for part in parts:
        try:
            sound.append(part if isinstance(part, Update) else part.arrive())
        except Error as error:
            # A new one, since the traceback of this one would keep the arrays.
            refusals.append(type(error)(f"an update_priorities with a CUDA array was not applied: {error}"))
    if not sound:
        return None, refusals
    ids, priorities = b"".join(p.ids for p in sound), b"".join(p.priorities for p in sound)
    return Update(ids, priorities, sound[0].epoch), refusals


def _checked(array: Array, shape: tuple[int, ...]) -> bytes:
    if array.dtype == _FLOAT32 and array.shape == shape and array.size:
        bits = array.view(_BITS)
        if bits[bits.argmax()] < _INFINITY_BITS:
            return array.tobytes()
    array = np.full(shape, array) if array.ndim == 0 else array
    return conform("_priority", array, ROW_EXTRAS["_priority"], shape).astype(_FLOAT32, copy=False).tobytes()
