"""TorchRL's two buffers of TensorDicts, with their rows in a table."""

import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl import data as theirs
from torchrl.data import ListStorage, PrioritizedSampler, RandomSampler, SliceSampler
from torchrl.data.replay_buffers.utils import pin_memory_output

from ._adapters.home import Url, check_url
from ._data.arrays import Array, as_array
from ._data.keys import field_name
from ._errors import ConflictError, InvalidError, NotReadyError
from ._table import Table
from ._torchrl.draws import Draws, EmptyError
from ._torchrl.indexes import GivenIndexes, flat_slots, spread
from ._torchrl.parts import Address, adopt, adopt_writer
from ._torchrl.sampler import REDUCTIONS, TableSampler, draw_seed
from ._torchrl.saved import load_pages
from ._torchrl.storage import ADDED_BY_SAMPLES, OverwrittenError, TableStorage, is_key
from ._torchrl.tensordicts import key_path
from ._torchrl.writer import TableWriter
from ._transport.retry import deadline_after

__all__ = ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]

_Buffer: Any = theirs.TensorDictReplayBuffer  # bound now, since a program may put ours in its place
_POLL_SECONDS = 0.05
_MOST_REDRAWS = 100

_patience = ContextVar("_patience", default=0.0)  # the seconds that the current draw may wait on the server


class _TimedOutError(NotReadyError, TimeoutError):
    """TorchRL raises TimeoutError for this."""


