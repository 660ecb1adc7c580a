"""Sends each frame of a batch once: as `_frames` and `_frame_index`, in place of the stacked fields."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._errors import InvalidError
from .._fields import APPEND_EXTRAS, Field, conform, conform_rows, leading_axes, numpy_dtype, row_bytes
from .arrays import Array, Columns

FRAMES, INDEX = "_frames", "_frame_index"

# Frames in order. Those that were found to be equal are one object.
Frames = tuple[bytes, ...]


class Stacking(NamedTuple):
    """How the stacked fields of one group are made of frames."""

    names: tuple[str, ...]  # sorted, which is their order in `_frame_index`
    depth: int
    field: Field  # of each of them
    axis: int = 0
    suffix: str = ""  # of the names of the group's `_frames` and `_frame_index`

    @property
    def per_row(self) -> int:
        return self.depth * len(self.names)

    @property
    def frame(self) -> Field:
        """A frame lacks the stacks' axis if it has only one plane."""
        if self.depth == 1:
            return self.field
        shape = list(self.field.shape)
        shape[self.axis] //= self.depth
        if shape[self.axis] == 1:
            del shape[self.axis]
        return Field(self.field.dtype, tuple(shape))

    @property
    def frame_bytes(self) -> int:
        return row_bytes({FRAMES: self.frame})


def parse_stackings(frames: Any, fields: Mapping[str, Field]) -> tuple[Stacking, ...]:
    """Reads the `frames` of a table's description, which is None, one group or a list of them."""
    stackings: list[Stacking] = []
    for group in [frames] if isinstance(frames, Mapping) else frames or ():
        names = tuple(sorted(group["fields"]))
        suffix = f".{names[0]}" if stackings else ""
        stackings.append(Stacking(names, group["stack"], fields[names[0]], group.get("axis", 0), suffix))
    return tuple(stackings)


class _FirstAxis:
    """Reads the bytes of stacks whose frames follow each other."""

    def __init__(self, stacking: Stacking) -> None:
        self._width = stacking.frame_bytes

    def has_slid(self, stack: bytes, last: bytes) -> bool:
        """Says whether all but the newest frame of a stack are all but the oldest of the last one."""
        return stack.startswith(memoryview(last)[self._width :])

    def frame(self, stack: bytes, number: int) -> bytes:
        return stack[number * self._width : (number + 1) * self._width]


class _LastAxis:
    """Reads the bytes of stacks in which each pixel has the planes of one frame after another."""

    def __init__(self, stacking: Stacking) -> None:
        (dtype, shape), depth = stacking.field, stacking.depth
        self._planes, self._word = shape[-1] // depth, np.dtype(f"u{numpy_dtype(dtype).itemsize}")
        self._shape = (-1, depth, self._planes)
        is_older = np.ones(shape, bool)
        is_older[..., -self._planes :] = False
        self._is_older = is_older.ravel()[: -self._planes]

    def has_slid(self, stack: bytes, last: bytes) -> bool:
        # Whole arrays with an offset compare many times faster than their strided parts would.
        new, old = np.frombuffer(stack, self._word), np.frombuffer(last, self._word)
        differs = new[: -self._planes] != old[self._planes :]
        differs &= self._is_older
        return not differs.any()

    def frame(self, stack: bytes, number: int) -> bytes:
        pixels = np.frombuffer(stack, self._word).reshape(self._shape)[:, number]
        if self._planes > _FEW_PLANES:
            return pixels.tobytes()
        frame = np.empty(pixels.shape, self._word)
        for plane in range(self._planes):
            frame[:, plane] = pixels[:, plane]
        return frame.tobytes()


_FEW_PLANES = 8  # up to here, NumPy copies plane by plane faster than pixel by pixel

_Row = tuple[Sequence[bytes], Frames]  # its stacks, and their frames
_NO_ROW: _Row = ((), ())


