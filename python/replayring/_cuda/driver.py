"""The few calls of the CUDA driver that map a server's GPU memory, copy arrays, and wait for streams."""

import atexit
import ctypes
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache, cached_property
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, logger

_DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which torch calls 0
_BY_DESCRIPTOR = 1  # CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = 1  # CU_MEM_LOCATION_TYPE_DEVICE
_READ_WRITE = 3  # CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_BLOCKING_SYNC = 1  # CU_EVENT_BLOCKING_SYNC, without which a wait for the event spins
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NOT_READY = 600  # CUDA_ERROR_NOT_READY
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_UUID_BYTES = 16
_LEAST_PINNED_BYTES = 4096
_EXIT_WAIT_SECONDS = 5.0

# These are the library's own symbols. cuda.h hides their _v2 suffixes behind macros.
_PARAMETERS: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetUuid_v2": [c_char_p, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "cuMemImportFromShareableHandle": [POINTER(c_uint64), c_void_p, c_int],
    "cuMemRelease": [c_uint64],
    "cuMemAddressReserve": [POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemAddressFree": [c_uint64, c_size_t],
    "cuMemMap": [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemUnmap": [c_uint64, c_size_t],
    "cuMemSetAccess": [c_uint64, c_size_t, POINTER(c_int), c_size_t],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventDestroy_v2": [c_void_p],
}


@cache
def _driver() -> dict[str, Any]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
        return {name: ctypes.CFUNCTYPE(c_int, *types)((name, library)) for name, types in _PARAMETERS.items()}
    except (OSError, AttributeError) as error:
        raise Error(f"the NVIDIA driver is missing or too old: {error}") from error


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        _driver()["cuGetErrorName"](status, byref(text := c_char_p()))
        raise Error(f"{name} gave {(text.value or b'an unknown CUDA error').decode()} ({status})")


class Gpu:
    """A GPU's primary context, which the frameworks use too. A `with` block makes it current on any thread.

    Its streams and pinned memory are reused and never freed, since freeing can wait for the whole GPU.
    """

    def __init__(self, ordinal: int) -> None:
        device, uuid, self._context = c_int(), ctypes.create_string_buffer(_UUID_BYTES), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), ordinal)
        _call("cuDeviceGetUuid_v2", uuid, device)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.ordinal, self.uuid = ordinal, uuid.raw.hex()
        # list.append and list.pop are atomic, so these need no lock.
        self._idle_streams: list[Stream] = []
        self._idle_pinned: dict[int, list[Pinned]] = {}  # by size

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def call(self, name: str, *arguments: Any) -> None:
        """Calls the driver in this GPU's context."""
        with self:
            _call(name, *arguments)

    @contextmanager
    def borrow_stream(self) -> Iterator["Stream"]:
        """Lends an idle stream, and waits for it at the end of the block."""
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = Stream(self)
        try:
            yield stream
        finally:
            stream.wait()
            self._idle_streams.append(stream)

    @cached_property
    def downloads(self) -> "Stream":
        """The stream for background copies to the host."""
        return Stream(self)

    def take_pinned(self, size: int) -> "Pinned":
        size = max(_LEAST_PINNED_BYTES, 1 << (size - 1).bit_length())
        try:
            return self._idle_pinned.setdefault(size, []).pop()
        except IndexError:
            return Pinned(self, size)

    def give_pinned(self, pinned: "Pinned") -> None:
        """Keeps the memory for reuse. It makes no driver call, so a finalizer on any thread may use it."""
        self._idle_pinned[len(pinned.memory)].append(pinned)

    def read(self, address: int, size: int) -> NDArray[np.uint8]:
        """Copies bytes to the host. No queued work may be writing them."""
        memory = np.empty(size, np.uint8)
        self.call("cuMemcpyDtoH_v2", memory.ctypes.data, address, size)
        return memory


open_gpu = cache(Gpu)