class TensorDictReplayBuffer(_Buffer):  # type: ignore[misc]
    """Takes TorchRL's arguments, and `storage` may also be a capacity.

    With no `url` it starts a private server. With no `table` it creates a temporary one. The token comes
    from REPLAYRING_TOKEN. A copy that `multiprocessing`, a fork or `copy.copy` makes uses the same table.
    One that `copy.deepcopy`, `pickle` or `torch.save` makes has rows of its own.
    """

    _storage: TableStorage
    _init_storage: Any
    _init_sampler: Any
    _init_writer: Any
    _init_collate_fn: Any
    _batch_size: int | None
    _prefetch: bool

    def __init__(
        self,
        *,
        url: Url = None,
        table: str | None = None,
        ca_file: str | None = None,
        priority_key: Any = "td_error",
        shared: bool = False,
        **keywords: Any,
    ) -> None:
        check_url(url)
        self._address, self.priority_key = Address(url, table, ca_file), priority_key
        self._draws, self._given = Draws(keywords.get("prefetch") or 0), GivenIndexes()
        self._wants_sharing = shared  # TorchRL would refuse that with `prefetch`
        _Buffer.__init__(self, priority_key=priority_key, **keywords)

    def _init(self) -> None:
        if self._initialized:
            return
        storage = self._init_storage() if callable(self._init_storage) else self._init_storage
        sampler = self._maybe_make_sampler(self._init_sampler)
        writer = self._maybe_make_writer(self._init_writer)
        is_consuming = self._consume_after_n_samples or isinstance(sampler, theirs.ConsumingSampler)
        if self._init_collate_fn and (storage is None or isinstance(storage, ListStorage)):
            self._init_collate_fn = _OnLists(self._init_collate_fn)
        has_index = type(writer) is not theirs.RoundRobinWriter
        self._init_writer = writer if is_consuming else adopt_writer(writer)
        self._init_storage, self._init_sampler = self._adopt(storage, sampler, has_index)
        super()._init()
        self._choose_prefetch()
        if self._wants_sharing:
            self.share()

    def _adopt(self, storage: Any, sampler: Any, has_index: bool) -> tuple[TableStorage, Any]:
        storage, sampler = adopt(storage, sampler, self._address)
        if len(storage.rows.last.ends) > 1 and type(sampler) not in (RandomSampler, TableSampler):
            raise InvalidError(
                f"a {type(sampler).__name__} needs its rows on one server, and url lists several"
            )
        storage.has_index = has_index
        if isinstance(sampler, PrioritizedSampler):
            storage.unstored = *ADDED_BY_SAMPLES, "priority_weight"
            storage.rows.optional = field_name(*key_path(self.priority_key), split=False)
        return storage, sampler

    def _initialize_prioritized_sampler(self) -> None:
        if not isinstance(self._sampler, TableSampler):  # a table that has rows has their priorities too
            super()._initialize_prioritized_sampler()

    def _choose_prefetch(self) -> None:
        """The server prefetches its own draws. TorchRL's threads prefetch any others."""
        self._draws.stop()
        self._prefetch = bool(self._prefetch_cap) and not self._is_drawn_by_server()

    def _is_drawn_by_server(self) -> bool:
        is_uniform = type(self._sampler) is RandomSampler and not self._storage.rows.sampler
        is_plain = self._sample_unit is None and not self._writer.tracks_generations
        return is_plain and (is_uniform or isinstance(self._sampler, TableSampler))

    def set_storage(self, storage: Any, collate_fn: Any = None) -> Any:
        self._address = self._address._replace(table=None)
        storage, self._sampler = self._adopt(storage, self.sampler, self._storage.has_index)
        storage.attach(self)
        self._writer.register_storage(storage)
        previous = super().set_storage(storage, collate_fn)
        self.set_rng(self._rng)
        self._choose_prefetch()
        return previous

    def set_sampler(self, sampler: Any) -> Any:
        previous = super().set_sampler(sampler)
        self._choose_prefetch()
        return previous

    def set_writer(self, writer: Any) -> Any:
        previous = super().set_writer(adopt_writer(writer))
        self._choose_prefetch()
        return previous

    def share(self, shared: bool = True) -> Any:
        """The table is always shared. Only transforms and other writers need memory or a lock for that."""
        if not (self._initialized and isinstance(self._writer, TableWriter)):
            return super().share(shared)
        self.shared = shared
        if shared:
            self._share_replay_buffer_transform()
        return self

    @property
    def table(self) -> Table:
        """The table. Until something is added there is none, and this raises NotFoundError."""
        storage: TableStorage = self.storage
        return storage.rows.table

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        self._draws.stop()
        self._batch_size = batch_size

    def ids(self, index: Any) -> Array:
        """Returns the table's ids of the rows at an index, or -1 where there is none."""
        return self._ids(index, flat_slots(index, self.storage.lanes))

    def _ids(self, index: Any, slots: Array) -> Array:
        ids = self._given.ids_of(index, slots)
        return self._storage.rows.extent().ids_of(slots) if ids is None else ids

    def close(self) -> None:
        """Ends a private server or a temporary table. Dropping the buffer and its storage does too."""
        self._draws.stop()
        if self._initialized:
            with self._futures_lock:
                self._clear_prefetch_queue_locked()
            self._storage.rows.home.close()

    def shutdown(self, timeout: float | None = None) -> None:
        self._draws.stop()
        super().shutdown(timeout)

    # Writing.

    def add(self, data: Any) -> Any:
        """Adds one row, and returns its index."""
        if not isinstance(self.writer, TableWriter):
            return super().add(data)
        if (data := self._inverse(data)) is None:
            return torch.zeros((0, self._storage.ndim), dtype=torch.int64)
        index = self._append(data.unsqueeze(0), with_priorities=True)
        index = index[0] if self._storage.ndim == 1 else index
        self._label(data, index)
        return index

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Adds rows together with their priorities, and returns their index."""
        if not isinstance(self.writer, TableWriter):
            return super().extend(tensordicts, update_priority=update_priority)
        if (data := self._inverse(tensordicts)) is None:
            return torch.zeros((0, self._storage.ndim), dtype=torch.int64)
        steps = self._transpose(data) if 0 < self.dim_extend < data.ndim else data
        index = self._append(steps, with_priorities=update_priority is not False)
        if self._storage.ndim > 1 and len(index):
            placed = index.unflatten(0, steps.shape[: self._storage.ndim])
            self._label(data, placed.transpose(0, self.dim_extend))
        elif self.dim_extend == 0:
            self._label(data, index)
        return index

    def _inverse(self, data: Any) -> Any:
        """Applies the inverse transform, which may return None to hold the rows back."""
        if not isinstance(data, TensorDictBase):
            raise InvalidError(f"got a {type(data).__name__}, but the buffer only accepts TensorDictBase")
        return self._transform.inv(data) if len(self._transform) else data

    def _append(self, steps: Any, with_priorities: bool) -> Any:
        sampler, is_in_table = self._sampler, isinstance(self._sampler, TableSampler)
        priorities = self._priorities(steps, self._storage.ndim) if with_priorities else None
        with self._replay_lock:
            index, slots, ids = self._writer.append(steps, priorities if is_in_table else None)
            sampler.extend(index)
            if priorities is not None and is_in_table:
                sampler.note(priorities)
            elif priorities is not None:
                sampler.update_priority(index, priorities, storage=self._storage)
        self._given.note(index, slots, ids, is_drawn=False)
        self._notify_replay_state_change()
        return index

    def _label(self, data: Any, index: Any) -> None:
        """Gives added rows their "index", as TorchRL does, in place of any that they had from a sample."""
        if not data.is_locked:
            if self._storage.ndim > 1 and index.ndim == 2 and data.ndim:
                index = index.unflatten(0, data.shape[: self._storage.ndim - 1])
            data.set("index", spread(index, data) if self._storage.ndim == 1 else index)
            data.pop("_id", None)

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_key(index):
            self._edit(..., [index], lambda rows, _: self._transposed(rows).set(index, value, inplace=True))
        elif isinstance(index, tuple) and len(index) > 1 and self.dim_extend:
            self._edit(..., None, lambda rows, _: self._transposed(rows).__setitem__(index, value))
        elif isinstance(index, tuple) and len(index) > 1:
            with self._replay_lock:
                self.storage[index] = value
        else:
            super().__setitem__(index, value)
        self._draws.stop()

    def set_at_(self, key: Any, value: Any, index: Any) -> Any:
        return self._edit(index, [key], lambda rows, place: rows.set_at_(key, value, place or ...))

    def set_(self, key: Any, value: Any) -> Any:
        return self._edit(..., [key], lambda rows, _: rows.set_(key, value))

    def update_(self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None) -> Any:
        return self._edit(
            ...,
            list(keys_to_update or input_dict_or_td.keys()),
            lambda rows, _: rows.update_(input_dict_or_td, keys_to_update=keys_to_update),
        )

    def _edit(self, index: Any, keys: Any, change: Callable[[Any, Any], object]) -> Any:
        with self._replay_lock:
            self.storage.edit(index, keys, change)
        self._draws.stop()
        return self

    def empty(self, empty_write_count: bool = True) -> None:
        """Removes every row, also those that others added."""
        self._stop_prefetching()
        super().empty(empty_write_count)

    # Priorities.

    def update_priority(self, index: Any, priority: Any) -> None:
        """Skips the rows that have been overwritten since the buffer gave out this index."""
        if isinstance(self.sampler, PrioritizedSampler):
            priority = torch.as_tensor(priority)
            if self.dim_extend > 0 and priority.ndim > 1:
                priority = self._transpose(priority)
            slots = flat_slots(index, self._storage.lanes)
            self._set_priorities(slots, self._ids(index, slots), priority.reshape(-1))
        elif type(self._sampler) is not RandomSampler:
            super().update_priority(index, priority)

    def update_tensordict_priority(self, data: Any) -> None:
        """Sets a sample's priorities from its `priority_key`, and skips rows that have been overwritten."""
        if not isinstance(self.sampler, PrioritizedSampler):
            return
        if self._sample_unit is not None:
            super().update_tensordict_priority(data)
            return
        rows = data if data.ndim else data.unsqueeze(0)
        index, ids = rows.get("index"), rows.get("_id", None)
        # Slices that are reshaped have an index for each step, and a row with more axes repeats its own.
        axes = rows.ndim - self._storage.row_axes()
        if (priorities := self._priorities(rows, max(axes, 1))) is None:
            raise InvalidError(f"the TensorDict has no {self.priority_key!r} to take priorities from")
        if self._storage.ndim > 1:
            slots = flat_slots(
                index.reshape(len(priorities), -1)[:, : self._storage.ndim], self._storage.lanes
            )
        else:
            slots = flat_slots(index.reshape(len(priorities), -1)[:, 0], ())
        if ids is not None:
            ids = np.array(as_array("_id", ids.reshape(len(priorities), -1)[:, 0]))
        if ids is None or not self._storage.rows.last.agrees(slots, ids):
            ids = self._ids(index, slots)
        self._set_priorities(slots, ids, priorities)

    def _priorities(self, data: Any, axes: int) -> torch.Tensor | None:
        """Returns one number for each item of the first axes."""
        if not isinstance(self._sampler, PrioritizedSampler) or data.ndim < axes:
            return None
        if (values := data.get(self.priority_key, None)) is None or not values.numel():
            return None
        return REDUCTIONS[self._sampler.reduction](
            values.detach().reshape(data.shape[:axes].numel(), -1).float()
        )

    def _set_priorities(self, slots: Array, ids: Array, priorities: torch.Tensor) -> None:
        if isinstance(self._sampler, TableSampler):
            self._sampler.set_priorities(ids, priorities)
            return
        with self._replay_lock, self._storage.sampling(is_strict=False):
            is_held = (self._storage.rows.extent().ids_of(slots) == ids) & (ids >= 0)
            if is_held.any():
                values = priorities[torch.from_numpy(is_held)] if len(priorities) > 1 else priorities
                self._sampler.update_priority(torch.from_numpy(slots[is_held]), values, storage=self._storage)

    # Reading.

    def __getitem__(self, index: Any) -> Any:
        """Returns copies. It reads only the rows, or the key, that the index names."""
        if is_key(index):
            if len(self.transform):
                return self[:][index]
            return self._transposed(self._storage.read(..., [index]))[index]
        if isinstance(index, tuple) and len(index) > 1 and not (self.dim_extend or len(self.transform)):
            return self.storage.read(index)
        is_all = isinstance(index, slice) and index == slice(None)
        return super().__getitem__(slice(0, None) if is_all else index)  # `storage[:]` would read later

    def _transposed(self, rows: Any) -> Any:
        return self._transpose(rows) if self.dim_extend else rows

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Raises NotReadyError if the buffer is empty, or if its wait times out."""
        deadline = deadline_after(timeout)
        while True:
            left = max(0.0, min(_POLL_SECONDS, deadline - (start := time.monotonic()))) if wait else 0.0
            token = _patience.set(left)
            try:
                must_ask = (
                    wait and self.sampler and not self._is_drawn_by_server() and not self._prefetch_queue
                )
                if not must_ask or super().wait_until_sampleable(batch_size, timeout=left):
                    return super().sample(batch_size, return_info, include_info)
            except NotReadyError:
                if not wait:
                    raise
            finally:
                _patience.reset(token)
            if cancel_event is not None and cancel_event.is_set():
                raise RuntimeError("Replay-buffer sampling was cancelled.")
            if time.monotonic() >= deadline:
                raise _TimedOutError(f"the buffer did not become sampleable within {timeout} seconds")
            time.sleep(max(0.0, start + left - time.monotonic()))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """Also sees rows that other processes add, which wake nobody here."""
        deadline = deadline_after(timeout)
        while True:
            left = min(_POLL_SECONDS, max(deadline - time.monotonic(), min(timeout or 0, 0)))
            if super().wait_until_sampleable(min_items, left, cancel_event):
                return True
            if time.monotonic() >= deadline or (cancel_event is not None and cancel_event.is_set()):
                return False

    def _sample(self, batch_size: int) -> Any:
        sampler = self._sampler
        is_in_table = isinstance(sampler, TableSampler)
        if self._is_drawn_by_server() and (not is_in_table or sampler.has_tables_alpha()):
            return self._sample_on_server(batch_size)
        storage, is_strict = self._storage, isinstance(sampler, SliceSampler) or self._sample_unit is not None
        for _ in range(_MOST_REDRAWS):
            try:
                with self._replay_lock, storage.sampling(is_strict):
                    if not len(storage):
                        raise EmptyError
                    data, info = super()._sample(batch_size)
                    if isinstance(sampler, PrioritizedSampler):
                        self._note_ids(info, storage.rows.extent().ids_of)
                    return data, info
            except OverwrittenError:  # the slice would join two trajectories
                continue
        raise ConflictError("writers overwrite the rows faster than slices are read: raise the capacity")

    def _note_ids(self, info: dict[str, Any], ids_of: Callable[[Array], Array]) -> None:
        slots = flat_slots(index := info["index"], self._storage.lanes)
        ids, first = ids_of(slots), index[0] if isinstance(index, tuple) else torch.as_tensor(index)
        info["_id"] = torch.from_numpy(np.array(ids)).reshape(
            first.shape[: 1 if first is index and self._storage.ndim > 1 else None]
        )
        self._given.note(first, slots, ids, is_drawn=True)

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample_on_server(self, n: int) -> Any:
        storage, is_prioritized = self._storage, isinstance(self._sampler, TableSampler)
        batch, ids = self._draws.draw(
            storage.rows,
            n,
            float(self._sampler.beta) if is_prioritized else None,
            lambda: draw_seed(self._rng),
            is_usual=n == self._batch_size,
            timeout=_patience.get(),
        )
        slots = storage.rows.slots_of(ids)
        index = storage.index_of(slots.copy()).to(storage.device or "cpu")
        info = {"index": index.unbind(-1) if index.ndim > 1 else index}
        if is_prioritized:
            info["priority_weight"] = torch.as_tensor(batch.weights)
            self._note_ids(info, lambda _: ids)
        data = self._collate_fn(storage.to_tensordict(batch, slots))
        return self._transform(data) if len(self._transform) else data, info

    # Saving and copying.

    def _stop_prefetching(self) -> None:
        self._draws.stop()
        with self._futures_lock:
            self._clear_prefetch_queue_locked()

    def state_dict(self) -> Any:
        self._draws.stop()  # so that this buffer and a resumed one take their next seeds alike
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock, self.storage.rows.pinned():
                return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of TorchRL's own buffer, or of version 0.1.0."""
        pages = state_dict.get("pages")
        saved = state_dict.get("_sampler", {}) if pages is None else pages[0] if pages else None
        is_prioritized = isinstance(self.sampler, PrioritizedSampler)
        if saved is not None and is_prioritized != ("_alpha" in saved or "_priority" in saved):
            raise InvalidError("one of this buffer and the saved one is prioritized, want both or none")
        self._draws.stop()
        if pages is None:
            super().load_state_dict(state_dict)
        else:
            self._stop_prefetching()
            load_pages(self._storage, pages, state_dict["fields"])
            self._storage.rows.count = len(self._storage)

    def dumps(self, path: str | Path) -> None:
        self._draws.stop()
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock, self.storage.rows.pinned():
                super().dumps(path)

    def loads(self, path: str | Path) -> None:
        self._draws.stop()
        super().loads(path)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(state.get("_readiness_condition"), threading.Condition):  # see `share`
            state["_readiness_condition_placeholder"] = state["_readiness_condition"] = None
        return {**state, "_draws": Draws(self._prefetch_cap), "_given": GivenIndexes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._storage.attach(self)

    def _reset_worker_state(self) -> None:
        super()._reset_worker_state()
        self._draws = Draws(0)


class TensorDictPrioritizedReplayBuffer(
    TensorDictReplayBuffer,
    theirs.TensorDictPrioritizedReplayBuffer,  # type: ignore[misc]
):
    """The table keeps the priorities, for every process that shares it. So `sync` has no effect."""

    _sync = True

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        sync: bool = True,
        sampler_device: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(1, alpha, beta, eps, reduction=reduction), **keywords)


class _OnLists:
    """Gives a `collate_fn` the list of rows that it would get from a ListStorage."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, rows: Any) -> Any:
        return self._collate(list(rows.unbind(0)))
