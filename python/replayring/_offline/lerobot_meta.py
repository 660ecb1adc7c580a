"""Reads the `meta` folder of a LeRobot dataset, of version 2.0, 2.1 or 3.0."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from .._errors import InvalidError, MalformedError
from .parquet_files import check_downloaded, open_file

INFO = "meta/info.json"
REWARD, DONE, TRUNCATED = "next.reward", "next.done", "next.truncated"

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")


class Clip(NamedTuple):
    """The part of a video file that shows an episode, in seconds."""

    path: Path
    start: float
    end: float


class Dataset:
    def __init__(self, root: Path) -> None:
        self._root = root
        if not (root / INFO).is_file():
            raise InvalidError(f"want the folder of a LeRobot dataset, which holds {INFO}")
        self._info = json.loads(self._text(INFO))
        if (version := self._info.get("codebase_version")) not in _VERSIONS:
            raise InvalidError(f"{INFO} has the codebase_version {version!r}, want {', '.join(_VERSIONS)}")
        self._is_v3 = version == "v3.0"
        self.fps: float = self._info["fps"]
        if not (isinstance(self.fps, int | float) and self.fps > 0):
            raise MalformedError(f"{INFO} has the fps {self.fps!r}, want a positive number")
        self.features: dict[str, dict[str, Any]] = self._info["features"]
        if self._is_v3:
            files = sorted(root.glob("meta/episodes/*/*.parquet"))
            records = [record for path in files for record in _records(path)]
        else:
            records = self._lines("meta/episodes.jsonl")
        self._episodes = {record["episode_index"]: record for record in records}
        if len(self._episodes) != len(records) or len(records) < self._info.get("total_episodes", 0):
            raise MalformedError(
                f"meta/episodes describes {len(self._episodes)} episodes in {len(records)} entries, "
                f"and {INFO} has the total_episodes {self._info.get('total_episodes')}"
            )
        self.lengths: dict[int, int] = {i: self._episodes[i]["length"] for i in sorted(self._episodes)}

    def tasks(self) -> dict[int, str]:
        records = (
            _records(self._root / "meta/tasks.parquet") if self._is_v3 else self._lines("meta/tasks.jsonl")
        )
        # In version 3.0 the text is pandas' index, which had no name at first.
        return {
            each["task_index"]: each["task" if "task" in each else "__index_level_0__"] for each in records
        }

    def data_path(self, episode: int) -> Path:
        return self._path("data_path", self._place(episode, "data"))

    def clip(self, episode: int, key: str) -> Clip:
        path = self._path("video_path", {"video_key": key, **self._place(episode, f"videos/{key}")})
        if not self._is_v3:
            return Clip(path, 0, float("inf"))
        return Clip(
            path, *(self._episodes[episode][f"videos/{key}/{end}_timestamp"] for end in ("from", "to"))
        )

    def _place(self, episode: int, kind: str) -> dict[str, Any]:
        if self._is_v3:
            return {name: self._episodes[episode][f"{kind}/{name}"] for name in ("chunk_index", "file_index")}
        return {"episode_index": episode, "episode_chunk": episode // self._info["chunks_size"]}

    def _path(self, key: str, values: Mapping[str, Any]) -> Path:
        """Fills in a template of the dataset's. With `str.format`, its text could reach any attribute."""
        path = _PLACEHOLDER.sub(lambda found: format(values[found[1]], found[2] or ""), self._info[key])
        return inside(self._root, path)

    def _text(self, name: str) -> str:
        check_downloaded(self._root / name)
        return (self._root / name).read_text(encoding="utf-8-sig")

    def _lines(self, name: str) -> list[Any]:
        try:
            return [json.loads(line) for line in self._text(name).split("\n") if line.strip()]
        except json.JSONDecodeError as error:
            raise MalformedError(f"{name} has the line {error.doc!r:.80}, want JSON: {error.msg}") from error


def inside(root: Path, path: str) -> Path:
    """Joins the two. Links are followed, since Hugging Face's cache is made of them."""
    parsed = PureWindowsPath(path)  # which knows both separators
    if parsed.anchor or ".." in parsed.parts:
        raise InvalidError(f"the path {path!r} leads outside the dataset's folder")
    return root.joinpath(*parsed.parts)


def _records(path: Path) -> list[dict[str, Any]]:
    with open_file(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        return list(file.read(columns).to_pylist())
