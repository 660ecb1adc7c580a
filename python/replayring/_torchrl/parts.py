"""Puts a table behind the storage, the sampler and the writer that a buffer is given.

Each is converted in place, because programs keep them: to schedule the sampler, or to share the storage.
"""

import copy
import operator
from typing import Any, NamedTuple

import torch
from tensordict import lazy_stack
from torchrl.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RoundRobinWriter,
    Storage,
    StorageEnsemble,
    TensorDictRoundRobinWriter,
    TensorStorage,
)

from .._adapters.home import Home, Url
from .._errors import InvalidError
from .rows import Rows
from .sampler import REDUCTIONS, TableSampler
from .saved import copy_rows
from .storage import TableStorage
from .writer import TableWriter

_STORAGES = (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    TensorStorage,
)
_DEFAULT_SIZE = 1000  # as in TorchRL
_LARGEST_SIZE = 2**31 - 1


class Address(NamedTuple):
    url: Url
    table: str | None
    ca_file: str | None


def adopt(storage: Any, sampler: Any, address: Address) -> tuple[TableStorage, Any]:
    """Returns the storage and the sampler that a buffer is to use."""
    if isinstance(sampler, PrioritizedSampler) and sampler.reduction not in REDUCTIONS:
        raise InvalidError(f"reduction is {sampler.reduction!r}, want {', '.join(REDUCTIONS)}")
    if isinstance(storage, TableStorage) and _is_at(storage.rows.home, address):
        return storage, _adopt_sampler(sampler, storage)
    ours = _new_storage(storage, address)
    try:
        sampler = _adopt_sampler(sampler, ours)
        if isinstance(storage, Storage) and not isinstance(storage, TableStorage) and len(storage):
            if len(ours):
                raise InvalidError(f"both the storage and the table {address.table!r} hold rows, want one")
            data = storage[:]
            copy_rows(ours, lazy_stack(data) if isinstance(data, list) else data)
    except BaseException:
        ours.rows.home.close()
        raise
    if type(storage) in _STORAGES:
        ours = _become(storage, TableStorage, {**vars(ours), "_buffers": _attached(storage, ours)})
        if isinstance(sampler, TableSampler):
            sampler._storage = ours
    return ours, sampler


def _attached(storage: Any, ours: TableStorage) -> Any:
    for buffer in storage._attached_entities:
        ours.attach(buffer)
    return ours._buffers


def _is_at(home: Home, address: Address) -> bool:
    same_table = address.table == (home.name if home.is_named else None)
    return not home.is_closed and (address[:2] == (None, None) or (address.url == home.url and same_table))


def _new_storage(storage: Any, address: Address) -> TableStorage:
    if isinstance(storage, StorageEnsemble):
        raise InvalidError("the storage is a StorageEnsemble: give the buffers to a ReplayBufferEnsemble")
    size = operator.index(getattr(storage, "max_size", _DEFAULT_SIZE if storage is None else storage))
    if not 0 < size <= _LARGEST_SIZE:
        raise InvalidError(
            f"the storage's size is {size}, want 1 to {_LARGEST_SIZE}: a table reserves its room"
        )
    device = getattr(storage, "device", None)
    device = None if device in (None, "auto") else torch.device(device)
    home = Home(*address, device=device if device and device.type == "cuda" else "cpu")
    return TableStorage(Rows(home, size), getattr(storage, "ndim", 1), device)


def _adopt_sampler(sampler: Any, storage: TableStorage) -> Any:
    """A table has one set of priorities. Any further sampler keeps its own, as in TorchRL."""
    if isinstance(sampler, TableSampler):
        if sampler._storage is storage:
            return sampler
        sampler = PrioritizedSampler(
            1, sampler.alpha, sampler.beta, sampler._eps, reduction=sampler.reduction
        )
    if type(sampler) is not PrioritizedSampler:
        return sampler
    rows, sampler._max_capacity = storage.rows, storage.max_size
    if (
        sampler._max_priority_within_buffer
        or rows.sampler
        or (storage._attached_entities and rows.find_table())
    ):
        sampler._init()
        return sampler
    rows.sampler = {"kind": "prioritized", "alpha": float(sampler.alpha), "epsilon": float(sampler._eps)}
    kept = {name: value for name, value in vars(sampler).items() if not name.endswith("_tree")}
    return _become(sampler, TableSampler, {**kept, "_storage": storage})


def adopt_writer(writer: Any) -> Any:
    """Other writers than the round-robin ones choose their own slots, and the storage rewrites those."""
    if isinstance(writer, TableWriter):
        return copy.copy(writer)
    if type(writer) not in (RoundRobinWriter, TensorDictRoundRobinWriter):
        return writer
    kept = {name: value for name, value in vars(writer).items() if not name.endswith("_value")}
    return _become(writer, TableWriter, kept)


def _become(part: Any, kind: type, state: dict[str, Any]) -> Any:
    vars(part).clear()
    part.__class__ = kind
    vars(part).update(state)
    return part
