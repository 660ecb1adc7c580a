"""Reads a LeRobot dataset, with a stream for each episode and a field for each feature."""

import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._data.keys import field_name
from .._data.safetensors import DTYPE_CODES
from .._errors import InvalidError, MalformedError
from .._fields import convert
from .lerobot_meta import DONE, REWARD, TRUNCATED, Dataset
from .parquet_files import Files, check_downloaded
from .rows import CHUNK_BYTES, END_FLAGS, Rows, pick


@contextmanager
def read(source: Any, fields: Sequence[str] | None, episodes: Iterable[int] | None = None) -> Iterator[Rows]:
    dataset = Dataset(Path(source).expanduser())
    lengths = _pick_episodes(dataset.lengths, episodes)
    with ExitStack() as stack:
        reader = _Reader(dataset, lengths, fields, stack)
        yield Rows(sum(lengths.values()), reader.chunks(), episodes=True, reward=reader.reward)


def _pick_episodes(lengths: Mapping[int, int], episodes: Any) -> dict[int, int]:
    try:
        given = lengths if episodes is None else episodes if isinstance(episodes, Iterable) else [episodes]
        picked = {}
        for episode in map(operator.index, given):
            if episode not in lengths:
                raise InvalidError(f"episodes names {episode}, but it has {len(lengths)}, numbered from 0")
            picked[episode] = lengths[episode]
    except TypeError as error:
        raise InvalidError(f"episodes is {episodes!r:.80}, want their numbers") from error
    if not any(picked.values()):
        raise InvalidError("there is no episode to import")
    return {episode: length for episode, length in sorted(picked.items()) if length}


