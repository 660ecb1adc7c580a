"""A batch from a consumer, and what becomes of its leases."""

import concurrent.futures
import hashlib
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np

from .._batch import Batch
from .._data import safetensors
from .._data.arrays import Array, Columns, as_array
from .._errors import InvalidError, LeaseWarning, PartlyAppliedError, UnavailableError
from .._fields import HAS
from .groups import GroupId
from .leases import ACKED, HELD, LOST, RELEASED, RETURNED, TOLD, Leases

# Given ids, values and priorities, it returns the last two as columns.
Encode = Callable[[Array, Mapping[str, Any], Any], Columns]

_marks = count(1)  # each stands for one ack, with its retries


class Holding:
    """Ends a batch's leases as its user says, and tells the user of every one that was lost."""

    def __init__(
        self, leases: Leases, rows: Columns, late: Collection[str], written: set[str], encode: Encode
    ) -> None:
        """`written` has the late fields that the consumer's acks have given, and gains this batch's."""
        self.leases, self._encode, size = leases, encode, len(leases.states)
        self._lacks = {name: _lacking(rows.get(HAS + name), size) for name in late}
        self._written = written
        self._is_unwritten = np.zeros(size, bool)  # an ack with no values would leave it without them
        for name in written & self._lacks.keys():
            if HAS + name in rows:
                self._is_unwritten |= self._lacks[name]
        self._unsuccessful: set[int] = set()  # the acks with values that were asked for and have not returned
        self._raised: dict[bytes, int] = {}  # the marks of those that raised, by their rows and values

    def prepare_ack(
        self, values: Mapping[str, Any] | None, priorities: Any, rows: Any
    ) -> Callable[[], Array]:
        """Returns the ack. If it has values, `finish` acks nothing from now until it has succeeded."""
        mark = next(_marks)
        if values is not None or priorities is not None:
            self._unsuccessful.add(mark)
        return partial(self._ack, mark, {} if values is None else values, priorities, rows)

    def _ack(self, own_mark: int, values: Mapping[str, Any], priorities: Any, rows: Any) -> Array:
        places = self._places(rows)
        columns = self._encode(self.leases.ids[places], values, priorities)
        for name in self._lacks.keys() & columns.keys():
            self._is_unwritten |= self._lacks[name]
            self._written.add(name)
        mark = self._raised.get(_digest(places, columns), own_mark) if self._raised else own_mark
        try:
            self.leases.ack(places, columns, mark)
            self._unsuccessful.discard(own_mark)
            return self._tell("ack", places, mark if columns else None)
        except BaseException:
            self._raised[_digest(places, columns)] = mark
            raise

    def release(self, failed: bool, rows: Any) -> Array:
        self.leases.release(places := self._places(rows), bool(failed))
        return self._tell("release", places)

    def renew(self) -> Array:
        found = self.leases.renew(self._places(None))
        self._warn_missed("renewal", np.flatnonzero(~found & ~_was_ended(self.leases.states)))
        return found

    def finish(self) -> None:
        """Acks the rows that are still held. After an exception they may still be."""
        leases, states = self.leases, self.leases.states
        if leases.is_inherited:
            return
        try:
            leases.settle()
            unwritten = np.flatnonzero((states == HELD) & (self._is_unwritten | bool(self._unsuccessful)))
            if len(unwritten):
                leases.give_back(failed=True, places=unwritten)
                _warn(
                    f"{self._describe(unwritten)} were released as failed: another ack had values, "
                    "and they got none. To finish rows without values, call ack(rows=...)"
                )
            leases.ack(np.flatnonzero(states == HELD), {})
        except (UnavailableError, PartlyAppliedError) as error:
            if not leases.is_sharded:
                raise
            leases.let_go()
            _warn(f"some rows of consumer {leases.consumer!r} were not acked, and may come again: {error}")
        if leases.was_wound_up and len(returned := np.flatnonzero(states == RETURNED)):
            _warn(f"{self._describe(returned)} were not acked: closing the client had released them")
            states[returned] = TOLD
        self._tell("ack", np.flatnonzero(states == LOST))

    def _places(self, rows: Any) -> Array:
        every = np.arange(len(self.leases.states))
        if rows is None:
            return every
        index = rows if isinstance(rows, slice) else as_array("rows", rows)
        try:
            places = every[index if isinstance(index, slice) or index.size else slice(0)]
        except (IndexError, TypeError) as error:
            raise InvalidError(f"rows does not fit a batch of {len(every)}: {error}") from None
        if places.ndim != 1 or len(np.unique(places)) < len(places):
            raise InvalidError(f"rows is {rows!r:.80}, want a slice, a mask, or a list of different indexes")
        return places

    def _tell(self, what: str, places: Array, mark: int | None = None) -> Array:
        """Returns which were found. An ack with values has a `mark`, and finds only the rows it wrote."""
        states = self.leases.states[places]
        found: Array = states == (ACKED if what == "ack" else RELEASED)
        if mark:
            found &= self.leases.marks[places] == mark
        untold = places[found | (states == LOST)]
        self._warn_missed(what, places[~found & (bool(mark) | ~_was_ended(states))])
        self.leases.states[untold] = TOLD  # last, so that a retry after an interrupt is told too
        return found

    def _warn_missed(self, what: str, places: Array) -> None:
        if len(places):
            _warn(
                f"the {what} missed {self._describe(places)}, and wrote nothing to them: their leases had "
                "ended, or they had been removed"
            )

    def _describe(self, places: Array) -> str:
        """Python shows each text of a warning once, so this names a row."""
        first = self.leases.ids[places[0]].flat[0]
        return f"{len(places)} rows of consumer {self.leases.consumer!r}, from id {first}"


