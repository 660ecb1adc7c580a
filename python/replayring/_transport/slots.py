"""Slots of memory shared with the server. None is used again while the caller holds a view of it."""

import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from .._data.arrays import Array, Columns
from .._data.axes import has_lengths
from .._data.layout import Layout
from .._data.safetensors import Unjoined
from . import libc
from .call import Body

ALIGNMENT = 64  # of each tensor in a slot
HEADER_ROOM = 256  # for the header of a body that travels in its reply's slot
_MOST_LENDERS = 8192  # beyond this, copy: each held batch keeps a mapping, of which Linux allows 65,530
_mappings: WeakSet[mmap.mmap] = WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def slot_size(example: Columns) -> int:
    """Returns the room for a reply like this. An update's 12 bytes a row fit too: a sample has 16 or more."""
    size = HEADER_ROOM + sum(array.nbytes + ALIGNMENT for array in example.values())
    return with_headroom(size) if has_lengths(example) else size


def with_headroom(size: int) -> int:
    """Returns the room for something of this size, if the next may be larger."""
    return size + size // 4


class Slot(Protocol):
    """Memory in which the server puts one reply at a time."""

    number: int
    size: int
    may_lend: bool
    flags: int  # of a call whose results come here

    def load(self, body: Body, size: int) -> int:
        """Gets ready for a call. Returns the number of the slot in which it put the body, or 0."""

    def lend(self, layout: Layout) -> Columns:
        """Returns the reply as views of the slot."""

    def copy(self, layout: Layout, size: int) -> Columns:
        """Returns the reply in memory of its own."""

    def is_held(self) -> bool:
        """Reports whether anything that was lent, or made from it, may be alive."""

    def is_spent(self) -> bool:
        """Reports whether the slot was lent across a fork. It then counts as held for ever."""


class HostSlot:
    flags = 0

    def __init__(self, number: int, descriptor: int, size: int, _pattern: bytes) -> None:
        self.number, self.size = number, size
        self._memory = libc.map_file(descriptor, size)
        self.may_lend = len(_mappings) < _MOST_LENDERS
        _mappings.add(self._memory)
        # Every view keeps a reference to this array, so its reference count tells whether any is alive.
        self._owner: Array = np.ndarray(size, np.uint8, self._memory)
        self._layout: Layout | None = None
        self._views: list[Array] = []
        self._references = self._forks = 0

    def load(self, body: Sequence[Any], size: int) -> int:
        if not size or size > self.size:
            return 0
        self._memory.seek(0)
        for piece in body:
            if type(piece) is Unjoined:
                piece.copy_to(self._owner, self._memory.tell())
                self._memory.seek(len(piece), os.SEEK_CUR)
            else:
                self._memory.write(piece)
        return self.number

    def read_ids(self, shape: list[int]) -> Array:
        """Copies the ids at the start of the slot."""
        return np.ndarray(shape, "<i8", self._owner).copy()

    def lend(self, layout: Layout) -> Columns:
        if layout is not self._layout:
            self._views, self._layout = layout.views(self._owner), layout
        self._references, self._forks = sys.getrefcount(self._owner), _forks
        return layout.name(map(np.ndarray.view, self._views))

    def copy(self, layout: Layout, size: int) -> Columns:
        return layout.name(layout.views(self._owner[:size].copy()))

    def is_held(self) -> bool:
        # In this order: if no view is alive at the first test, a fork after the second inherits none.
        return sys.getrefcount(self._owner) != self._references or self._forks != _forks

    def is_spent(self) -> bool:
        return self._forks != _forks