class _Reader:
    def __init__(
        self, dataset: Dataset, lengths: Mapping[int, int], fields: Sequence[str] | None, stack: ExitStack
    ) -> None:
        self._dataset, self._lengths = dataset, lengths
        self._paths = list({dataset.data_path(episode): None for episode in lengths})
        self._files = Files(self._paths, name_files=True)
        self._keys = {field_name(key): key for key in dataset.features}
        self._kinds = {name: dataset.kinds[key] for name, key in self._keys.items()}
        self._names = self._pick(fields)
        self._cameras = {
            name: stack.enter_context(closing(self._decoder(self._keys[name])))
            for name in self._names
            if self._kinds.get(name) == "video"
        }
        self._tasks = dataset.tasks() if "task" in self._names and "task" not in self._kinds else None
        stored = self._files.leaves
        needed = ["episode_index", *(name for name in self._names if name in self._kinds or name in stored)]
        needed += ["timestamp"] * bool(self._cameras) + ["task_index"] * (self._tasks is not None)
        needed += [name for name in ("frame_index", DONE, TRUNCATED) if name in stored]
        needed = [name for name in dict.fromkeys(needed) if name not in self._cameras]
        if lacking := [name for name in needed if name not in stored]:
            raise MalformedError(f"{self._paths[0]} lacks {', '.join(lacking)}; fields picks what to import")
        self._files.choose(needed, None)
        self.reward = REWARD if str(self._kinds.get(REWARD)).startswith("float") else ""
        self._done = dict.fromkeys(lengths, 0)  # rows so far

    def _pick(self, fields: Sequence[str] | None) -> list[str]:
        notes = [name for name, kind in self._kinds.items() if kind == "language"]
        usual = [name for name in {**self._kinds, **dict.fromkeys(("task", *END_FLAGS))} if name not in notes]
        undeclared = [name for name in self._files.leaves if name.partition(".")[0] not in notes]
        undeclared = [name for name in undeclared if name not in usual and name[0].isalpha()]
        if fields is None and notes + undeclared:
            left_out = ", ".join(notes + undeclared)
            warnings.warn(f"left out {left_out}: they are annotations, or are not features", stacklevel=1)
        return list(dict.fromkeys([*pick(fields, usual, undeclared), *END_FLAGS]))

    def _decoder(self, key: str) -> Any:
        from .video import Decoder

        for episode in self._lengths:  # find a missing file before the long decoding
            check_downloaded(self._dataset.clip(episode, key).path)
        return Decoder(self._dataset.fps, self._dataset.features[key].get("info") or {})

    def chunks(self) -> Iterator[dict[str, Any]]:
        pixels = sum(
            int(np.prod(self._dataset.features[self._keys[name]]["shape"])) for name in self._cameras
        )
        step = max(1, CHUNK_BYTES // max(pixels, 1))
        for path in self._paths:
            for chunk in self._files.chunks(path):
                numbers = chunk["episode_index"].reshape(-1)
                starts = [0, *np.flatnonzero(np.diff(numbers)) + 1]
                for start, end in zip(starts, [*starts[1:], len(numbers)], strict=True):
                    for at in (
                        range(start, end, step) if (episode := int(numbers[start])) in self._done else ()
                    ):
                        yield self._rows(
                            episode, {name: x[at : min(at + step, end)] for name, x in chunk.items()}
                        )
        for episode, length in self._lengths.items():
            if self._done[episode] != length:
                raise MalformedError(
                    f"episode {episode} has {self._done[episode]} rows, and its metadata says {length}"
                )

    def _rows(self, episode: int, stored: dict[str, Any]) -> dict[str, Any]:
        """Turns stored rows of one episode into the table's."""
        count, done = len(stored["episode_index"]), self._done[episode]
        self._done[episode] += count
        if done + count > self._lengths[episode]:
            raise MalformedError(
                f"episode {episode} has more rows than the {self._lengths[episode]} in its metadata"
            )
        rows = {name: self._as_declared(name, stored[name]) for name in self._names if name in stored}
        for name in self._cameras:
            rows[name] = self._pictures(episode, name, stored["timestamp"].reshape(-1))
        if self._tasks is not None:
            numbers = stored["task_index"].reshape(-1).tolist()
            if unknown := {*numbers} - self._tasks.keys():
                raise MalformedError(
                    f"episode {episode} has the task_index {min(unknown)}, which meta/tasks lacks"
                )
            rows["task"] = [self._tasks[number] for number in numbers]

        def flag(name: str) -> Any:
            return stored[name].reshape(count) != 0 if name in stored else np.zeros(count, bool)

        # Some datasets set next.done on several steps in a row, so only the last step's counts.
        steps = np.arange(done, done + count)
        last = steps == self._lengths[episode] - 1
        rows["terminated"] = (
            flag("terminated") if "terminated" in stored else last & flag(DONE) & ~flag(TRUNCATED)
        )
        rows["truncated"] = flag("truncated") | (last & ~rows["terminated"])
        rows["_step"] = stored["frame_index"].reshape(count) if "frame_index" in stored else steps
        return {**rows, "_stream": np.full(count, episode, np.int64)}

    def _as_declared(self, name: str, value: Any) -> Any:
        """Gives a value the dtype and the channel axis that LeRobot would."""
        kind = self._kinds.get(name)
        if kind == "image" and value.ndim == 3:
            return value[..., np.newaxis]
        return convert(name, value, kind) if kind in DTYPE_CODES and isinstance(value, np.ndarray) else value

    def _pictures(self, episode: int, name: str, timestamps: Any) -> Any:
        clip, decoder = self._dataset.clip(episode, self._keys[name]), self._cameras[name]
        times = clip.start + timestamps.astype(np.float64)
        # A frame beyond the clip would be another episode's.
        if (
            outside := ~((times > clip.start - decoder.tolerance) & (times < clip.end - decoder.tolerance))
        ).any():
            raise MalformedError(
                f"episode {episode} has the timestamp {timestamps[outside][0]}, "
                f"and its video {self._keys[name]!r} lasts {clip.end - clip.start:.4f} s"
            )
        return np.stack([decoder.frame_at(clip.path, seconds) for seconds in times.tolist()])
