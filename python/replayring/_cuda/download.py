"""Brings a CUDA array to the host in the background."""

import weakref
from typing import Any

import numpy as np

from .._data.arrays import Array
from .arrays import stored_dtype, view_of_copy, widen
from .driver import open_gpu


class Download:
    """The values that an array will have when the work that is now queued for it is done.

    The array has at most one axis, and is not empty. Starting waits for nothing, and makes none of the
    caller's streams wait.
    """

    def __init__(self, name: str, array: Any, ordinal: int) -> None:
        gpu = open_gpu(ordinal)
        stream = gpu.downloads
        self._view = view = view_of_copy(array, stream)
        self._dtype = stored_dtype(name, view)
        self._pinned = pinned = gpu.take_pinned(view.nbytes)
        # Even an unfinished download may give its memory back: the next is behind it on the same stream.
        weakref.finalize(self, gpu.give_pinned, pinned).atexit = False
        pinned.start_download(view.address, view.nbytes, stream)

    def is_done(self) -> bool:
        return self._pinned.filled.has_passed()

    def result(self) -> Array:
        """Waits for the values."""
        self._pinned.filled.wait()
        stored: Array = np.ndarray(self._view.shape, self._dtype, self._pinned.memory)
        return widen(stored.copy(), self._view.dtype)
