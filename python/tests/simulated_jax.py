"""As much of JAX as the client uses, on the simulated driver, and without jax_enable_x64.

As in XLA, computations are queued on one non-blocking stream, and none holds its inputs once it is queued.
"""

import weakref
from types import SimpleNamespace

import numpy as np
from simulated_cuda import DeviceArray, Stream

_compute, _imports = Stream(), Stream()


class Array(DeviceArray):
    """`defined` passes when it has its values."""

    stream = _compute

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.defined, self._exports = _compute.record_event(), []

    def queue_copy(self, source):
        source.defined.hold_up(_compute.handle)
        super().queue_copy(source)
        self.defined = _compute.record_event()
        return self

    copy = DeviceArray.queue_clone

    def devices(self):
        return {0}

    def is_ready(self):
        return self.defined.query()

    def block_until_ready(self):
        self.defined.synchronize()

    def donate(self):
        """Gives the memory to a computation, which may write to it."""
        if any(export() is not None for export in self._exports):
            raise RuntimeError("Donation requested for buffer with external reference")
        heir = self.viewed(lambda layout: layout)
        vars(self).clear()
        return heir

    def __array__(self, dtype=None, copy=None):
        self.block_until_ready()
        return self.download()

    def __dlpack__(self, *, stream):
        self.defined.hold_up(stream)
        self._exports.append(weakref.ref(layout := self._layout.view()))
        return self.capsule(layout)


def _from_dlpack(source):
    view = Array.consume(source.__dlpack__(stream=_imports.handle))
    assert view.dtype == "bfloat16" or _canonical(view.dtype) == view.dtype, "JAX would narrow it unchecked"
    view.defined = _imports.record_event()
    return view


def _canonical(dtype):
    return np.dtype(np.dtype(dtype).name.replace("64", "32"))


def jit(function):
    """For a function that returns a dict of arrays and one more. One event defines them all."""

    def run(*arguments):
        arrays, last = function(*arguments)
        for array in arrays.values():
            array.defined = last.defined
        return arrays, last

    return run


def device_put(arrays, device):
    return {name: x if isinstance(x, Array) else Array.upload(x) for name, x in arrays.items()}


dlpack = SimpleNamespace(from_dlpack=_from_dlpack)
dtypes = SimpleNamespace(canonicalize_dtype=_canonical)
numpy = SimpleNamespace(zeros=lambda shape: Array("float32", shape))
