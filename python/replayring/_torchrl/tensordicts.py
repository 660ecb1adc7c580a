"""TensorDicts as a table's columns, and back."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from .._data.keys import escape, field_name, key_of, nest, unescape
from .._errors import InvalidError
from .._fields import Field
from .fields import AXES, AXIS_NAME, MEMBER, TEXT, is_mark, mark, text_columns, text_values

_Names = Sequence[str | None]


def key_path(key: Any) -> tuple[str, ...]:
    """Returns the parts of a key, which may be nested."""
    return (key,) if isinstance(key, str) else tuple(part for inner in key for part in key_path(inner))


@lru_cache(maxsize=4096)
def _name(prefix: str, key: str) -> str:
    return prefix + escape(key) if prefix else field_name(key, split=False)


def to_columns(data: Any, prefix: str = "", outer: _Names = (None,)) -> dict[str, Any]:
    """Flattens a TensorDict whose first axis counts rows. `outer` names the axes of the one that holds it."""
    columns: dict[str, Any] = {}
    names = [None, *data.names[1:]]  # as in TorchRL, the axis of rows has no name
    for axis, axis_name in enumerate(names):
        if axis_name is not None and axis_name not in outer[axis : axis + 1]:
            columns[f"{prefix}axis--n{axis}--{escape(axis_name)}"] = mark(len(data))
    if stacked := _uneven_axis(data, prefix):
        for i, member in enumerate(data.unbind(stacked)):
            columns.update(to_columns(member, f"{prefix}member--n{stacked}--n{i}."))
        return columns | {prefix + AXES: mark(*data.batch_size)}
    if stacked == 0:
        odd = ", ".join(_uneven_keys(data.unbind(0), prefix))
        raise InvalidError(f"the rows of a lazy stack differ in the presence or the shape of {odd}")
    keys = list(data.keys())
    if data.ndim > len(outer) or not keys:
        columns[prefix + AXES] = mark(*data.batch_size)
    for key in keys:
        name, value = _name(prefix, key), data.get(key)
        if is_non_tensor(value):
            columns.update(text_columns(name, _spread_text(value, data.ndim)))
        elif isinstance(value, TensorDictBase):
            columns.update(to_columns(value, f"{name}.", names))
        elif not isinstance(value, torch.Tensor):
            raise InvalidError(f"{name!r} is a {type(value).__name__}, want a tensor, a TensorDict or text")
        elif value.is_nested or getattr(value, "_pass_through", False):
            raise InvalidError(f"{name!r} is a ragged or unbatched tensor, want one shape for each row")
        else:
            columns[name] = value
    return columns


def _spread_text(value: Any, axes: int) -> Any:
    """Returns nested lists, one level for each batch axis."""
    if axes:
        return [_spread_text(each, axes - 1) for each in value.unbind(0)]
    return value.tolist()


def _uneven_axis(data: Any, prefix: str) -> int | None:
    """Returns an axis along which a lazy stack's members differ. It lists only the keys that they share."""
    if not isinstance(data, LazyStackedTensorDict) or not data.tensordicts:
        return None
    if _uneven_keys(data.tensordicts, prefix):
        return int(data.stack_dim)
    inner = _uneven_axis(data.tensordicts[0], prefix)
    return None if inner is None else inner + (inner >= data.stack_dim)


def _uneven_keys(members: Sequence[Any], prefix: str) -> list[str]:
    first, *others = (_shapes(member, prefix) for member in members)
    return sorted({name for other in others for name, _ in first ^ other})


def _shapes(data: Any, prefix: str) -> set[tuple[str, Any]]:
    """Returns each entry's name, with its shape after the batch axes."""
    if isinstance(data, LazyStackedTensorDict):
        return {shape for member in data.tensordicts for shape in _shapes(member, prefix)}
    shapes = set()
    for key, value in data.items():
        shapes.add((name := _name(prefix, key), value.shape[data.ndim :]))
        if isinstance(value, TensorDictBase) and not is_non_tensor(value):
            shapes |= _shapes(value, f"{name}.")
    return shapes


def to_tensors(columns: Mapping[str, Any], fields: Mapping[str, Field]) -> dict[str, torch.Tensor]:
    """Returns the fields among some columns. The tensors share the arrays' memory where they can."""
    tensors = {}
    for name in columns.keys() & fields.keys():
        tensor = torch.from_numpy(x) if isinstance(x := columns[name], np.ndarray) else x
        tensors[name] = tensor.bfloat16() if fields[name].dtype == "bfloat16" else tensor
    return {name: tensors[name] for name in fields if name in tensors}


def to_tensordict(tensors: Mapping[str, torch.Tensor], count: int, device: Any) -> Any:
    """Undoes `to_columns`."""
    return _gather(nest(tensors), torch.Size([count]), [], device)


def _gather(nested: dict[str, Any], batch_size: torch.Size, outer: _Names, device: Any) -> Any:
    if f"{TEXT}0" in nested:
        return _stack_text(text_values(nested), batch_size)
    batch_size = nested[AXES].shape if AXES in nested else batch_size
    names: list[Any] = [*outer, *[None] * (len(batch_size) - len(outer))]
    entries, members = {}, {}
    for key, value in nested.items():
        if "--" in key and (member := MEMBER.match(key)):
            axis, members[int(member[2])] = int(member[1]), _gather(value, batch_size[:1], [], device)
        elif "--" not in key or not is_mark(key):
            entries[key_of(key)] = value
        elif named := AXIS_NAME.match(key):
            names[int(named[2])] = unescape(named[3])
    if members:
        ordered = [members[i] for i in sorted(members)]
        return LazyStackedTensorDict(*ordered, stack_dim=axis, stack_dim_name=names[axis])
    for key, value in entries.items():
        if isinstance(value, dict):
            entries[key] = _gather(value, batch_size, names, device)
    return TensorDict(entries, batch_size, device=device, names=names if any(names) else None)


def _stack_text(values: Any, shape: Sequence[int]) -> Any:
    if not shape or values is None or not shape[0]:  # None is a row from before the key was added
        return NonTensorData(None if shape else values, batch_size=shape)
    return NonTensorStack(*(_stack_text(value, shape[1:]) for value in values))
