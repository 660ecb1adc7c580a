"""The ids of groups, and opening them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from .._data.arrays import Array, as_array
from .._errors import AlreadyAppliedError, ConflictError, Error, NotFoundError
from .._fields import convert
from .._shards.ids import shard_of
from .._shards.target import sender_to_owner
from .._transport.call import Call, Reply, bare_epoch, resource_path
from .._transport.claims import Claim
from .._transport.retry import LAST_TRY, Options
from .._transport.server import Target
from .._transport.verbs import SEAL
from .keeper import RETRY_SECONDS, keeper_of
from .taker import Taker

_MOST_REMEMBERED = 1 << 16


class GroupId(int):
    """A group's id, which keeps the epoch of its table through copies and pickle."""

    epoch: str | None

    def __new__(cls, group: int, epoch: str | None = None) -> "GroupId":
        made = super().__new__(cls, group)
        made.epoch = epoch
        return made


class RecentGroups:
    """The groups that a table opened last. They give an epoch to ids that have become plain numbers."""

    def __init__(self) -> None:
        self._epochs: dict[int, str | None] = {}
        self._older: dict[int, str | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentGroups, ()  # a copy would take a later group with the same id for one of these

    def note(self, groups: list[GroupId]) -> None:
        if len(self._epochs) >= _MOST_REMEMBERED:
            self._epochs, self._older = {}, self._epochs
        self._epochs.update({int(group): group.epoch for group in groups})

    def read(self, group: Any, current: str) -> tuple[Array, str | None]:
        """Returns one id or several as an array, and their epoch. Unknown ones count as `current`."""
        ids = convert("_group", as_array("group", group), "int64")
        if epoch := getattr(group, "epoch", None):
            return ids, epoch
        each = group if isinstance(group, list | tuple) and ids.ndim == 1 else np.unique(ids).tolist()
        return ids, _common_epoch(each, self._epoch_of, current)

    def _epoch_of(self, group: Any) -> str | None:
        return getattr(group, "epoch", None) or self._epochs.get(int(group)) or self._older.get(int(group))


def _common_epoch(groups: Sequence[Any], epoch_of: Callable[[Any], str | None], current: str) -> str:
    """Returns one epoch for groups that were opened at different times, such as around a restart."""
    latest = current.split(",")
    by_shard: list[set[str]] = [set() for _ in latest]
    for group, index in zip(groups, shard_of(np.array(groups, np.int64)).tolist(), strict=True):
        if len(own := (epoch_of(group) or current).split(",")) != len(latest):
            raise ConflictError(
                f"the group comes from {len(own)} servers, but this table is on {len(latest)}"
            )
        if 0 <= index < len(latest) and own[index]:
            by_shard[index].add(own[index])
    for index, epochs in enumerate(by_shard):
        if len(bare := {str(bare_epoch(epoch)) for epoch in epochs}) > 1:
            raise ConflictError(
                "the groups come from different tables of this name, or from before a restore"
            )
        if epochs:
            latest[index] = (epochs if len(epochs) == 1 else bare).pop()
    return ",".join(latest)


class Opener(Taker):
    """Its source is the table's name. A group that no caller has got is sealed, which drops it."""

    _AMOUNTS: ClassVar = {"n": None, "version": None}

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        self._clean(claim, options)
        claim.ask(self._target.call, call, options)
        assert claim.rows
        return claim.rows, None

    def undo(self, rows: Reply) -> None:
        if len(rows.result["_group"]):
            call = Call(resource_path("tables", self._source[0]), SEAL, {}, dict(rows.result), rows.epoch)
            sealing = _Sealing(self._target, call)
            try:
                with suppress(Error):
                    sealing.tend()
            finally:
                keeper_of(self._target).watch(sealing)


class _Sealing:
    """Seals some groups on one server, for as long as a call would retry."""

    def __init__(self, target: Target, call: Call) -> None:
        self._send, self._call = sender_to_owner(target), call
        self._due: float | None = time.monotonic() + RETRY_SECONDS
        self._give_up_at = time.monotonic() + target.servers[0].retry

    def due(self) -> float | None:
        return self._due

    def tend(self) -> None:
        now = time.monotonic()
        self._due = now + RETRY_SECONDS if now < self._give_up_at else None
        with suppress(AlreadyAppliedError, ConflictError, NotFoundError):
            self._send(self._call, LAST_TRY)
        self._due = None

    def wind_up(self) -> None:
        if self._due is not None:
            self.tend()
