"""A table as a ring of slots. Nothing here knows of TensorDicts."""

import math
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from .._adapters.home import Home
from .._adapters.pages import check_room, count_rows, page_rows, write_pages
from .._data.arrays import Array, Columns
from .._errors import ConflictError, ForbiddenError, InvalidError, NotFoundError, TooLargeError
from .._fields import Field, dtype_name
from .._table import Table
from .fields import fit, lanes_in
from .slots import Extent

_IDS_PER_SCAN = 1 << 16

_exclusive: "weakref.WeakSet[Rows]" = weakref.WeakSet()  # those whose table nothing else can have changed
os.register_at_fork(before=_exclusive.clear)


class Rows:
    """The first rows define the table. Other processes may write to it at any time."""

    def __init__(self, home: Home, max_size: int) -> None:
        self.home, self.max_size = home, max_size
        self.sampler: dict[str, Any] | None = None  # for the definition: None is uniform
        self.optional: str | None = None  # a field that holds NaN where rows lack it
        self.added: set[str] = set()  # fields that loaded rows had with a default
        self.last = Extent.of_nothing(max_size, len(home.client.shards))
        self._table: Table | None = None
        self._pinned: dict[int, Extent] = {}  # by thread
        self._alpha: tuple[Any, float] = None, 0.0  # with the revision of the table that had it
        self._uncounted = self._removed = 0
        self._may_scan = True  # a token of the role `append` may not
        if not home.is_named:
            _exclusive.add(self)

    def expose(self) -> None:
        """Notes that other code may change the table from now on."""
        _exclusive.discard(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pinned": {}}

    @property
    def table(self) -> Table:
        """Raises NotFoundError until somebody has added rows."""
        if self._table is None:
            found = self.home.client.table(self.home.name)
            if self.home.is_named:  # another program made it, so check its definition
                fields = found.info()["fields"]
                self._table = self.home.open_table(**self._definition(fields))
            else:
                self._table = self.home.adopt(found)
        return self._table

    def find_table(self) -> Table | None:
        with suppress(NotFoundError):
            return self.table
        return None

    def _definition(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        step = math.prod(lanes_in(fields))
        return {"capacity": -(-self.max_size // step) * step, "fields": fields, "sampler": self.sampler}

    def extent(self) -> Extent:
        """Asks the server, unless this thread has pinned an answer."""
        return self._pinned.get(threading.get_ident()) or self.refresh()

    def is_pinned(self) -> bool:
        return threading.get_ident() in self._pinned

    def refresh(self) -> Extent:
        if (table := self.find_table()) is None:
            return self.last
        info, before = table.info(), self.last
        self.last = extent = before.following(info)
        self._alpha = table._spec.revision, info["sampler"].get("alpha", 0.0)
        if (removed := info["dropped"]["removed"]) > self._removed:  # unlike a clear, that resets no count
            self._uncounted += int((extent.origins - before.origins).sum())
        self._removed = removed
        return extent

    @contextmanager
    def pinned(self) -> Iterator[Extent]:
        """Holds the extent still, so that a sampler sees one length however often it asks."""
        thread = threading.get_ident()
        if thread in self._pinned:
            yield self._pinned[thread]
            return
        self._pinned[thread] = extent = self.refresh()
        try:
            yield extent
        finally:
            del self._pinned[thread]

    @property
    def alpha(self) -> float:
        """The exponent that the table draws with."""
        if self._alpha[0] != self.table._spec.revision:
            self.refresh()
        return self._alpha[1]

    @property
    def count(self) -> int:
        """The rows that anybody has added since the table was emptied, or since this was set."""
        extent = self.extent()
        return int((extent.ends - extent.origins).sum()) + self._uncounted

    @count.setter
    def count(self, count: int) -> None:
        self._uncounted += count - self.count

    def slots_of(self, ids: Array) -> Array:
        """Returns the slots of rows that were just drawn."""
        if len(self.last.ends) > 1 or ids.max(initial=-1) >= self.last.ends[0]:
            self.refresh()  # others have written, and may have emptied the table first
        return self.last.slots_of(ids)

    def were_in(self, slots: Array, ids: Array) -> bool:
        """Reports whether a sample's ids go with its slots, which a program may have replaced.

        In an exposed table the slots may be numbered from another origin: by another process, or here
        before the oldest rows were removed.
        """
        return self.last.agrees(slots, ids, any_origin=self not in _exclusive)

    def held(self, extent: Extent) -> Array:
        """Returns the slots that have rows: in order, or oldest first if there are gaps between them."""
        return np.arange(extent.size) if extent.is_dense else extent.slots_of(self.scan_priorities()["_id"])

    def scan_priorities(self) -> Columns:
        """Returns every row's `_id`, and its `_priority` if the table has priorities."""
        if (table := self.find_table()) is None:
            return {"_id": np.zeros(0, np.int64), "_priority": np.zeros(0, np.float32)}
        pages = [table.scan(None, _IDS_PER_SCAN, fields=[])]
        while len(pages[-1].ids) == _IDS_PER_SCAN:
            pages.append(table.scan(int(pages[-1].ids[-1]) + 1, _IDS_PER_SCAN, fields=[]))
        return _joined(pages)

    def append(self, columns: Mapping[str, Any], priorities: Any = None) -> tuple[Array, Array]:
        """Returns the new rows' slots and ids."""
        columns = self._fitted(columns, is_whole=True)
        ids, last = self.table.append(columns, priority=priorities), self.last
        end, origin = int(ids[-1]) + 1, int(last.origins[0])
        if last.is_dense and last.capacity == self.table._spec.capacity and self._kept_its_rows(last, ids):
            self.last = last._replace(ends=np.array([end]), size=min(end - origin, last.capacity))
        else:
            self.refresh()
        return self.last.slots_of(ids), ids

    def _kept_its_rows(self, last: Extent, appended: Array) -> bool:
        """Returns True if it is sure that nobody emptied the table between an extent and an append."""
        if self in _exclusive:
            return bool(appended[0] == last.ends[0])
        if self._may_scan:
            try:  # the oldest id costs a third as much as the table's info
                oldest = self.table.scan(n=1, fields=[]).ids.tolist()
                return bool(oldest == [max(int(last.origins[0]), int(appended[-1]) + 1 - last.capacity)])
            except ForbiddenError:
                self._may_scan = False
        return False

    def read(self, slots: Array, fields: Sequence[str] | None = None) -> tuple[Columns, Array]:
        """Returns the rows in these slots and their ids. One that is overwritten meanwhile is read again."""
        ids = self.extent().ids_of(slots)
        columns = self._get(ids, fields)
        found = columns.pop("_found")
        while not found.all():
            gone = np.flatnonzero(~found)
            newer = self.refresh().ids_of(slots[gone])
            if (lost := (newer == ids[gone]) | (newer < 0)).any():
                raise IndexError(
                    f"index {slots[gone][lost][0]} has no row: the buffer holds {self.last.size}"
                )
            again = self._get(newer, fields)
            ids[gone], found[gone] = newer, again["_found"]
            for name, column in columns.items():
                column[gone] = again[name]
        return columns, ids

    def _get(self, ids: Array, fields: Sequence[str] | None) -> Columns:
        table = self.table
        step = page_rows({name: table.fields[name] for name in (table.fields if fields is None else fields)})
        while True:
            try:
                starts = range(0, max(len(ids), 1), step)
                return _joined([table.get(ids[i : i + step], fields=fields) for i in starts])
            except TooLargeError:  # for the server's --max-body
                if not (step := min(step, len(ids)) // 2):
                    raise

    def update(self, ids: Array, columns: Mapping[str, Any]) -> None:
        """Rewrites some fields of the rows that are still stored."""
        columns = self._fitted(columns, is_whole=False)
        step = page_rows({name: self.table.fields[name] for name in columns})
        for i in range(0, len(ids), step):
            self.table.update(ids[i : i + step], {name: x[i : i + step] for name, x in columns.items()})

    def set_priorities(self, ids: Array, priorities: Array) -> None:
        if len(ids) <= _IDS_PER_SCAN:  # unsliced, since the table knows the epoch of ids that it gave
            self.table.update(ids, priority=priorities)
            return
        for i in range(0, len(ids), _IDS_PER_SCAN):
            self.table.update(ids[i : i + _IDS_PER_SCAN], priority=priorities[i : i + _IDS_PER_SCAN])

    def clear(self) -> None:
        count = self.count
        if self.extent().size:  # only an admin may clear a table
            self.table.clear()
        self.count = count

    def replace(self, columns: Mapping[str, Any], oldest: int = 0) -> None:
        """Replaces every row. If these fill the table, each keeps its place, and `oldest` goes first."""
        size = len(next(iter(columns.values()))) if columns else 0
        if size:
            table = self.find_table()
            capacity = table._spec.capacity if table else self._definition(columns)["capacity"]
            check_room(count_rows([columns]), self.home.client, capacity)
            columns = self._fitted(columns, is_whole=True)  # refuses other fields before any row is lost
            _check_types(columns, self.table.fields)
        self.clear()
        if size:
            count = self.count
            runs = slice(oldest, None), slice(oldest)
            step = page_rows(self.table.fields)
            parts = [{name: x[run] for name, x in columns.items()} for run in runs]
            pages = [
                {name: x[i : i + step] for name, x in part.items()}
                for part in parts
                for i in range(0, len(next(iter(part.values()))), step)
            ]
            write_pages(pages, count_rows(pages), self.home.client, self.home.name)
            if (extent := self.refresh()).is_dense and size == extent.capacity:
                self.last = extent._replace(origins=extent.origins - oldest)
            self.count = count

    def defaults(self) -> list[str]:
        """Returns the fields that came after the first rows, which rows may lack."""
        table = self.find_table()
        return sorted({*self.added, *(table.defaults if table else ())})

    def _fitted(self, columns: Mapping[str, Any], is_whole: bool) -> dict[str, Any]:
        """Creates the table, or adds the fields that it lacks, and returns the columns as it takes them."""
        if self.find_table() is None:
            fields = {name: _field(x) for name, x in columns.items() if not name.startswith("_")}
            try:
                self._table = self.home.open_table(**self._definition(fields))
            except ConflictError:  # another process came first, maybe with longer text
                if self.find_table() is None:
                    raise
        table = self.table
        while True:
            fitted = fit(
                columns, table.fields, self.added - {*table.defaults}, table.defaults, self.optional, is_whole
            )
            new = {
                name: _field(x) for name, x in fitted.items() if name[0] != "_" and name not in table.fields
            }
            if not new:
                return fitted
            _check_types(fitted, table.fields)
            revision = table._spec.revision
            try:
                table.alter(add={name: {**field._asdict(), "default": 0} for name, field in new.items()})
            except (ConflictError, InvalidError):
                table._refresh()
                if table._spec.revision == revision:  # so it was not that another process came first
                    raise


def _field(column: Any) -> Field:
    return Field(dtype_name(column.dtype), tuple(column.shape[1:]))


def _check_types(columns: Mapping[str, Any], fields: Mapping[str, Field]) -> None:
    for name in columns.keys() & fields.keys():
        given, stored = _field(columns[name]), fields[name]
        if given != stored and (given.dtype, stored.dtype, given.shape) != (
            "float32",
            "bfloat16",
            stored.shape,
        ):
            raise InvalidError(
                f"{name!r} is {given.dtype}{list(given.shape)}, want {stored.dtype}{list(stored.shape)} "
                "as in the first rows"
            )


def _joined(pages: Sequence[Mapping[str, Any]]) -> Columns:
    if len(pages) == 1:
        return dict(pages[0])
    return {name: np.concatenate([page[name] for page in pages]) for name in pages[0]}
