"""Reads a Parquet file, or a folder of them, with a field for each column."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from .._data.arrays import Array
from .._data.keys import field_name
from .._errors import InvalidError
from .._fields import HAS, parse_fields
from .._ragged import Ragged
from .arrow import Leaf
from .parquet_files import Files
from .rows import DEFINITION, END_FLAGS, Rows, natural_order, pick, ragged_axes

_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")  # how Hugging Face names the files of a split
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def read(
    source: Any, fields: Sequence[str] | None, axes: Mapping[str, str] | None, stream: str | None = None
) -> Iterator[Rows]:
    """The `axes` of an existing table, or else those of an exported one, decide which lists are ragged."""
    partitions = _find(source)
    files = Files(list(partitions), name_files=str(next(iter(partitions))) != str(source))
    stored = (files.schema.metadata or {}).get(DEFINITION.encode())
    definition = json.loads(stored) if stored else None
    if definition and definition.get("groups") and len(partitions) > 1:
        raise InvalidError("each of these exports numbers its own groups: import them one at a time")
    if axes is None and definition:
        axes = ragged_axes(parse_fields(definition["fields"]))
    keys = _partition_columns(partitions, files)
    offered = [*(name for name in files.leaves if name[0] != "_"), *keys]
    indexes = [name for name, leaf in files.leaves.items() if _PANDAS_INDEX.fullmatch(leaf.keys[0])]
    names = pick(fields, [name for name in offered if name not in indexes], indexes)
    names += [name for name in files.leaves if name[0] == "_" and _describes(name, names)]
    numbered = None if stream is None else _stream_column(stream, [*offered, *{"_stream"} & {*names}])
    if not definition:  # the command needs the end flags to keep episodes apart, even if the table lacks them
        names += [name for name in END_FLAGS if name not in names and _is_flag(files.leaves.get(name))]
    wanted = {*names, numbered}
    if not (columns := [name for name in files.leaves if name in wanted]):
        raise InvalidError("it has no column to import")
    files.choose(columns, axes)

    def chunks() -> Iterator[dict[str, Any]]:
        streams: dict[Any, int] = {}
        for i, path in enumerate(partitions):
            for chunk in files.chunks(path):
                count = len(chunk[columns[0]])
                chunk |= {name: _repeat(values[i], count) for name, values in keys.items()}
                for name in chunk.keys() & {numbered, *END_FLAGS}:
                    _refuse_nan(name, chunk[name])
                rows = {name: chunk[name] for name in names}
                if numbered:
                    rows["_stream"] = _streams(numbered, chunk[numbered], streams)
                yield rows

    empty = [] if files.rows or not definition else [files.no_rows()]
    yield Rows(files.rows, empty or chunks(), bool(numbered), definition, axes)


def _is_flag(leaf: Leaf | None) -> bool:
    return leaf is not None and leaf.dtype is not None and not leaf.lengths


def _describes(reserved: str, names: Sequence[str]) -> bool:
    return not reserved.startswith(HAS) or reserved.removeprefix(HAS) in names


def _find(source: Any) -> dict[Path, dict[str, str]]:
    """Returns the files in order, each with the values that its folders name, as in `task=push/`."""
    given = [source] if isinstance(source, str | os.PathLike) else source
    if not (isinstance(given, list | tuple) and given):
        raise InvalidError("want the path of a file or a folder, or a list of them")
    found: dict[Path, dict[str, str]] = {}
    for path in (Path(each).expanduser() for each in given):
        for file in _files_in(path) if path.is_dir() else [path]:
            if file in found:
                raise InvalidError(f"{file} is given twice")
            folders = file.relative_to(path).parts[:-1]
            pairs = [folder.split("=", 1) for folder in folders if "=" in folder]
            found[file] = {field_name(unquote(key)): unquote(value) for key, value in pairs}
    return found


def _files_in(folder: Path) -> list[Path]:
    paths = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() == ".parquet" and not path.is_dir()
        if not any(part[0] in "._" for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise InvalidError("the folder holds no .parquet files")
    if len(splits := {found[1] for path in paths if (found := _SHARD.fullmatch(path.name))}) > 1:
        raise InvalidError(f"the folder holds the splits {', '.join(sorted(splits))}; give the files of one")
    return sorted(paths, key=natural_order)


def _partition_columns(partitions: Mapping[Path, Mapping[str, str]], files: Files) -> dict[str, list[Any]]:
    """Returns each file's value of the columns that only the names of folders hold."""
    columns: dict[str, list[Any]] = {}
    for name in {name: None for keys in partitions.values() for name in keys if name not in files.leaves}:
        values = [keys.get(name, _NULL_PARTITION) for keys in partitions.values()]
        if _NULL_PARTITION in values:
            raise InvalidError(f"only some of the files are in a folder that gives a value of {name!r}")
        are_numbers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values)
        columns[name] = [int(value) if are_numbers else value for value in values]
    return columns


def _repeat(value: int | str, count: int) -> Any:
    return [value] * count if isinstance(value, str) else np.full(count, value, np.int64)


def _stream_column(stream: str, offered: Sequence[str]) -> str:
    if (name := stream if stream in offered else field_name(stream)) not in offered:
        raise InvalidError(f"stream is {stream!r}, but it has only {', '.join(offered)}")
    return name


def _streams(name: str, values: Any, numbers: dict[Any, int]) -> Array:
    """Numbers the values in the order in which they first appear."""
    if isinstance(values, Ragged) or getattr(values, "ndim", 1) != 1:
        raise InvalidError(f"stream is {name!r}, which holds lists; want one number or text in a row")
    keys = values if isinstance(values, list) else values.tolist()
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _refuse_nan(column: str, values: Any) -> None:
    if isinstance(values, np.ndarray) and np.isnan(values).any():
        raise InvalidError(f"{column!r} tells episodes apart, and has a null or NaN")
