"""TensorDicts as a table's columns, and back."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from .._data.keys import escape, nest, unescape
from .._errors import InvalidError
from .._fields import Field

# `escape` never returns a name that starts like either of these, so they cannot clash with a key.
_LEAD = "key--x"  # goes before a key that does not start with a letter, as a field's name must
_AXES = "batch--size"  # a dummy field whose shape records extra batch axes, such as time steps or agents


def _field_name(key: str) -> str:
    name = escape(key)
    return name if re.match("[A-Za-z]", name) else _LEAD + name


def to_columns(data: TensorDictBase, prefix: str = "", outer_axes: int = 1) -> dict[str, Any]:
    """Flattens a TensorDict whose first axis counts rows."""
    columns: dict[str, Any] = {}
    if data.ndim > outer_axes:
        columns[prefix + _AXES] = torch.zeros(data.batch_size, dtype=torch.bool, device="cpu")
    for key, value in data.items():
        name = prefix + _field_name(key)
        if isinstance(value, torch.Tensor):
            columns[name] = value
        elif isinstance(value, TensorDictBase) and not getattr(value, "_is_non_tensor", False):
            columns.update(to_columns(value, f"{name}.", data.ndim))
        else:
            raise InvalidError(f"{name!r} is a {type(value).__name__}, want a tensor or a TensorDict")
    return columns


def to_tensordict(rows: Mapping[str, Any], fields: Mapping[str, Field], device: Any) -> TensorDict:
    """Undoes `to_columns`. The tensors share the arrays' memory where they can."""
    tensors = {name: torch.from_numpy(rows[name]) for name in fields}
    for name, field in fields.items():
        if field.dtype == "bfloat16":
            tensors[name] = tensors[name].bfloat16()
    return _gather(nest(tensors), next(iter(tensors.values())).shape[:1], device)


def _gather(nested: dict[str, Any], batch_size: Any, device: Any) -> TensorDict:
    if _AXES in nested:
        batch_size = nested.pop(_AXES).shape
    entries = {
        unescape(key.removeprefix(_LEAD)): _gather(x, batch_size, device) if isinstance(x, dict) else x
        for key, x in nested.items()
    }
    return TensorDict(entries, batch_size, device=device)


def spread(values: torch.Tensor, data: TensorDictBase) -> torch.Tensor:
    """Repeats each row's value along the other batch axes."""
    return values.reshape((*values.shape, *[1] * (data.ndim - values.ndim))).expand(data.batch_size)
