"""The safetensors format, written as a header and views, and read as views."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from .._errors import MalformedError
from . import bfloat16
from .arrays import Array, Columns

CONTENT_TYPE = "application/x-safetensors"

_DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
_COPY_BELOW_BYTES = 1 << 15  # a view takes longer to make

_Entry = tuple[str, np.dtype[Any], tuple[int, ...]]


def encode(tensors: Mapping[str, Array]) -> list[bytes | memoryview]:
    """Returns the pieces of a file, in order. Large ones share memory with their arrays, if they can."""
    header, layout = write_header(tuple([(name, a.dtype, a.shape) for name, a in tensors.items()]))
    pieces: list[bytes | memoryview] = [header]
    for name, dtype, _ in layout:
        array = tensors[name]
        if array.dtype == dtype and array.nbytes < _COPY_BELOW_BYTES:
            pieces.append(array.tobytes())
        elif array.size:
            pieces.append(np.ascontiguousarray(array, dtype).data.cast("B"))
    return pieces


@lru_cache(maxsize=256)
def write_header(entries: tuple[_Entry, ...]) -> tuple[bytes, list[_Entry]]:
    layout = [(name, dtype.newbyteorder("<"), shape) for name, dtype, shape in entries]
    layout.sort(key=lambda entry: -entry[1].itemsize)  # so that every tensor is aligned
    header, offset = {}, 0
    for name, dtype, shape in layout:
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, layout


def decode(file: Array) -> Columns:
    """Returns views of a file's bytes, except that bfloat16 is widened to float32."""
    start = _LENGTH_BYTES + int.from_bytes(file.data[:_LENGTH_BYTES], "little")
    tensors: Columns = {}
    try:
        for (name, dtype, shape), offset, widen in _read_header(file.data[_LENGTH_BYTES:start].tobytes()):
            array: Array = np.ndarray(shape, dtype, file, start + offset)
            tensors[name] = bfloat16.widen(array) if widen else array
    except (ValueError, KeyError, TypeError) as error:
        raise MalformedError(f"a reply of {file.size} bytes is not safetensors: {error}") from error
    return tensors


@lru_cache(maxsize=256)
def _read_header(text: bytes) -> list[tuple[_Entry, int, bool]]:
    layout = []
    for name, tensor in dict(json.loads(text)).items():
        if name != "__metadata__":
            widen = tensor["dtype"] == "BF16"
            dtype = _DTYPES["U16" if widen else tensor["dtype"]]
            layout.append(((name, dtype, tuple(tensor["shape"])), tensor["data_offsets"][0], widen))
    return layout
