"""Sends each frame of a batch once: as `_frames` and `_frame_index`, in place of the stacked fields."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._errors import InvalidError
from .._fields import APPEND_EXTRAS, Field, conform, conform_rows, leading_axes, numpy_dtype, row_bytes
from .arrays import Array, Columns

FRAMES, INDEX = "_frames", "_frame_index"

# Frames in order. Those that were found to be equal are one object.
Frames = tuple[bytes, ...]


class Stacking(NamedTuple):
    """How a table's stacked fields are made of frames."""

    names: tuple[str, ...]  # sorted, which is their order in `_frame_index`
    depth: int
    frame: Field

    @property
    def per_row(self) -> int:
        return self.depth * len(self.names)

    @property
    def frame_bytes(self) -> int:
        return row_bytes({FRAMES: self.frame})


class _Row(NamedTuple):
    stacks: Sequence[bytes]
    frames: Frames


_NO_ROW = _Row((), ())


class FrameFinder:
    """Splits stacks into frames, and finds the repeats within a row and from its stream's previous row.

    It compares bytes and keeps only its own copies. So whatever it remembers or forgets, through an interrupt
    or a race of threads, the frames that it returns spell the stacks that it was given.
    """

    def __init__(self, stacking: Stacking) -> None:
        self.stacking, self._depth, self._width = stacking, stacking.depth, stacking.frame_bytes
        self.window = 1  # a stream is remembered for at least this many rows, and at most twice as many
        self._count = 0  # of the rows since `_recent` was begun
        self._recent: dict[bytes, _Row] = {}  # each stream's last row
        self._older: dict[bytes, _Row] = {}

    def split(self, stream: bytes, stacks: Sequence[bytes]) -> Frames:
        """Returns the frames of one row."""
        last_stacks, last = self._recent.get(stream) or self._older.get(stream, _NO_ROW)
        depth, width = self._depth, self._width
        frames: Frames = ()
        for field, stack in enumerate(stacks):
            if stack in last_stacks:  # as `obs` is the last `next_obs`
                first = last_stacks.index(stack) * depth
                frames += last[first : first + depth]
                continue
            start = 0
            if last and stack.startswith(memoryview(last_stacks[field])[width:]):  # it has slid by one frame
                start = len(stack) - width
                frames += last[field * depth + 1 : (field + 1) * depth]
            for at in range(start, len(stack), width):
                frame, known = stack[at : at + width], frames + last
                frames += (known[known.index(frame)] if frame in known else frame,)
        if self._count >= self.window:
            self._older, self._recent, self._count = self._recent, {}, 0
        self._recent[stream] = _Row(stacks, frames)
        self._count += 1
        return frames

    def split_rows(self, streams: Array, stacks: Sequence[Array]) -> Frames:
        """Returns the frames of several rows, one row after another."""
        rows = zip(streams, *stacks, strict=True)
        each = (self.split(stream.tobytes(), [stack.tobytes() for stack in row]) for stream, *row in rows)
        return tuple(chain.from_iterable(each))


def index_frames(pieces: Iterable[Frames], stacking: Stacking) -> Columns:
    """Returns `_frame_index` and `_frames` for the frames of some rows."""
    frames = list(chain.from_iterable(pieces))
    distinct = dict(zip(map(id, frames), frames, strict=True))
    numbers = dict(zip(distinct, range(len(distinct)), strict=True))
    index = np.fromiter(map(numbers.__getitem__, map(id, frames)), np.int32, len(frames))
    joined = np.frombuffer(b"".join(distinct.values()), numpy_dtype(stacking.frame.dtype))
    return {INDEX: index.reshape(-1, stacking.per_row), FRAMES: joined.reshape(-1, *stacking.frame.shape)}


def take_rows(rows: Columns, places: Array | slice) -> Columns:
    """Returns some rows of a batch, with only the frames that they use."""
    taken = {name: column[places] for name, column in rows.items() if name != FRAMES}
    if FRAMES in rows:
        used, index = np.unique(taken[INDEX], return_inverse=True)
        taken[INDEX], taken[FRAMES] = index.astype(np.int32).reshape(taken[INDEX].shape), rows[FRAMES][used]
    return taken


def conform_append(columns: Columns, fields: Mapping[str, Field], stacking: Stacking | None) -> Columns:
    """Checks an append in either form, as `conform_rows` does. `_frames` comes last in the result."""
    if stacking is None or FRAMES not in columns:
        return conform_rows(columns, fields, APPEND_EXTRAS)
    others = dict(columns)
    sent = {FRAMES: others.pop(FRAMES)}
    shape = leading_axes(sent, {FRAMES: stacking.frame})
    frames = conform(FRAMES, sent[FRAMES], stacking.frame, shape).reshape(-1, *stacking.frame.shape)
    unstacked = {name: field for name, field in fields.items() if name not in stacking.names}
    rows = conform_rows(others, {INDEX: Field("int32", (stacking.per_row,)), **unstacked}, APPEND_EXTRAS)
    if (wrong := (rows[INDEX] < 0) | (rows[INDEX] >= len(frames))).any():
        raise InvalidError(
            f"{INDEX!r} holds {rows[INDEX][wrong][0]}, want at least 0 and below {len(frames)}, "
            f"the length of {FRAMES!r}"
        )
    return {**rows, FRAMES: frames}
