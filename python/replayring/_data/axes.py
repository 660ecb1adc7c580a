"""A table's ragged fields and strings, on their way in and out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._errors import InvalidError
from .._fields import HAS, STRING, Field, axis_of, leading_axes, numpy_dtype
from .._ragged import LENGTH, Ragged, checked_lengths, unchecked, values_of
from .arrays import Array, Columns, as_array, flatten
from .ragged_input import end_to_end, is_batch, is_end_to_end, is_on_host, on_host, read_rows, rows_with_none
from .safetensors import RaggedColumns

Lead = tuple[int, ...]
_Convert = Callable[[Mapping[str, Any]], dict[str, Any]]


class RaggedFields:
    """Inside the client each of these fields is a Ragged, which is cut and joined like any other column."""

    def __init__(self, fields: Mapping[str, Field], axes: Mapping[str, Any]) -> None:
        """`axes` is the `ragged` of a table's description, or empty if that is not known."""
        self.axes = {name: axis for name, field in fields.items() if (axis := axis_of(name, field))}
        self._fields, self._strings = fields, [name for name in self.axes if fields[name].dtype == STRING]
        self._most = {axis: _longest_row(limits) for axis, limits in axes.items()}

    @staticmethod
    def like(columns: Mapping[str, Any]) -> "RaggedFields":
        """Returns enough of the ragged fields of some rows to `group` others like them."""
        ragged = {name: x._axis for name, x in columns.items() if isinstance(x, Ragged)}
        return RaggedFields({name: Field("uint8", ragged=axis) for name, axis in ragged.items()}, {})

    def as_columns(
        self,
        rows: Mapping[str, Any],
        lead: Lead | None = None,
        stays: Callable[[str, Any], bool] = lambda _name, _value: False,
    ) -> Columns:
        """Checks the ragged fields of some rows, and returns all their columns. May share their memory.

        `lead` is the shape of their ids, if they have any. `stays` picks CUDA arrays to leave as they are.
        """
        given = flatten(rows)
        ragged = {name: given[name] for name in self.axes if name in given}
        stated = {
            axis: checked_lengths(f"the lengths in {LENGTH + axis!r}", given.pop(LENGTH + axis))
            for axis in dict.fromkeys(map(self.axes.get, ragged))
            if axis and LENGTH + axis in given
        }
        columns = {
            name: value if type(value) is not np.ndarray and stays(name, value) else as_array(name, value)
            for name, value in given.items()
            if name not in ragged
        }
        is_append = lead is None
        if lead is None and not columns.keys().isdisjoint(self._fields):
            lead = leading_axes(columns, self._fields)
            if not lead:
                self._refuse_batches(ragged, columns)
        rank = self._rank(ragged, stated) if lead is None else len(lead)
        known = {axis: (LENGTH + axis, lengths) for axis, lengths in stated.items()}
        for name in sorted(ragged, key=lambda name: self._fields[name].late):
            value, field, axis = ragged[name], self._fields[name], self.axes[name]
            if is_append and field.late and rank and axis in known and (some := rows_with_none(value)):
                value = self._fill_lacking(name, some, known[axis][1], columns)
            if axis in stated and is_end_to_end(value, field):
                column = end_to_end(name, value, stated[axis], field, axis)
            else:
                column = read_rows(name, value, field, axis, rank)
            lead = column.lengths.shape if lead is None else lead
            self._check(name, column.lengths, lead, known.setdefault(axis, (name, column.lengths)))
            is_ready = is_on_host(column) or stays(name, column.values)
            columns[name] = column if is_ready else on_host(name, column)
        return RaggedColumns(columns) if ragged else columns

    def _refuse_batches(self, ragged: Mapping[str, Any], fixed: Columns) -> None:
        """Follows a field of fixed size that has shown the rows to be a single one."""
        for name, value in ragged.items():
            if value.lengths.ndim if isinstance(value, Ragged) else is_batch(value, self._fields[name]):
                single = next(other for other in self._fields if other in fixed)
                raise InvalidError(
                    f"field {single!r} has one row with no batch axis, but {name!r} has a batch: "
                    "give every field a value for each row"
                )

    def _fill_lacking(self, name: str, rows: Sequence[Any], lengths: Array, columns: Columns) -> list[Any]:
        """Puts zeros in place of each None in a late field, and adds the flags that say so to `columns`."""
        field, has = self._fields[name], np.array([row is not None for row in rows])
        if has.shape != lengths.shape:
            raise InvalidError(f"field {name!r} has {_count(has.shape)}, want {_count(lengths.shape)}")
        flags = columns.setdefault(HAS + name, has)
        if flags.shape != has.shape or flags[~has].any():
            raise InvalidError(f"{HAS + name!r} needs a flag for each row, false where {name!r} is None")
        return [
            np.zeros((length, *field.shape), numpy_dtype(field.dtype)) if row is None else row
            for row, length in zip(rows, lengths.tolist(), strict=True)
        ]

    def _rank(self, ragged: Mapping[str, Any], stated: Mapping[str, Array]) -> int:
        """Returns 1 for a batch and 0 for one row, where only ragged fields can tell."""
        for lengths in stated.values():
            return min(1, lengths.ndim)
        for name, value in sorted(ragged.items(), key=lambda item: self._fields[item[0]].late):
            if (verdict := is_batch(value, self._fields[name])) is not None:
                return int(verdict)
        # An empty list is no rows, and an empty array is a row with no steps.
        return int(all(isinstance(value, list | tuple) for value in ragged.values()))

    def _check(self, name: str, lengths: Array, lead: Lead, first: tuple[str, Array]) -> None:
        """`first` is what gave the axis its lengths."""
        axis = self.axes[name]
        if lengths.shape != lead:
            raise InvalidError(f"field {name!r} has {_count(lengths.shape)}, want {_count(lead)}")
        if lengths is not first[1]:
            check_same_lengths(axis, (repr(first[0]), first[1]), (repr(name), lengths))
        if lengths.size and lengths.max() > self._most.get(axis, np.inf):
            unit = "bytes" if self._fields[name].dtype == STRING else "steps"
            raise InvalidError(
                f"field {name!r} has {lengths.max()} {unit} in row {lengths.argmax()}, "
                f"and the axis {axis!r} has a max of {self._most[axis]}"
            )

    def group(self, tensors: dict[str, Any]) -> None:
        """Puts each ragged field of a reply together with its lengths, if that is not done yet."""
        for name, axis in self.axes.items():
            if name in tensors and LENGTH + axis in tensors and not isinstance(tensors[name], Ragged):
                tensors[name] = unchecked(tensors[name], tensors[LENGTH + axis], axis)

    def present(self, tensors: Mapping[str, Any], convert: _Convert | None = None) -> dict[str, Any]:
        """Returns a reply as users see it, with strings as lists. `convert` makes tensors of all else."""
        shown = dict(tensors)
        self.group(shown)
        texts = {
            name: as_strings(shown[name]) for name in self._strings if isinstance(shown.get(name), Ragged)
        }
        if convert:
            shown |= convert({name: values_of(x) for name, x in shown.items() if name not in texts})
            self.group(shown)
        return shown | texts


