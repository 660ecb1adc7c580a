"""Stand-ins for TorchRL's two buffers of TensorDicts, with the same names and arguments."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import PrioritizedSampler, RandomSampler
from torchrl.envs import Compose

from ._adapters.home import Home, Url, append_page, check_url, read_pages
from ._adapters.tensordicts import spread, to_columns, to_tensordict
from ._adapters.torchrl_parts import read_sampler, read_storage, reduce_rows
from ._batch import Batch
from ._batches import Batches
from ._errors import InvalidError, NotFoundError, NotReadyError
from ._fields import Field, dtype_name
from ._table import Table
from ._transport.retry import deadline_after

__all__ = ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]

_POLL_SECONDS = 0.05


class TensorDictReplayBuffer:
    """Keeps TensorDicts in a table, whose fields are those of the first one added. An index is a row's id.

    `storage` is a capacity, or a TorchRL storage of which only the size and the device are used. `sampler` is
    a RandomSampler or a PrioritizedSampler, of which only the settings are used. With no `url` it starts a
    private server. With no `table` it creates a temporary one. The token comes from REPLAYRING_TOKEN.

    A pickled or forked copy uses the same table, and holds no rows. To save the rows, use `state_dict`.
    """

    _storage = None  # TorchRL's multiprocess collectors read this. None means no storage to initialize

    def __init__(
        self,
        *,
        storage: Any,
        sampler: Any = None,
        batch_size: int | None = None,
        priority_key: Any = "td_error",
        prefetch: int | None = None,
        transform: Any = None,
        generator: torch.Generator | None = None,
        pin_memory: bool = False,
        shared: bool = True,
        url: Url = None,
        table: str | None = None,
        ca_file: str | None = None,
    ) -> None:
        check_url(url)
        if prefetch and batch_size is None:
            raise InvalidError("prefetch needs a batch_size")
        sampler = sampler() if callable(sampler) else sampler
        self.sampler = RandomSampler() if sampler is None else sampler
        self._prioritized = read_sampler(self.sampler)
        self._capacity, self._device = read_storage(storage)
        self.batch_size, self.priority_key = batch_size, priority_key
        self._prefetch, self._generator, self._pin_memory = prefetch, generator, pin_memory
        self._transform = Compose()
        if transform is not None:
            self.append_transform(transform)
        self._home = Home(url, table, ca_file)
        self._table: Table | None = None
        self._batches: Batches | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_batches": None}
        if self._prioritized:  # a PrioritizedSampler cannot be pickled for another process
            state["sampler"] = self.sampler.beta, self.sampler.reduction
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if kind := self._prioritized:
            beta, reduction = self.sampler
            self.sampler = PrioritizedSampler(1, kind["alpha"], beta, kind["epsilon"], reduction=reduction)

    def __len__(self) -> int:
        return self._figure("size")

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """Takes ids, or a slice of the stored rows from the oldest on, or a key."""
        if isinstance(index, str | tuple):
            return self[:][index]
        if isinstance(index, slice):
            pages = read_pages(self.table) or [dict(self.table.get([]))]
            rows = {name: np.concatenate([page[name] for page in pages]) for name in self.table.fields}
            return self._transformed(self._tensordict(rows)[index])
        ids = torch.as_tensor(index)
        if ids.dtype == torch.bool:
            raise IndexError("the index is a mask, want ids: apply it to buffer[:]")
        batch = self.table.get(ids.reshape(-1))
        if not batch.found.all():
            raise IndexError(f"no row has the id {ids.reshape(-1)[int(batch.found.argmin())]}")
        return self._transformed(self._tensordict(batch)[torch.arange(ids.numel()).reshape(ids.shape)])

    @property
    def table(self) -> Table:
        """The table. Until something is added there is none, and this raises NotFoundError."""
        return self._table or self._open(self._home.client.table(self._home.name).fields)

    @property
    def write_count(self) -> int:
        """The rows ever added, by anybody."""
        return self._figure("appended")

    def append_transform(self, transform: Any) -> "TensorDictReplayBuffer":
        """The transform is applied to samples, and its inverse to what is added."""
        self._transform.append(transform)
        return self

    def add(self, data: TensorDictBase) -> torch.Tensor:
        """Adds one row, and returns its id."""
        row = self._untransformed(data)
        if row is None:
            return torch.empty(0, dtype=torch.int64)
        return self._append(row.unsqueeze(0), with_priorities=True)[0]

    def extend(self, tensordicts: TensorDictBase, *, update_priority: bool | None = None) -> torch.Tensor:
        """Adds a row for each item of the first axis, and returns their ids."""
        rows = self._untransformed(tensordicts)
        if rows is None:
            return torch.empty(0, dtype=torch.int64)
        if not rows.ndim:
            raise InvalidError("the TensorDict has no batch axis: call add for one row")
        return self._append(rows, with_priorities=update_priority is not False)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Returns a TensorDict with the rows' ids as "index", and with "priority_weight" if prioritized."""
        n = self.batch_size if batch_size is None else batch_size
        if n is None:
            raise InvalidError("there is no batch_size: give one to the buffer, or to sample")
        batch = self._draw(n, timeout if wait else 0)
        data = self._transformed(self._tensordict(batch))
        info = {"index": torch.from_numpy(batch.ids)}
        if self._prioritized:
            info["priority_weight"] = torch.from_numpy(batch.weights)
        for key, value in info.items():
            data.set(key, spread(value, data))
        data = data.pin_memory() if self._pin_memory else data
        return (data, info) if return_info else data

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of the rows that are still stored. A uniform buffer ignores them."""
        if self._prioritized:
            ids, values = torch.as_tensor(index).reshape(-1), torch.as_tensor(priority).reshape(-1)
            self.table.update(ids, priority=values[0] if len(values) == 1 else values)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Sets the priorities of a sample from its `priority_key`, which a loss module fills in."""
        if not self._prioritized:
            return
        rows = data if data.ndim else data.unsqueeze(0)
        priorities = self._priorities(rows)
        if priorities is None:
            raise InvalidError(f"the TensorDict has no {self.priority_key!r} to take priorities from")
        self.update_priority(rows["index"].unsqueeze(-1).flatten(1)[:, 0], priorities)

    def empty(self) -> None:
        """Removes every row, also those that others added."""
        self._stop_prefetching()
        if len(self):
            self.table.clear()

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the rows and their priorities, as tensors."""
        if not len(self):
            return {"fields": {}, "pages": []}
        pages = [{name: torch.from_numpy(x) for name, x in page.items()} for page in read_pages(self.table)]
        return {"fields": {name: tuple(field) for name, field in self.table.fields.items()}, "pages": pages}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the rows with those saved. They get new ids."""
        if "pages" not in state_dict:
            raise InvalidError("the state is not from this class: load it where it came from, and extend")
        if pages := state_dict["pages"]:
            if ("_priority" in pages[0]) != bool(self._prioritized):
                raise InvalidError("one of this buffer and the saved one is prioritized, want both or none")
            self._open(state_dict["fields"])  # refuses other fields before any row is lost
        self.empty()
        for page in pages:
            append_page(self.table, page)

    def close(self) -> None:
        """Ends a private server or a temporary table. Dropping the buffer does too."""
        self._stop_prefetching()
        self._home.cleanup.close()

    def _open(self, fields: Mapping[str, Any]) -> Table:
        self._table = self._home.open_table(capacity=self._capacity, fields=fields, sampler=self._prioritized)
        return self._table

    def _figure(self, name: str) -> int:
        """Returns a number from the table's info, or 0 if there is no table yet."""
        try:
            return int(self.table.info()[name])
        except NotFoundError:
            return 0

    def _tensordict(self, rows: Mapping[str, Any]) -> TensorDictBase:
        return to_tensordict(rows, self.table.fields, self._device)

    def _transformed(self, data: Any) -> Any:
        return self._transform(data) if len(self._transform) else data

    def _untransformed(self, data: Any) -> Any:
        """Applies the inverse transform, which may return None to hold the rows back."""
        if not isinstance(data, TensorDictBase):
            raise InvalidError(f"got a {type(data).__name__}, want a TensorDict")
        return self._transform.inv(data) if len(self._transform) else data

    def _append(self, rows: TensorDictBase, with_priorities: bool) -> torch.Tensor:
        # Leave out the keys that `sample` and a loss module add, so that a sample can be added again.
        extras = ["index", "priority_weight", *([self.priority_key] if self._prioritized else [])]
        columns = to_columns(rows.exclude(*extras))
        table = self._table or self._open(
            {name: Field(dtype_name(x.dtype), tuple(x.shape[1:])) for name, x in columns.items()}
        )
        priorities = self._priorities(rows) if self._prioritized and with_priorities else None
        return torch.from_numpy(table.append(columns, priority=priorities)).clone()

    def _priorities(self, rows: TensorDictBase) -> torch.Tensor | None:
        values = rows.get(self.priority_key, None)
        return None if values is None else reduce_rows(values, self.sampler.reduction)

    def _draw(self, n: int, timeout: float | None) -> Batch:
        options: dict[str, Any] = {}
        if self._prioritized:
            if self.sampler.alpha != (alpha := self._prioritized["alpha"]):
                raise InvalidError(f"alpha is now {self.sampler.alpha}, but the table's stays {alpha}")
            options = {"beta": float(self.sampler.beta), "normalize": "table"}
        table = self._await_table(timeout)
        if self._prefetch and n == self.batch_size:
            if self._batches is None:
                seed = self._seed()
                self._batches = table.batches(n, prefetch=self._prefetch, seed=seed, timeout=0, **options)
            self._batches.beta = options.get("beta")
            with suppress(NotReadyError):  # the call below waits, or raises it again
                return next(self._batches)
        return table.sample(n, seed=self._seed(), timeout=timeout, **options)

    def _seed(self) -> int:
        device = self._generator.device if self._generator else "cpu"
        return int(torch.randint(2**63 - 1, (), generator=self._generator, device=device))

    def _await_table(self, timeout: float | None) -> Table:
        deadline = deadline_after(timeout)
        while True:
            try:
                return self.table
            except NotFoundError:
                if time.monotonic() >= deadline:
                    raise NotReadyError("nothing has been added to the buffer") from None
            time.sleep(_POLL_SECONDS)

    def _stop_prefetching(self) -> None:
        batches, self._batches = self._batches, None
        if batches:
            batches.close()


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A TensorDictReplayBuffer with a PrioritizedSampler. Set `sampler.beta` to anneal the weights."""

    def __init__(
        self, *, alpha: float, beta: float, eps: float = 1e-8, reduction: str = "max", **others: Any
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(1, alpha, beta, eps, reduction=reduction), **others)
