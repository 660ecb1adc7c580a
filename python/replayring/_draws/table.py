"""The samples of one table, and what their batches may change in it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .._cuda.arrays import cuda_ordinal
from .._cuda.slots import WantedGpu
from .._data.arrays import as_array, flatten
from .._data.axes import RaggedFields, check_same_lengths, has_lengths
from .._data.priorities import make_update
from .._data.spec import TableSpec
from .._data.updates import Column, ReadyUpdate, copy_column, make_rewrite
from .._errors import InvalidError
from .._fields import Field
from .._ragged import LENGTH, Ragged
from .._transport.call import Call, Reply, named_epochs, revision_of
from .._transport.retry import NO_WAIT, Options
from .._transport.samples import Pace, SampleStream, Stamp, send_update
from .._transport.server import Target
from .._transport.session import SlotMemory
from .._transport.verbs import DESCRIBE, UPDATE

_ID = Field("int64")


class Source(Protocol):
    """What `Batches` gets its replies from, and gives its batches' updates to."""

    depth: int
    beta: float | None

    @property
    def slot_memory(self) -> SlotMemory: ...

    def next(self) -> Reply: ...

    def set_priorities(self, ids: Any, priorities: Any, epoch: str | None) -> None:
        """Takes the first id of each row or window, on the host."""

    def set_fields(
        self, ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any], epoch: str | None
    ) -> None:
        """Takes all of a batch's ids, which may be on a GPU. `batch` has its ragged rows' lengths."""

    def close(self, options: Options) -> None: ...

    def _close_quietly(self) -> None: ...


class Updatable:
    """Says what an update may set in a table. That may be altered, so a refusal follows a `refresh`."""

    def __init__(self, target: Target, spec: TableSpec) -> None:
        self.target, self.spec = target, spec
        self.last_epoch: str | None = None  # that was followed
        self._revisions = {spec.revision}  # those that the spec is no older than

    def follow(self, epoch: str | None) -> None:
        """Makes the spec at least as new as the batch that has this epoch."""
        if (revision := revision_of(epoch)) not in self._revisions:
            self._revisions |= {revision, self.refresh().revision}
        self.last_epoch = epoch

    def ragged_in(self, reply: Reply) -> RaggedFields | None:
        """Returns the ragged fields of a reply of this table, or of a mix that starts with it."""
        if not has_lengths(reply.result):
            return None
        self.follow(next((own for _, own in named_epochs(reply.epoch)), reply.epoch))
        return self.spec.ragged

    def refresh(self) -> TableSpec:
        self.spec = TableSpec(self.target.call(Call(self.spec.path, DESCRIBE)).result)
        return self.spec

    def field(self, name: str) -> Field:
        if name not in self.spec.fields:
            known = ", ".join(self.spec.fields)
            hint = "; for priorities there is update_priorities" if name == "_priority" else ""
            raise InvalidError(f"table {self.spec.name!r} has no field {name!r}, only {known}{hint}")
        if why := self.spec.why_fixed(name):
            raise InvalidError(f"{name!r} cannot be updated in table {self.spec.name!r}: {why}")
        if self.spec.draws_remove_rows:
            raise InvalidError(f"table {self.spec.name!r} is a queue, so the rows of its batches are gone")
        return self.spec.fields[name]


def check_priorities(tables: Sequence[Updatable]) -> None:
    """Raises unless some of the tables has priorities."""
    if not any(t.spec.has_priorities for t in tables) and not any(t.refresh().has_priorities for t in tables):
        samplers = " and ".join(f"table {t.spec.name!r} is {t.spec.sampler_name}" for t in tables)
        raise InvalidError(
            f"{samplers}, and only a prioritized one has priorities, or one with evict='lowest'"
        )


def copy_fields(
    tables: Sequence[Updatable], ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any]
) -> dict[str, Column]:
    """Returns the ids and the values, if every table can take them."""
    try:
        return _copy_fields(tables, ids, values, batch)
    except InvalidError:
        for table in tables:
            table.refresh()
    return _copy_fields(tables, ids, values, batch)


def _copy_fields(
    tables: Sequence[Updatable], ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any]
) -> dict[str, Column]:
    lead, columns = tuple(ids.shape), {}
    for name, value in _with_ragged(tables[0].spec.ragged, values, batch, lead).items():
        field, *others = {table.field(name) for table in tables}
        if others:
            raise InvalidError(f"the tables of the mix differ in {name!r}: {field} and {others[0]}")
        columns[name] = copy_column(name, value, field, lead)
    if not columns:
        raise InvalidError("the update has no fields")
    return {"_id": copy_column("_id", ids, _ID, lead), **columns}


def _with_ragged(
    ragged: RaggedFields | None, values: Mapping[str, Any], batch: Mapping[str, Any], lead: tuple[int, ...]
) -> dict[str, Any]:
    """Flattens the values. The ragged ones are checked against the batch's lengths."""
    if not ragged:
        return flatten(values)
    columns = ragged.as_columns(values, lead, lambda _, value: cuda_ordinal(value) is not None)
    for name, column in columns.items():
        if isinstance(column, Ragged) and (key := f"{LENGTH}{column._axis}") in batch:
            held = as_array(key, batch[key])
            check_same_lengths(str(column._axis), ("the batch", held), (f"its new {name!r}", column.lengths))
    return columns


class TableStream(SampleStream):
    def __init__(
        self, table: Updatable, params: Mapping[str, Any], pace: Pace, gpu: WantedGpu | None
    ) -> None:
        self.table, spec = table, table.spec
        super().__init__(
            table.target, Call(spec.path, spec.draw_verb, params), f"table {spec.name!r}", pace, gpu
        )

    def set_priorities(self, ids: Any, priorities: Any, epoch: str | None) -> None:
        if epoch != self.table.last_epoch:
            self.table.follow(epoch)
        if not self.table.spec.has_priorities:
            check_priorities([self.table])
        self._pending.append(make_update(ids, priorities, epoch))
        if self._closed:
            self.close(NO_WAIT)

    def set_fields(
        self, ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any], epoch: str | None
    ) -> None:
        self.table.follow(epoch)
        self.add_update(make_rewrite(copy_fields([self.table], ids, values, batch), epoch))

    def _send(self, update: ReadyUpdate, stamp: Stamp, options: Options) -> None:
        call = Call(self.call.path, UPDATE, inputs=update, epoch=update.epoch, stamp=stamp)
        send_update(self._target, call, options, was_checked=True)
