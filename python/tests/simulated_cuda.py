"""What the stand-ins for torch, JAX and CuPy share: streams, a caching allocator and DLPack.

The real ones cannot own simulated memory. As in them, work is queued on a stream, and freed memory goes at
once to the next array of its stream.
"""

import ctypes
import math
import weakref
from collections import defaultdict
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
moved = SimpleNamespace(up=0, down=0)  # bytes that the stand-ins took across the bus
_LEGACY_STREAM, _NON_BLOCKING, _NO_TIMING, _NOT_READY = 1, 1, 2, 600
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


def call(gpu, name, *arguments):
    """Calls with that GPU's context current for the moment. Returns False for "not ready"."""
    context = c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), gpu) == 0
    driver.cuCtxPushCurrent_v2(context)
    status = getattr(driver, name)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))
    driver.cuCtxPopCurrent_v2(None)
    if status not in (0, _NOT_READY):
        raise RuntimeError(f"{name}: CUDA error {status}")
    return not status


def _at_its_end(owner, *action):
    weakref.finalize(owner, *action).atexit = False


class Event:
    def __init__(self, blocking=False, gpu=0):
        call(gpu, "cuEventCreate", byref(handle := c_uint64()), _NO_TIMING | blocking)
        self.gpu, self.handle = gpu, handle.value
        _at_its_end(self, call, gpu, "cuEventDestroy_v2", self.handle)

    def query(self):
        return call(self.gpu, "cuEventQuery", self.handle)

    def synchronize(self):
        call(self.gpu, "cuEventSynchronize", self.handle)

    def hold_up(self, handle):
        """Makes the stream with that handle wait."""
        call(self.gpu, "cuStreamWaitEvent", handle, self.handle, 0)


class Stream:
    """Its handle ends with the object."""

    def __init__(self, gpu=0, is_default=False):
        self.gpu, self.cuda_stream, self.handle = gpu, 0, _LEGACY_STREAM
        self.freed = defaultdict(list)  # by size: addresses, with the events that must pass first
        if not is_default:
            call(gpu, "cuStreamCreate", byref(handle := c_uint64()), _NON_BLOCKING)
            self.cuda_stream = self.handle = handle.value
            _at_its_end(self, _destroy, gpu, self.handle)

    def record_event(self, event=None):
        event = event or Event(gpu=self.gpu)
        call(self.gpu, "cuEventRecord", event.handle, self.handle)
        return event

    def synchronize(self):
        call(self.gpu, "cuStreamSynchronize", self.handle)


def _destroy(gpu, handle):
    call(gpu, "cuStreamSynchronize", handle)
    call(gpu, "cuStreamDestroy_v2", handle)


class Block:
    """Memory. `users` are the other streams whose work must end before it is used again."""

    def __init__(self, stream, size):
        freed, self.users = stream.freed[size], set()
        if idle := [entry for entry in freed if all(event.query() for event in entry[1])]:
            freed.remove(idle[-1])
            self.address = idle[-1][0]
        else:
            call(stream.gpu, "cuMemAlloc_v2", byref(address := c_uint64()), max(1, size))
            self.address = address.value
        _at_its_end(self, _free, freed, self.address, self.users)


def _free(freed, address, users):
    freed.append((address, [stream.record_event() for stream in users]))


class _Managed(ctypes.Structure):
    """DLManagedTensor of dlpack.h, with its inner structures spelled out."""

    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
        *(("manager_ctx", c_void_p), ("deleter", ctypes.CFUNCTYPE(None, c_void_p))),
    )


