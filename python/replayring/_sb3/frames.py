"""Stores each frame of the observations once, in rings that grow before they would evict a row."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._data.arrays import Columns
from .._errors import ForbiddenError, InvalidError, logger
from .._fields import Field, row_bytes
from .._table import Table
from .rows import Rows

_LEAST_BYTES = 1024  # of an observation that is shared unasked. Smaller ones would save little
_MOST_STACK = 128  # the server's limit, for two fields
_MOST_FREE = 1 << 16  # where the server stops counting free frames
_MARGIN = 64  # a ring grows when less than one part in this many is free


def define(rows: Rows, stack: int | None, is_frugal: bool, step: Columns | None) -> list[dict[str, Any]]:
    """Returns the table's groups of frames. With no `stack`, a first step shows how deep the stacks are.

    Images are shared unless `stack` is 0, and so is any other large observation if `is_frugal`.
    """
    groups = []
    for suffix in rows.suffixes.values() if stack != 0 else ():
        names = ["obs" + suffix, "next_obs" + suffix]
        field = rows.fields[names[0]]
        has_planes = len(field.shape) >= 3
        axis = -1 if len(field.shape) == 3 and field.shape[-1] < field.shape[0] else 0
        if stack and (has_planes or not rows.is_dict):
            axis = 0 if field.shape[axis] % stack else axis
            if field.shape[axis] % stack:
                raise InvalidError(f"frame_stack is {stack}, which does not divide {list(field.shape)}")
            groups.append({"fields": names, "stack": stack, "axis": axis})
        elif _is_large(field) and (is_frugal or (has_planes and field.dtype == "uint8")):
            depth = _depth(*(step[name][0] for name in names), axis=axis) if step and has_planes else 1
            groups.append({"fields": names, "stack": depth, "axis": axis if depth > 1 else 0})
    return groups


def _is_large(field: Field) -> bool:
    return row_bytes({"obs": field}) >= _LEAST_BYTES


def _depth(obs: Any, next_obs: Any, *, axis: int) -> int:
    """Returns the most frames of a stack that slides by one from `obs` to `next_obs`."""
    obs, next_obs = np.moveaxis(obs, axis, 0), np.moveaxis(next_obs, axis, 0)
    for depth in range(min(len(obs), _MOST_STACK), 1, -1):
        planes, rest = divmod(len(obs), depth)
        if not rest and np.array_equal(obs[planes:], next_obs[:-planes]):
            return depth
    return 1


def make_room(table: Table, rows: int) -> float:
    """Grows the rings until that many rows fit even if they share nothing. Returns how many rows do."""
    while "frames" in (info := table.info()):
        groups = [info["frames"]] if isinstance(info["frames"], Mapping) else info["frames"]
        rings = list(zip(groups, info["free_frames"], strict=True))
        grown = [_grown(group, free, rows, info) for group, free in rings]
        if grown == groups:
            return float(max(rows, min(free // _per_row(group) for group, free in rings)))
        try:
            table.alter(frames=grown)
        except ForbiddenError as error:  # the table is another's, who chose its rings
            logger.warning("table %r may evict rows early, as its frames cannot grow: %s", table.name, error)
            break
    return math.inf


def _per_row(group: Mapping[str, Any]) -> int:
    return len(group["fields"]) * int(group["stack"])


def _grown(group: Mapping[str, Any], free: int, rows: int, info: Mapping[str, Any]) -> Mapping[str, Any]:
    capacity, needed = group["capacity"], rows * _per_row(group)
    if free >= min(max(needed, capacity // _MARGIN), _MOST_FREE):
        return group
    projected = 1.1 * (capacity - free) * info["capacity"] / max(info["size"], 1)
    # The first rows share the least, so one step of growth is limited.
    return {**group, "capacity": int(min(max(projected, 1.25 * capacity), 4 * capacity)) + needed}
