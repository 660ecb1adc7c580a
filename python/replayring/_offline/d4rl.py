"""Reads an HDF5 file in D4RL's layout as transitions, a few megabytes at a time."""

import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from .._data.arrays import Array, Columns, flatten
from .._errors import InvalidError
from .._fields import convert

_CHUNK_BYTES = 4 << 20
_NEEDED = ("observations", "actions", "rewards", "terminals")
_FIELDS = {"observations": "obs", "next_observations": "next_obs", "actions": "action", "rewards": "reward"}

_Arrays = dict[str, Any]  # h5py's datasets, by field


def open_file(path: str | os.PathLike[str]) -> Any:
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InvalidError("there is no such file")
    return h5py.File(path, "r")


def read(file: Any, episode_steps: int | None) -> tuple[int, Iterator[Columns]]:
    """Returns the number of rows, and the rows. Only the flags, a few bytes a row, are held whole."""
    arrays = _find_arrays(file)
    terminated = _flag(file, "terminals")
    truncated = _time_limits(file, arrays, terminated, episode_steps)
    truncated[-1:] |= ~terminated[-1:]  # the recording stopped here
    kept = np.ones_like(terminated)
    if "next_observations" not in file:
        # A truncated step's outcome is not in the file, so the step before it becomes the last.
        kept = terminated | ~truncated
        truncated[:-1] |= ~kept[1:] & ~terminated[:-1]
    return int(kept.sum()), _chunks(arrays, terminated, truncated, kept)


def _find_arrays(file: Any) -> _Arrays:
    if "episode_0" in file:
        raise InvalidError("it is part of a Minari dataset: import that, by its folder")
    for key in _NEEDED:
        if key not in file:
            raise InvalidError(f"it lacks {key!r}; want {', '.join(_NEEDED)}, and it has {list(file)[:20]}")
    rows = _check_column(file["rewards"], None, single=True)
    for key in ("terminals", "timeouts"):
        if key in file:
            _check_column(file[key], rows, single=True)
    arrays = flatten({field: file[key] for key, field in _FIELDS.items() if key in file})
    for array in arrays.values():
        _check_column(array, rows, single=False)
    before = {f"next_{name}": a.shape for name, a in arrays.items() if name.startswith("obs")}
    after = {name: a.shape for name, a in arrays.items() if name.startswith("next_")}
    if after and after != before:
        raise InvalidError(f"next_observations has the shapes {after}, want those of observations: {before}")
    return arrays


def _check_column(array: Any, rows: int | None, *, single: bool) -> int:
    """Returns the number of rows. A `single` value to a row may have axes of length 1."""
    name = array.name.lstrip("/")
    if not isinstance(array, h5py.Dataset) or array.dtype.kind not in "biuf" or not array.shape:
        raise InvalidError(f"{name!r} is not an array of numbers")
    if 0 in array.shape[1:] or (single and math.prod(array.shape[1:]) != 1):
        want = "one value" if single else "values"
        raise InvalidError(f"{name!r} has the shape {array.shape}, want {want} a row")
    if rows is not None and len(array) != rows:
        raise InvalidError(f"{name!r} has {len(array)} rows and 'rewards' has {rows}, want the same number")
    return len(array)


def _flag(file: Any, key: str) -> Array:
    return convert(key, file[key][()].reshape(-1), "bool")


def _time_limits(file: Any, arrays: _Arrays, terminated: Array, episode_steps: int | None) -> Array:
    """Marks the truncated rows, from the best evidence that the file has."""
    if "timeouts" in file:
        if episode_steps is not None:
            raise InvalidError("it has its own timeouts, so leave out the episode's steps")
        return _flag(file, "timeouts")
    if episode_steps is not None:
        return _every(episode_steps, terminated)
    if "next_observations" in file:
        return _jumps(arrays) & ~terminated
    warnings.warn(
        "the file has no timeouts or next_observations, so its episodes end only at terminals; "
        "if its environment has a time limit, import it with the episode's steps",
        stacklevel=1,
    )
    return np.zeros_like(terminated)


def _every(steps: int, terminated: Array) -> Array:
    """Marks the rows at which an episode reaches a time limit of `steps`."""
    if steps < 1:
        raise InvalidError(f"episode_steps is {steps}, want 1 or more")
    limits, start = np.zeros_like(terminated), 0
    for end in [*np.flatnonzero(terminated) + 1, len(terminated)]:
        limits[start + steps - 1 : end : steps] = True
        start = end
    return limits


def _jumps(arrays: _Arrays) -> Array:
    """Marks each row whose outcome is not where the next row starts."""
    jumps = np.zeros(len(arrays["reward"]), bool)
    for start, end in _ranges(arrays):
        for name in (name for name in arrays if name.startswith("obs")):
            following = arrays[name][start + 1 : end + 1]
            differs = arrays[f"next_{name}"][start : start + len(following)] != following
            jumps[start : start + len(following)] |= differs.any(axis=tuple(range(1, differs.ndim)))
    return jumps


def _ranges(arrays: _Arrays) -> Iterator[tuple[int, int]]:
    """Returns the start and the end of each chunk of rows."""
    rows = len(arrays["reward"])
    width = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays.values())
    step = max(1, _CHUNK_BYTES // width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _chunks(arrays: _Arrays, terminated: Array, truncated: Array, kept: Array) -> Iterator[Columns]:
    episodes = 0
    for start, end in _ranges(arrays):
        rows = {name: array[start:end] for name, array in arrays.items()}
        rows["reward"] = convert("rewards", rows["reward"].reshape(-1), "float32")
        rows["terminated"], rows["truncated"] = terminated[start:end], truncated[start:end]
        ends = rows["terminated"] | rows["truncated"]
        for name in (name for name in arrays if name.startswith("obs") and f"next_{name}" not in arrays):
            # A terminal step's outcome is not in the file. Learning ignores it, so repeat the observation.
            places = np.minimum(np.arange(end - start) + ~rows["terminated"], len(terminated) - 1 - start)
            rows[f"next_{name}"] = np.concatenate([rows[name], arrays[name][end : end + 1]])[places]
        rows, ends = {name: column[kept[start:end]] for name, column in rows.items()}, ends[kept[start:end]]
        rows["_stream"] = episodes + np.cumsum(ends, dtype=np.int64) - ends
        episodes += int(ends.sum())
        if len(ends):
            yield rows