_open = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(c_int32, ctypes.py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
_USED = b"used_dltensor"


class _Lease:
    """Memory from a capsule. It is given back when the last array goes, whatever work is queued."""

    def __init__(self, managed):
        self.address, self.users = managed.data, set()
        _at_its_end(self, managed.deleter, ctypes.addressof(managed))


class _Pointer:
    """Lets NumPy index and export memory that it must not read."""

    def __init__(self, block, stored, shape):
        self.block = block
        data = block.address, False
        self.__array_interface__ = {"version": 3, "data": data, "typestr": stored.str, "shape": tuple(shape)}


class DeviceArray:
    """A subclass gives `stream`, the one on which its framework now queues work."""

    def __init__(self, dtype, shape, block=None, gpu=0):
        self.dtype, self.gpu = dtype, gpu
        stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        self.block = block or Block(self.stream, math.prod(shape) * stored.itemsize)
        self._layout = np.asarray(_Pointer(self.block, stored, shape))

    shape = property(lambda self: self._layout.shape)
    ndim = property(lambda self: self._layout.ndim)
    nbytes = property(lambda self: self._layout.nbytes)
    address = property(lambda self: self._layout.ctypes.data)

    def __repr__(self):
        return f"{type(self).__name__}({self.dtype}, {self.shape})"

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on a GPU is not converted to NumPy implicitly")

    @classmethod
    def upload(cls, values, dtype=None, gpu=0):
        """Waits for the stream, as a copy from pageable memory may."""
        made, values = cls(dtype or values.dtype.name, values.shape, gpu=gpu), values.copy()
        made.stream.synchronize()
        if values.size:
            call(gpu, "cuMemcpyHtoD_v2", made.address, values.ctypes.data, values.nbytes)
        moved.up += values.nbytes
        return made

    @classmethod
    def consume(cls, capsule):
        managed = _Managed.from_address(_open(capsule, b"dltensor"))
        assert (managed.device_type, managed.device_id, managed.lanes, managed.byte_offset) == (2, 0, 1, 0)
        shape = managed.shape[: managed.ndim]
        assert not managed.strides or tuple(managed.strides[: managed.ndim]) == np.empty(shape, "B").strides
        kind = _KINDS[managed.code]
        made = cls(
            kind if (kind, managed.bits) == ("bool", 8) else f"{kind}{managed.bits}", shape, _Lease(managed)
        )
        _rename(capsule, _USED)
        return made

    def viewed(self, index):
        """Returns a view of the same memory. `index` maps a NumPy array to a view of it."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _layout=index(self._layout))
        return view

    def __len__(self):
        return len(self._layout)

    def reshape(self, *shape):
        return self.viewed(lambda layout: layout.reshape(shape))

    def is_view_of_a_slot(self):
        return isinstance(self.block, _Lease)

    def queue_copy(self, source):
        """Queues a copy into this array, which is compact."""
        assert (source.dtype, source.shape) == (self.dtype, self.shape)
        pieces = [source._layout]
        while not pieces[0].flags.c_contiguous:
            pieces = [piece[i, ...] for piece in pieces for i in range(len(piece))]
        for at, piece in enumerate(pieces if self.nbytes else ()):
            to = self.address + at * piece.nbytes
            call(self.gpu, "cuMemcpyDtoDAsync_v2", to, piece.ctypes.data, piece.nbytes, self.stream.handle)
        return self

    def queue_clone(self):
        return type(self)(self.dtype, self.shape, gpu=self.gpu).queue_copy(self)

    def peek(self):
        """Waits for the stream, and returns the values without counting them, as a kernel would see them."""
        compact = self if self._layout.flags.c_contiguous else self.queue_clone()
        values = np.empty(self.shape, self._layout.dtype)
        self.stream.synchronize()
        if values.size:
            call(self.gpu, "cuMemcpyDtoH_v2", values.ctypes.data, compact.address, self.nbytes)
        return values

    def download(self):
        moved.down += self.nbytes
        return self.peek()

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, *, stream):
        """Makes the consumer's stream wait for the current one."""
        self.stream.record_event().hold_up(stream)
        return self.capsule(self._layout)

    def capsule(self, layout):
        capsule = layout.__dlpack__()
        managed = _Managed.from_address(_open(capsule, b"dltensor"))
        managed.device_type, managed.device_id = self.__dlpack_device__()
        if self.dtype == "bfloat16":
            managed.code = 4
        return capsule
