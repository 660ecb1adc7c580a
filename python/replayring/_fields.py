"""Fields: how users describe them, and the server's rules for fitting values to them."""

import math
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from ._data.arrays import Array, Columns, add_once, as_array, flatten, is_bfloat16
from ._errors import InvalidError
from ._ragged import Ragged, with_values

STRING = "string"
HAS = "_has."  # before a late field, it names the flags of the rows that have it

_BFLOAT16_OVERFLOW = float.fromhex("0x1.ffp127")
_SPEC_KEYS = {"dtype", "shape", "default", "ragged", "late"}
_NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_NATIVE = {np.dtype(code).name: np.dtype(np.dtype(code).name) for code in "?bBhHiIqQefd"}


class _Pair(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()


class Field(_Pair):
    """The dtype and the shape of one row's value. In a graph's input, -1 is an axis of any length.

    A field that is `ragged` has that axis before its shape, and a `late` one may be set after the append.
    Either way it unpacks as (dtype, shape).
    """

    ragged: str | None = None
    late: bool = False

    def __new__(
        cls, dtype: str, shape: tuple[int, ...] = (), *, ragged: str | None = None, late: bool = False
    ) -> "Field":
        field = tuple.__new__(cls, (dtype, shape))
        if ragged is not None or late:
            field.ragged, field.late = ragged, late
        return field

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and vars(self) == getattr(other, "__dict__", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return f"Field({', '.join(f'{key}={value!r}' for key, value in self._asdict().items())})"

    def _asdict(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value not in (None, False)}
        return {"dtype": self.dtype, "shape": self.shape, **given}

    def _replace(self, **changes: Any) -> "Field":
        return Field(**self._asdict() | changes)


def axis_of(name: str, field: Field) -> str | None:
    """Returns the ragged axis of a field, if it has one. A string has its own."""
    return name if field.dtype == STRING else field.ragged


ROW_EXTRAS = {"_stream": Field("int64"), "_priority": Field("float32")}
WRITER_EXTRAS = {"_stream": Field("int64"), "_step": Field("int64"), "_priority": Field("float32")}
APPEND_EXTRAS = {
    **WRITER_EXTRAS,
    "_gap": Field("bool"),
    "_position": Field("int64"),
    "_group": Field("int64"),
}


def dtype_name(dtype: Any) -> str:
    """Names a dtype given as a string, or as NumPy's, torch's or Python's."""
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if dtype is str:
        return STRING
    if dtype is None:
        raise TypeError("None is not a dtype")
    return str(np.dtype(dtype).name)


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("float32" if name == "bfloat16" else "uint8" if name == STRING else name)


def row_bytes(fields: Mapping[str, Field]) -> int:
    """Returns the size of one row in NumPy's dtypes. It counts one step of each ragged field."""
    return sum(numpy_dtype(dtype).itemsize * math.prod(shape) for dtype, shape in fields.values())


def parse_shape(shape: Any) -> tuple[int, ...]:
    axes = shape if np.iterable(shape) else [shape]
    return tuple(-1 if axis is None else operator.index(axis) for axis in axes)


def parse_fields(specs: Mapping[str, Any]) -> dict[str, Field]:
    """Reads nested descriptions, each a dtype, (dtype, shape) or {"dtype": ..., "shape": ...}."""
    if not hasattr(specs, "items"):
        raise InvalidError(
            f"the fields are {specs!r:.80}, want a mapping from names, such as a table's fields"
        )
    fields: dict[str, Field] = {}
    for name, spec in _flat_specs(specs):
        add_once(fields, name, _parse_field(name, spec))
    return fields


def parse_defaults(specs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the "default" of each description that has one, by flat name."""
    described = ((name, spec) for name, spec in _flat_specs(specs) if isinstance(spec, Mapping))
    return {name: spec["default"] for name, spec in described if spec.get("default") is not None}


def is_field_spec(spec: Mapping[str, Any]) -> bool:
    """Reports whether a mapping describes one field, and does not hold nested ones."""
    return "dtype" in spec and spec.keys() <= _SPEC_KEYS


def _flat_specs(specs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, spec in specs.items():
        if isinstance(spec, Mapping) and not is_field_spec(spec):
            yield from _flat_specs(spec, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", spec


def _parse_field(name: str, spec: Any) -> Field:
    try:
        if isinstance(spec, Mapping):
            dtype, shape, keys = spec["dtype"], spec.get("shape") or (), spec
        else:
            dtype, shape = spec if isinstance(spec, tuple | list) else (spec, ())
            keys = vars(spec) if isinstance(spec, Field) else {}
        dtype, shape = dtype_name(dtype), parse_shape(shape)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"field {name!r} is {spec!r:.80}, want a dtype or (dtype, shape)") from error
    ragged, late = keys.get("ragged"), keys.get("late", False)
    if not (isinstance(ragged, str | None) and isinstance(late, bool)):
        raise InvalidError(
            f"field {name!r} is {spec!r:.80}, want an axis's name as ragged, and a bool as late"
        )
    return Field(dtype, shape, ragged=ragged, late=late)


def field_like(name: str, value: Any) -> Field:
    if isinstance(value, bytes | bytearray):
        return Field("uint8", (len(value),))
    array = as_array(name, value)
    leaf = value
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if is_bfloat16(leaf):
        return Field("bfloat16", array.shape)
    if array.dtype == np.float64 and not hasattr(leaf, "dtype"):
        return Field("float32", array.shape)
    return Field(array.dtype.name, array.shape)


def fields_like(row: Mapping[str, Any]) -> dict[str, Field]:
    leaves = flatten(row).items()
    return {
        name: Field(STRING) if isinstance(value, str) else field_like(name, value)
        for name, value in leaves
        if name not in WRITER_EXTRAS
    }


def leaves(name: str, fields: Collection[str]) -> list[str]:
    """Returns the fields that a nested one holds, and any other name alone."""
    return [name] if name in fields else [f for f in fields if f.startswith(f"{name}.")] or [name]


def frames_json(frames: Any, fields: Collection[str]) -> Any:
    """Returns `frames` as a definition has it, by flat names. The server refuses what is malformed."""
    if isinstance(frames, list | tuple):
        return [frames_json(group, fields) for group in frames]
    if not isinstance(frames, Mapping) or not isinstance(names := frames.get("fields"), list | tuple):
        return frames
    return {
        **frames,
        "fields": [f for n in names for f in (leaves(n, fields) if isinstance(n, str) else [n])],
    }


def mark_fields(
    fields: Mapping[str, Field], ragged: Any, late: str | Collection[str], *, are_examples: bool
) -> tuple[dict[str, Field], Any]:
    """Returns the fields, with those marked that `late` and each axis's "fields" name, and the axes' JSON.

    If they `are_examples`, the first axis of a ragged one is its length.
    """
    marked, axes = dict(fields), ragged_json(ragged)
    for name in _named("late", late, fields):
        marked[name] = marked[name]._replace(late=True)
    for axis, limits in axes.items() if isinstance(axes, Mapping) else ():
        for name in _named(f"the axis {axis!r}", limits.pop("fields", ()), fields):
            field = marked[name]
            if field.ragged not in (None, axis):
                raise InvalidError(f"field {name!r} is on the axes {field.ragged!r} and {axis!r}, want one")
            if are_examples and not field.shape:
                raise InvalidError(f"the example of {name!r} has no first axis to lie on {axis!r}")
            marked[name] = field._replace(shape=field.shape[are_examples:], ragged=axis)
    return marked, axes


def ragged_json(ragged: Any) -> Any:
    """Returns `ragged` as a definition has it. It takes a description's axes too, and a capacity for one."""
    if not isinstance(ragged, Mapping):
        return ragged
    axes = {axis: x if isinstance(x, Mapping) else {"capacity": x} for axis, x in ragged.items()}
    return {axis: {key: x[key] for key in x if key != "used"} for axis, x in axes.items()}


def _named(what: str, names: str | Collection[str], fields: Collection[str]) -> list[str]:
    found = [leaf for name in ([names] if isinstance(names, str) else names) for leaf in leaves(name, fields)]
    for name in found:
        if name not in fields:
            raise InvalidError(f"{what} names {name!r}, but the fields are {', '.join(fields)}")
    return list(dict.fromkeys(found))


def fields_json(fields: Mapping[str, Field], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns fields as a definition has them. `defaults` gives numbers for some, by flat name.

    The default of a nested field is that of all that it holds, but for those that have a nearer one.
    """
    described = {name: field._asdict() for name, field in fields.items()}
    for name, value in sorted((defaults or {}).items(), key=lambda item: len(item[0])):
        for leaf in leaves(name, fields):
            if leaf not in fields:
                raise InvalidError(f"there is a default for {name!r}, but the fields are {', '.join(fields)}")
            described[leaf].pop("default", None)
            if value is not None:
                described[leaf]["default"] = _default_json(name, value)
    return described


def _default_json(name: str, value: Any) -> Any:
    if isinstance(value, str):  # a string's, or as a description writes NaN and the infinities
        return value
    if (array := as_array(name, value)).ndim:
        raise InvalidError(f"the default of {name!r} has the shape {list(array.shape)}, want one number")
    return _NON_FINITE.get(repr(array.item()), array.item())


def fields_for(
    given: Mapping[str, Any], fields: Mapping[str, Field], optional: Collection[str]
) -> Mapping[str, Field]:
    """Returns the fields that an append must be checked against: all but the optional ones that it lacks."""
    if not optional:
        return fields
    if wanted := {name: field for name, field in fields.items() if name in given or name not in optional}:
        return wanted
    raise InvalidError(f"every field is left out, want at least one of {', '.join(fields)}")


def convert(name: str, array: Array, dtype: str) -> Array:
    """Converts as the server does: floats round, and any other change of value is refused."""
    if name in ("_id", "_group", "_lease") and array.dtype == bool:
        raise InvalidError(f'"{name}" holds booleans, want ids; to use a mask, apply it to the rows\' ids')
    if array.dtype == bool and name.startswith("_frame_index"):
        raise InvalidError(f'"{name}" holds booleans, want the places of frames')
    target = numpy_dtype(dtype)
    if np.can_cast(array.dtype, target) and dtype != "bfloat16":
        converted = array.astype(target, copy=False)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(target)
            _refuse(name, array, _lost(array, converted, dtype), f"which does not fit {dtype}")
            if dtype == "bfloat16":
                converted = _off_ties(array, converted)
    if name == "_priority":
        is_valid = np.isfinite(array) & (array >= 0)
        _refuse(name, array, ~is_valid, "want a finite number that is not negative")
    if name in ("_step", "_position"):
        _refuse(name, array, array < 0, "want a number that is not negative")
    return converted


def _lost(array: Array, converted: Array, dtype: str) -> Any:
    """Marks the values that the conversion changed, other than by rounding a float."""
    if dtype == "bfloat16":
        return np.isfinite(array) & (np.abs(converted) >= _BFLOAT16_OVERFLOW)
    if converted.dtype.kind == "f":
        return np.isfinite(array) & np.isinf(converted)
    if array.dtype.kind == "f" and dtype != "bool":
        bounds, wide = np.iinfo(converted.dtype), array.astype(np.float64)
        return (wide != np.trunc(wide)) | (wide < float(bounds.min)) | (wide >= float(bounds.max + 1))
    return (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))


def _off_ties(array: Array, converted: Array) -> Array:
    """Avoids double rounding: bfloat16 travels as float32, which the server rounds again.

    If the first rounding lands exactly between two bfloat16 values, move one step back towards the original.
    """
    on_tie = (converted.view(np.uint32) & np.uint32(0xFFFF) == 0x8000) & (converted != array)
    side = np.where(array > converted, np.float32(np.inf), np.float32(-np.inf))
    return np.where(on_tie, np.nextafter(converted, side), converted)


def _refuse(name: str, array: Array, wrong: Any, why: str) -> None:
    if wrong.any():
        raise InvalidError(f"field {name!r} holds {array[wrong].flat[0]}, {why}")


def conform(name: str, array: Array, field: Field, lead: tuple[int, ...] = ()) -> Array:
    """Returns array in the field's dtype, if its shape is the field's after the axes in lead."""
    if type(array) is not np.ndarray and isinstance(array, Ragged):
        return cast(Array, _conform_ragged(name, array, field, lead))
    want = (*lead, *field.shape)
    if array.shape == want and array.dtype is _NATIVE.get(field.dtype) and not name.startswith("_"):
        return array
    if not (lead == (0,) and array.shape == (0,)):  # an empty list is zero rows of any shape
        check_shape(name, array.shape, want)
    return convert(name, array, field.dtype).reshape(want)


def _conform_ragged(name: str, rows: Ragged, field: Field, lead: tuple[int, ...]) -> Ragged:
    check_shape(name, rows.lengths.shape, lead)
    return with_values(rows, conform(name, rows.values, field, rows.values.shape[:1]))


def check_shape(name: str, shape: tuple[int, ...], want: tuple[int, ...]) -> None:
    if shape != want:
        raise InvalidError(f"field {name!r} has the shape {list(shape)}, want {list(want)}")


def leading_axes(columns: Columns, fields: Mapping[str, Field]) -> tuple[int, ...]:
    """Returns (n,) for a batch of n rows, and () for one row with no batch axis."""
    if "_frame_index" in columns:  # which may stand for every field
        index = columns["_frame_index"]
        return index.shape[:1] if index.ndim > 1 or index.shape == (0,) else ()
    for name, field in fields.items():
        if name in columns:
            if type(column := columns[name]) is not np.ndarray and isinstance(column, Ragged):
                return tuple(column.lengths.shape[:1])
            shape = column.shape
            return () if len(shape) <= len(field.shape) and shape != (0,) else shape[:1]
    return ()


def check_names(
    given: Mapping[str, Any],
    fields: Mapping[str, Field],
    *,
    complete: bool,
    extras: Mapping[str, Field] = ROW_EXTRAS,
) -> None:
    for name in given:
        if name not in fields and name not in extras:
            raise InvalidError(f"unknown field {name!r}, want {', '.join(fields)}")
    for name in fields if complete else ():
        if name not in given:
            raise InvalidError(f"field {name!r} is missing")


def conform_rows(
    columns: Columns, fields: Mapping[str, Field], extras: Mapping[str, Field] = ROW_EXTRAS
) -> Columns:
    """Checks an append on this side of the wire, and returns it in the table's dtypes, with a batch axis."""
    known = {**fields, **extras}
    if not columns.keys() <= known.keys():
        known |= {HAS + name: Field("bool") for name, field in fields.items() if field.late}
    check_names(columns, fields, complete=True, extras=known)
    lead = leading_axes(columns, fields)
    rows = {name: conform(name, array, known[name], lead) for name, array in columns.items()}
    return rows if lead else {name: array[np.newaxis] for name, array in rows.items()}


def add_extra(columns: Columns, name: str, value: Any, lead: tuple[int, ...]) -> None:
    """Adds a stream, a priority or a step that came as a keyword. One number serves every row."""
    if value is not None:
        array = as_array(name, value)
        add_once(columns, name, np.full(lead, array) if lead and array.ndim == 0 else array)