class FrameFinder:
    """Splits a group's stacks into frames, and finds the repeats within a row and from its stream's last row.

    It compares bytes and keeps only its own copies. So whatever it remembers or forgets, through an interrupt
    or a race of threads, the frames that it returns spell the stacks that it was given.
    """

    def __init__(self, stacking: Stacking) -> None:
        self.stacking, self._depth = stacking, stacking.depth
        is_interleaved = stacking.axis == -1 and stacking.depth > 1
        self._axis = _LastAxis(stacking) if is_interleaved else _FirstAxis(stacking)
        self.window = 1  # a stream is remembered for at least this many rows, and at most twice as many
        self._count = 0  # of the rows since `_recent` was begun
        self._recent: dict[bytes, _Row] = {}  # each stream's last row
        self._older: dict[bytes, _Row] = {}

    def split(self, stream: bytes, stacks: Sequence[bytes]) -> Frames:
        """Returns the frames of one row."""
        last_stacks, last = self._recent.get(stream) or self._older.get(stream, _NO_ROW)
        depth, axis = self._depth, self._axis
        frames: Frames = ()
        for field, stack in enumerate(stacks):
            if stack in last_stacks:  # as `obs` is the last `next_obs`
                first = last_stacks.index(stack) * depth
                frames += last[first : first + depth]
                continue
            start = 0
            if last and axis.has_slid(stack, last_stacks[field]):
                start = depth - 1
                frames += last[field * depth + 1 : (field + 1) * depth]
            for number in range(start, depth):
                frame, known = axis.frame(stack, number), frames + last
                frames += (known[known.index(frame)] if frame in known else frame,)
        if self._count >= self.window:
            self._older, self._recent, self._count = self._recent, {}, 0
        self._recent[stream] = stacks, frames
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
    dtype, shape = stacking.frame
    joined = np.frombuffer(b"".join(distinct.values()), numpy_dtype(dtype))
    return {
        INDEX + stacking.suffix: index.reshape(-1, stacking.per_row),
        FRAMES + stacking.suffix: joined.reshape(-1, *shape),
    }


def take_rows(rows: Columns, places: Array | slice) -> Columns:
    """Returns some rows of a batch, with only the frames that they use."""
    taken = {name: column[places] for name, column in rows.items() if not name.startswith(FRAMES)}
    for name in rows.keys() - taken.keys():
        index = INDEX + name.removeprefix(FRAMES)
        used, numbers = np.unique(taken[index], return_inverse=True)
        taken[index], taken[name] = numbers.astype(np.int32).reshape(taken[index].shape), rows[name][used]
    return taken


def whole_stacks(rows: Columns, stackings: Iterable[Stacking]) -> Columns:
    """Returns a batch with the stacked fields themselves, in place of any `_frames` and `_frame_index`."""
    whole = dict(rows)
    for stacking in stackings:
        if FRAMES + stacking.suffix not in whole:
            continue
        frames, index = whole.pop(FRAMES + stacking.suffix), whole.pop(INDEX + stacking.suffix)
        for name, numbers in zip(stacking.names, np.hsplit(index, len(stacking.names)), strict=True):
            stacks = frames[numbers]
            if stacking.axis == -1 and stacking.depth > 1:
                planes = stacking.field.shape[-1] // stacking.depth
                stacks = stacks.reshape(*numbers.shape, -1, planes).swapaxes(1, 2)
            whole[name] = np.ascontiguousarray(stacks).reshape(len(index), *stacking.field.shape)
    return whole


def conform_append(columns: Columns, fields: Mapping[str, Field], stackings: Iterable[Stacking]) -> Columns:
    """Checks an append in either form, as `conform_rows` does. Any `_frames` come last in the result."""
    indexed = [stacking for stacking in stackings if FRAMES + stacking.suffix in columns]
    others, wanted, sent = dict(columns), dict(fields), {}
    for stacking in indexed:
        name, frame = FRAMES + stacking.suffix, stacking.frame
        lead = leading_axes({name: others[name]}, {name: frame})
        sent[name] = conform(name, others.pop(name), frame, lead).reshape(-1, *frame.shape)
        wanted = {name: field for name, field in wanted.items() if name not in stacking.names}
        wanted[INDEX + stacking.suffix] = Field("int32", (stacking.per_row,))
    rows = conform_rows(others, wanted, APPEND_EXTRAS)
    for name, frames in sent.items():
        index = INDEX + name.removeprefix(FRAMES)
        if (wrong := (rows[index] < 0) | (rows[index] >= len(frames))).any():
            raise InvalidError(
                f"{index!r} holds {rows[index][wrong][0]}, want at least 0 and below {len(frames)}, "
                f"the length of {name!r}"
            )
    return rows | sent
