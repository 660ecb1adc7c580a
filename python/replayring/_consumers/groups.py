"""The ids of groups, and opening them."""

from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from .._data.arrays import Array, as_array
from .._errors import AlreadyAppliedError, ConflictError, NotFoundError
from .._fields import convert
from .._shards.target import ShardedTable
from .._transport.call import Call, Reply, bare_epoch, resource_path
from .._transport.claims import Claim
from .._transport.retry import LAST_TRY, Options
from .._transport.verbs import SEAL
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
        return ids, _earliest(
            {getattr(one, "epoch", None) or self._recall(int(one)) for one in each}, current
        )

    def _recall(self, group: int) -> str | None:
        return self._epochs.get(group) or self._older.get(group)


def _earliest(epochs: set[str | None], current: str) -> str | None:
    """Returns one epoch for groups that were opened at different times, such as around a restart."""
    if len(epochs) == 1 and None not in epochs:
        return epochs.pop()
    by_shard = zip(*[(epoch or current).split(",") for epoch in epochs or [None]], strict=False)
    merged = []
    for own in map(set, by_shard):
        if len(bare := {bare_epoch(epoch) for epoch in own}) > 1 and "," not in current:
            raise ConflictError(
                "the groups come from different tables of this name, or from before a restore"
            )
        merged.append(own.pop() if len(own) == 1 else str(bare.pop() if len(bare) == 1 else ""))
    return ",".join(merged)


class Opener(Taker):
    """Its source is the table's name. A group that no caller has got is sealed, which drops it."""

    _AMOUNTS: ClassVar = {"n": None, "version": None}

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        self._clean(claim, options)
        claim.ask(self._target.call, call, options)
        assert claim.rows
        return claim.rows, None

    def undo(self, rows: Reply) -> None:
        target = self._target
        call = Call(resource_path("tables", self._source[0]), SEAL, {}, dict(rows.result), rows.epoch)
        if len(rows.result["_group"]):
            with suppress(AlreadyAppliedError, ConflictError, NotFoundError):
                (target.call_owner if isinstance(target, ShardedTable) else target.call)(call, LAST_TRY)
