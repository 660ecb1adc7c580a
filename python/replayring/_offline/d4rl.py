"""Reads D4RL's layout: arrays of all the steps, whose episodes are marked in one of many ways."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data.arrays import Array
from .._errors import InvalidError
from .hdf5_arrays import count, single, sources
from .rows import Rows
from .transitions import Source, Steps, is_usual, ranges, transitions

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


def says_more_than_d3rlpy(file: Any) -> bool:
    """Reports whether a file shows the ends of its episodes in a way that d3rlpy's do not."""
    return any(key in file for key in (*_MARKS, *_NEXT_OBS) if key != "episode_terminals")


def read(file: Any, fields: Sequence[str] | None, episode_steps: int | None) -> Rows:
    keys = _find_keys(file)
    aliases = {key: field for field, key in keys.items()}
    marks = [key for key in _MARKS if key in file]
    # A second array for the same field, such as `terminated` beside `terminals`, would take its name.
    found = sources(file, aliases, [keys["terminated"], *marks, *_SOURCES.keys() - aliases.keys()])
    rows = count(file, "rewards")
    _check(found, keys, rows)
    if "timeouts" in file and episode_steps is not None and single(file, "timeouts", rows).any():
        raise InvalidError("it has its own timeouts, so leave out --episode-steps")
    if not marks and "next_obs" not in keys and episode_steps is None:
        others = ", ".join(source.name for name, source in found.items() if not is_usual(name))
        raise InvalidError(
            "it has no timeouts or next_observations to show where a time limit ended an episode: give the "
            "limit as --episode-steps, or the number of rows if there is none"
            + (f"; it also has {others}" if others else "")
        )
    terminated = single(file, keys["terminated"], rows)
    truncated = np.zeros_like(terminated)
    for key in marks:
        truncated |= _truncations(file, key, terminated)
    if "next_obs" in keys:
        truncated |= _jumps(found, rows) & ~terminated
    if episode_steps is not None:
        truncated |= _every(episode_steps, terminated | truncated)
    truncated[-1:] |= ~terminated[-1:]  # the recording stopped here
    steps = Steps("the file", found, terminated, truncated, terminated | truncated)
    return transitions(lambda: iter([steps]), fields, aliases)


def _find_keys(file: Any) -> dict[str, str]:
    """Returns the name that this file has for each field. Only next_obs may be missing."""
    found = {}
    for field, keys in _SOURCES.items():
        if present := [key for key in keys if key in file]:
            found[field] = present[0]
        elif field != "next_obs":
            want = "observations, actions, rewards, terminals"
            raise InvalidError(f"it lacks {keys[0]!r}; want {want}, and it has {list(file)[:20]}")
    return found


def _check(found: Mapping[str, Source], keys: Mapping[str, str], rows: int) -> None:
    """Checks what is needed to find the episodes."""
    for field, key in keys.items():
        if field != "terminated" and not _below(field, found):
            raise InvalidError(f"the group {key!r} holds no arrays")
    for source in _below("reward", found).values():
        source.check(rows, single=True)
    before = {f"next_{name}": source.array.shape for name, source in _below("obs", found).items()}
    after = {name: source.array.shape for name, source in _below("next_obs", found).items()}
    if after and after != before:
        raise InvalidError(f"{keys['next_obs']} has the shapes {after}, want those of observations: {before}")


def _below(field: str, found: Mapping[str, Source]) -> dict[str, Source]:
    return {name: source for name, source in found.items() if name.partition(".")[0] == field}


def _truncations(file: Any, key: str, terminated: Array) -> Array:
    """Returns the rows that are truncated according to one of `_MARKS`."""
    marks = single(file, key, len(terminated), file[key].dtype.name if key in _NUMBERED else "bool")
    if key in _TRUNCATED:
        return marks
    if key in _FIRST:
        marks = np.append(marks[1:], False)
    elif key in _NUMBERED:
        marks = np.append(marks[:-1] != marks[1:], False)
    return marks & ~terminated


def _every(steps: int, ends: Array) -> Array:
    """Marks the rows at which an episode reaches a time limit of `steps`."""
    if steps < 1:
        raise InvalidError(f"episode_steps is {steps}, want 1 or more")
    limits, start = np.zeros_like(ends), 0
    for end in [*np.flatnonzero(ends) + 1, len(ends)]:
        limits[start + steps - 1 : end : steps] = True
        start = end
    return limits


def _jumps(found: Mapping[str, Source], rows: int) -> Array:
    """Marks each row whose outcome is not where the next row starts."""
    jumps = np.zeros(rows, bool)
    for name, obs in _below("obs", found).items():
        if obs.array.shape[:1] != (rows,):  # it is refused later, unless fields leaves it out
            continue
        for start, end in ranges([obs, obs], rows - 1):
            differs = _differ(found[f"next_{name}"].read(start, end), obs.read(start + 1, end + 1))
            jumps[start:end] |= differs.any(axis=tuple(range(1, differs.ndim)))
    return jumps


def _differ(first: Array, second: Array) -> Any:
    """Compares floats at the lower of their precisions, with NaN equal to NaN."""
    if first.dtype.kind != "f" or second.dtype.kind != "f":
        return first != second
    dtype = min(first.dtype, second.dtype, key=lambda each: each.itemsize)
    first, second = first.astype(dtype, copy=False), second.astype(dtype, copy=False)
    return (first != second) & ~(np.isnan(first) & np.isnan(second))