def ragged_fields(fields: Mapping[str, Field], axes: Mapping[str, Any] | None = None) -> RaggedFields | None:
    """Returns None if there are none."""
    found = RaggedFields(fields, axes or {})
    return found if found.axes else None


def exceeds_axes(columns: Mapping[str, Any], axes: Mapping[str, Any]) -> bool:
    """Reports whether some rows are too long for one append. `axes` is the `ragged` of a description."""
    for column in columns.values():
        if isinstance(column, Ragged) and (limits := axes.get(column._axis or "")):
            lengths = column.lengths
            if lengths.max(initial=0) > _longest_row(limits) or lengths.sum() > limits["capacity"]:
                return True
    return False


def _longest_row(limits: Mapping[str, int]) -> int:
    return limits.get("max") or limits["capacity"]


def has_lengths(names: Iterable[str]) -> bool:
    return any(name.startswith(LENGTH) for name in names)


def check_same_lengths(axis: str, one: tuple[str, Array], other: tuple[str, Array]) -> None:
    """Takes two sets of lengths, each after the words that name it."""
    (first, ours), (second, theirs) = one, other
    if ours.shape != theirs.shape:
        raise InvalidError(f"{first} has {_count(ours.shape)} and {second} has {_count(theirs.shape)}")
    if (differs := ours != theirs).any():
        row = differs.argmax()
        raise InvalidError(
            f"{first} and {second} share the axis {axis!r}, "
            f"but row {row} has the lengths {ours.flat[row]} and {theirs.flat[row]}"
        )


def as_strings(rows: Ragged) -> Any:
    """Decodes each row. The lists are nested as the lengths are."""
    data, lengths = as_array("a string", rows.values).tobytes(), as_array("lengths", rows.lengths)
    texts = [data[start:end].decode() for start, end in pairwise([0, *lengths.cumsum().tolist()])]
    return texts if lengths.ndim == 1 else np.array(texts, object).reshape(lengths.shape).tolist()


def _count(lead: Lead) -> str:
    if not lead:
        return "one row with no batch axis"
    return "1 row" if lead == (1,) else f"{' by '.join(map(str, lead))} rows"
