"""Makes and reads DLPack capsules of memory that NumPy cannot read."""

import ctypes
import math
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from .._data.layout import Place

CUDA, CUDA_MANAGED = 2, 13  # kDLCUDA, kDLCUDAManaged

# DLTensor: data, device type and id, ndim, dtype code, bits and lanes, shape, strides, byte_offset
_TENSOR = struct.Struct("PiiiBBHPPQ")
_DTYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}
_DTYPE_NAMES = {(code, bits, 1): name for name, (code, bits) in _DTYPES.items()}


@cache
def _get_pointer() -> Callable[[Any, bytes], int]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))


def _compact_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class View:
    """Another framework's array. It holds the unconsumed capsule, which keeps the memory alive.

    `dtype` is None for one that no field can have. `strides` count elements.
    """

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule
        tensor = ctypes.string_at(_get_pointer()(capsule, b"dltensor"), _TENSOR.size)
        data, _, _, rank, code, bits, lanes, shape, strides, offset = _TENSOR.unpack(tensor)
        axes = ctypes.c_int64 * rank
        self.address: int = data + offset
        self.dtype = _DTYPE_NAMES.get((code, bits, lanes))
        self.shape: list[int] = list(axes.from_address(shape)) if rank else []
        compact = _compact_strides(self.shape)
        self.strides: list[int] = list(axes.from_address(strides)) if strides else compact
        self.nbytes: int = math.prod(self.shape) * bits // 8
        steps = zip(self.shape, self.strides, compact, strict=True)
        self.is_compact = all(length == 1 or stride == want for length, stride, want in steps)


class _Anchor(np.ndarray[Any, Any]):
    """An empty array that every capsule references. It owns the shapes and strides that they point to."""

    axes: list[Any]


class Exporter:
    """Exports tensors in one block of memory, and calls `release` when it and all of them are gone.

    A capsule's deleter may run on any thread, during an exception, or after Python has ended, so it cannot
    be Python code. Each capsule is therefore NumPy's own, of an empty array, with its DLTensor replaced.
    From 1.24.4 on, NumPy's deleter takes the GIL and reads nothing in the DLTensor.
    """

    def __init__(self, address: int, device: tuple[int, int], release: Callable[[], object]) -> None:
        self._address, self._device = address, device
        self._anchor = _Anchor(0, np.uint8)
        self._places: Sequence[Place] = ()
        self._tensors: list[bytes] = []
        self._references = sys.getrefcount(self._anchor)
        weakref.finalize(self._anchor, release).atexit = False

    def export(self, places: Sequence[Place]) -> list[Any]:
        """Returns a "dltensor" capsule for each place. Tensors of other places must have been dropped."""
        if places is not self._places:
            self._anchor.axes = []
            self._places, self._tensors = places, [self._describe(place) for place in places]
        capsules = [self._anchor.__dlpack__() for _ in places]
        for capsule, tensor in zip(capsules, self._tensors, strict=True):
            ctypes.memmove(_get_pointer()(capsule, b"dltensor"), tensor, _TENSOR.size)
        return capsules

    def is_held(self) -> bool:
        """Reports whether any capsule, or any tensor that was made from one, is alive."""
        return sys.getrefcount(self._anchor) != self._references

    def _describe(self, place: Place) -> bytes:
        lengths, rank = place["shape"], len(place["shape"])
        shape = (ctypes.c_int64 * rank)(*lengths)
        strides = (ctypes.c_int64 * rank)(*_compact_strides(lengths))
        self._anchor.axes += shape, strides
        # The offset goes in the address, since some versions of torch ignore byte_offset.
        data = self._address + place["offset"] if math.prod(lengths) else 0
        axes = map(ctypes.addressof, (shape, strides))
        return _TENSOR.pack(data, *self._device, rank, *_DTYPES[place["dtype"]], 1, *axes, 0)
