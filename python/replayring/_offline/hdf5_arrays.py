"""The arrays of an HDF5 group, as fields."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import h5py

from .._data.arrays import Array, add_once
from .._data.keys import field_name
from .transitions import Source


def sources(group: Any, aliases: Mapping[str, str], skipped: Collection[str] = ()) -> dict[str, Source]:
    """Returns every array below a group, but for the paths in `skipped`. `aliases` renames its members."""
    found: dict[str, Source] = {}
    for path, array in _arrays(group, ()):
        if "/".join(path) not in skipped:
            name = field_name(aliases.get(path[0], path[0]), *path[1:])
            dtype = "float32" if name == "reward" else None
            add_once(found, name, Source(_name(group, "/".join(path)), array, dtype))
    return found


def _arrays(group: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, item in group.items():
        if isinstance(item, h5py.Dataset):
            yield (*path, key), item
        elif isinstance(item, h5py.Group):
            yield from _arrays(item, (*path, key))


def single(group: Any, key: str, steps: int, dtype: str = "bool") -> Array:
    """Reads an array of one value for each step, such as a flag."""
    source = Source(_name(group, key), group[key], dtype)
    source.check(steps, single=True)
    return source.read(0, steps)


def count(group: Any, key: str) -> int:
    """Returns the number of rows of an array, or of the first in a group."""
    item = group[key]
    array = item if isinstance(item, h5py.Dataset) else next((a for _, a in _arrays(item, ())), item)
    rows = (getattr(array, "shape", None) or [0])[0]
    Source(_name(group, key), array).check(rows)
    return int(rows)


def _name(group: Any, path: str) -> str:
    return f"{group.name}/{path}".lstrip("/")
