"""As much of torch as the client and the GPU kit's checks use, on the simulated driver."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
from simulated_cuda import DeviceArray, Event, Stream, call, driver, moved

__all__ = ["driver", "moved"]

contiguous_format = object()
int16, int32, int64, uint32, uint64 = "int16", "int32", "int64", "uint32", "uint64"
float32, float64 = "float32", "float64"

_streams, _gpus = [Stream(is_default=True)], [0]


@contextmanager
def _using(stack, current):
    stack.append(current)
    try:
        yield
    finally:
        stack.pop()


cuda = SimpleNamespace(
    Event=Event,
    Stream=Stream,
    stream=partial(_using, _streams),
    device=partial(_using, _gpus),
    current_stream=lambda ordinal: _streams[-1],
    default_stream=lambda ordinal: _streams[0],
    synchronize=lambda: call(0, "cuCtxSynchronize"),
    _sleep=lambda cycles: None,  # simulated work is as late as it can be already
)


class Tensor(DeviceArray):
    device, is_cuda = SimpleNamespace(type="cuda", index=0), True
    stream = property(lambda self: _streams[-1])
    copy_, clone = DeviceArray.queue_copy, DeviceArray.queue_clone

    def detach(self):
        return self

    resolve_neg = detach

    def __dlpack__(self, *, stream):
        if _gpus[-1] != self.device.index:
            raise BufferError("torch exports only from its current GPU")
        return super().__dlpack__(stream=stream)

    def element_size(self):
        return self._layout.itemsize

    def numel(self):
        return self._layout.size

    def record_stream(self, stream):
        self.block.users.add(stream)

    def numpy(self, *, force):
        return self.download()

    def tolist(self):
        return self.download().tolist()

    def view(self, dtype):
        view = self.viewed(lambda layout: layout.view(dtype))
        view.dtype = dtype
        return view

    def to(self, *, dtype, copy, memory_format):
        return self.clone() if dtype == self.dtype else _computed(self.peek().astype(dtype))

    def long(self):
        assert self.dtype == "int64"
        return self

    def float(self):
        assert self.dtype == "bfloat16"
        return _computed((self.peek().astype(np.uint32) << 16).view(np.float32))


def _computed(values):
    """Stands for a kernel's result. Unlike a kernel, it has waited for the stream."""
    moved.up -= values.nbytes
    return Tensor.upload(values)


def aminmax(tensor):
    return [_computed(np.array(extreme(tensor.peek()))) for extreme in (np.min, np.max)]


def cat(tensors):
    return _computed(np.concatenate([tensor.peek() for tensor in tensors]))


def stack(tensors):
    return _computed(np.stack([tensor.peek() for tensor in tensors]))


class _HostTensor:
    def __init__(self, array, dtype):
        self._array, self._dtype = array, dtype

    def bfloat16(self):
        return _HostTensor((self._array.view(np.uint32) >> 16).astype(np.uint16), "bfloat16")

    def to(self, device, non_blocking=False):
        return Tensor.upload(self._array, self._dtype)


def from_numpy(array):
    return _HostTensor(array, array.dtype.name)


def empty(length, device):
    assert str(device) in ("cuda", "cuda:0")
    return Tensor("float32", [length])


from_dlpack = Tensor.consume
