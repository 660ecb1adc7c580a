"""A table, seen as Stable-Baselines3's ring of positions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from .._adapters.home import Home
from .._adapters.pages import page_rows
from .._batches import Batches
from .._data.arrays import Array, Columns
from .._errors import InvalidError, NotFoundError
from .._fields import Field
from .._table import Table
from .frames import make_room
from .rows import STREAM, Rows, Tails
from .stage import Stage


class GoneError(NotFoundError):
    """A position was sampled whose row is not in the table."""


class Ring:
    """Adds steps to a table, and finds its rows by slot, which is `position * n_envs + env`.

    The row with the id `origin + i` is in the slot `i` modulo their number. A slot that no row has reached
    holds zeros, or what was written ahead to it. `steps` counts from the origin, and `refresh` corrects it
    for other writers, a `clear`, or an interrupted `add`.
    """

    def __init__(self, home: Home, table: Table, rows: Rows, n_envs: int, steps: int) -> None:
        self.home, self.table, self.rows = home, table, rows
        self.writer = home.cleanup.enter_context(table.writer())
        self._is_exposed = home.is_named
        self.stage = Stage(rows, n_envs)
        self._handed: int | None = None  # the writer's count of rows, while the stage's are given to it
        self.changes = 0  # counts all but appends, which is what outdates a drawn batch at once
        self._room = 0.0  # rows that surely fit the rings of frames
        self._pinned: dict[bytes, Columns] | None = None
        self._batches: tuple[Any, Batches] | None = None
        self.lay_out(n_envs, steps)

    def lay_out(self, n_envs: int, steps: int = 0) -> None:
        """Gives the rows their positions. The newest is the last of a step, which is at least this one."""
        info = self.flushed().info()
        if not (length := self.table._spec.capacity // n_envs):
            raise InvalidError(f"table {self.table.name!r} has no room for a step of {n_envs} environments")
        self.n_envs, self.length = n_envs, length
        self.steps = max(steps, (info["size"] + info.get("holes", 0)) // n_envs)
        self._next: int = info["appended"]
        self._origin = self._next - self.steps * n_envs
        self.ahead: Columns = {}
        self._tails: Tails = {}
        self.stage = Stage(self.rows, n_envs)
        if self._is_exposed:
            self.stage.limit = 0
        vars(self).pop("grid", None)

    @cached_property
    def grid(self) -> Array:
        """Each position's slots."""
        return np.arange(self.length * self.n_envs).reshape(self.length, self.n_envs)

    def flushed(self) -> Table:
        self._empty_stage()
        self.writer.flush()
        return self.table

    def exposed(self) -> Table:
        """Returns the table to a caller who may read it at any time, so no step is held back any more."""
        self._is_exposed, self.stage.limit = True, 0
        return self.flushed()

    def add(self, *step: Any) -> bool:
        """Reports whether the stage took a step. If not, `append` must."""
        with (stage := self.stage).lock:
            if self._handed is not None or len(stage.steps) >= stage.limit:
                self._empty_stage()
            if not (stage.limit and stage.take(*step)):
                return False
            self.steps += 1
            return True

    def _empty_stage(self) -> None:
        """After an error or Ctrl-C, the writer's count shows whether it had taken the rows."""
        with (stage := self.stage).lock:
            if stage.steps and self._handed in (None, self.writer._added):
                self._handed = self.writer._added
                self._send(stage.columns())
            stage.steps, self._handed = [], None

    def refresh(self) -> int:
        """Catches up with the table, and returns its size."""
        info = self.flushed().info()
        self._next = info["appended"]
        if not info["size"]:
            self._origin = self._next
        self.steps = (self._next - self._origin) // self.n_envs
        return int(info["size"])

    def clear(self) -> None:
        self.flushed().clear()
        self.changes += 1
        self.lay_out(self.n_envs)

    @property
    def can_change_flags(self) -> bool:
        return not self.table._spec.has_episodes and len(self.home.client.shards) == 1

    def cut(self) -> None:
        """Keeps the next step apart from the newest, by giving every environment a new stream."""
        self._empty_stage()
        self._tails = {}

    def append(self, columns: Columns) -> None:
        """Queues whole steps."""
        self._empty_stage()
        self._send(columns)
        self.steps += len(columns["reward"]) // self.n_envs

    def _send(self, columns: Columns) -> None:
        # The tails are put back last, so after an error or Ctrl-C every environment takes a new stream.
        tails, self._tails = self._tails, {}
        count = len(columns["reward"])
        if self._room < count:
            self.writer.flush()
            self._room = make_room(self.table, count)
        first = self.writer.stream  # a forked writer has other numbers
        envs = [*range(first, first + self.n_envs)] * (count // self.n_envs)
        columns, streams = self.rows.to_append(columns, envs, tails)
        if count == 1:  # `add` has a fraction of extend's cost
            self.writer.add({name: column[0] for name, column in columns.items()}, stream=int(streams[0]))
        else:
            self.writer.extend(columns, streams=np.asarray(streams))
        self._room -= count
        self._tails = tails

    def advance(self, steps: int) -> None:
        """Moves the position on. What the slots on the way hold becomes the newest rows."""
        self.refresh()
        per_page = max(1, page_rows(self.rows.fields) // self.n_envs)
        for done in range(0, steps, per_page):
            positions = (self.steps + np.arange(min(per_page, steps - done))) % self.length
            self.append(self.read(list(self.rows.fields), self.grid[positions].ravel()))
        self.changes += 1

    def draw(self, n: int, on_gpu: bool, **options: Any) -> Columns:
        """Samples rows, as arrays or as tensors on the GPU. NumPy's global seed decides which."""
        table, fields = self.flushed(), self._stored(self.rows.fields)
        seed = int(np.random.randint(2**63 - 1, dtype=np.int64))  # noqa: NPY002 (what the model's seed sets)
        if not on_gpu:
            return self.rows.from_table(table.sample(n, seed=seed, fields=fields, **options))
        if self._batches is None or self._batches[0] != (n, options):
            batches = table.batches(
                n, prefetch=0, seed=seed, device=self.home.device, fields=fields, **options
            )
            self._batches = (n, options), batches
        return self.rows.from_table(next(self._batches[1]))

    def close(self) -> None:
        self.stage.limit = 0
        self.stage.steps = []  # their table is a temporary one, which now ends
        if self._batches:
            self._batches[1].close()
        self.home.close()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the slots' ids as they are, for one sample. A row that is gone then raises GoneError."""
        self.refresh()
        self._pinned = {}
        try:
            yield
        finally:
            self._pinned = None

    def get(self, slots: Array, **options: Any) -> Columns:
        """Returns the transitions in some slots, all of which must have a row."""
        batch = self.table.get(self._ids(slots), fields=self._stored(self.rows.fields), **options)
        self._check_found(batch.found)
        return self.rows.from_table(batch)

    def read(self, names: Sequence[str], slots: Array, is_batch: bool = False) -> Columns:
        """Returns copies of some fields. Within a sample, one request gets all the fields of a batch."""
        if self._pinned is None or not is_batch:
            return self._read(names, slots)
        if (key := slots.tobytes()) not in self._pinned:
            self._pinned[key] = self._read(list(self.rows.fields), slots)
        return {name: self._pinned[key][name].copy() for name in names}

    def _read(self, names: Sequence[str], slots: Array) -> Columns:
        ids, columns = self._ids(slots), {name: self._zeros(name, len(slots)) for name in names}
        for name in self.ahead.keys() & names:
            columns[name][ids < 0] = self.ahead[name][slots[ids < 0]]
        for places in self._pages(np.flatnonzero(ids >= 0), names):
            batch = self.table.get(ids[places], fields=self._stored(names))
            if self._pinned is not None:
                self._check_found(batch.found)
            page = self.rows.from_table(batch)
            for name in names:
                columns[name][places] = page[name]
        return columns

    def write(self, slots: Array, values: Columns) -> None:
        """Changes some fields. A slot that no row has reached keeps them for `advance`."""
        ids = self._ids(slots)
        self.changes += 1
        if self._pinned:
            self._pinned.clear()
        for places in self._pages(np.flatnonzero(ids >= 0), values):
            page = self.rows.to_table({name: column[places] for name, column in values.items()})
            self._check_found(self.table.update(ids[places], page).found)
        for name, column in values.items() if (ids < 0).any() else ():
            if name not in self.ahead:
                self.ahead[name] = self._zeros(name, self.grid.size)
            self.ahead[name][slots[ids < 0]] = column[ids < 0]

    def scan(self, names: Sequence[str]) -> Columns:
        """Returns some fields of the rows that have a slot, oldest first, with `_slot` and `_stream`."""
        self._check_one_server()
        fields = self._stored(names) + [STREAM] * (STREAM in self.table.fields)
        pages, start = [], max(0, self._origin, self._next - self.grid.size)
        while start < self._next:
            page = self.table.scan(start, min(self._page_rows(names), self._next - start), fields=fields)
            if not len(page.ids):
                break
            pages.append(self.rows.from_table(page))
            start = int(page.ids[-1]) + 1
        if not pages:
            return {}
        whole = {name: np.concatenate([page[name] for page in pages]) for name in pages[0]}
        whole["_stream"] = whole[STREAM if STREAM in whole else "_stream"]
        whole["_slot"] = (whole["_id"] - self._origin) % self.grid.size
        return {name: column[whole["_id"] < self._next] for name, column in whole.items()}

    def _ids(self, slots: Array) -> Array:
        """Returns the id of the newest row to reach each slot, or -1."""
        self._check_one_server()
        if self._pinned is None:
            self.refresh()
        last = self._next - 1
        ids = last - (last - self._origin - slots) % self.grid.size
        return np.where(ids >= self._origin, ids, -1)

    def _check_one_server(self) -> None:
        if len(self.home.client.shards) > 1:
            raise InvalidError("rows on several servers have no positions: use sample, or buffer.table")

    def _check_found(self, found: Array) -> None:
        if not found.all():
            raise GoneError(f"{(~found).sum()} of the positions have no row in table {self.table.name!r}")

    def _stored(self, names: Iterable[str]) -> list[str]:
        return [self.rows.stored(name) for name in names]

    def _zeros(self, name: str, count: int) -> Array:
        return np.zeros((count, *self.rows.fields[name].shape), self.rows.fields[name].dtype)

    def _page_rows(self, names: Iterable[str]) -> int:
        return page_rows({"_id": Field("int64")} | {name: self.rows.fields[name] for name in names})

    def _pages(self, places: Array, names: Iterable[str]) -> list[Array]:
        count = self._page_rows(names)
        return [places[start : start + count] for start in range(0, len(places), count)]
