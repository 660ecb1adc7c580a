"""Across several servers, an id holds its shard's number in its top 16 bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._data.arrays import Array, Columns
from .._data.frames import take_rows
from .._errors import ConflictError
from .._ragged import Ragged, place_rows

_LOCAL_BITS = 48
MOST_SHARDS = 1 << 15  # more would make ids negative


def global_ids(ids: Array, index: int) -> Array:
    """Turns a shard's ids into the whole table's. Padding stays -1."""
    return ids | index << _LOCAL_BITS


def shard_of(ids: Array) -> Array:
    """Returns each row's shard. A window belongs to the shard of its first id."""
    return (ids if ids.ndim == 1 else ids[:, 0]) >> _LOCAL_BITS


def local_ids(ids: Array, index: int) -> Array:
    return np.where(ids >> _LOCAL_BITS == index, ids & ((1 << _LOCAL_BITS) - 1), -1)


def are_within(ids: Array, seen: Array) -> bool:
    """Reports whether no id is above all the seen ones of its shard."""
    ids = ids.astype(np.int64, copy=False)
    for index in np.unique(ids[ids >= 0] >> _LOCAL_BITS):
        if local_ids(ids, index).max() > local_ids(seen, index).max(initial=-1):
            return False
    return True


def keep_shared(parts: Sequence[Columns]) -> None:
    """Drops the columns that some shards' replies lack, as they do in the middle of an alter."""
    first = parts[0]
    if any(part.keys() != first.keys() for part in parts):
        shared = {name for name in first if all(name in part for part in parts)}
        for part in parts:
            for name in part.keys() - shared:
                del part[name]
    if "_id" in first and len({part["_id"].shape[1:] for part in parts}) > 1:
        raise ConflictError(
            "the shards draw windows of different lengths, until an alter has reached them all"
        )


def join_rows(parts: Sequence[Columns], places: Sequence[Array], count: int | None = None) -> Columns:
    """Puts each part's rows at its places among `count` rows. The others are zeros, or empty."""
    count = sum(map(len, places)) if count is None else count
    whole: dict[str, Any] = {}
    for name, first in parts[0].items():
        columns: list[Any] = [part[name] for part in parts]
        if isinstance(first, Ragged):
            whole[name] = place_rows(columns, places, count)
            continue
        whole[name] = np.zeros((count, *first.shape[1:]), first.dtype)
        for column, where in zip(columns, places, strict=True):
            whole[name][where] = column
    return whole


def group_by_shard(shards: Array) -> dict[int, Array]:
    """Returns the places of each shard's rows, in order."""
    return {int(index): np.flatnonzero(shards == index) for index in np.unique(shards)}


def pick_rows(rows: Columns, places: Array) -> Columns:
    return dict(rows) if len(places) == len(next(iter(rows.values()))) else take_rows(rows, places)
