"""TorchRL's indexes as slots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._data.arrays import Array, as_array
from .rows import Rows


def spread(values: torch.Tensor, data: Any) -> torch.Tensor:
    """Repeats each row's value along the other batch axes."""
    return values.reshape((*values.shape, *[1] * (data.ndim - values.ndim))).expand(data.batch_size)


def lists_slots(index: Any) -> bool:
    """Reports whether `flat_slots` takes a sampler's index. A custom one may also give slices or masks."""
    axes = index if isinstance(index, tuple) else (index,)
    return all(
        isinstance(axis, torch.Tensor) and axis.dtype == torch.int64 and axis.shape == axes[0].shape
        for axis in axes
    )


def flat_slots(index: Any, lanes: Sequence[int]) -> Array:
    """Returns the slots of an "index", or of a tuple of coordinates."""
    if isinstance(index, tuple):
        index = torch.stack([torch.as_tensor(axis) for axis in index], -1)
    slots: Array = np.asarray(as_array("index", index), np.int64)
    if lanes and slots.ndim > 1:
        slots = slots @ [math.prod(lanes[axis:]) for axis in range(len(lanes) + 1)]
    return slots.reshape(-1)


def as_slots(
    index: Any, rows: Rows, lanes: Sequence[int], to_write: int | None = None
) -> tuple[Array, tuple[Any, ...] | None]:
    """Returns the slots that an index covers, in its shape.

    If it also reaches into the rows, the second result is an index to apply to the rows in those slots.
    An index `to_write` that many steps may go past the last row.
    """
    extent, step = rows.extent(), math.prod(lanes)
    parts = [_on_host(part) for part in (index if isinstance(index, tuple) else (index,))]
    if len(parts) == 1 and parts[0] is ...:
        parts = [slice(None)]
    first, steps = parts[0], extent.size // step
    spans = sum(part.ndim if _is_mask(part) else 1 for part in parts)
    if spans > 1 + len(lanes) or any(part is None or part is ... for part in parts):
        if lanes or first is None or first is ... or _is_mask(first):
            return rows.held(extent).reshape(-1, *lanes), _as_tuple(index)
        slots, _ = as_slots(first, rows, lanes)
        places = slice(None) if isinstance(first, slice) else torch.arange(slots.size).reshape(slots.shape)
        return slots.ravel(), (places, *_as_tuple(index)[1:])
    if _is_numbers(first) and (extent.is_dense or (first >= 0).all()):
        times = np.where(first < 0, first + steps, first)
        limit = steps if to_write is None and extent.is_dense else np.inf
        if (wrong := (times < 0) | (times >= limit)).any():
            raise IndexError(f"index {first[wrong][0]} is out of range: the buffer holds {steps}")
        if not lanes:
            return times, None
        # Each axis adds its share of the slot, so that no grid of all the slots is made.
        parts[0] = np.zeros_like(times)
        within = np.arange(step).reshape(1, *lanes)[tuple(parts)]
        parts[0] = np.arange(times.size).reshape(times.shape)
        starts = np.broadcast_to(times.reshape(-1, *[1] * len(lanes)) * step, (times.size, *lanes))
        return np.asarray(starts[tuple(parts)] + within), None
    grid = rows.held(extent)
    if to_write and isinstance(first, slice) and extent.is_dense and len(range(steps)[first]) < to_write:
        start, stop = first.start or 0, first.stop
        stop = start + to_write * (first.step or 1) if stop is None else stop
        grid = np.arange(max(extent.size, min(stop, -(-extent.capacity // step)) * step))
    return np.asarray(grid.reshape(-1, *lanes)[tuple(parts)]), None


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _on_host(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    array = np.asarray(as_array("index", list(part) if isinstance(part, range) else part))
    if array.dtype.kind not in "biu" and array.size:
        raise IndexError(f"the index holds {array.dtype}, want integers or a mask")
    return array if array.dtype == bool else array.astype(np.int64, copy=False)


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == bool


def _is_numbers(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype != bool
