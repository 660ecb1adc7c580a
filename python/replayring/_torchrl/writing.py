"""A buffer's calls that add or rewrite rows."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

from .._errors import InvalidError
from .indexes import spread
from .priorities import PriorityCalls
from .sampler import TableSampler
from .storage import is_key
from .writer import TableWriter


class WritingCalls(PriorityCalls):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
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

    @torch.compiler.disable  # type: ignore[untyped-decorator]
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
