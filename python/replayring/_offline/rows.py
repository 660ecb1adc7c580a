"""What every format's reader gives, and the scratch file in which it goes to `replayring import`."""

import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._data.keys import column_name, field_name
from .._data.safetensors import DTYPE_CODES, METADATA
from .._errors import InvalidError, MalformedError, OutOfSpaceError
from .._fields import Field, axis_of, leaves
from .._ragged import LENGTH, Ragged

CHUNK_BYTES = 4 << 20  # about how much of a dataset is in memory at a time

END_FLAGS = ("terminated", "truncated")
DEFINITION = "replayring.table"  # the key of a file's metadata

_HINTS = "replayring.hints"
_LONGEST = 2**63  # has more digits than any shape or offset


class Rows(NamedTuple):
    """A dataset. Every chunk has the same fields, and at least one row unless the dataset has none.

    A chunk's value is an array, a list of str, or a Ragged. It may also hold `_stream`, `_step`, `_priority`
    and the other arrays of an export.
    """

    total: int
    chunks: Iterable[Mapping[str, Any]]
    episodes: bool = False  # each `_stream` is an episode, so a new table has episodes even without end flags
    definition: Mapping[str, Any] | None = None  # of the table that was exported
    axes: Mapping[str, str] | None = None  # of the ragged fields. By default each has one of its own name
    reward: str = ""  # the field that is the reward of episodes, if it has another name


def pick(fields: Sequence[str] | None, usual: Collection[str], others: Collection[str] = ()) -> list[str]:
    """Returns the fields to read: those that the user names, or else the usual ones.

    A name may be spelled as in the file, and a nested one stands for all that it holds.
    """
    if fields is None:
        return list(usual)
    known, picked = [*usual, *others], set()
    for name in fields:
        found = {*leaves(column_name(name), known), *leaves(field_name(name), known)} & {*known}
        if not found:
            raise InvalidError(f"fields names {name!r}, but it has only {', '.join(known)}")
        picked |= found
    return [name for name in known if name in picked]


