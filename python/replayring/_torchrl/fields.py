"""The fields that hold no tensor: marks, which record a TensorDict's structure, and text.

`escape` never returns a name like theirs, so they cannot clash with a key.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._data.arrays import Array, as_array
from .._data.keys import stored_name
from .._errors import InvalidError
from .._fields import Field, numpy_dtype

AXES = "batch--size"  # its shape gives further batch axes. It also stands for an empty TensorDict
AXIS_NAME = re.compile(r"(axis--n(\d+)--)([^.]*)$")  # gives an axis and its name
MEMBER = re.compile(r"member--n(\d+)--n(\d+)$")  # gives a lazy stack's axis, and a place along it
TEXT = "text--n"

_LANES = "lanes--n"  # gives the axes of a storage with ndim > 1, after that of time
_FIRST_TEXT_BYTES = 64


def mark(*shape: int) -> Array:
    return np.zeros(shape, bool)


def is_mark(name: str) -> bool:
    return name.endswith(AXES) or name.startswith(_LANES) or bool(AXIS_NAME.search(name))


def lanes_mark(lanes: Sequence[int], count: int) -> dict[str, Array]:
    return {_LANES + "x".join(map(str, lanes)): mark(count)} if lanes else {}


def lanes_in(names: Collection[str]) -> tuple[int, ...]:
    found = next((name for name in names if name.startswith(_LANES)), None)
    return tuple(map(int, found.removeprefix(_LANES).split("x"))) if found else ()


def text_columns(name: str, values: Sequence[Any]) -> dict[str, Array]:
    """Spells each row's value in JSON, with a zero byte after it, across fields that double in width.

    A string field would not do: an update cannot change a string's length, and a full axis evicts rows early.
    Longer text needs only another field.
    """
    spelt = [_spell(name, value) for value in values]
    edges = [0, _FIRST_TEXT_BYTES]
    while edges[-1] <= max(map(len, spelt), default=0):
        edges.append(2 * edges[-1])
    padded = np.array(spelt, f"S{edges[-1]}").view(np.uint8).reshape(len(spelt), edges[-1])
    return {f"{name}.{TEXT}{i}": padded[:, edges[i] : edges[i + 1]].copy() for i in range(len(edges) - 1)}


def _spell(name: str, value: Any) -> bytes:
    try:
        spelt = json.dumps(value, ensure_ascii=False)
        if json.loads(spelt) == value:
            return spelt.encode()
    except (TypeError, ValueError):
        pass
    raise InvalidError(
        f"{name!r} holds {value!r:.80}, want tensors, text, or other values that JSON can hold"
    )


def text_values(parts: Mapping[str, Any]) -> list[Any]:
    """Undoes `text_columns`, given the last part of each name."""
    padded = np.concatenate([as_array(TEXT, parts[f"{TEXT}{i}"]) for i in range(len(parts))], 1)
    return [json.loads(row.tobytes().partition(b"\0")[0] or "null") for row in padded]


def fit(
    columns: Mapping[str, Any],
    fields: Mapping[str, Field],
    zeroed: Collection[str],
    defaults: Collection[str],
    optional: str | None,
    is_whole: bool,
) -> dict[str, Any]:
    """Gives columns the table's marks, which the first rows fixed.

    Whole rows must have every entry, but for those that are `zeroed`, have `defaults`, or are `optional`.
    The `optional` one is stored only if the first rows had it.
    """
    if columns.keys() == fields.keys():
        return dict(columns)
    _check_axes(columns, fields)
    absent = fields.keys() - columns.keys()
    columns = {name if name in fields else stored_name(name, absent): x for name, x in columns.items()}
    fitted = {
        name: column
        for name, column in columns.items()
        if name in fields
        or not ((is_whole and name == optional) or (is_mark(name) and _has_parent(name, fields)))
    }
    count = len(next(iter(columns.values())))
    for name in fields.keys() - fitted.keys() if is_whole else ():
        dtype, shape = fields[name]
        if optional and name == stored_name(optional, fields) and "float" in dtype:
            fitted[name] = np.full((count, *shape), np.nan, numpy_dtype(dtype))
        elif is_mark(name) or name in zeroed or (TEXT in name and _has_parent(name, columns)):
            fitted[name] = np.zeros((count, *shape), numpy_dtype(dtype))
        elif name not in defaults:
            raise InvalidError(f"the rows lack {name.partition('.' + TEXT)[0]!r}, which the first rows had")
    return fitted


def _has_parent(name: str, names: Collection[str]) -> bool:
    parent = name[: name.rfind(".") + 1]
    return any(other.startswith(parent) for other in names)


def _check_axes(columns: Collection[str], fields: Collection[str]) -> None:
    """Refuses rows that seem to be transposed, or to come from another number of environments."""
    if (lanes := lanes_in(columns)) != (stored := lanes_in(fields)):
        raise InvalidError(f"each step has the shape {list(lanes)}, want {list(stored)} as in the first rows")
    given, fixed = _axis_names(columns), _axis_names(fields)
    for axis in given.keys() & fixed.keys():
        if given[axis] != fixed[axis]:
            raise InvalidError(f"an axis is named {given[axis]!r}, want {fixed[axis]!r} as in the first rows")


def _axis_names(names: Collection[str]) -> dict[str, str]:
    """Splits each mark that names an axis: what gives the axis, and then its name."""
    marks = filter(None, map(AXIS_NAME.search, names))
    return {found.string[: found.end(1)]: found[3] for found in marks}
