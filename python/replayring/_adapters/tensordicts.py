"""TensorDicts as a table's columns, and back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from .._data.keys import escape, nest, unescape
from .._errors import InvalidError
from .._fields import Field

# `escape` never returns a name that starts like any of these, so they cannot clash with a key.
_LEAD = "key--x"  # goes before a key that does not start with a letter, as a field's name must
_AXES = "batch--size"  # a dummy field that records extra batch axes by its shape, or an empty TensorDict
_AXIS_NAME = re.compile(r"(axis--n(\d+)--)([^.]*)$")  # a dummy field whose name gives an axis and its name

_Names = Sequence[str | None]


def field_name(key: str | tuple[str, ...]) -> str:
    """Returns the field that holds a key, which may be nested."""
    if not isinstance(key, str):
        return ".".join(map(field_name, key))
    name = escape(key)
    return name if re.match("[A-Za-z]", name) else _LEAD + name


def to_columns(data: TensorDictBase, prefix: str = "", outer: _Names = (None,)) -> dict[str, Any]:
    """Flattens a TensorDict whose first axis counts rows. `outer` names the axes of the one that holds it."""
    if isinstance(data, LazyStackedTensorDict):
        _shapes(data, prefix)
    columns: dict[str, Any] = {}
    names = [None, *data.names[1:]]  # as in TorchRL, the axis of rows has no name
    for axis, axis_name in enumerate(names):
        if axis_name is not None and axis_name not in outer[axis : axis + 1]:
            columns[f"{prefix}axis--n{axis}--{escape(axis_name)}"] = _dummy(len(data))
    entries = dict(data.items())
    if data.ndim > len(outer) or not entries:
        columns[prefix + _AXES] = _dummy(*data.batch_size)
    for key, value in entries.items():
        name = prefix + field_name(key)
        if isinstance(value, TensorDictBase) and not getattr(value, "_is_non_tensor", False):
            columns.update(to_columns(value, f"{name}.", names))
        elif not isinstance(value, torch.Tensor):
            raise InvalidError(f"{name!r} is a {type(value).__name__}, want a tensor or a TensorDict")
        elif value.is_nested or getattr(value, "_pass_through", False):
            raise InvalidError(f"{name!r} is a ragged or unbatched tensor, want one shape for each row")
        else:
            columns[name] = value
    return columns


def _dummy(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.bool, device="cpu")


def _shapes(data: Any, prefix: str) -> dict[str, Any]:
    """Returns the shape of each entry, and refuses a lazy stack whose members differ.

    Such a stack lists only the keys that all its members have, so the others would be lost.
    """
    if isinstance(data, LazyStackedTensorDict) and data.tensordicts:
        first, *others = (_shapes(member, prefix) for member in data.tensordicts)
        for other in others:
            if odd := sorted({name for name, _ in first.items() ^ other.items()}):
                raise InvalidError(
                    f"the members of a lazy stack differ in the presence or the shape of {', '.join(odd)}: "
                    "give each kind of member a key of its own, or pad them alike"
                )
        return first
    shapes = {}
    for key, value in data.items():
        shapes[name := prefix + field_name(key)] = value.shape
        if isinstance(value, TensorDictBase):
            shapes.update(_shapes(value, f"{name}."))
    return shapes


def fit_axis_names(columns: dict[str, Any], fields: Mapping[str, Field], count: int) -> dict[str, Any]:
    """Gives columns the table's names of axes, which the first rows fixed, as they do in TorchRL.

    An axis that has one name in the rows and another in the table is refused: the rows may be transposed.
    """
    given, fixed = _axis_names(columns), _axis_names(fields)
    for axis in given.keys() & fixed.keys():
        if given[axis] != fixed[axis]:
            raise InvalidError(f"an axis is named {given[axis]!r}, want {fixed[axis]!r} as in the first rows")
    dropped = {axis + name for axis, name in given.items()}
    kept = {name: column for name, column in columns.items() if name not in dropped}
    return kept | {axis + name: _dummy(count) for axis, name in fixed.items()}


def _axis_names(fields: Mapping[str, Any]) -> dict[str, str]:
    """Splits the name of each dummy field that names an axis: what gives the axis, and then its name."""
    marks = filter(None, map(_AXIS_NAME.search, fields))
    return {mark.string[: mark.end(1)]: mark[3] for mark in marks}


def to_tensordict(rows: Mapping[str, Any], fields: Mapping[str, Field], device: Any) -> TensorDict:
    """Undoes `to_columns`. The tensors share the arrays' memory where they can."""
    tensors = {name: torch.from_numpy(rows[name]) for name in fields}
    for name, field in fields.items():
        if field.dtype == "bfloat16":
            tensors[name] = tensors[name].bfloat16()
    return _gather(nest(tensors), next(iter(tensors.values())).shape[:1], [], device)


def _gather(nested: dict[str, Any], batch_size: Any, outer: _Names, device: Any) -> TensorDict:
    if _AXES in nested:
        batch_size = nested.pop(_AXES).shape
    names: list[Any] = [*outer, *[None] * (len(batch_size) - len(outer))]
    for mark in filter(None, map(_AXIS_NAME.match, list(nested))):
        names[int(mark[2])] = unescape(mark[3])
        del nested[mark.string]
    entries = {
        unescape(key.removeprefix(_LEAD)): _gather(x, batch_size, names, device) if isinstance(x, dict) else x
        for key, x in nested.items()
    }
    return TensorDict(entries, batch_size, device=device, names=names if any(names) else None)


def spread(values: torch.Tensor, data: TensorDictBase) -> torch.Tensor:
    """Repeats each row's value along the other batch axes."""
    return values.reshape((*values.shape, *[1] * (data.ndim - values.ndim))).expand(data.batch_size)
