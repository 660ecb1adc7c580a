"""What the parts of a buffer share: how it is put together, and how it is copied."""

import threading
from collections.abc import Callable
from typing import Any

from torchrl import data as theirs
from torchrl.data import ListStorage, PrioritizedSampler, RandomSampler

from .._adapters.home import Url, check_url
from .._data.arrays import Array
from .._data.keys import field_name
from .._errors import InvalidError
from .._table import Table
from .draws import Draws
from .given import GivenIndexes
from .indexes import flat_slots
from .parts import Address, adopt, adopt_writer
from .sampler import TableSampler
from .storage import ADDED_BY_SAMPLES, TableStorage
from .tensordicts import key_path
from .writer import TableWriter

_Buffer: Any = theirs.TensorDictReplayBuffer  # bound now, since a program may put ours in its place


class BufferBase(_Buffer):  # type: ignore[misc]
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
        if self._initialized and shared:
            self._storage.is_shared = True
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
        storage.rows.expose()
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
        return self._ids(index, flat_slots(index, self.storage.lanes)).copy()

    def _ids(self, index: Any, slots: Array) -> Array:
        ids = self._given.ids_of(index, slots)
        return self._storage.rows.extent().ids_of(slots) if ids is None else ids

    def close(self) -> None:
        """Ends a private server or a temporary table. Dropping the buffer and its storage does too."""
        if self._initialized:
            self._stop_prefetching()
            self._storage.rows.home.close()

    def shutdown(self, timeout: float | None = None) -> None:
        self._draws.stop()
        super().shutdown(timeout)

    def _transposed(self, rows: Any) -> Any:
        return self._transpose(rows) if self.dim_extend else rows

    def _stop_prefetching(self) -> None:
        self._draws.stop()
        with self._futures_lock:
            self._clear_prefetch_queue_locked()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if isinstance(state.get("_readiness_condition"), threading.Condition):  # see `share`
            state["_readiness_condition_placeholder"] = state["_readiness_condition"] = None
        return {**state, "_draws": Draws(self._prefetch_cap)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._storage.attach(self)

    def _reset_worker_state(self) -> None:
        super()._reset_worker_state()
        self._draws = Draws(0)


class _OnLists:
    """Gives a `collate_fn` the list of rows that it would get from a ListStorage."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, rows: Any) -> Any:
        return self._collate(list(rows.unbind(0)))