class Event:
    """A point in a stream's work. A thread that waits for it sleeps."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._handle = gpu, c_void_p()
        gpu.call("cuEventCreate", byref(self._handle), _BLOCKING_SYNC | _NO_TIMING)

    def record(self, stream: int) -> None:
        self._gpu.call("cuEventRecord", self._handle, stream)

    def has_passed(self) -> bool:
        """Reports whether `wait` would return or raise at once."""
        with self._gpu:
            return bool(_driver()["cuEventQuery"](self._handle) != _NOT_READY)

    def wait(self) -> None:
        self._gpu.call("cuEventSynchronize", self._handle)

    def destroy(self) -> None:
        self._gpu.call("cuEventDestroy_v2", self._handle)


class Stream:
    """A stream of our own. It waits for no other unless it is told to, not even for the default one."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._end = gpu, Event(gpu)
        gpu.call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
        self.handle = handle.value or 0

    def copy(self, to: int, source: int, size: int) -> None:
        self.gpu.call("cuMemcpyDtoDAsync_v2", to, source, size, self.handle)

    def wait(self) -> None:
        self._end.record(self.handle)
        self._end.wait()


class Pinned:
    """Host memory that a GPU can fill in the background. The event `filled` passes when it has."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.filled = Event(gpu)
        gpu.call("cuMemHostAlloc", byref(pointer := c_void_p()), size, 0)
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer.value or 0))

    def start_download(self, source: int, size: int, stream: Stream) -> None:
        stream.gpu.call("cuMemcpyDtoHAsync_v2", self.memory.ctypes.data, source, size, stream.handle)
        self.filled.record(stream.handle)


class GpuMemory:
    """An allocation that another process exported. It lasts until `retire`, even if that process dies.

    `stream` is the torch stream that uses it, beside the default one. Holding it keeps its handle valid.
    """

    def __init__(self, gpu: Gpu, descriptor: int, size: int) -> None:
        self.gpu = gpu
        self.stream: Any = None
        self._retired = _start_unmapper()
        self._events: list[Event] = []
        self._recorded = 0
        handle, address = c_uint64(), c_uint64()
        with gpu, ExitStack() as undo:
            for _ in range(2):
                self._events.append(Event(gpu))
                undo.callback(self._events[-1].destroy)
            _call("cuMemAddressReserve", byref(address), size, 0, 0, 0)
            undo.callback(_call, "cuMemAddressFree", address, size)
            _call("cuMemImportFromShareableHandle", byref(handle), descriptor, _BY_DESCRIPTOR)
            try:
                _call("cuMemMap", address, size, 0, handle, 0)
                undo.callback(_call, "cuMemUnmap", address, size)
            finally:
                _call("cuMemRelease", handle)  # the mapping keeps the memory
            _call("cuMemSetAccess", address, size, (c_int * 3)(_ON_DEVICE, gpu.ordinal, _READ_WRITE), 1)
            self.address, self._undo = address.value, undo.pop_all()

    def fence(self) -> None:
        """Records events behind the work that is now queued on the streams that use the memory."""
        self._events[0].record(_DEFAULT_STREAM)
        if other := self.stream is not None and self.stream.cuda_stream:
            self._events[1].record(other)
        self._recorded = 2 if other else 1

    def wait(self) -> None:
        """Blocks until the work before the last fence is done. Later work does not delay it."""
        for event in self._events[: self._recorded]:
            event.wait()

    def retire(self) -> None:
        """Queues the memory to be unmapped. It makes no driver call, so a finalizer may use it."""
        self._retired.put(self)

    def _unmap(self) -> None:
        # Outside relaxed mode, a wait on this thread would break a CUDA graph that another is capturing.
        _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED)))
        self.fence()
        self.wait()  # unlike freeing, unmapping does not wait for queued work
        with self.gpu:
            self._undo.close()


@cache
def _start_unmapper() -> "SimpleQueue[GpuMemory | None]":
    retired: SimpleQueue[GpuMemory | None] = SimpleQueue()

    def work() -> None:
        while memory := retired.get():
            try:
                memory._unmap()
            except Error as error:
                logger.debug("GPU memory stays mapped: %s", error)

    def stop() -> None:
        """Keeps the thread out of the driver while that shuts down."""
        retired.put(None)
        thread.join(_EXIT_WAIT_SECONDS)

    thread = threading.Thread(None, work, "replayring-unmap", daemon=True)
    thread.start()
    atexit.register(stop)
    return retired