def _warn(message: str) -> None:
    """Blames the first line on the stack that is not ours."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = len(list(takewhile(lambda module: module.partition(".")[0] == "replayring", modules)))
    warnings.warn(message, LeaseWarning, stacklevel=ours + 1)


def _digest(places: Array, columns: Columns) -> bytes:
    digest = hashlib.sha256(places.tobytes())
    for piece in safetensors.encode(dict(sorted(columns.items()))):
        digest.update(piece)
    return digest.digest()


def _was_ended(states: Array) -> Array:
    """Marks the leases that the user's own calls have ended."""
    ended: Array = (states == ACKED) | (states == RELEASED) | (states == TOLD)
    return ended


def _lacking(has: Array | None, size: int) -> Array:
    return np.ones(size, bool) if has is None else np.asarray(~has.all(axis=tuple(range(1, has.ndim))))


def is_failure(kind: type[BaseException]) -> bool:
    """Reports whether an exception counts against the rows. Ctrl-C, an exit and a cancellation do not."""
    return issubclass(kind, Exception) and not issubclass(kind, concurrent.futures.CancelledError)


class ConsumedBatch(Batch):
    """Rows from a consumer. Their leases are renewed until they are acked or released, or this is dropped.

    As a context manager it acks at the end. An exception releases the rows as failed, and Ctrl-C or a
    cancellation releases them at no cost. A lease that turns out to be lost gives a `LeaseWarning`.
    """

    __slots__ = ("_groups", "_holding", "_put_back")

    def __init__(
        self,
        tensors: Mapping[str, Any],
        groups: Any,
        holding: Holding | None,
        put_back: Callable[[], object],
    ) -> None:
        """`groups` are the rows' groups, on the host. `put_back` undoes the consume, and does not wait."""
        super().__init__(tensors)
        self._groups, self._holding, self._put_back = groups, holding, put_back

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._tensors,)

    def __enter__(self) -> "ConsumedBatch":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not (holding := self._holding):
            return
        if kind:
            holding.leases.give_back(failed=is_failure(kind))
            return
        try:
            holding.finish()
        except BaseException:
            holding.leases.let_go()
            raise

    @property
    def is_leased(self) -> bool:
        """Whether the consumer has a lease. If not, the rows were finished by being given out."""
        return self._holding is not None

    def ack(
        self, values: Mapping[str, Any] | None = None, priorities: Any = None, *, rows: Any = None
    ) -> Array:
        """Finishes rows, writes their values and priorities in the same step, and returns which were found.

        `rows` picks some by a slice, a mask or their indexes. The values are then for just those.
        After an interrupt or an UnavailableError, the same call gives what the first one found.
        """
        return self._prepare_ack(values, priorities, rows=rows)()

    def _prepare_ack(
        self, values: Mapping[str, Any] | None = None, priorities: Any = None, *, rows: Any = None
    ) -> Callable[[], Array]:
        return self._held("ack").prepare_ack(values, priorities, rows)

    def renew(self) -> Array:
        """Starts the leases' time again now, and returns which were found."""
        return self._held("renew").renew()

    def release(self, *, failed: bool = False, rows: Any = None) -> Array:
        """Gives rows back, and returns which were found. With `failed`, that uses one of their attempts."""
        return self._held("release").release(failed, rows)

    def detach(self) -> None:
        """Stops renewing, and will not ack or release by itself. The leases are then for someone else."""
        self._held("detach").leases.detach()

    def by_group(self) -> dict[GroupId, Array]:
        """Returns the indexes of each group's rows, with the groups in the batch's order."""
        if (groups := self._groups) is None:
            raise InvalidError("the batch's table has no groups")
        places: dict[int, list[int]] = {}
        for place, group in enumerate(groups.tolist()):
            places.setdefault(group, []).append(place)
        return {GroupId(group, groups.epoch): np.array(rows) for group, rows in places.items()}

    def _held(self, what: str) -> Holding:
        if not self._holding:
            raise InvalidError(
                f"there is nothing to {what}: the consumer has no lease, so its rows are finished already"
            )
        return self._holding

    def _give_back(self) -> None:
        """Undoes the consume of a batch that no caller has got. It does not wait."""
        self._put_back()
