"""Reads an HDF5 file in D4RL's layout as transitions, a few megabytes at a time."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np

from .._data.arrays import Array, Columns, flatten
from .._errors import InvalidError
from .._fields import convert
from .rows import Rows, pick

_CHUNK_BYTES = 4 << 20

# The names that files give to each array. The first is D4RL's.
_NEXT_OBS = ("next_observations", "next_observation", "next_obs", "next_states")
_TERMINATED = ("terminals", "terminations", "terminated")
_TRUNCATED = ("timeouts", "truncations", "truncated", "infos/TimeLimit.truncated")
# These mark episodes, however they ended: at the last step, at the first, or by a number in every step.
_LAST = ("episode_terminals", "dones", "done", "is_last")
_FIRST = ("episode_starts", "is_first")
_NUMBERED = ("episode_ids", "episode_id", "episode_index")
_MARKS = (*_TRUNCATED, *_LAST, *_FIRST, *_NUMBERED)

_SOURCES = {
    "obs": ("observations",),
    "next_obs": _NEXT_OBS,
    "action": ("actions",),
    "reward": ("rewards",),
    "terminated": _TERMINATED,
}

_Arrays = dict[str, Any]  # h5py's datasets, by field


def open_file(path: str | os.PathLike[str]) -> Any:
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InvalidError("there is no such file")
    return h5py.File(path, "r")


@contextmanager
def read(path: Any, fields: Sequence[str] | None, episode_steps: int | None = None) -> Iterator[Rows]:
    with open_file(path) as file:
        total, chunks = _read(file, episode_steps)
        picked = (
            {n: c[n] for n in [*pick(fields, [k for k in c if k != "_stream"]), "_stream"]} for c in chunks
        )
        yield Rows(total, picked, episodes=True)


def _read(file: Any, episode_steps: int | None) -> tuple[int, Iterator[Columns]]:
    """Returns the number of rows, and the rows. Only the flags, a few bytes a row, are held whole."""
    sources = _find_sources(file)
    marks = [key for key in _MARKS if key in file]
    left_out = ", ".join(_unused(file, {*sources.values(), *marks}))
    arrays = _find_arrays(file, sources, marks)
    if "timeouts" in file and episode_steps is not None and _flag(file, "timeouts").any():
        raise InvalidError("it has its own timeouts, so leave out --episode-steps")
    if not marks and "next_obs" not in sources and episode_steps is None:
        raise InvalidError(
            "it has no timeouts or next_observations to show where a time limit ended an episode: give the "
            "limit as --episode-steps, or the number of rows if there is none"
            + (f"; it also has {left_out}" if left_out else "")
        )
    terminated = _flag(file, sources["terminated"])
    truncated = np.zeros_like(terminated)
    for key in marks:
        truncated |= _truncations(file, key, terminated)
    if "next_obs" in sources:
        truncated |= _jumps(arrays) & ~terminated
    if episode_steps is not None:
        truncated |= _every(episode_steps, terminated | truncated)
    truncated[-1:] |= ~terminated[-1:]  # the recording stopped here
    kept = np.ones_like(terminated)
    if "next_obs" not in sources:
        # A truncated step's outcome is not in the file, so the step before it becomes the last.
        kept = terminated | ~truncated
        truncated[:-1] |= ~kept[1:] & ~terminated[:-1]
    if left_out:
        warnings.warn(f"left out {left_out}: only transitions are imported", stacklevel=1)
    if lost := np.count_nonzero(~kept):
        why = "the file does not hold the observation after a truncated step"
        warnings.warn(f"left out {lost} of {len(kept)} steps: {why}", stacklevel=1)
    return int(kept.sum()), _chunks(arrays, terminated, truncated, kept)


def _find_sources(file: Any) -> dict[str, str]:
    """Returns the name that this file has for each field. Only next_obs may be missing."""
    if "episode_0" in file:
        raise InvalidError("it is part of a Minari dataset: import that, by its folder")
    if "discrete_action" in file and "version" not in file:
        raise InvalidError(
            "it is from d3rlpy before 1.0, which stored each reward in the row after its action"
        )
    sources = {}
    for field, keys in _SOURCES.items():
        if present := [key for key in keys if key in file]:
            sources[field] = present[0]
        elif field != "next_obs":
            want = "observations, actions, rewards, terminals"
            raise InvalidError(f"it lacks {keys[0]!r}; want {want}, and it has {list(file)[:20]}")
    return sources


def _unused(file: Any, used: set[str]) -> list[str]:
    """Names the arrays that are neither in `used` nor in one of its groups."""
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    # A visit passes over links, and gives only one name for an array that has several.
    names += [key for key in file if not any(name.partition("/")[0] == key for name in names)]
    return [name for name in names if not {name, name.partition("/")[0]} & used]


def _find_arrays(file: Any, sources: dict[str, str], marks: list[str]) -> _Arrays:
    """Checks every array that will be read, and returns those that are read in chunks."""
    rows = _check_column(file["rewards"], None, single=True)
    for key in (sources["terminated"], *marks):
        _check_column(file[key], rows, single=True)
    arrays: _Arrays = {}
    for field, key in sources.items():
        if not (leaves := flatten({field: file[key]})):
            raise InvalidError(f"the group {key!r} holds no arrays")
        arrays |= leaves
    del arrays["terminated"]
    for array in arrays.values():
        _check_column(array, rows, single=False)
    before = {f"next_{name}": a.shape for name, a in arrays.items() if name.startswith("obs")}
    after = {name: a.shape for name, a in arrays.items() if name.startswith("next_")}
    if after and after != before:
        raise InvalidError(
            f"{sources['next_obs']} has the shapes {after}, want those of observations: {before}"
        )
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


def _truncations(file: Any, key: str, terminated: Array) -> Array:
    """Returns the rows that are truncated according to one of `_MARKS`."""
    if key in _TRUNCATED:
        return _flag(file, key)
    ends = np.zeros_like(terminated)
    if key in _LAST:
        ends[:] = _flag(file, key)
    elif key in _FIRST:
        ends[:-1] = _flag(file, key)[1:]
    else:
        numbers = file[key][()].reshape(-1)
        ends[:-1] = numbers[:-1] != numbers[1:]
    return ends & ~terminated


def _every(steps: int, ends: Array) -> Array:
    """Marks the rows at which an episode reaches a time limit of `steps`."""
    if steps < 1:
        raise InvalidError(f"episode_steps is {steps}, want 1 or more")
    limits, start = np.zeros_like(ends), 0
    for end in [*np.flatnonzero(ends) + 1, len(ends)]:
        limits[start + steps - 1 : end : steps] = True
        start = end
    return limits


def _jumps(arrays: _Arrays) -> Array:
    """Marks each row whose outcome is not where the next row starts."""
    jumps = np.zeros(len(arrays["reward"]), bool)
    for start, end in _ranges(arrays):
        for name in (name for name in arrays if name.startswith("obs")):
            following = arrays[name][start + 1 : end + 1]
            differs = _differ(arrays[f"next_{name}"][start : start + len(following)], following)
            jumps[start : start + len(following)] |= differs.any(axis=tuple(range(1, differs.ndim)))
    return jumps


def _differ(first: Array, second: Array) -> Any:
    """Compares floats at the lower of their precisions, with NaN equal to NaN."""
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        return first != second
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    first, second = first.astype(dtype, copy=False), second.astype(dtype, copy=False)
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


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
