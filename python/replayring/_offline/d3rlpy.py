"""Reads d3rlpy's layouts: arrays for each episode since 2.0, and before that one MDPDataset's arrays."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import count as counter
from itertools import takewhile
from typing import Any

import numpy as np

from .._errors import InvalidError
from .hdf5_arrays import count, single, sources
from .rows import Rows
from .transitions import Source, Steps, episode, only_last, transitions

_ALIASES = {"observations": "obs", "actions": "action", "rewards": "reward", "terminals": "terminated"}
_NOT_ROWS = ("terminals", "episode_terminals", "discrete_action", "version", "create_mask", "mask_size")


def fits(file: Any) -> bool:
    return "discrete_action" in file or ("columns" in file and "version" in file)


def read(file: Any, fields: Sequence[str] | None) -> Rows:
    if "discrete_action" in file:
        steps = _flat(file)
        return transitions(lambda: iter([steps]), fields, _ALIASES)
    _need(file, "num_episodes")
    episodes = range(file["num_episodes"][()])
    is_discrete = all(_are_discrete(_need(file, f"actions_{i}")) for i in episodes)
    return transitions(lambda: _episodes(file, episodes, is_discrete), fields, _ALIASES)


def _need(file: Any, key: str) -> Any:
    if key not in file:
        raise InvalidError(f"it lacks {key!r}, which d3rlpy writes")
    return file[key]


def _are_discrete(actions: Any) -> bool:
    """The file does not say. d3rlpy also goes by whether the values are whole."""
    if actions.shape[1:] not in ((), (1,)):
        return False
    values = actions[()]
    return bool(np.all(np.isfinite(values) & (values >= 0) & (values == np.round(values))))


def _episodes(file: Any, episodes: range, is_discrete: bool) -> Iterator[Steps]:
    columns = [name.decode() for name in file["columns"][()] if name != b"terminated"]
    for i in episodes:
        found: dict[str, Source] = {}
        for column in columns:
            field, key = _ALIASES.get(column, column), f"{column}_{i}"
            dtype = {"reward": "float32", "action": "int64" if is_discrete else None}.get(field)
            if parts := list(takewhile(file.__contains__, (f"{key}_{j}" for j in counter()))):  # a tuple
                found |= {f"{field}.{j}": Source(part, file[part]) for j, part in enumerate(parts)}
            else:
                found[field] = Source(key, _need(file, key), dtype)
        if steps := count(file, f"actions_{i}"):
            yield episode(f"episode {i}", found, only_last(steps, _need(file, f"terminated_{i}")[()]))


def _flat(file: Any) -> Steps:
    for key in _ALIASES:
        _need(file, key)
    rows, found = count(file, "rewards"), sources(file, _ALIASES, _NOT_ROWS)
    if file["discrete_action"][()]:
        found["action"] = found["action"]._replace(dtype="int64")
    terminated = single(file, "terminals", rows)
    ends = terminated | only_last(rows, True)
    if "episode_terminals" in file:
        ends |= single(file, "episode_terminals", rows)
    if "version" in file:
        return Steps("the file", found, terminated, ends & ~terminated, ends)
    warnings.warn(
        "it is from d3rlpy before 1.1, so each step takes its reward and its end from the next row, "
        "as that release did",
        stacklevel=1,
    )
    # An episode's last row holds only the outcome of its last step.
    found |= {"next_obs": found["obs"]._replace(ahead=True), "reward": found["reward"]._replace(ahead=True)}
    return Steps("the file", found, np.append(terminated[1:], False), np.zeros(rows, bool), ends, kept=~ends)
