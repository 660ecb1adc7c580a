"""Reads the CUDA arrays of any framework, through DLPack."""

import math
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data import torch as _torch
from .._data.layout import stored_dtype, widen
from .._errors import InvalidError
from . import dlpack
from .dlpack import View
from .driver import Stream, open_gpu


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, getattr(jax, "Array", ()))  # absent while jax is imported


def cuda_ordinal(value: Any) -> int | None:
    """Returns the GPU of a CUDA array, by this process's numbering, or None for anything else."""
    if not hasattr(value, "__dlpack_device__") or (_torch.is_torch(value) and not value.is_cuda):
        return None
    try:
        kind, ordinal = value.__dlpack_device__()
    except BufferError:  # a JAX array on several devices, or on a TPU
        return None
    return int(ordinal) if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED) else None


def is_on_gpu(value: Any) -> bool:
    """Reports whether this is a CUDA array, a list of them, or a JAX array on several GPUs."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if is_jax(value) and len(devices := value.devices()) > 1:
        return any(device.platform == "gpu" for device in devices)
    return cuda_ordinal(value) is not None


def can_copy(array: Any) -> bool:
    """Reports whether the array's framework can copy it, as torch, JAX and CuPy can."""
    return _torch.is_torch(array) or hasattr(array, "copy")


def view_of(array: Any, stream: Stream) -> View:
    """Returns a view of the array, compact if it can be copied, that is ready for the stream's later work.

    Keep the view until that work is done.
    """
    view = _export(array, stream)
    return view if view.is_compact or not can_copy(array) else _view_of_copy(array, stream)


def _view_of_copy(array: Any, stream: Stream) -> View:
    """As `view_of`, but of a copy, which the framework queues behind the work that makes the array.

    So the caller may at once overwrite, free or donate the array.
    """
    with stream.gpu:  # CuPy copies to the current GPU
        copy = _torch.compact_copy(array) if _torch.is_torch(array) else array.copy()
    return _export(copy, stream)


def _export(array: Any, stream: Stream) -> View:
    """Exports an array, and has its framework make `stream` wait for the framework's current stream.

    The framework looks that stream up on the current GPU, so the array's GPU is made current first.
    """
    if _torch.is_torch(array):
        return View(_torch.to_capsule(array, stream.handle))
    with stream.gpu:
        return View(array.__dlpack__(stream=stream.handle))


def download(name: str, array: Any, ordinal: int) -> NDArray[Any]:
    """Waits for the work that makes the array, and returns its values."""
    gpu = open_gpu(ordinal)
    with gpu.borrow_stream() as stream:
        view = view_of(array, stream)
    dtype = _stored_dtype(name, view)
    if not math.prod(view.shape):
        return widen(np.empty(view.shape, dtype), view.dtype)
    # Copy the whole span of memory that the array touches. Negative strides reach before its address.
    strides = [stride * dtype.itemsize for stride in view.strides]
    reaches = [(length - 1) * stride for length, stride in zip(view.shape, strides, strict=True)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = gpu.read(view.address - before, sum(map(abs, reaches)) + dtype.itemsize)
    return widen(np.ndarray(view.shape, dtype, memory, before, strides), view.dtype)


def _stored_dtype(name: str, view: View) -> np.dtype[Any]:
    if view.dtype is None:
        raise InvalidError(f"{name!r} has a dtype that no field has, want booleans, integers or floats")
    return stored_dtype(view.dtype)


class Download:
    """Brings to the host, in the background, the values that an array has once its queued work is done.

    The array is not empty. Starting waits for nothing, and makes none of the
    caller's streams wait.
    """

    def __init__(self, name: str, array: Any, ordinal: int) -> None:
        gpu = open_gpu(ordinal)
        stream = gpu.downloads
        self._view = view = _view_of_copy(array, stream)
        self._dtype = _stored_dtype(name, view)
        if not view.is_compact:
            raise InvalidError(f"{name!r} is strided, and so is its copy: make it contiguous")
        self._pinned = pinned = gpu.take_pinned(view.nbytes)
        # Reusing the memory is safe even if this copy is unfinished: the next is behind it on the stream.
        weakref.finalize(self, gpu.give_pinned, pinned).atexit = False
        pinned.start_download(view.address, view.nbytes, stream)

    def is_done(self) -> bool:
        return self._pinned.filled.has_passed()

    def result(self) -> NDArray[Any]:
        """Waits for the values."""
        self._pinned.filled.wait()
        stored: NDArray[Any] = np.ndarray(self._view.shape, self._dtype, self._pinned.memory)
        return widen(stored.copy(), self._view.dtype)
