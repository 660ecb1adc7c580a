"""Checks and copies a writer's rows."""

import math
import operator
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any

import numpy as np

from .._cuda.fallback import FallbackWarning
from .._errors import InvalidError
from .._fields import (
    WRITER_EXTRAS,
    Field,
    add_extra,
    check_names,
    conform,
    conform_rows,
    fields_for,
    leading_axes,
    numpy_dtype,
    row_bytes,
)
from .arrays import Array, Columns, add_once, as_array, as_columns, flatten
from .frames import FrameFinder, Stacking, index_frames
from .spec import TableSpec

# A count of rows, the names of their extras, and then their bytes for each field and for each extra.
# Where frames are shared, a tuple of them stands for the bytes of each group's fields, and those come first.
# A field that is left out, since it has a default, has no bytes.
# It is one flat tuple because the garbage collector stops tracking those, and thousands may be queued.
Chunk = tuple[Any, ...]

_Pack = Callable[[Any], bytes]

BATCH_BYTES = 4 << 20

_ONLY_STREAM = ("_stream",)
_EXTRAS = {name: (name, numpy_dtype(f.dtype), f.shape) for name, f in WRITER_EXTRAS.items()}
_LEFT_OUT = np.empty(0)  # the value of a field that is to take its default
_NDARRAY = np.ndarray
_FEW_NUMBERS = 128  # up to here, struct converts faster than NumPy can convert and check
_ONE_BLOCK_BYTES = 1 << 17  # where glibc begins to map memory, and to give it back
_LEAST_SHARED_BYTES = 1024  # smaller frames are quicker to send again than to compare in Python
_MOST_SAVING = 8  # that the size of a batch counts on from shared frames, since stacks need not overlap
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_STRUCT_CODES = {
    **{f"int{bits}": code for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)},
    **{f"uint{bits}": code for bits, code in zip((8, 16, 32, 64), "BHIQ", strict=True)},
    **{f"float{bits}": code for bits, code in zip((16, 32, 64), "efd", strict=True)},
    "bool": "?",
}


