"""Reads a Minari dataset as transitions, an episode at a time."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces

from .._data.arrays import add_once, as_array
from .._data.keys import field_name
from .._errors import InvalidError
from .._fields import Field, conform
from .rows import Rows, pick, texts


@contextmanager
def read(source: Any, fields: Sequence[str] | None) -> Iterator[Rows]:
    dataset = _open(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(dataset, minari.MinariDataset):
        raise InvalidError(f"got a {type(source).__name__}, want a MinariDataset, its folder or its id")
    yield Rows(dataset.total_steps, _episodes(dataset, fields), episodes=True)


def _open(source: str | os.PathLike[str]) -> Any:
    path = Path(source).expanduser()
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return minari.MinariDataset(folder)
    if path.exists():
        raise InvalidError("want a Minari dataset's folder, which holds data/metadata.json")
    try:
        return minari.load_dataset(os.fspath(source))
    except FileNotFoundError as error:
        raise InvalidError(
            "there is no such folder, and no local Minari dataset with this id; `minari download` fetches one"
        ) from error


def _episodes(dataset: Any, fields: Sequence[str] | None) -> Iterator[dict[str, Any]]:
    left_out: set[str] = set()
    for stream, episode in enumerate(dataset.iterate_episodes()):
        infos = dict(_infos(("infos",), episode.infos or {}))
        left_out.update(infos)
        if not (steps := len(episode.rewards)):
            continue
        try:
            usual = _transitions(dataset, episode, steps)
            rows = {
                name: usual[name] if name in usual else _info(name, infos[name], steps)
                for name in pick(fields, usual, infos)
            }
        except InvalidError as error:
            raise InvalidError(f"episode {episode.id}: {error}") from error
        yield {**rows, "_stream": np.full(steps, stream, np.int64)}
    if left_out and fields is None:
        warnings.warn(
            f"left out {', '.join(sorted(left_out))}: name them in fields to import them", stacklevel=1
        )


def _transitions(dataset: Any, episode: Any, steps: int) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    for name, values in _leaves(("obs",), dataset.observation_space, episode.observations, steps + 1):
        add_once(rows, name, values[:-1])
        rows[f"next_{name}"] = values[1:]
    for name, values in _leaves(("action",), dataset.action_space, episode.actions, steps):
        add_once(rows, name, values)
    for name, values, dtype in (
        ("reward", episode.rewards, "float32"),
        ("terminated", episode.terminations, "bool"),
        ("truncated", episode.truncations, "bool"),
    ):
        rows[name] = conform(name, as_array(name, values).flatten(), Field(dtype), (steps,))
    rows["truncated"][-1] |= not rows["terminated"][-1]  # the recording stopped here
    return rows


def _leaves(keys: tuple[Any, ...], space: Any, value: Any, steps: int) -> Iterator[tuple[str, Any]]:
    """Gives a nested value's arrays in their spaces' dtypes, and its text as lists."""
    name = field_name(*keys)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves((*keys, key), part, value[key], steps)
    elif isinstance(space, spaces.Text):
        yield name, list(value)
    else:
        yield name, conform(name, as_array(name, value), Field(space.dtype.name, space.shape), (steps,))


def _infos(keys: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _infos((*keys, key), item)
    else:
        yield field_name(*keys), value


def _info(name: str, values: Any, steps: int) -> Any:
    """Returns what each step reported. Minari may store the reset's info before those."""
    values = np.asarray(values)
    if values.shape[:1] not in ((steps,), (steps + 1,)):
        raise InvalidError(
            f"{name!r} has the shape {list(values.shape)}, want {steps} rows; take it out of fields"
        )
    if values.dtype.kind in "OSU" and values.ndim == 1:
        return texts(values[-steps:])
    return values[-steps:]
