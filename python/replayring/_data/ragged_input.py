"""Reads the value of one ragged or string field, in any form that users hold it."""

from collections import deque
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from types import NoneType
from typing import Any

import numpy as np

from .._cuda.arrays import cuda_ordinal
from .._errors import InvalidError
from .._fields import STRING, Field, convert
from .._ragged import Ragged, RowList, checked_lengths, unchecked, with_values
from .arrays import PLAIN_DTYPES, Array, as_array
from .torch import is_torch

_BYTES = (bytes, bytearray)
_TEXT = (str, *_BYTES)
_LISTS = (list, tuple)
_DTYPE, _NDIM = attrgetter("dtype"), attrgetter("ndim")


def is_batch(value: Any, field: Field) -> bool | None:
    """Reports whether a value is several rows. It is None for an empty one that could be either."""
    value = _unboxed(value)
    if getattr(value, "is_nested", False):
        return True
    if field.dtype == STRING:
        return isinstance(value, _LISTS)
    if _is_empty(value):
        return None
    if isinstance(value, _LISTS) and value and (value[0] is None or _is_empty(value[0])):
        return True  # no step is empty or None, so that is a row
    return _depth(value) > 1 + len(field.shape)


def read_rows(name: str, value: Any, field: Field, axis: str, rank: int) -> Ragged:
    """Returns rows that have `rank` batch axes, with their lengths on the host. CUDA values stay so."""
    value = _unboxed(value)
    if isinstance(value, Ragged):
        rows = end_to_end(name, value.values, value.lengths, field, axis)
    elif getattr(value, "is_nested", False):
        rows = _from_nested(name, value, field, axis)
    elif isinstance(value, _LISTS) and rank:
        rows = _from_lists(name, value, field, axis, rank)
    elif rank and (isinstance(value, _TEXT) or field.dtype == STRING):
        raise InvalidError(f"field {name!r} is {value!r:.40}, want a list with a value for each row")
    elif isinstance(value, _TEXT) or field.dtype == STRING:
        rows = _reshaped(_from_text(name, [value], field, axis), ())
    else:
        rows = _from_array(name, _array(name, value), field, axis, rank)
    if rows.lengths.ndim != rank:
        want = "one row" if not rank else f"rows along {rank} {'axis' if rank == 1 else 'axes'}"
        raise InvalidError(f"field {name!r} has {list(rows.lengths.shape)} rows, want {want}")
    return rows


def end_to_end(name: str, values: Any, lengths: Any, field: Field, axis: str) -> Ragged:
    values = _steps(name, _array(name, values), field)
    rows = unchecked(values, checked_lengths(f"the lengths of {name!r}", lengths, values.shape[0]), axis)
    if field.dtype == STRING:
        rows = with_values(rows, convert(name, as_array(name, values), "uint8"))
        _check_utf8(name, [row.tobytes() for row in _reshaped(rows, (-1,))])
    return rows


def is_end_to_end(value: Any, field: Field) -> bool:
    """Reports whether a value that came with its `_length` is the steps of all the rows."""
    value = _unboxed(value)
    if isinstance(value, _TEXT) or getattr(value, "is_nested", False):
        return False
    if field.dtype == STRING and isinstance(value, _LISTS):
        return False
    return not is_batch(value, field)


def rows_with_none(value: Any) -> Sequence[Any]:
    """Returns the rows of a list in which some are None, and otherwise nothing."""
    value = _unboxed(value)
    return value if isinstance(value, _LISTS) and NoneType in map(type, value) else ()


def is_on_host(column: Any) -> bool:
    """Reports whether a column is a Ragged of NumPy arrays."""
    return isinstance(column, RowList) or (isinstance(column, Ragged) and type(column.values) is np.ndarray)


def on_host(name: str, column: Any) -> Any:
    """Is `as_array` for a column that may be a Ragged."""
    if not isinstance(column, Ragged):
        return as_array(name, column)
    return column if is_on_host(column) else with_values(column, as_array(name, column.values))


def _unboxed(value: Any) -> Any:
    """Turns NumPy's arrays of strings or of objects, and deques, into lists."""
    if isinstance(value, deque):
        return list(value)
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OSTU" else value


def _is_empty(value: Any) -> bool:
    return not value if isinstance(value, _LISTS) else tuple(getattr(value, "shape", ())) == (0,)


def _depth(value: Any) -> int:
    if isinstance(value, (*_LISTS, deque)):
        return 1 + (_depth(value[0]) if value else 0)
    return 1 if isinstance(value, (*_TEXT, range)) else len(getattr(value, "shape", ()))


def _array(name: str, value: Any) -> Any:
    stays = type(value) is not np.ndarray and cuda_ordinal(value) is not None and all(value.shape)
    return value if stays else as_array(name, value)


def _reshaped(rows: Ragged, lead: tuple[int, ...]) -> Ragged:
    return unchecked(rows.values, rows.lengths.reshape(lead), rows._axis)


def _steps(name: str, values: Any, field: Field) -> Any:
    """Checks that an array is a run of the field's steps."""
    shape = tuple(values.shape)
    if shape == (0,):  # an empty list is no steps of any shape
        return values.reshape(0, *field.shape)
    if not shape or shape[1:] != field.shape:
        want = ", ".join(["any", *map(str, field.shape)])
        raise InvalidError(f"field {name!r} has a row of the shape {list(shape)}, want [{want}]")
    return values


