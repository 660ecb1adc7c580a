"""Ragged fields in a graph, whose nodes take their values end to end, beside `_length.AXIS`."""

from collections.abc import Mapping
from typing import Any

from .._data.arrays import flatten
from .._data.axes import RaggedFields, as_strings
from .._data.safetensors import with_lengths
from .._errors import InvalidError
from .._fields import STRING, Field, axis_of
from .._ragged import LENGTH, Ragged, unchecked, values_of
from .value import Value


class Strings(Ragged):
    """Traced strings, as their UTF-8 bytes."""

    __slots__ = ()


def like(example: Ragged, values: Any, lengths: Any) -> Any:
    """Returns rows of the example's kind. Strings that are no longer traced are decoded."""
    rows = unchecked(values, lengths, example._axis)
    if not isinstance(example, Strings):
        return rows
    return Strings(values, lengths) if isinstance(values, Value) else as_strings(rows)


def group(values: Mapping[str, Value], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Puts each ragged field together with its lengths."""
    grouped: dict[str, Any] = dict(values)
    for name, field in fields.items():
        if name in values and (axis := axis_of(name, field)):
            grouped[name] = (Strings if field.dtype == STRING else Ragged)(
                values[name], values[LENGTH + axis]
            )
    return grouped


def declare(inputs: Mapping[str, Field]) -> dict[str, Field]:
    """Returns a graph's inputs as the server takes them."""
    plain = {}
    for name, field in inputs.items():
        if axis := axis_of(name, field):
            plain[name] = Field(stored_as(field), (-1, *field.shape))
            plain[LENGTH + axis] = Field("int64", (-1,))
        else:
            plain[name] = Field(*field)
    return plain


def stored_as(field: Field) -> str:
    return "uint8" if field.dtype == STRING else field.dtype


def spread(given: Mapping[str, Any], ragged: RaggedFields) -> dict[str, Any]:
    """Returns a run's inputs with the ragged ones end to end. Each axis may have its own number of rows."""
    inputs = flatten(given)
    for axis in dict.fromkeys(ragged.axes.values()):
        names = [name for name, own in ragged.axes.items() if own == axis]
        if on_axis := {name: inputs[name] for name in (*names, LENGTH + axis) if name in inputs}:
            if missing := [name for name in names if name not in inputs]:
                raise InvalidError(f"input {missing[0]!r} is missing: those on the axis {axis!r} go together")
            columns = with_lengths(ragged.as_columns(on_axis))
            inputs |= {name: values_of(column) for name, column in columns.items()}
    return inputs