class Packer:
    """Turns rows into bytes in the table's dtypes, and chunks of those bytes back into a batch."""

    group_size: int | None = None

    def __init__(
        self,
        fields: Mapping[str, Field],
        table: TableSpec | None,
        stackings: Iterable[Stacking] = (),
        optional: Iterable[str] | None = None,
    ) -> None:
        """With no `table`, nothing is known of it but the fields. With `stackings`, it shares frames."""
        self._table, self.fields = table, fields
        self._defaulted = set(table.defaults if table else ())
        self._left_out = dict.fromkeys(self._defaulted if optional is None else optional, _LEFT_OUT)
        self._fallback = None
        if table and table.is_on_gpu:
            self._fallback = FallbackWarning(f"CUDA arrays for a writer of table {table.name!r}")
        # Each finder has the place of its stacks in a row's chunk, once the groups before it have been split.
        self._finders: list[tuple[FrameFinder, slice]] = []
        stacked: dict[str, Field] = {}
        saved = 0
        for stacking in stackings:
            if stacking.per_row > 1 and stacking.frame_bytes >= _LEAST_SHARED_BYTES:
                first, size = 2 + len(self._finders), stacking.per_row * stacking.frame_bytes
                self._finders.append((FrameFinder(stacking), slice(first, first + len(stacking.names))))
                stacked |= dict.fromkeys(stacking.names, stacking.field)
                saved += size - size // min(stacking.per_row, _MOST_SAVING)
        arrays = stacked | {name: field for name, field in self.fields.items() if field.shape}
        scalars = {name: field for name, field in self.fields.items() if not field.shape}
        self._layout = [
            (name, numpy_dtype(f.dtype), f.shape)
            for name, f in (arrays | scalars).items()
            if name not in stacked
        ]
        pack = {name: _packer(name, field, self._notice) for name, field in self.fields.items()}
        # Plain tuples, which the loops in `_pack_fields` unpack faster than they could read attributes.
        self._arrays = [(name, _native(f), f.shape, pack[name]) for name, f in arrays.items()]
        self._scalars = [(name, _struct_kinds(f), _struct(f), pack[name]) for name, f in scalars.items()]
        self._own_stream: tuple[int | None, bytes] = (None, b"")
        self._pack_stream = _packer("_stream", WRITER_EXTRAS["_stream"], lambda _: None)
        self.row_bytes = row_bytes({**fields, **WRITER_EXTRAS})
        self.sent_bytes = self.row_bytes - saved  # of a row whose stacks slide

    def expect_batches(self, rows: int) -> None:
        """Says how many rows a batch may have. Frames are shared only within one."""
        for finder, _ in self._finders:
            finder.window = rows

    def pack_row(
        self, row: Mapping[str, Any], stream: Any, step: Any, priority: Any, own_stream: int
    ) -> Chunk:
        packed = self._pack_fields(row) if type(row) is dict and len(row) == len(self.fields) else None
        if packed is None:
            row = flatten(row)
            refuse_groups(None if self.group_size else row.get("_group"), None)
            check_names(
                row, fields_for(row, self.fields, self._left_out), complete=True, extras=WRITER_EXTRAS
            )
            stream, priority = _either(row, "_stream", stream), _either(row, "_priority", priority)
            step, packed = _either(row, "_step", step), self._pack_fields(self._left_out | row)
            assert packed is not None
        if stream is not None:
            packed_stream = self._pack_stream(stream)
        else:
            known, packed_stream = self._own_stream
            if known is not own_stream:
                self._own_stream = own_stream, (packed_stream := self._pack_stream(own_stream))
        packed.append(packed_stream)
        if step is not None:
            packed.append(_pack_step(step))
            packed[1] += ("_step",)
        if priority is not None:
            self._allow_priority()
            packed.append(_pack_priority(priority))
            packed[1] += ("_priority",)
        if self._finders:
            for finder, stacks in self._finders:
                packed[stacks] = [finder.split(packed_stream, packed[stacks])]
        return tuple(packed)

    def _pack_fields(self, row: Mapping[str, Any]) -> list[Any] | None:
        """Begins a chunk, unless a field is missing. A value that fits its field costs no Python call."""
        packed: list[Any] = [1, _ONLY_STREAM]
        try:
            for name, dtype, shape, pack in self._arrays:
                value = row[name]
                fits = type(value) is _NDARRAY and value.dtype is dtype and value.shape == shape
                packed.append(value.tobytes() if fits else pack(value))
            for name, kinds, pack_number, pack in self._scalars:
                value = row[name]
                try:
                    packed.append(pack_number(value) if type(value) in kinds else pack(value))
                except (OverflowError, struct.error):
                    packed.append(pack(value))
        except KeyError:
            return None
        return packed

    def pack_batch(
        self, batch: Mapping[str, Any], extras: Mapping[str, Any], version: int | None, most: int
    ) -> list[Chunk]:
        """Checks and copies a batch, into chunks of at most `most` rows. `extras` came as keywords."""
        if self._fallback:
            for name, value in flatten(batch).items():
                if type(value) is not _NDARRAY and name in self.fields:
                    self._notice(value)
        columns = as_columns(batch)
        refuse_groups(columns.get("_group"), version)
        return self.pack_rows(self._conform(columns, extras), most)

    def _conform(self, columns: Columns, extras: Mapping[str, Any]) -> Columns:
        lead = leading_axes(columns, self.fields)
        for name, value in extras.items():
            add_extra(columns, name, value, () if name == "_step" else lead)
        return conform_rows(columns, fields_for(columns, self.fields, self._left_out), WRITER_EXTRAS)

    def sizes(self, chunks: Iterable[Chunk]) -> Iterable[int]:
        """Returns each chunk's bytes, or nothing if its rows are all of one size."""
        return ()

    def _notice(self, value: Any) -> None:
        if self._fallback:
            self._fallback.warn_if_on_gpu(value, "a writer queues its rows on the host, and append does not")

    def pack_rows(self, rows: Columns, most: int) -> list[Chunk]:
        """Copies rows that fit the table into chunks of at most `most`."""
        if "_priority" in rows:
            self._allow_priority()
        extras = tuple(name for name in WRITER_EXTRAS if name in rows)
        columns = [rows.get(name, _LEFT_OUT) for name, _, _ in self._layout] + [rows[name] for name in extras]
        count, chunks = len(rows["_stream"]), []
        for start in range(0, count, most):
            part = slice(start, start + most)
            packed = _copy([column[part] for column in columns])
            for group, (finder, _) in enumerate(self._finders):
                stacks = [rows[name][part] for name in finder.stacking.names]
                packed.insert(group, finder.split_rows(rows["_stream"][part], stacks))
            chunks.append((min(most, count - start), extras, *packed))
        return chunks

    def partly_given(self, chunks: list[Chunk]) -> dict[str, int]:
        """Finds the fields with a default that only some chunks give, and the first chunk that differs."""
        return {name: has.index(not has[0]) for name, has in self._given(chunks) if (not has[0]) in has}

    def _given(self, chunks: list[Chunk]) -> Iterator[tuple[str, list[bool]]]:
        """Says of each field with a default which chunks give it."""
        for place, (name, _, _) in enumerate(self._layout if self._defaulted else (), 2 + len(self._finders)):
            if name in self._defaulted:
                yield name, list(map(bool, map(operator.itemgetter(place), chunks)))

    def unpack(self, chunks: list[Chunk], count: int, defaults: Mapping[str, Any]) -> Columns:
        """Joins chunks that have the same extras, and `count` rows in all.

        `defaults` fill the fields that only some of them give. One that none gives is left to the server.
        """
        extras, length, pieces = chunks[0][1], len(chunks[0]), list(chain.from_iterable(chunks))
        columns = [pieces[column::length] for column in range(2, length)]
        frames: Columns = {}
        for finder, _ in self._finders:
            frames |= index_frames(columns.pop(0), finder.stacking)
        layout = self._layout + [_EXTRAS[name] for name in extras]
        if self._left_out:
            columns = [self._filled(*each, chunks, defaults) for each in zip(layout, columns, strict=True)]
        return {
            name: np.ndarray((count, *shape), dtype, column[0] if len(column) == 1 else b"".join(column))
            for (name, dtype, shape), column in zip(layout, columns, strict=True)
            if column
        } | frames

    def _filled(
        self, place: tuple[str, Any, Any], column: list[Any], chunks: list[Chunk], defaults: Mapping[str, Any]
    ) -> list[Any]:
        name, dtype, shape = place
        if name not in self._left_out or all(column):
            return column
        if not any(column):
            return []
        value = np.full(shape, defaults[name], dtype).tobytes()
        return [piece or value * chunk[0] for piece, chunk in zip(column, chunks, strict=True)]

    def _allow_priority(self) -> None:
        if self._table and not self._table.has_priorities:
            raise InvalidError(f"table {self._table.name!r} is not prioritized, so it refuses '_priority'")