def _from_array(name: str, array: Any, field: Field, axis: str, rank: int) -> Ragged:
    """Reads rows of one length."""
    shape = tuple(array.shape)
    if rank and shape == (0,):
        return _reshaped(_from_rows(name, [], field, axis), (0,) * rank)
    if rank and (len(shape) <= rank or shape[rank + 1 :] != field.shape):
        want = ", ".join(["rows"] * rank + ["any", *map(str, field.shape)])
        raise InvalidError(f"field {name!r} has the shape {list(shape)}, want a list of rows, or [{want}]")
    values = array.reshape(-1, *field.shape) if rank else _steps(name, array, field)
    return unchecked(values, np.full(shape[:rank], shape[rank], np.int64), axis)


def _from_lists(name: str, items: Sequence[Any], field: Field, axis: str, rank: int) -> Ragged:
    if rank == 1:
        return _from_rows(name, items, field, axis)
    windows = [_unboxed(window) for window in items]
    are_lists = all(_depth(w) or isinstance(w, Ragged) for w in windows) and str not in map(type, windows)
    if not are_lists or len(counts := set(map(len, windows))) > 1:
        raise InvalidError(f"field {name!r} needs the same number of rows for each window")
    rows = _from_lists(name, list(chain.from_iterable(windows)), field, axis, rank - 1)
    return _reshaped(rows, (len(windows), max(counts, default=0), *rows.lengths.shape[1:]))


def _from_rows(name: str, rows: Sequence[Any], field: Field, axis: str) -> Ragged:
    """The usual lists, whose rows are all alike, take no loop in Python."""
    kinds = set(map(type, rows))
    if NoneType in kinds:
        raise InvalidError(
            f"field {name!r} has None for row {list(map(type, rows)).index(NoneType)}, want a value: "
            "only a late field of an append may be None"
        )
    if field.dtype == STRING or any(issubclass(kind, _TEXT) for kind in kinds):
        return _from_text(name, rows, field, axis)
    if kinds <= {*_LISTS}:
        steps = _steps(name, as_array(name, list(chain.from_iterable(rows))), field)
        return unchecked(steps, _lengths(rows), axis)
    if kinds == {np.ndarray} and _are_alike(rows, field):
        return RowList(rows, _lengths(rows), axis)
    if _are_alike_on_gpu(rows):
        import torch

        steps = torch.cat([_steps(name, row, field).detach() for row in rows])
        return unchecked(_array(name, steps), _lengths(rows), axis)
    arrays = [_steps(name, as_array(name, row), field) for row in rows]
    if not _are_alike(arrays, field):  # NumPy's common dtype might round some
        arrays = [convert(name, array, field.dtype) for array in arrays]
    return RowList(arrays, _lengths(arrays), axis)


def _are_alike(rows: Sequence[Array], field: Field) -> bool:
    dtypes = list(map(_DTYPE, rows))
    if dtypes.count(dtypes[0]) < len(dtypes) or dtypes[0] not in PLAIN_DTYPES:
        return False
    if field.shape:
        return {row.shape[1:] for row in rows} == {field.shape}
    return set(map(_NDIM, rows)) == {1}


def _are_alike_on_gpu(rows: Sequence[Any]) -> bool:
    if not all(is_torch(row) and row.is_cuda for row in rows):
        return False
    return len({(row.dtype, row.device.index) for row in rows}) == 1


def _lengths(rows: Sequence[Any]) -> Array:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _from_nested(name: str, tensor: Any, field: Field, axis: str) -> Ragged:
    import torch

    is_packed = tensor.layout == torch.jagged and tensor.lengths() is None  # with no holes
    if is_packed and isinstance(tensor.shape[1], torch.SymInt):
        offsets = as_array(name, tensor.offsets())
        values = tensor.values()[int(offsets[0]) : int(offsets[-1])]
        return end_to_end(name, values, np.diff(offsets), field, axis)
    return _from_rows(name, tensor.unbind(), field, axis)


def _from_text(name: str, rows: Sequence[Any], field: Field, axis: str) -> Ragged:
    is_string = field.dtype == STRING
    if not is_string and (field.dtype, field.shape) != ("uint8", ()):
        raise InvalidError(f"field {name!r} holds text or bytes, want {field.dtype} numbers")
    for kind in set(map(type, rows)):
        if not issubclass(kind, _TEXT if is_string else _BYTES):
            want = "a str" if is_string else "bytes in every row, or arrays"
            raise InvalidError(f"field {name!r} has a row of the type {kind.__name__}, want {want}")
    try:
        encoded = [row.encode() if isinstance(row, str) else row for row in rows]
    except UnicodeEncodeError as error:
        found = error.object[error.start]
        raise InvalidError(f"field {name!r} holds the lone surrogate {found!a}, which is not UTF-8") from None
    if is_string:
        _check_utf8(name, [row for row in rows if not isinstance(row, str)])
    return unchecked(np.frombuffer(b"".join(encoded), np.uint8), _lengths(encoded), axis)


def _check_utf8(name: str, rows: Sequence[bytes]) -> None:
    try:
        for row in rows:
            row.decode()
    except UnicodeDecodeError as error:
        raise InvalidError(f"field {name!r} holds bytes that are not UTF-8: {error}") from None
