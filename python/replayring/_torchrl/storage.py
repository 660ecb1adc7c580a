"""TorchRL's storage, with its rows in a table."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torchrl.data import LazyTensorStorage, TensorStorage

from .._adapters.home import Url
from .._data.arrays import Array
from .._data.keys import key_of
from .._errors import Error, InvalidError
from . import saved
from .fields import AXES, is_mark, lanes_in, lanes_mark
from .indexes import as_slots, spread
from .rows import Rows
from .slots import Extent
from .tensordicts import key_path, to_columns, to_tensordict, to_tensors
from .view import lazy_view

ADDED_BY_SAMPLES = "index", "_id"

_UNKNOWN_CHANGE = 2  # samplers take a step of one in the revision for a change that they were told of

_is_strict = ContextVar("_is_strict", default=False)


class OverwrittenError(Exception):
    """Another process overwrote a row between a sampler's choice and the read."""


class TableStorage(LazyTensorStorage):  # type: ignore[misc]
    """An index is a slot, as in TorchRL. With ndim > 1, each environment's step is one row of the table."""

    initialized = True  # tells collectors that the storage needs no first rows before it is shared
    _compilable = False

    def __init__(self, rows: Rows, ndim: int, device: torch.device | None) -> None:
        """With no `device`, samples go where the first rows were."""
        self.rows, self.ndim, self.device = rows, ndim, device
        self.checkpointer = None
        self.unstored: tuple[str, ...] = ADDED_BY_SAMPLES
        self.is_shared = rows.home.is_named
        self.has_index = False  # whether rows come back with their "index"
        self._buffers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._like: tuple[Any, Any] | None = None  # a revision of the table, and its entries for no rows
        self._changes = 0
        self._announced = 0  # the buffers' samplers have been told of the ids below this
        self._overwritten: int | None = None  # the last slot that a writer other than ours reused

    def __repr__(self) -> str:
        return f"TableStorage(table={self.rows.home.name!r}, max_size={self.max_size}, ndim={self.ndim})"

    def __len__(self) -> int:
        return self.rows.extent().size

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read(slice(None)).unbind(0) if len(self) else ())

    # What TorchRL's samplers and writers ask of a storage.

    @property
    def max_size(self) -> int:
        return self.rows.last.capacity * len(self.rows.last.ends)

    @property
    def lanes(self) -> tuple[int, ...]:
        """The axes after that of time."""
        table = self.rows.find_table() if self.ndim > 1 else None
        return lanes_in(table.fields) if table else ()

    @property
    def _total_shape(self) -> torch.Size | None:
        lanes = self.lanes
        is_known = len(lanes) == self.ndim - 1
        return torch.Size([self.max_size // math.prod(lanes), *lanes]) if is_known else None

    @property
    def _len(self) -> int:
        return len(self)

    @_len.setter
    def _len(self, length: int) -> None:
        if length != len(self):
            raise InvalidError(f"the length of a table cannot be set to {length}: add rows, or empty it")

    @property
    def _storage(self) -> Any:
        return self.get(slice(None)) if self.rows.find_table() else None

    @property
    def _attached_entities(self) -> list[Any]:
        return list(self._buffers)

    def attach(self, buffer: Any) -> None:
        self._buffers.add(buffer)  # weakly, so that dropping a buffer stops its private server at once

    @property
    def _mutation_revision(self) -> int:
        """Rises with each change. Samplers keep what they know of the rows while it stays the same."""
        if not self.rows.is_pinned():
            self._notice(self.rows.refresh())
        return self._changes

    def _notice(self, extent: Extent) -> None:
        self.announce(int(extent.ends[0]))
        if self.is_shared:  # nothing shows that another process has rewritten a row
            self._changes += _UNKNOWN_CHANGE

    def _bump_mutation_revision(self) -> None:
        self._changes += 1

    @property
    def _last_cursor_index(self) -> int | None:
        extent = self.rows.extent()
        if self._overwritten is not None or not extent.size:
            return self._overwritten
        return (extent.cursor - 1) % extent.size // math.prod(self.lanes)

    _last_cursor = _last_cursor_index

    def _content_devices(self) -> set[torch.device]:
        return {self.device or torch.device("cpu")}

    def _share_memory_(self) -> None:
        pass

    def _fork_safe(self) -> bool:
        return True

    def flatten(self) -> Any:
        return self if self.ndim == 1 else TensorStorage(self.read(slice(None)).flatten(0, self.ndim - 1))

    def row_axes(self) -> int:
        """Returns the number of batch axes that each row has."""
        table = self.rows.find_table()
        return len(table.fields[AXES].shape) if table and AXES in table.fields else 0

    def index_of(self, slots: Array) -> torch.Tensor:
        """Returns slots as TorchRL's index, which with ndim > 1 has a last axis of coordinates."""
        if self.ndim > 1:
            slots = np.stack(np.unravel_index(slots, self._total_shape or ()), -1)
        return torch.from_numpy(slots)

    def announce(self, end: int) -> None:
        """Tells the buffers' samplers of the rows below this id that other processes have added."""
        extent, start, self._announced = self.rows.last, self._announced, max(end, self._announced)
        start = max(start, end - extent.capacity, int(extent.origins[0]))
        if start < end and extent.is_dense:
            self._changes += _UNKNOWN_CHANGE
            for buffer in self._attached_entities:
                if not getattr(buffer.sampler, "is_in_table", False):
                    index = self.index_of(extent.slots_of(np.arange(start, end)))
                    buffer.sampler.extend(index)
                    buffer.mark_update(index)

    @contextmanager
    def sampling(self, is_strict: bool) -> Iterator[None]:
        """Holds the length still. If strict, reading a row that is overwritten meanwhile raises."""
        with self.rows.pinned() as extent:
            self._notice(extent)
            token = _is_strict.set(is_strict)
            try:
                yield
            finally:
                _is_strict.reset(token)

    # Reading.

    def get(self, index: Any) -> Any:
        """Returns a copy of some rows, or of all that a key holds."""
        if self.rows.find_table() is None:
            raise RuntimeError("Cannot get elements out of a non-initialized storage.")
        if is_key(index):
            return self._read_entry(index)
        if isinstance(index, slice) and index == slice(None):
            steps, revision = len(self) // math.prod(self.lanes), self.rows.table._spec.revision
            if self._like is None or self._like[0] != revision:
                none = np.zeros(0, np.int64)
                self._like = revision, self.to_tensordict(self.rows.read(none)[0], none)
            if type(like := self._like[1]) is TensorDict:
                return lazy_view(like, (steps, *self.lanes), self._read_entry)
        return self.read(index)

    def read(self, index: Any, keys: Sequence[Any] | None = None) -> Any:
        with self.rows.pinned() as extent:
            slots, rest = as_slots(index, self.rows, self.lanes)
            columns, ids = self.rows.read(slots.ravel(), self._fields_of(keys))
        if keys is None and _is_strict.get() and (ids >= extent.ends[0]).any():
            raise OverwrittenError
        data = self.to_tensordict(columns, slots)
        return data if rest is None else data[rest]

    def _read_entry(self, key: Any) -> Any:
        return self.read(slice(None), [key]).get(key, None) if key else None

    def _fields_of(self, keys: Sequence[Any] | None) -> list[str] | None:
        fields = self.rows.table.fields
        if keys is None or any("member--n" in name for name in fields):
            return None
        paths = [key_path(key) for key in keys]
        stored = {name: tuple(map(key_of, name.split("."))) for name in fields}
        return [name for name in fields if is_mark(name) or any(stored[name][: len(p)] == p for p in paths)]

    def to_tensordict(self, columns: Mapping[str, Any], slots: Array) -> Any:
        """Returns rows in the shape of their slots."""
        data = to_tensordict(to_tensors(columns, self.rows.table.fields), slots.size, self.device)
        if self.has_index:
            data.set("index", spread(torch.from_numpy(slots.ravel() // math.prod(self.lanes)), data))
        if slots.ndim == 1:
            return data
        return data[torch.arange(slots.size, device="cpu").reshape(slots.shape)] if slots.ndim else data[0]

    # Writing.

    def to_columns(self, data: Any, axes: int, lanes: Sequence[int]) -> dict[str, Any]:
        """Returns a row for each item of the first `axes` axes."""
        if not isinstance(data, TensorDictBase):
            raise InvalidError(f"got a {type(data).__name__}, want a TensorDict")
        if data.ndim < axes:
            raise InvalidError(
                f"the TensorDict has {data.ndim} batch axes, want at least {axes}: call add for one row"
            )
        self.device = self.device or data.device
        data = data.exclude(*self.unstored)
        rows = data.flatten(0, axes - 1) if axes > 1 else data if axes else data.unsqueeze(0)
        return to_columns(rows) | lanes_mark(lanes, len(rows))

    def append(self, data: Any, priorities: Any = None) -> tuple[Array, Array]:
        """Adds steps at the cursor, and returns their rows' slots and ids."""
        columns = self.to_columns(data, self.ndim, getattr(data, "shape", ())[1 : self.ndim])
        if not data.shape[: self.ndim].numel():
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        slots, ids = self._append(columns, priorities)
        self._changes += 1
        return slots, ids

    def _append(self, columns: Mapping[str, Any], priorities: Any = None) -> tuple[Array, Array]:
        slots, ids = self.rows.append(columns, priorities)
        self.announce(int(ids[0]))
        self._announced, self._overwritten = int(ids[-1]) + 1, None
        return slots, ids

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Rewrites rows. Slots that follow the last row are appended."""
        data = lazy_stack(data) if isinstance(data, list) else data
        data = TensorDict(data, []) if isinstance(data, dict) else data
        if not isinstance(data, TensorDictBase):
            raise InvalidError(f"got a {type(data).__name__}, want a TensorDict")
        first_axis = 0 if np.isscalar(cursor) or getattr(cursor, "ndim", 1) == 0 else 1
        lanes = self.lanes or tuple(data.shape[first_axis : first_axis + self.ndim - 1])
        with self.rows.pinned() as extent:
            slots, rest = as_slots(cursor, self.rows, lanes, to_write=data.shape[0] if data.ndim else 0)
        if rest is not None:
            return self.edit(cursor, None, lambda rows, place: rows.__setitem__(place, data))
        if data.shape[: slots.ndim] != slots.shape:
            data = data.expand(*slots.shape, *data.shape)
        columns, slots = self.to_columns(data, slots.ndim, lanes), slots.ravel()
        ids = extent.ids_of(slots)
        # Of the rows for one new slot, the last wins.
        new, last = np.unique(slots[::-1], return_index=True)
        is_new = extent.ids_of(new) < 0
        new, places = new[is_new], len(slots) - 1 - last[is_new]
        room = np.arange(extent.size, min(extent.size + len(new), extent.capacity))
        if len(new) and not (extent.is_dense and np.array_equal(new, room)):
            raise IndexError(f"index {new[-1]} has no row, and does not follow the buffer's {extent.size}")
        if len(new):
            self._append({name: x[places] for name, x in columns.items()})
        if (old := np.flatnonzero(ids >= 0)).size:
            self.rows.update(ids[old], {name: x[old] for name, x in columns.items()} if len(new) else columns)
        if set_cursor and len(slots):
            self._overwritten = int(slots[-1]) // math.prod(lanes)
        self._changes += 1
        return None

    def edit(self, index: Any, keys: Sequence[Any] | None, change: Callable[[Any, Any], object]) -> None:
        """Writes back some keys of the rows that an index covers, after `change(rows, index among them)`."""
        with self.rows.pinned():
            slots, rest = as_slots(index, self.rows, self.lanes)
            covered, inverse = np.unique(slots, return_inverse=True) if rest and slots.ndim else (slots, None)
            columns, ids = self.rows.read(covered.ravel(), self._fields_of(keys))
        rows = self.to_tensordict(columns, covered)
        if inverse is not None and rest:  # a row that is named twice must be changed in one copy
            if slots.ndim == 1 and not isinstance(rest[0], slice):
                rest = torch.from_numpy(inverse)[rest[0]], *rest[1:]
            else:
                rows = rows[torch.from_numpy(inverse.reshape(slots.shape))]
                ids, covered = ids[inverse.ravel()], slots
        change(rows, () if rest is None else rest)
        self.rows.update(ids, self.to_columns(rows, covered.ndim, self.lanes))
        self._changes += 1

    def _conditional_patch_leaf(self, key: Any) -> Any:
        if self.rows.find_table() is None:
            raise RuntimeError("Conditional updates require an initialized storage. Add some rows first.")
        if (leaf := self._read_entry(key)) is None:
            raise KeyError(f"Key {key} does not exist in the storage.")
        return leaf

    def _apply_conditional_patch(self, index: torch.Tensor, patch: Mapping[Any, torch.Tensor]) -> None:
        cursor = index.unbind(-1) if index.ndim > 1 else index
        self.set(cursor, TensorDict(dict(patch), [len(index)]), set_cursor=False)

    def _empty(self) -> None:
        self.replace({})

    def replace(self, columns: Mapping[str, Any], oldest: int = 0) -> None:
        if columns and (axes := 1 + len(lanes_in(columns))) != self.ndim:
            raise InvalidError(f"the rows come from a storage with ndim={axes}, want {self.ndim}")
        self.rows.replace(columns, oldest)
        self._announced, self._overwritten = int(self.rows.last.ends[0]), None
        self._changes += 1

    def columns(self) -> dict[str, torch.Tensor]:
        """Returns a copy of every row, with its `_priority` if the table has priorities."""
        if self.rows.home.is_closed and not self.rows.home.is_named:
            raise Error("the buffer is closed, and its rows are gone")
        with self.rows.pinned() as extent:
            if not extent.size:
                return {}
            columns, _ = self.rows.read(self.rows.held(extent))
        extra = {"_priority": torch.from_numpy(columns["_priority"])} if "_priority" in columns else {}
        return to_tensors(columns, self.rows.table.fields) | extra

    # Saving and copying.

    def state_dict(self) -> dict[str, Any]:
        return saved.storage_state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        saved.load_storage_state(self, state_dict)

    def dumps(self, path: str | Path) -> None:
        saved.dump_storage(self, Path(path))

    def loads(self, path: str | Path) -> None:
        saved.load_storage(self, Path(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_buffers": None, "_rng": None, "_like": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _buffers=weakref.WeakSet())
        if isinstance(self.rows, dict):
            saved.restore_rows(self, self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # for a new process, maybe inside another pickler's wrapper
            return self._reduce_shared()
        if (home := self.rows.home).is_named:
            raise TypeError(
                f"a buffer on the named table {home.name!r} cannot be pickled: to save its rows, use "
                "state_dict; to share them, use multiprocessing, or make a buffer with the same url and table"
            )
        return object.__new__, (type(self),), self._snapshot(None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableStorage":
        twin = object.__new__(type(self))
        twin.__setstate__(self._snapshot(self.rows.home.url))
        return twin

    def _reduce_shared(self) -> tuple[Any, ...]:
        """Pickles the storage for another process, which will use the same table."""
        self.is_shared = True
        self.rows.expose()
        return object.__new__, (type(self),), self.__getstate__()

    def _snapshot(self, url: Url) -> dict[str, Any]:
        """Returns the state of a copy that keeps its rows in a temporary table at `url`, or privately."""
        state = {**self.__getstate__(), "rows": saved.rows_state(self, url), "is_shared": False}
        if (generations := state.get("_slot_generations")) is not None:
            state["_slot_generations"] = generations.clone()
        return state


ForkingPickler.register(TableStorage, TableStorage._reduce_shared)


def is_key(index: Any) -> bool:
    return isinstance(index, str) or (isinstance(index, tuple) and bool(index) and is_key(index[0]))
