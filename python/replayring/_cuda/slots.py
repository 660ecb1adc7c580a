"""Slots in the memory of a table's GPU.

The server finishes its work on a slot before it replies. This side finishes its own before it names the
slot in a request. So the two processes share no events, and neither can leave the other's GPU work waiting.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from .._data import torch as _torch
from .._data.arrays import Columns
from .._errors import Error
from .._transport.session import IDS_TO_HOST, Link
from .._transport.slots import HostSlot, Layout
from . import dlpack
from .driver import Gpu, GpuMemory, open_gpu

HOST_IDS = "_id on the host"  # names a NumPy copy of the ids among a reply's tensors. No field can have it

_Made = TypeVar("_Made")


class GpuSlot:
    """A slot for batches, which are seen as torch tensors."""

    may_lend, flags = True, IDS_TO_HOST

    def __init__(self, number: int, gpu: Gpu, descriptor: int, size: int, mark: bytes) -> None:
        self.number, self.size, self._ordinal = number, size, gpu.ordinal
        self.companion: HostSlot | None = None  # for a call's priorities, and then for its results' ids
        self._memory = GpuMemory(gpu, descriptor, size)
        self._exporter = dlpack.Exporter(
            self._memory.address, (dlpack.CUDA, gpu.ordinal), self._memory.retire
        )
        _check_mark(mark, size, self._read)

    def _read(self, offset: int, size: int) -> bytes:
        """Reads in the way that batches will be read."""
        try:
            return bytes(self._tensors([{"dtype": "uint8", "shape": [size], "offset": offset}])[0].tolist())
        except RuntimeError as error:
            raise Error(f"torch cannot read the mapped memory: {error}") from error

    def _tensors(self, places: Sequence[dlpack.Place]) -> list[Any]:
        self._memory.stream = _torch.current_stream(self._ordinal)
        return _torch.from_capsules(self._exporter.export(places))

    def load(self, body: bytes) -> int:
        self._memory.wait()
        return self.companion.load(body) if self.companion else 0

    def lend(self, layout: Layout) -> Columns:
        return self._name(layout, self._tensors(layout.tensors))

    def copy(self, layout: Layout, size: int) -> Columns:
        clones = _torch.make_aside(self._ordinal, lambda: [x.clone() for x in self._tensors(layout.tensors)])
        return self._name(layout, clones)

    def _name(self, layout: Layout, tensors: Sequence[Any]) -> Columns:
        named = dict(zip(layout.names, tensors, strict=True))
        if layout.host_ids_shape and self.companion:
            named[HOST_IDS] = self.companion.read_ids(layout.host_ids_shape)
        return named

    def is_held(self) -> bool:
        if self._exporter.is_held():
            return True
        self._memory.fence()  # no more work on the batch can be queued, but some may not have run
        return False

    def is_spent(self) -> bool:
        return False  # a forked child cannot use CUDA


class InputSlot:
    """A slot for the rows of appends and updates. It needs no framework.

    `home` is its GPU, as this process numbers it and as the server names it.
    """

    def __init__(self, home: tuple[int, str], gpu: Gpu, descriptor: int, size: int, mark: bytes) -> None:
        memory = GpuMemory(gpu, descriptor, size)
        weakref.finalize(self, memory.retire).atexit = False
        self.home, self.address, self.size = home, memory.address, size
        _check_mark(mark, size, lambda offset, count: gpu.read(memory.address + offset, count).tobytes())


def _check_mark(mark: bytes, size: int, read: Callable[[int, int], bytes]) -> None:
    if not mark or any(read(offset, len(mark)) != mark for offset in (0, size - len(mark))):
        raise Error("the mapped memory does not hold the pattern that the server wrote")


def map_on_gpu(
    link: Link,
    number: int,
    size: int,
    ordinal: int,
    route: str,
    make: Callable[[Gpu, int, int, bytes], _Made],
) -> _Made:
    """Returns a checked slot on this process's GPU, or raises why the route's table cannot share one."""
    gpu = open_gpu(ordinal)
    return link.map_apart(number, size, f"{gpu.uuid} {route}", partial(make, gpu))
