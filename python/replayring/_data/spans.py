"""Cuts a batch into runs of rows, by their count and their bytes, and never through a group."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._ragged import Ragged
from .arrays import Array

VERSION = "_version"  # in a writer's batch, it marks rows that open their own groups


def row_sizes(columns: Mapping[str, Any], count: int) -> Array:
    """Returns the bytes of each row of a batch."""
    sizes = np.zeros(count, np.int64)
    for column in columns.values():
        if isinstance(column, Ragged):
            sizes += column.lengths * _entry_bytes(column.values) + column.lengths.itemsize
        else:
            sizes += _entry_bytes(column)
    return sizes


def spans(sizes: Array, most_rows: int, most_bytes: float, together: int = 1) -> list[slice]:
    """Each run is a multiple of `together` rows. It has that many even if they pass the limits."""
    ends, found, first = np.append(0, sizes.cumsum()), [], 0
    while first < len(sizes):
        fitting = min(most_rows, int(ends.searchsorted(ends[first] + most_bytes, "right")) - 1 - first)
        found.append(slice(first, first := first + max(together, fitting - fitting % together)))
    return found


def rows_together(columns: Mapping[str, Any], group_size: int | None) -> int:
    """Returns how many rows in turn of a writer's batch must go in one append."""
    return group_size if group_size and VERSION in columns else 1


def _entry_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])
