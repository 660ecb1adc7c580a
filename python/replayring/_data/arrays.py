"""Turns what users hold (arrays, tensors, lists, nested dicts) into named NumPy arrays."""

import json
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._cuda.arrays import cuda_ordinal, download, is_jax
from .._errors import InvalidError
from .torch import is_torch

Array = NDArray[Any]
Columns = dict[str, Array]

_EXACT_IN_FLOAT64 = 2.0**53
PLAIN_DTYPES = {np.dtype(code) for code in "?bBhHiIqQefd"}
_COMMON_LEAVES = {np.ndarray, bool, int, float}  # these skip the slower isinstance test for a Mapping


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the keys of nested mappings with dots."""
    if type(nested) is not dict and not isinstance(nested, Mapping):
        raise InvalidError(f"got a {type(nested).__name__}, want a mapping from names to values")
    flat: dict[str, Any] = {}
    _flatten_into(flat, "", nested)
    return flat


def _flatten_into(flat: dict[str, Any], prefix: str, nested: Mapping[str, Any]) -> None:
    for key, value in nested.items():
        if not isinstance(key, str):
            raise InvalidError(f"the name {key!r} is not a string")
        if type(value) not in _COMMON_LEAVES and isinstance(value, Mapping):
            _flatten_into(flat, f"{prefix}{key}.", value)
        else:
            add_once(flat, prefix + key, value)


def add_once(named: dict[str, Any], name: str, value: Any) -> None:
    if name in named:
        raise InvalidError(f"{name!r} is given twice")
    named[name] = value


def as_columns(nested: Mapping[str, Any]) -> Columns:
    if type(nested) is dict:
        for name, value in nested.items():
            if type(value) is not np.ndarray or type(name) is not str or value.dtype not in PLAIN_DTYPES:
                break
        else:
            return dict(nested)  # the usual batch, at a fifth of the cost
    return {name: as_array(name, value) for name, value in flatten(nested).items()}


def as_array(name: str, value: Any) -> Array:
    """Returns the same numbers in a dtype that both NumPy and the server have. May share value's memory."""
    if type(value) is np.ndarray:
        array = value
    elif getattr(value, "is_nested", False):
        raise InvalidError(f"{name!r} has ragged rows, but is not known to be a ragged field")
    elif is_torch(value):
        widened = value.detach().float() if is_bfloat16(value) else value
        array = np.asarray(widened.numpy(force=True))
    elif isinstance(value, list | tuple | deque):
        array = _from_sequence(name, value)
    elif (ordinal := cuda_ordinal(value)) is not None and not is_jax(value):  # NumPy can read JAX's
        array = download(name, value, ordinal)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InvalidError(
                f"{name!r} is a {type(value).__name__} that makes no array: {error}"
            ) from error
    if array.dtype.kind in "biuf" and array.itemsize <= 8:
        return array
    if is_bfloat16(array):
        return array.astype(np.float32)
    if array.dtype == object:
        return _from_objects(name, array)
    if array.dtype.kind in "TU":
        raise InvalidError(f"{name!r} holds text, but is not known to be a string field: want numbers")
    raise InvalidError(f"{name!r} has the dtype {array.dtype}, want booleans, integers or floats")


def is_bfloat16(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def _from_sequence(name: str, items: Sequence[Any]) -> Array:
    try:
        array = np.array(items)
    except ValueError as error:
        raise InvalidError(f"{name!r} is ragged: its items differ in shape") from error
    except (RuntimeError, TypeError):  # for arrays on a GPU, and tensors that need grad or are bfloat16
        return _from_sequence(name, [as_array(name, item) for item in items])
    if array.dtype == np.float64 and (np.abs(array) >= _EXACT_IN_FLOAT64).any():
        return _from_objects(name, np.array(items, dtype=object))
    return array


def _from_objects(name: str, objects: Array) -> Array:
    """Keeps integers exact where NumPy's own choice of float64 would round them."""
    numbers = [item.item() if getattr(item, "ndim", None) == 0 else item for item in objects.flat]
    for number in numbers:
        if not isinstance(number, int | float):
            raise InvalidError(f"{name!r} holds {number!r:.80}, want numbers")
        if isinstance(number, int) and not -(2**63) <= number < 2**64:
            raise InvalidError(f"{name!r} holds {number}, which does not fit in 64 bits")
    if any(isinstance(n, int) for n in numbers) and all(n % 1 == 0 for n in numbers):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(numbers) and max(numbers) <= np.iinfo(dtype).max:
                return np.array([int(n) for n in numbers], dtype).reshape(objects.shape)
    return np.array(numbers, np.float64).reshape(objects.shape)


def to_json(value: Any) -> bytes:
    return json.dumps(_plain(value)).encode()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # the API wants the strings "NaN", "Infinity" and "-Infinity"
    return value