def refuse_groups(group: Any, version: Any) -> None:
    if group is not None or version is not None:
        given = "version" if group is None else "group"
        raise InvalidError(f"got a {given}, but the writer was not made from a table that has groups")


def _copy(columns: list[Array]) -> list[Any]:
    """Copies arrays. Large ones go in one block, which malloc keeps for the next call when it is freed.

    It would give several smaller blocks back to the system, and their pages would fault again each time.
    """
    sizes = [column.nbytes for column in columns]
    if sum(sizes) < _ONE_BLOCK_BYTES:
        return [column.tobytes() for column in columns]
    block = memoryview(b"".join([np.ascontiguousarray(column).data for column in columns]))
    return [block[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _either(row: dict[str, Any], name: str, keyword: Any) -> Any:
    """Returns a value that came as a keyword or in the row. Giving both is an error."""
    if keyword is not None:
        add_once(row, name, keyword)
    return row.get(name)


def _pack_slowly(name: str, field: Field, value: Any) -> bytes:
    """Packs any value that can be converted, and raises a full error message for any other."""
    return conform(name, as_array(name, value), field).tobytes()


def _pack_step(value: Any) -> bytes:
    if type(value) in (int, np.int64) and 0 <= value < 2**63:
        return struct.pack("=q", value)
    return _pack_slowly("_step", WRITER_EXTRAS["_step"], value)


def _pack_priority(value: Any) -> bytes:
    if isinstance(value, float | np.float32) and 0 <= value <= _FLOAT32_MAX:
        return struct.pack("=f", value)
    return _pack_slowly("_priority", WRITER_EXTRAS["_priority"], value)


def _packer(name: str, field: Field, notice: Callable[[Any], None]) -> _Pack:
    """Returns a function that packs one value of a field. It calls `notice` before taking the slow path."""
    count, shape = math.prod(field.shape), field.shape
    dtype, kinds, pack_numbers = _native(field), _struct_kinds(field), _struct(field)

    def pack(value: Any) -> bytes:
        if type(value) is _NDARRAY and value.shape == shape and dtype is not None:
            if value.dtype == dtype:
                return value.tobytes()
            if count <= _FEW_NUMBERS and value.dtype.type in kinds:
                with suppress(OverflowError, struct.error):
                    return pack_numbers(*value.ravel().tolist())
        elif not shape and type(value) in kinds:
            try:
                return pack_numbers(value)
            except (OverflowError, struct.error):  # suppress would cost more than the packing
                pass
        if value is _LEFT_OUT:
            return b""
        notice(value)
        return _pack_slowly(name, field, value)

    return pack


def _native(field: Field) -> np.dtype[Any] | None:
    """Returns the field's NumPy dtype, or None for bfloat16, which always takes the slow path."""
    return np.dtype(field.dtype) if field.dtype in _STRUCT_CODES else None


def _struct(field: Field) -> Callable[..., bytes]:
    return struct.Struct(f"={math.prod(field.shape)}{_STRUCT_CODES.get(field.dtype, 'f')}").pack


def _struct_kinds(field: Field) -> set[type]:
    """The types that struct rounds to this dtype, or refuses, just as the server does."""
    if (dtype := _native(field)) is None:
        return set()
    if dtype.kind == "b":
        return {bool, np.bool_}
    integers: set[type] = {bool, int, np.int32, np.int64, dtype.type}
    return integers | {float, np.float32, np.float64} if dtype.kind == "f" else integers
