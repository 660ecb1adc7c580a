"""The safetensors format, written as a header and views, and read as views."""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from .._errors import MalformedError
from .._ragged import LENGTH, Ragged, RowList, values_of
from .arrays import Array, Columns
from .layout import Layout

CONTENT_TYPE = "application/x-safetensors"
METADATA = "__metadata__"  # the one key of a header that is no tensor

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
DTYPE_CODES = {name: code for code, name in _DTYPES.items()}
_LENGTH_BYTES = 8
_COPY_BELOW_BYTES = 1 << 15  # below this, a copy is quicker to make than a view

_Entry = tuple[str, np.dtype[Any], tuple[int, ...]]
Bits = Mapping[str, tuple[str, Array]]  # each tensor's dtype, and an array that holds its bits


def encode(tensors: Mapping[str, Array]) -> list[bytes | memoryview]:
    """Returns the pieces of a file, in order. Large ones share memory with their arrays, if they can."""
    try:
        header, layout = write_header(tuple([(name, a.dtype, a.shape) for name, a in tensors.items()]))
    except AttributeError:  # a Ragged has no shape. Asking first would slow every other call
        return _encode_ragged(tensors)
    pieces: list[bytes | memoryview] = [header]
    for name, dtype, _ in layout:
        array = tensors[name]
        if array.dtype == dtype and array.nbytes < _COPY_BELOW_BYTES:
            pieces.append(array.tobytes())
        elif array.size:
            pieces.append(np.ascontiguousarray(array, dtype).data.cast("B"))
    return pieces


class Unjoined:
    """A piece of a body that is still a list of rows. NumPy joins them as it copies them to shared memory."""

    def __init__(self, column: RowList) -> None:
        first = column.rows[0]
        self._column, self.dtype = column, first.dtype
        self.shape = int(column.lengths.sum()), *first.shape[1:]

    def __len__(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def copy_to(self, memory: Array, offset: int) -> None:
        np.concatenate(self._column.rows, out=np.ndarray(self.shape, self.dtype, memory, offset))

    def joined(self) -> memoryview:
        return _bytes_of(self._column.values, self.dtype)


class RaggedColumns(dict[str, Any]):
    """Columns of which some are ragged. Only as a call's inputs do they differ from a dict."""

    def encode(self, channel: Any) -> tuple[list[Any], str]:
        return _encode_ragged(self, may_wait=channel.transport == "shared"), ""


def _encode_ragged(columns: Mapping[str, Any], may_wait: bool = False) -> list[Any]:
    """Writes each Ragged as its values, with the lengths of its axis. If it `may_wait`, some are Unjoined."""
    parts = {
        name: Unjoined(x) if may_wait and isinstance(x, RowList) else values_of(x)
        for name, x in with_lengths(columns).items()
    }
    # These headers seldom repeat, and would push the others out of the cache.
    header, layout = write_header.__wrapped__(tuple([(name, x.dtype, x.shape) for name, x in parts.items()]))
    pieces = [(parts[name], dtype) for name, dtype, _ in layout]
    return [header, *(x if isinstance(x, Unjoined) else _bytes_of(x, dtype) for x, dtype in pieces)]


def _bytes_of(array: Array, dtype: np.dtype[Any]) -> memoryview:
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def with_lengths(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `_length.AXIS` for each Ragged."""
    lengths = {f"{LENGTH}{x._axis}": x.lengths for x in columns.values() if isinstance(x, Ragged)}
    return {**columns, **lengths}


@lru_cache(maxsize=256)
def write_header(entries: tuple[_Entry, ...]) -> tuple[bytes, list[tuple[str, np.dtype[Any], int]]]:
    """Returns the header, and each tensor's name, dtype and offset after the header, in the file's order."""
    header, layout, offset = {}, [], 0
    # The widest dtypes go first, so that every tensor is aligned.
    for name, dtype, shape in sorted(entries, key=lambda entry: -entry[1].itemsize):
        end = offset + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": DTYPE_CODES[dtype.name], "shape": shape, "data_offsets": (offset, end)}
        layout.append((name, dtype.newbyteorder("<"), offset))
        offset = end
    return _framed(header), layout


def _framed(header: Mapping[str, Any]) -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def encode_bits(tensors: Bits) -> list[bytes | memoryview]:
    """As `encode`, for compact arrays. They keep their order, so they may be unaligned."""
    header, offset = {}, 0
    for name, (dtype, array) in tensors.items():
        span = offset, offset + array.nbytes
        header[name] = {"dtype": DTYPE_CODES[dtype], "shape": array.shape, "data_offsets": span}
        offset = span[1]
    return [_framed(header), *(array.reshape(-1).view(np.uint8).data for _, array in tensors.values())]


def decode_bits(file: Array) -> tuple[Bits, Mapping[str, str]]:
    """Returns views of a file's bytes, in the order of its header, and its metadata."""
    start = _LENGTH_BYTES + int.from_bytes(file.data[:_LENGTH_BYTES], "little")
    try:
        layout = _read_header(text := file.data[_LENGTH_BYTES:start].tobytes())
        views = zip(layout.places, layout.views(file[start:]), strict=True)
        return {place["name"]: (place["dtype"], view) for place, view in views}, _read_metadata(text)
    except (ValueError, KeyError, TypeError) as error:
        raise _malformed(file, error) from error


def decode(file: Array) -> Columns:
    """Returns views of a file's bytes, except that bfloat16 is widened to float32."""
    start = _LENGTH_BYTES + int.from_bytes(file.data[:_LENGTH_BYTES], "little")
    try:
        layout = _read_header(file.data[_LENGTH_BYTES:start].tobytes())
        return layout.name(layout.views(file[start:]))
    except (ValueError, KeyError, TypeError) as error:
        raise _malformed(file, error) from error


def _malformed(file: Array, cause: Exception) -> MalformedError:
    return MalformedError(f"a reply of {file.size} bytes is not safetensors: {cause}")


@lru_cache(maxsize=16)
def _read_metadata(text: bytes) -> Mapping[str, str]:
    return dict(json.loads(text).get(METADATA, {}))


@lru_cache(maxsize=256)
def _read_header(text: bytes) -> Layout:
    places = [
        {"name": name, "dtype": _DTYPES[t["dtype"]], "shape": t["shape"], "offset": t["data_offsets"][0]}
        for name, t in dict(json.loads(text)).items()
        if name != METADATA
    ]
    return Layout(places)
