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


class _Entry:
    """An object in the metadata. Its errors say which value is missing or wrong."""

    def __init__(self, where: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise MalformedError(f"{where} has {values!r:.80}, want an object")
        self._where, self.values = where, values

    def get(self, key: str, kind: Any, want: str) -> Any:
        if not isinstance(value := self.values.get(key), kind):
            got = f"has the {key} {value!r:.80}" if key in self.values else f"lacks {key}"
            raise MalformedError(f"{self._where} {got}, want {want}")
        return value

    def text(self, key: str) -> str:
        return str(self.get(key, str, "text"))

    def number(self, key: str) -> float:
        return float(self.get(key, int | float, "a number"))

    def count(self, key: str) -> int:
        """Takes 3.0 too, since pandas turns integers into floats."""
        if not (number := self.number(key)).is_integer() or number < 0:
            raise MalformedError(f"{self._where} has the {key} {number}, want a whole number")
        return int(number)


class Dataset:
    def __init__(self, root: Path) -> None:
        self._root = root
        if not (root / INFO).is_file():
            raise InvalidError(f"want the folder of a LeRobot dataset, which holds {INFO}")
        self._info = info = _parse(INFO, self._text(INFO))
        if (version := info.values.get("codebase_version")) not in _VERSIONS:
            raise InvalidError(f"{INFO} has the codebase_version {version!r}, want {', '.join(_VERSIONS)}")
        self._is_v3 = version == "v3.0"
        self.fps = info.number("fps")
        if not self.fps > 0:
            raise MalformedError(f"{INFO} has the fps {self.fps}, want a positive number")
        self.features: dict[str, dict[str, Any]] = info.get("features", dict, "an object")
        self.kinds = {
            key: _Entry(f"the feature {key!r}", x).text("dtype") for key, x in self.features.items()
        }
        if self._is_v3:
            files = sorted(root.glob("meta/episodes/*/*.parquet"))
            records = [record for path in files for record in _records(path)]
        else:
            records = self._lines("meta/episodes.jsonl")
        self._episodes = {record.count("episode_index"): record for record in records}
        if len(self._episodes) != len(records) or len(records) < info.count("total_episodes"):
            raise MalformedError(
                f"meta/episodes describes {len(self._episodes)} episodes in {len(records)} entries, "
                f"and {INFO} has the total_episodes {info.count('total_episodes')}"
            )
        self.lengths = {i: self._episodes[i].count("length") for i in sorted(self._episodes)}

    def tasks(self) -> dict[int, str]:
        parquet = self._root / "meta/tasks.parquet"
        # In version 3.0 the text is pandas' index, which had no name at first.
        unnamed = "__index_level_0__" if self._is_v3 else "task"
        return {
            each.count("task_index"): each.text("task" if "task" in each.values else unnamed)
            for each in (_records(parquet) if self._is_v3 else self._lines("meta/tasks.jsonl"))
        }

    def data_path(self, episode: int) -> Path:
        return self._path("data_path", self._place(episode, "data"))

    def clip(self, episode: int, key: str) -> Clip:
        path = self._path("video_path", {"video_key": key, **self._place(episode, f"videos/{key}")})
        if not self._is_v3:
            return Clip(path, 0, float("inf"))
        start, end = (self._episodes[episode].number(f"videos/{key}/{x}_timestamp") for x in ("from", "to"))
        return Clip(path, start, end)

    def _place(self, episode: int, kind: str) -> dict[str, int]:
        if self._is_v3:
            return {x: self._episodes[episode].count(f"{kind}/{x}") for x in ("chunk_index", "file_index")}
        return {"episode_index": episode, "episode_chunk": episode // self._info.count("chunks_size")}

    def _path(self, key: str, values: Mapping[str, Any]) -> Path:
        """Fills in a template of the dataset's. With `str.format`, its text could reach any attribute."""

        def fill(found: re.Match[str]) -> str:
            return format(values[found[1]], found[2] or "") if found[1] in values else found[0]

        return inside(self._root, _PLACEHOLDER.sub(fill, self._info.text(key)))

    def _text(self, name: str) -> str:
        check_downloaded(self._root / name)
        return (self._root / name).read_text(encoding="utf-8-sig")

    def _lines(self, name: str) -> list[_Entry]:
        lines = enumerate(self._text(name).split("\n"), 1)
        return [_parse(f"line {number} of {name}", line) for number, line in lines if line.strip()]


def _parse(where: str, text: str) -> _Entry:
    try:
        return _Entry(where, json.loads(text))
    except json.JSONDecodeError as error:
        raise MalformedError(f"{where} is not JSON: {error}") from error


def inside(root: Path, path: str) -> Path:
    """Joins the two. Links are followed, since Hugging Face's cache is made of them."""
    parsed = PureWindowsPath(path)  # which knows both separators
    if parsed.anchor or ".." in parsed.parts:
        raise InvalidError(f"the path {path!r} leads outside the dataset's folder")
    return root.joinpath(*parsed.parts)


def _records(path: Path) -> list[_Entry]:
    with open_file(path) as file:
        columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        return [_Entry(str(path), row) for row in file.read(columns).to_pylist()]
