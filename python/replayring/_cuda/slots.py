"""Slots in the memory of a table's GPU.

The server finishes its work on a slot before it replies. This side finishes its own before it names the
slot in a request. So the two processes share no events, and neither can leave the other's GPU work waiting.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from .._data.arrays import Columns
from .._data.layout import Layout, Place
from .._data.torch import make_aside
from .._errors import Error
from .._transport.call import Body
from .._transport.shared import COMPANION_OFFSET, IDS_TO_HOST, SharedSession
from .._transport.slots import HEADER_ROOM, HostSlot, with_headroom
from . import dlpack
from .driver import Gpu, GpuMemory, open_gpu
from .fallback import FallbackWarning

HOST_IDS = "_id on the host"  # names a NumPy copy of the ids among a reply's tensors. No field can have it
_UPDATE_BYTES = 12  # an id and a priority

_Made = TypeVar("_Made")
_Make = Callable[[Gpu, int, int, bytes], _Made]  # makes a slot from its GPU, descriptor, size and pattern


class GpuSlot:
    """A slot for batches, which are seen as torch tensors."""

    may_lend, flags = True, 0

    def __init__(self, number: int, gpu: Gpu, descriptor: int, size: int, pattern: bytes) -> None:
        self.number, self.size, self._ordinal = number, size, gpu.ordinal
        self.companion: HostSlot | None = None  # for a call's priorities, and then for its results' ids
        self._memory = GpuMemory(gpu, descriptor, size)
        device = dlpack.CUDA, gpu.ordinal
        self._exporter = dlpack.Exporter(self._memory.address, device, self._memory.retire)
        _check_pattern(pattern, size, self._read)

    def _read(self, offset: int, size: int) -> bytes:
        """Reads through torch, as batches will be read, so that the check covers that path too."""
        try:
            return bytes(self._tensors([{"dtype": "uint8", "shape": [size], "offset": offset}])[0].tolist())
        except RuntimeError as error:
            raise Error(f"torch cannot read the mapped memory: {error}") from error

    def _tensors(self, places: Sequence[Place]) -> list[Any]:
        import torch

        self._memory.stream = torch.cuda.current_stream(self._ordinal)
        return list(map(torch.from_dlpack, self._exporter.export(places)))  # type: ignore[attr-defined, unused-ignore]

    def load(self, body: Body, size: int) -> int:
        self._memory.wait()
        return self.companion.load(body, size) if self.companion else 0

    def lend(self, layout: Layout) -> Columns:
        return self._name(layout, self._tensors(layout.places))

    def copy(self, layout: Layout, size: int) -> Columns:
        clones = make_aside(self._ordinal, lambda: [x.clone() for x in self._tensors(layout.places)])
        return self._name(layout, clones)

    def _name(self, layout: Layout, tensors: Sequence[Any]) -> Columns:
        named = dict(zip(layout.names, tensors, strict=True))
        if layout.ids_on_host and self.companion:
            named[HOST_IDS] = self.companion.read_ids(layout.places[layout.names.index("_id")]["shape"])
        return named

    def is_held(self) -> bool:
        if self._exporter.is_held():
            return True
        self._memory.fence()  # no more work on the batch can be queued, but some may not have run
        return False

    def is_spent(self) -> bool:
        return False  # a forked child cannot use CUDA, so it cannot hold the slot


@dataclass
class WantedGpu:
    """The GPU on which the trainer wants its batches, by this process's numbering."""

    ordinal: int
    fallback: FallbackWarning
    has_priorities: bool
    least_size: int = 0  # of a slot, once a reply has been too large for one

    def map_slot(
        self, session: SharedSession, route: str, example: Columns, number: int, size: int
    ) -> GpuSlot:
        """Maps a slot for replies like the example. Priorities need a companion, for ids and updates."""
        session.on_misfit, size = self._note_misfit, max(size, self.least_size)
        slot = map_on_gpu(session, number, size, self.ordinal, route, partial(GpuSlot, number))
        if self.has_priorities:
            ids = example.get("_id", np.empty(0))
            room = max(HEADER_ROOM + _UPDATE_BYTES * len(ids), ids.nbytes)
            slot.companion, slot.flags = session.map_host_slot(number + COMPANION_OFFSET, room), IDS_TO_HOST
        return slot

    def _note_misfit(self, size: int) -> None:
        self.least_size = with_headroom(size)


class InputSlot:
    """A slot for the rows of appends and updates. It needs no framework.

    `home` is its GPU, as this process numbers it and as the server names it.
    """

    def __init__(self, home: tuple[int, str], gpu: Gpu, descriptor: int, size: int, pattern: bytes) -> None:
        memory = GpuMemory(gpu, descriptor, size)
        weakref.finalize(self, memory.retire).atexit = False
        self.home, self.address, self.size = home, memory.address, size
        _check_pattern(pattern, size, lambda offset, count: gpu.read(self.address + offset, count).tobytes())


def _check_pattern(pattern: bytes, size: int, read: Callable[[int, int], bytes]) -> None:
    """The server writes a pattern at both ends of a new slot, to prove that both sides map one memory."""
    if not pattern or any(read(offset, len(pattern)) != pattern for offset in (0, size - len(pattern))):
        raise Error("the mapped memory does not hold the pattern that the server wrote")


def map_on_gpu(
    session: SharedSession, number: int, size: int, ordinal: int, route: str, make: _Make[_Made]
) -> _Made:
    """Returns a checked slot on this process's GPU, or raises why the route's table cannot share one."""
    gpu = open_gpu(ordinal)
    return session.map_slot(number, size, partial(make, gpu), f"{gpu.uuid} {route}")
