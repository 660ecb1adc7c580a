"""The updates that ride on samples: new values of fields, and how updates of any kind are joined."""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from .._cuda.arrays import Download, can_copy, cuda_ordinal
from .._errors import Error
from .._fields import ROW_EXTRAS, Field, check_shape, conform, numpy_dtype
from .._ragged import Ragged, unchecked, with_values
from . import safetensors
from .arrays import Array, Columns, as_array
from .priorities import LateUpdate, Update

_POLL_SECONDS = 0.001


class LateColumn(NamedTuple):
    """One column of an update, which is on its way from a GPU and is not yet checked."""

    download: Download
    field: Field
    lead: tuple[int, ...]
    rows: slice = slice(None)  # the part of it that the update takes
    ragged: Ragged | None = None  # has the lengths, if the download is its steps

    def arrive(self, name: str) -> Any:
        values = self.download.result()
        values = values if values.ndim else np.full(self.lead, values)  # one priority for all
        values = conform(name, values, self.field, self.lead)
        return (values if self.ragged is None else with_values(self.ragged, values))[self.rows]

    @property
    def nbytes(self) -> int:
        return math.prod(self.lead + self.field.shape) * numpy_dtype(self.field.dtype).itemsize


Column = Array | LateColumn


@dataclass(slots=True)
class Rewrite:
    """The tensors of an update, `_id` among them, in memory of their own, and the epoch of the ids."""

    values: Columns
    epoch: str | None

    def encode(self, _channel: Any) -> tuple[list[bytes | memoryview], str]:
        return safetensors.encode(self.values), ""

    def columns(self) -> Columns:
        return dict(self.values)


class LateRewrite(NamedTuple):
    """A rewrite with some columns that are on their way from a GPU."""

    values: dict[str, Column]
    epoch: str | None

    def arrive(self) -> Rewrite:
        named = self.values.items()
        return Rewrite(
            {name: x.arrive(name) if isinstance(x, LateColumn) else x for name, x in named}, self.epoch
        )


ReadyUpdate = Update | Rewrite
AnyUpdate = ReadyUpdate | LateUpdate | LateRewrite


def copy_column(name: str, value: Any, field: Field, lead: tuple[int, ...]) -> Column:
    """Checks a value for each row, and copies it. The caller may change it as soon as this returns."""
    if type(value) is not np.ndarray and isinstance(value, Ragged):
        return _copy_ragged(name, value, field)
    if type(value) is not np.ndarray and (ordinal := cuda_ordinal(value)) is not None and can_copy(value):
        check_shape(name, tuple(value.shape), lead + field.shape)
        if math.prod(lead):
            return LateColumn(Download(name, value, ordinal), field, lead)
    return np.array(conform(name, as_array(name, value), field, lead), order="C")


def _copy_ragged(name: str, rows: Ragged, field: Field) -> Column:
    steps = copy_column(name, rows.values, field, (rows.values.shape[0],))
    if isinstance(steps, LateColumn):
        return steps._replace(ragged=unchecked(None, rows.lengths.copy(), rows._axis))
    return cast(Array, unchecked(steps, rows.lengths.copy(), rows._axis))


def make_rewrite(values: dict[str, Any], epoch: str | None) -> Rewrite | LateRewrite:
    return (LateRewrite if LateColumn in map(type, values.values()) else Rewrite)(values, epoch)


def columns_of(update: AnyUpdate) -> dict[str, Column]:
    if isinstance(update, LateUpdate):
        ids = np.frombuffer(update.ids, "<i8")
        return {"_id": ids, "_priority": LateColumn(update.priorities, ROW_EXTRAS["_priority"], ids.shape)}
    return dict(update.columns() if isinstance(update, Update) else update.values)


def cut(values: dict[str, Column], rows: slice) -> dict[str, Column]:
    return {
        name: x._replace(rows=rows) if isinstance(x, LateColumn) else x[rows] for name, x in values.items()
    }


def merge(updates: Iterable[AnyUpdate]) -> list[AnyUpdate]:
    """Makes one update of neighbours that are for the same batch, such as its latents and its priorities."""
    merged: list[AnyUpdate] = []
    for update in updates:
        if merged and (both := _merge_two(merged[-1], update)):
            merged[-1] = both
        else:
            merged.append(update)
    return merged


def _merge_two(first: AnyUpdate, second: AnyUpdate) -> AnyUpdate | None:
    if first.epoch != second.epoch or (_is_priorities(first) and _is_priorities(second)):
        return None
    old, new = columns_of(first), columns_of(second)
    ids, others = old["_id"], new["_id"]
    if isinstance(ids, LateColumn) or isinstance(others, LateColumn):
        return None
    if ids.ndim < others.ndim:
        ids, others = others, ids
    if ids.ndim > others.ndim:  # priorities name a window by its first id
        is_same = ids[:, 0].tobytes() == others.tobytes()
    else:
        is_same = ids.tobytes() == others.tobytes()
    if not is_same:
        return None
    return make_rewrite({**old, **new, "_id": ids}, first.epoch)


def _is_priorities(update: AnyUpdate) -> bool:
    return isinstance(update, Update | LateUpdate)


def kind_of(update: AnyUpdate) -> Hashable:
    """Updates of one kind can be joined."""
    if isinstance(update, Update | LateUpdate):
        return update.epoch
    return update.epoch, frozenset(update.values)


def body_bytes(update: AnyUpdate) -> int:
    if isinstance(update, Update | LateUpdate):
        return len(update.ids) // 8 * 12
    return sum(column.nbytes for column in update.values.values())


def have_arrived(updates: Sequence[AnyUpdate]) -> bool:
    return all(map(_has_arrived, updates))


def _has_arrived(update: AnyUpdate) -> bool:
    if isinstance(update, LateRewrite):
        return all(x.download.is_done() for x in update.values.values() if isinstance(x, LateColumn))
    return not isinstance(update, LateUpdate) or update.priorities.is_done()


def arrive_by(deadline: float, updates: Sequence[AnyUpdate]) -> list[AnyUpdate]:
    """Returns those that are on the host by the deadline, for a caller that must not hang."""
    while not have_arrived(updates) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return list(filter(_has_arrived, updates))


def join(updates: Sequence[AnyUpdate], errors: deque[Error]) -> ReadyUpdate | None:
    """Waits for updates of one kind, and returns the valid ones as one. The others add to `errors`."""
    valid: list[Any] = []
    for update in updates:
        try:
            valid.append(update if isinstance(update, Update | Rewrite) else update.arrive())
        except Error as error:
            # A new error, since the traceback of this one would keep the arrays alive.
            call = "update_priorities" if _is_priorities(update) else "update"
            errors.append(type(error)(f"an {call} with a CUDA array was not applied: {error}"))
    if len(valid) < 2:
        return valid[0] if valid else None
    if isinstance(first := valid[0], Update):
        return Update(b"".join(u.ids for u in valid), b"".join(u.priorities for u in valid), first.epoch)
    return Rewrite(
        {name: np.concatenate([u.values[name] for u in valid]) for name in first.values}, first.epoch
    )
