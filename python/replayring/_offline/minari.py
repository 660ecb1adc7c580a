"""Reads a Minari dataset as transitions, an episode at a time."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces

from .._data.arrays import Array, Columns, add_once, as_array
from .._errors import InvalidError
from .._fields import Field, conform


def read(source: Any) -> tuple[int, Iterator[Columns]]:
    """Returns the number of rows, and the rows."""
    dataset = _open(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(dataset, minari.MinariDataset):
        raise InvalidError(f"got a {type(source).__name__}, want a MinariDataset, its folder or its id")
    return dataset.total_steps, _episodes(dataset)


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


def _episodes(dataset: Any) -> Iterator[Columns]:
    texts: set[str] = set()
    infos: set[str] = set()
    for stream, episode in enumerate(dataset.iterate_episodes()):
        infos.update(f"infos.{key}" for key in episode.infos or ())
        try:
            if len(episode.rewards):
                yield _rows(dataset, episode, stream, texts)
        except InvalidError as error:
            raise InvalidError(f"episode {episode.id}: {error}") from error
    if texts:
        warnings.warn(f"left out {', '.join(sorted(texts))}: a table cannot hold text", stacklevel=1)
    if infos:
        warnings.warn(f"left out {', '.join(sorted(infos))}: only transitions are imported", stacklevel=1)


def _rows(dataset: Any, episode: Any, stream: int, texts: set[str]) -> Columns:
    steps = len(episode.rewards)
    rows: Columns = {}
    for name, values in _leaves("obs", dataset.observation_space, episode.observations, steps + 1, texts):
        add_once(rows, name, values[:-1])
        rows[f"next_{name}"] = values[1:]
    for name, values in _leaves("action", dataset.action_space, episode.actions, steps, texts):
        add_once(rows, name, values)
    for name, values, dtype in (
        ("reward", episode.rewards, "float32"),
        ("terminated", episode.terminations, "bool"),
        ("truncated", episode.truncations, "bool"),
    ):
        rows[name] = conform(name, as_array(name, values).flatten(), Field(dtype), (steps,))
    rows["truncated"][-1] |= not rows["terminated"][-1]  # the recording stopped here
    return {**rows, "_stream": np.full(steps, stream, np.int64)}


def _leaves(name: str, space: Any, value: Any, steps: int, texts: set[str]) -> Iterator[tuple[str, Array]]:
    """Gives a nested value's arrays in their spaces' dtypes, and adds the names of its text to `texts`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(f"{name}.{key}", part, value[key], steps, texts)
    elif isinstance(space, spaces.Text):
        texts.add(name)
    else:
        yield name, conform(name, as_array(name, value), Field(space.dtype.name, space.shape), (steps,))
