"""Checks and copies a writer's rows for a table with ragged fields, strings, late fields or groups."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._batch import with_epoch
from .._errors import InvalidError, TooLargeError
from .._fields import (
    HAS,
    STRING,
    WRITER_EXTRAS,
    Field,
    add_extra,
    check_names,
    conform,
    fields_for,
    leading_axes,
    numpy_dtype,
)
from .._ragged import LENGTH, Ragged, unchecked
from .arrays import Array, Columns, as_array, flatten
from .axes import RaggedFields, ragged_fields
from .frames import Stacking
from .packing import BATCH_BYTES, Chunk, Packer, refuse_groups
from .spans import VERSION, row_sizes, spans
from .spec import TableSpec

# Given the groups of so many rows, it returns their ids and their epoch.
ReadGroups = Callable[[Any, int], tuple[Any, str | None]]

_INT, _FLAG = Field("int64"), Field("bool")


class _Grouping(NamedTuple):
    """What the rows of one append have in common."""

    version: int | None = None  # of rows that open their own groups
    epoch: str | None = None  # of the groups that other rows name


class VariedPacker(Packer):
    """The rows' fixed part, which has their lengths and `_has`, is packed as any table's rows are.

    A chunk is a count of rows, what they have in common, their size in bytes, the chunk of their fixed part,
    and then each ragged field's steps, or None if it is left out.
    """

    def __init__(
        self, fields: Mapping[str, Field], table: TableSpec | None, stackings: Iterable[Stacking] = ()
    ) -> None:
        self._declared, self._late = fields, [name for name, field in fields.items() if field.late]
        self._ragged = (table.ragged if table else ragged_fields(fields)) or RaggedFields({}, {})
        self._optional = {*(table.defaults if table else ()), *self._late}
        self.group_size = table.group_size if table else None
        self.most_bytes = math.inf  # of a row, or of a group that must stay whole
        self.read_groups: ReadGroups = lambda groups, _: (groups, getattr(groups, "epoch", None))
        axes = self._ragged.axes
        fixed = {name: Field(*field) for name, field in fields.items() if name not in axes}
        optional = self._optional & fixed.keys()
        fixed |= {LENGTH + axis: _INT for axis in axes.values()} | {HAS + name: _FLAG for name in self._late}
        super().__init__(fixed | ({"_group": _INT} if self.group_size else {}), table, stackings, optional)

    def pack_row(
        self, row: Mapping[str, Any], stream: Any, step: Any, priority: Any, own_stream: int
    ) -> Chunk:
        columns, group = self._read(row, ())
        ragged, grouping = self._split(columns, (), group, None)
        fixed = super().pack_row(columns, stream, step, priority, own_stream)
        steps = [ragged[name].values.tobytes() if name in ragged else None for name in self._ragged.axes]
        size = self.row_bytes + sum(map(len, filter(None, steps)))
        self._check_size(size, 1)
        return 1, (fixed[1], grouping), size, fixed, *steps

    def pack_batch(
        self, batch: Mapping[str, Any], extras: Mapping[str, Any], version: int | None, most: int
    ) -> list[Chunk]:
        columns, group = self._read(batch, None)
        lead = leading_axes(columns, self._declared)
        ragged, grouping = self._split(columns, lead, group, version)
        rows = self._conform(columns, extras)
        ragged = ragged if lead else {name: column[np.newaxis] for name, column in ragged.items()}
        sizes = self.row_bytes + row_sizes(ragged, len(rows["_stream"]))
        together = 1 if grouping.version is None else self.group_size or 1
        self._check_size(sizes.reshape(-1, together).sum(1).max(initial=0), together)
        chunks = []
        for part in spans(sizes, most, BATCH_BYTES, together):
            count = part.stop - part.start
            (fixed,) = self.pack_rows({name: column[part] for name, column in rows.items()}, count)
            steps = [ragged[x][part].values.tobytes() if x in ragged else None for x in self._ragged.axes]
            chunks.append((count, (fixed[1], grouping), int(sizes[part].sum()), fixed, *steps))
        return chunks

    def sizes(self, chunks: Iterable[Chunk]) -> Iterable[int]:
        return map(operator.itemgetter(2), chunks)

    def _given(self, chunks: list[Chunk]) -> Iterator[tuple[str, list[bool]]]:
        if self._defaulted:
            _, _, _, fixed, *steps = zip(*chunks, strict=True)
            yield from super()._given(list(fixed))
            for name, pieces in zip(self._ragged.axes, steps, strict=True):
                if name in self._defaulted:
                    yield name, [piece is not None for piece in pieces]

    def unpack(self, chunks: list[Chunk], count: int, defaults: Mapping[str, Any]) -> Columns:
        counts, commons, _, fixed, *steps = zip(*chunks, strict=True)
        fillers = {**defaults, **dict.fromkeys(self._late, 0)}
        rows: dict[str, Any] = super().unpack(list(fixed), count, fillers)
        lengths = {axis: rows.pop(LENGTH + axis) for axis in {*self._ragged.axes.values()}}
        for (name, axis), pieces in zip(self._ragged.axes.items(), steps, strict=True):
            if pieces.count(None) < len(pieces):
                rows[name] = self._join(name, pieces, counts, lengths[axis], fillers)
        for name in self._late:
            if name not in rows or rows[HAS + name].all():
                del rows[HAS + name]
        version, epoch = commons[0][1]
        if version is not None:
            del rows["_group"]
            rows[VERSION] = np.full(count, version)
        elif epoch:
            rows["_group"] = with_epoch(rows["_group"], epoch)
        return rows

    def _read(self, given: Mapping[str, Any], lead: tuple[int, ...] | None) -> tuple[dict[str, Any], Any]:
        """Returns the columns, and apart from them the groups, which may carry an epoch."""
        rows = flatten(given)
        group = rows.pop("_group", None)
        for name in rows.keys() & self._declared.keys() if self._fallback else ():
            self._notice(rows[name])
        columns = self._ragged.as_columns(rows, lead)
        extras = WRITER_EXTRAS | {HAS + name: _FLAG for name in self._late if name in columns}
        check_names(
            columns, fields_for(columns, self._declared, self._optional), complete=True, extras=extras
        )
        return columns, group

    def _split(
        self, columns: dict[str, Any], lead: tuple[int, ...], group: Any, version: int | None
    ) -> tuple[dict[str, Any], _Grouping]:
        """Takes the ragged fields out, in the table's dtypes, and leaves the whole fixed part."""
        for name in self._late:
            columns.setdefault(HAS + name, np.full(lead, name in columns))
        ragged: dict[str, Any] = {}
        for name, axis in self._ragged.axes.items():
            if name in columns:
                ragged[name] = conform(name, columns.pop(name), self._declared[name], lead)
                columns[LENGTH + axis] = ragged[name].lengths
            else:
                columns.setdefault(LENGTH + axis, np.zeros(lead, np.int64))
        return ragged, self._add_groups(columns, lead, group, version)

    def _add_groups(self, columns: Columns, lead: tuple[int, ...], group: Any, version: Any) -> _Grouping:
        if not self.group_size:
            refuse_groups(group, version)
            return _Grouping()
        if group is not None:
            if version is not None:
                raise InvalidError(
                    "got both a group and a version: a group has the version that it was opened with"
                )
            ids, epoch = self.read_groups(group, math.prod(lead))
            add_extra(columns, "_group", ids, lead)
            columns["_group"] = conform("_group", columns["_group"], _INT, lead)
            return _Grouping(epoch=epoch)
        if (count := math.prod(lead)) % self.group_size:
            raise InvalidError(
                f"got {count} rows with no group, and a group has {self.group_size}: "
                "give the group that table.open() returned, or extend with whole groups"
            )
        columns["_group"] = np.full(lead, -1)
        number = conform("version", as_array("version", 0 if version is None else version), _INT)
        if number < 0:
            raise InvalidError(f"version is {number}, want a number that is not negative")
        return _Grouping(version=int(number))

    def _check_size(self, size: int, count: int) -> None:
        if size > self.most_bytes:
            what = "a row" if count == 1 else f"a group of {count} rows"
            raise TooLargeError(
                f"{what} takes {size} bytes, and a Kafka record has room for {self.most_bytes}: raise the "
                "topic's max.message.bytes, and give the same number as message.max.bytes in config"
            )

    def _join(
        self,
        name: str,
        pieces: Sequence[bytes | None],
        counts: Sequence[int],
        lengths: Array,
        fillers: Mapping[str, Any],
    ) -> Ragged:
        """Joins the steps of chunks that have so many rows. Those that left the field out get its filler."""
        field = self._declared[name]
        dtype = numpy_dtype(field.dtype)
        if None in pieces:
            repeats: Iterable[int] = counts
            if field.dtype == STRING:  # whose default is a row's whole value
                filler = fillers[name].encode()
                lengths = np.where(np.repeat([x is None for x in pieces], counts), len(filler), lengths)
            else:
                filler = np.full(field.shape, fillers[name], dtype).tobytes()
                repeats = np.add.reduceat(lengths, np.cumsum([0, *counts[:-1]])).tolist()
            pieces = [filler * n if x is None else x for x, n in zip(pieces, repeats, strict=True)]
        values = np.frombuffer(b"".join(filter(None, pieces)), dtype).reshape(-1, *field.shape)
        return unchecked(values, lengths, self._ragged.axes[name])


def packer_for(
    fields: Mapping[str, Field], table: TableSpec | None, stackings: Iterable[Stacking] = ()
) -> Packer:
    is_varied = (
        ragged_fields(fields) or any(field.late for field in fields.values()) or (table and table.group_size)
    )
    return (VariedPacker if is_varied else Packer)(fields, table, stackings)
