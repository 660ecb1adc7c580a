"""Stand-ins for TorchRL's two buffers of TensorDicts, with the same names and arguments."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import PrioritizedSampler, RandomSampler
from torchrl.envs import Compose

from ._adapters.home import Home, Url, check_url
from ._adapters.pages import check_room, read_pages, write_pages
from ._adapters.tensordicts import field_name, fit_axis_names, spread, to_columns, to_tensordict
from ._adapters.torchrl_parts import read_sampler, read_storage, reduce_rows
from ._batch import Batch, Ids
from ._batches import Batches
from ._errors import Error, InvalidError, NotFoundError, NotReadyError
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

    A copy that `multiprocessing`, a fork or `copy.copy` makes uses the same table. One that `copy.deepcopy`,
    `pickle` or `torch.save` makes has rows of its own.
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
        self._uncounted = 0  # what `write_count` adds to the table's own count, since a state was loaded

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        ForkingPickler.register(cls, cls._reduce_shared)  # a reducer serves only its exact class

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is not None:  # for a new process, maybe inside another pickler's wrapper
            return self._reduce_shared()
        if self._home.is_named:
            raise TypeError(
                f"a buffer on the named table {self._home.name!r} cannot be pickled: to save its rows, use "
                "state_dict; to share them, use multiprocessing, or make a buffer with the same url and table"
            )
        return object.__new__, (type(self),), self._snapshot(None)

    def __copy__(self) -> "TensorDictReplayBuffer":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _batches=None)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorDictReplayBuffer":
        twin = memo[id(self)] = object.__new__(type(self))
        state = self._snapshot(self._home.url)
        rows = state.pop("_rows")  # already a copy
        twin.__setstate__({**copy.deepcopy(state, memo), "_rows": rows})
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_rows" in state:  # from `_snapshot`
            self._home = Home(*state["_home"])
            self._load_rows(vars(self).pop("_rows"))
        elif kind := self._prioritized:
            beta, reduction = self.sampler
            self.sampler = PrioritizedSampler(1, kind["alpha"], beta, kind["epsilon"], reduction=reduction)

    def __len__(self) -> int:
        return self._figure("size")

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            yield self.sample()

    def __getitem__(self, index: Any) -> Any:
        """Takes ids, or a slice of the stored rows from the oldest on, or a key."""
        first, *others = index if isinstance(index, tuple) else (index,)
        if isinstance(first, str):
            return self[:][index]
        if isinstance(first, slice) or first is ...:
            pages = read_pages(self.table) or [dict(self.table.get([]))]
            rows = {name: np.concatenate([page[name] for page in pages]) for name in self.table.fields}
            return self._transformed(self._tensordict(rows)[index])
        ids = torch.as_tensor(first)
        if ids.dtype == torch.bool:
            raise IndexError("the index is a mask, want ids: apply it to buffer[:]")
        batch = self.table.get(ids.reshape(-1))
        if not batch.found.all():
            raise IndexError(f"no row has the id {ids.reshape(-1)[int(batch.found.argmin())]}")
        places = torch.arange(ids.numel()).reshape(ids.shape)
        return self._transformed(self._tensordict(batch)[(places, *others)])

    @property
    def table(self) -> Table:
        """The table. Until something is added there is none, and this raises NotFoundError."""
        return self._table or self._open(self._home.client.table(self._home.name).fields)

    @property
    def write_count(self) -> int:
        """The rows ever added, by anybody. After `load_state_dict` it goes on from the saved count."""
        return self._figure("appended") + self._uncounted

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
        """Returns a copy of the rows and their priorities, as tensors, and what decides later samples."""
        generator = self._generator
        return {
            **self._save_rows(),
            "batch_size": self.batch_size,
            "beta": float(self.sampler.beta) if self._prioritized else None,
            "generator": generator and (generator.get_state(), str(generator.device)),
            "transform": copy.deepcopy(self._transform.state_dict()),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the rows with those saved, which get new ids, and restores the rest of the state."""
        if "pages" not in state_dict:
            raise InvalidError("the state is not from this class: load it where it came from, and extend")
        if pages := state_dict["pages"]:
            if ("_priority" in pages[0]) != bool(self._prioritized):
                raise InvalidError("one of this buffer and the saved one is prioritized, want both or none")
            check_room(pages, self._home.client, self._capacity)
            self._open(state_dict["fields"])  # refuses other fields before any row is lost
        if "transform" in state_dict:  # version 0.1.0 saved only the rows
            self._load_settings(state_dict)
        self.empty()
        self._load_rows(state_dict)

    def close(self) -> None:
        """Ends a private server or a temporary table. Dropping the buffer does too."""
        self._stop_prefetching()
        self._home.close()

    def _reduce_shared(self) -> tuple[Any, ...]:
        """Pickles the buffer for another process, which will use the same table."""
        state = {**vars(self), "_batches": None}
        if self._prioritized:  # a PrioritizedSampler cannot be pickled for another process
            state["sampler"] = self.sampler.beta, self.sampler.reduction
        return object.__new__, (type(self),), state

    def _snapshot(self, url: Url) -> dict[str, Any]:
        """Returns the state of a copy that keeps its rows in a temporary table at `url`, or privately."""
        rows = self._save_rows()
        capacity = self._capacity * (1 if url else len(self._home.client.shards))  # one server for them all
        home = url, None, self._home.ca_file
        return {**vars(self), "_table": None, "_home": home, "_capacity": capacity, "_rows": rows}

    def _save_rows(self) -> dict[str, Any]:
        if self._home.is_closed and not self._home.is_named:
            raise Error("the buffer is closed, and its rows are gone")
        self._stop_prefetching()  # so that this buffer and a resumed one take their next seeds alike
        pages = read_pages(self.table) if len(self) else []
        return {
            "fields": {name: tuple(field) for name, field in self.table.fields.items()} if pages else {},
            "pages": [{name: torch.from_numpy(x) for name, x in page.items()} for page in pages],
            "write_count": self.write_count,
        }

    def _load_rows(self, state: Mapping[str, Any]) -> None:
        if state["pages"]:
            write_pages(state["pages"], self._home.client, self._open(state["fields"]).name)
        if "write_count" in state:
            self._uncounted = state["write_count"] - self._figure("appended")

    def _load_settings(self, state: Mapping[str, Any]) -> None:
        self._transform.load_state_dict(state["transform"])
        self.batch_size = state["batch_size"]
        if self._prioritized and state["beta"] is not None:
            self.sampler.beta = state["beta"]
        if state["generator"]:
            numbers, device = state["generator"]
            self._generator = torch.Generator(device).set_state(numbers.cpu())

    def _open(self, fields: Mapping[str, Any]) -> Table:
        self._table = self._home.open_table(capacity=self._capacity, fields=fields, sampler=self._prioritized)
        return self._table

    def _figure(self, name: str) -> int:
        """Returns a number from the table's info, or 0 if there is no table yet."""
        try:
            return int(self.table.info()[name])
        except NotFoundError:
            if self._table:  # it has been deleted, which is not the same as being empty
                raise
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
        # Leave out the keys that `sample` adds, so that a sample can be added again.
        columns = to_columns(rows.exclude("index", *(["priority_weight"] if self._prioritized else [])))
        try:
            table = self.table
        except NotFoundError:
            table = self._open({name: Field(dtype_name(x.dtype), x.shape[1:]) for name, x in columns.items()})
        columns = fit_axis_names(columns, table.fields, len(rows))
        if self._prioritized:
            self._fit_priority_key(columns, table.fields, len(rows))
        priorities = self._priorities(rows) if self._prioritized and with_priorities else None
        return torch.from_numpy(table.append(columns, priority=priorities)).clone()

    def _fit_priority_key(self, columns: dict[str, Any], fields: Mapping[str, Field], count: int) -> None:
        """Lets rows differ from the first ones in having `priority_key`, which a loss module adds."""
        name = field_name(self.priority_key)
        if name not in fields:
            columns.pop(name, None)
        elif name not in columns and "float" in fields[name].dtype:
            columns[name] = torch.full((count, *fields[name].shape), torch.nan, device="cpu")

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
                batch = next(self._batches)
                table._recent_ids.note(cast(Ids, batch.ids))  # as "index" they lose their epoch
                return batch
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


ForkingPickler.register(TensorDictReplayBuffer, TensorDictReplayBuffer._reduce_shared)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer):
    """A TensorDictReplayBuffer with a PrioritizedSampler. Set `sampler.beta` to anneal the weights."""

    def __init__(
        self, *, alpha: float, beta: float, eps: float = 1e-8, reduction: str = "max", **others: Any
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(1, alpha, beta, eps, reduction=reduction), **others)