def natural_order(name: object) -> list[Any]:
    """Returns a key that sorts demo_2 before demo_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def texts(values: Array) -> list[Any]:
    """Returns an array of text as a chunk holds it. h5py gives bytes."""
    return [text.decode() if isinstance(text, bytes) else text for text in values.tolist()]


def ragged_axes(fields: Mapping[str, Field]) -> dict[str, str]:
    return {name: axis for name, field in fields.items() if (axis := axis_of(name, field))}


def write(target: str, rows: Rows, progress: bool) -> None:
    """Writes the rows as safetensors, a chunk at a time."""
    from tqdm import tqdm

    done = 0
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(desc="reading", total=rows.total, unit=" rows", disable=not progress))
        file, scratch = stack.enter_context(open(target, "wb")), None
        for chunk in rows.chunks:
            scratch = scratch or _Scratch(file, rows, chunk, stack)
            count = scratch.add(chunk, done)
            done += count
            bar.update(count)
        if done != rows.total:
            raise MalformedError(f"it has {done} steps, and its metadata says {rows.total}")
        if not scratch:
            raise InvalidError("it holds no rows")
        scratch.finish()


class _Scratch:
    """Each array has its place in the file. Ragged values, whose size is known only at the end, come last."""

    def __init__(self, file: IO[bytes], rows: Rows, first: Mapping[str, Any], stack: ExitStack) -> None:
        self._file = file
        self._axes = {
            name: (rows.axes or {}).get(name, name)
            for name, value in first.items()
            if isinstance(value, list | Ragged)
        }
        strings = [name for name, value in first.items() if isinstance(value, list)]
        hints = {"strings": strings, "episodes": rows.episodes, "reward": rows.reward}
        self._metadata = {_HINTS: json.dumps(hints)}
        if rows.definition is not None:
            self._metadata[DEFINITION] = json.dumps(rows.definition)
        arrays = sorted(self._arrays(first).items(), key=lambda item: item[0] in self._axes)
        self._specs = {name: _spec(name, array) for name, array in arrays}
        self._counts = {name: 0 if name in self._axes else rows.total for name in self._specs}
        self._spools = {
            name: stack.enter_context(tempfile.TemporaryFile(dir=Path(file.name).parent))  # noqa: SIM115
            for name in self._axes
        }
        self._room = len(self._header(dict.fromkeys(self._specs, _LONGEST)))
        spans = self._spans(self._counts)
        self._starts = {name: 8 + self._room + span[0] for name, span in spans.items()}
        size, free = max(span[1] for span in spans.values()), shutil.disk_usage(file.name).free
        if size > free:
            raise OutOfSpaceError(
                f"its rows need a scratch copy of {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free; "
                "import less of it, or set TMPDIR to a larger disk"
            )

    def _arrays(self, chunk: Mapping[str, Any]) -> Columns:
        arrays = dict(chunk)
        for name, axis in self._axes.items():
            value = _encoded(name, chunk[name]) if isinstance(chunk[name], list) else chunk[name]
            arrays[name] = value.values
            if not np.array_equal(arrays.setdefault(LENGTH + axis, value.lengths), value.lengths):
                raise InvalidError(
                    f"{name!r} and another field on the axis {axis!r} differ in a row's length"
                )
        return arrays

    def add(self, chunk: Mapping[str, Any], done: int) -> int:
        """Writes a chunk that follows `done` rows, and returns how many it has."""
        arrays, count = self._arrays(chunk), len(next(iter(chunk.values())))
        if odd := arrays.keys() ^ self._specs.keys():
            raise InvalidError(f"only some of its rows have {', '.join(sorted(odd))}")
        for name, (dtype, shape) in self._specs.items():
            array = arrays[name]
            if array.shape[1:] != shape or not np.can_cast(array.dtype, dtype):
                raise InvalidError(
                    f"{name!r} is {dtype}{list(shape)} in the first row, and "
                    f"{array.dtype}{list(array.shape[1:])} in row {done}; leave it out with fields"
                )
            values = np.ascontiguousarray(array, dtype)
            if name in self._spools:
                self._spools[name].write(values.data)
                self._counts[name] += len(values)
            elif len(values) != count:
                raise InvalidError(f"{name!r} has {len(values)} rows from row {done} on, want {count}")
            else:
                self._file.seek(self._starts[name] + done * values[:1].nbytes)
                self._file.write(values.data)
        return count

    def finish(self) -> None:
        self._file.seek(0, 2)
        for spool in self._spools.values():
            spool.seek(0)
            shutil.copyfileobj(spool, self._file)
            spool.close()
        self._file.seek(0)
        self._file.write(self._room.to_bytes(8, "little") + self._header(self._counts).ljust(self._room))

    def _spans(self, counts: Mapping[str, int]) -> dict[str, tuple[int, int]]:
        spans, end = {}, 0
        for name, (dtype, shape) in self._specs.items():
            spans[name] = end, (end := end + counts[name] * int(np.prod(shape)) * dtype.itemsize)
        return spans

    def _header(self, counts: Mapping[str, int]) -> bytes:
        spans = self._spans(counts)
        tensors = {
            name: {"dtype": DTYPE_CODES[t.name], "shape": (counts[name], *shape), "data_offsets": spans[name]}
            for name, (t, shape) in self._specs.items()
        }
        return json.dumps({METADATA: self._metadata, **tensors}).encode()


def _spec(name: str, array: Array) -> tuple[np.dtype[Any], tuple[int, ...]]:
    if array.dtype.name not in DTYPE_CODES or 0 in array.shape[1:]:
        raise InvalidError(
            f"{name!r} is {array.dtype}{list(array.shape[1:])}, want numbers or text in every row; "
            "leave it out with fields"
        )
    return array.dtype.newbyteorder("<"), array.shape[1:]


def _encoded(name: str, texts: list[Any]) -> Ragged:
    if not all(isinstance(text, str) for text in texts):
        raise InvalidError(f"{name!r} has a row that is not text; leave it out with fields")
    encoded = [text.encode() for text in texts]
    return Ragged(np.frombuffer(b"".join(encoded), np.uint8), [len(each) for each in encoded])
