"""Memory that is shared with the server, and the rule that none is used again while the caller holds it."""

import json
import mmap
import os
import sys
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from .._data import bfloat16
from .._data.arrays import Array, Columns
from .._fields import numpy_dtype

ALIGNMENT = 64  # of each tensor in a slot
_MOST_LENDERS = 256  # a mapping keeps a descriptor open, and a held batch keeps its mapping
_mappings: WeakSet[mmap.mmap] = WeakSet()
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class Layout:
    """Where each tensor of a reply lies."""

    def __init__(self, text: bytes) -> None:
        described = json.loads(text)
        self.epoch: str | None = described["epoch"] or None
        self.tensors: list[dict[str, Any]] = described["tensors"]
        self.names = [tensor["name"] for tensor in self.tensors]
        # The shape of the ids, if the server also wrote them to the slot's companion in host memory.
        self.host_ids_shape: list[int] | None = None
        if described.get("ids_on_host"):
            self.host_ids_shape = self.tensors[self.names.index("_id")]["shape"]
        self.bfloat16 = [tensor["name"] for tensor in self.tensors if tensor["dtype"] == "bfloat16"]
        self._places = [
            (
                tuple(t["shape"]),
                numpy_dtype("uint16" if t["dtype"] == "bfloat16" else t["dtype"]),
                t["offset"],
            )
            for t in self.tensors
        ]

    def views(self, memory: Array) -> list[Array]:
        return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in self._places]

    def name(self, views: Any) -> Columns:
        """Names a reply's arrays, and widens bfloat16 to float32."""
        tensors = dict(zip(self.names, views))  # noqa: B905 (the keyword doubles the cost)
        for name in self.bfloat16:
            tensors[name] = bfloat16.widen(tensors[name])
        return tensors


parse_layout = lru_cache(maxsize=256)(Layout)


class Slot(Protocol):
    """Memory in which the server puts one reply at a time."""

    number: int
    size: int
    may_lend: bool
    flags: int  # of a call whose results come here

    def load(self, body: bytes) -> int:
        """Gets ready for a call. Returns the number of the slot in which it put the body, or 0."""

    def lend(self, layout: Layout) -> Columns:
        """Returns the reply as views of the slot."""

    def copy(self, layout: Layout, size: int) -> Columns:
        """Returns the reply in memory of its own."""

    def is_held(self) -> bool:
        """Reports whether anything that was lent, or made from it, is alive."""

    def is_spent(self) -> bool:
        """Reports whether the slot was lent across a fork, so that a child may hold it unseen."""


class HostSlot:
    flags = 0

    def __init__(self, number: int, descriptor: int, size: int, _mark: bytes = b"") -> None:
        self.number, self.size = number, size
        # Pages are charged to the first process that touches them, and these may outlive the session.
        self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.may_lend = len(_mappings) < _MOST_LENDERS
        _mappings.add(self.memory)
        # Every view, however it was made, keeps a reference to this array.
        self._owner: Array = np.ndarray(size, np.uint8, self.memory)
        self._layout: Layout | None = None
        self._views: list[Array] = []
        self._references = self._forks = 0

    def load(self, body: bytes) -> int:
        if not body or len(body) > self.size:
            return 0
        self.memory[: len(body)] = body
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
        return sys.getrefcount(self._owner) != self._references

    def is_spent(self) -> bool:
        return self._forks != _forks
