"""Which table each group's id came from. After a restore, the same id is given to another group."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array, as_array
from .._errors import ConflictError
from .._fields import convert
from .._shards.ids import shard_of
from .._transport.call import bare_epoch
from .groups import GroupId

_MOST_REMEMBERED = 1 << 16

_Origin = tuple[int, str]  # an id and its epoch. An epoch with no timeline is only a guess


class NamedGroups(NamedTuple):
    """The groups that one call names."""

    ids: Array
    origins: list[_Origin]  # of each id
    are_plain: bool  # none came with its epoch

    def epoch(self, current: str) -> str:
        """Returns one epoch for groups that were opened at different times, such as around a restart."""
        latest = current.split(",")
        by_shard: list[set[str]] = [set() for _ in latest]
        for origin in set(self.origins):
            index, own = _on_shard(origin, len(latest))
            if own:
                by_shard[index].add(own)
        for index, epochs in enumerate(by_shard):
            if len(bare := {str(bare_epoch(epoch)) for epoch in epochs}) > 1:
                raise ConflictError(
                    "the groups come from different tables of this name, or from before a restore"
                )
            if epochs:
                latest[index] = (epochs if len(epochs) == 1 else bare).pop()
        return ",".join(latest)

    def without_stale(self, current: str) -> "NamedGroups | None":
        """Puts -1, which names no group, for those known to be of an earlier table. Is None if none is."""
        latest, stale = current.split(","), set()
        for origin in set(self.origins):
            index, own = _on_shard(origin, len(latest))
            if "." in own and bare_epoch(own) != latest[index]:
                stale.add(origin)
        if not stale:
            return None
        is_stale = np.reshape([origin in stale for origin in self.origins], self.ids.shape)
        origins = [(-1, current) if origin in stale else origin for origin in self.origins]
        return self._replace(ids=np.where(is_stale, -1, self.ids), origins=origins)


def _on_shard(origin: _Origin, shards: int) -> tuple[int, str]:
    """Returns a group's shard, and that shard's epoch, which is empty if there is no such shard."""
    group, epochs = origin[0], origin[1].split(",")
    if len(epochs) != shards:
        raise ConflictError(f"the group comes from {len(epochs)} servers, but this table is on {shards}")
    index = int(shard_of(np.array([group], np.int64))[0])
    return index, epochs[index] if 0 <= index < shards else ""


@dataclass(slots=True)
class _Opened:
    epoch: str
    room: float  # for the rows that have yet to be sent to it. With none, its opener has done with it


class RecentGroups:
    """The groups that a table opened last. They give an epoch to ids that have become plain numbers."""

    def __init__(self) -> None:
        self._newer: dict[int, list[_Opened]] = {}
        self._older: dict[int, list[_Opened]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentGroups, ()  # a copy would take a later group with the same id for one of these

    def note_opened(self, groups: Iterable[GroupId], size: int) -> None:
        if len(self._newer) >= _MOST_REMEMBERED:
            self._newer, self._older = {}, self._newer
        for group in groups:
            in_use = [opened for opened in self._with_id(group) if opened.room > 0]
            self._newer[int(group)] = [*in_use, _Opened(str(group.epoch), size)]

    def note_sent(self, groups: NamedGroups, rows: float, current: str) -> None:
        """Counts a call's rows towards its groups. Infinitely many end them.

        A stale group is only done with once its rows have come under its plain number. Such a caller has no
        other name for the next group with that id.
        """
        each = rows / max(1, groups.ids.size)
        if not groups.are_plain:
            groups = groups.without_stale(current) or groups
        for (group, epoch), times in Counter(groups.origins).items():
            for opened in self._with_id(group):
                if opened.epoch == epoch:
                    opened.room -= times * each

    def read(self, given: Any, current: str) -> NamedGroups:
        """Reads one id or several. Plain numbers that this table did not open count as `current`."""
        ids = convert("_group", as_array("group", given), "int64")
        numbers = ids.ravel().tolist()
        if isinstance(given, list | tuple) and ids.ndim == 1:
            carried = [getattr(group, "epoch", None) for group in given]
        else:
            carried = [getattr(given, "epoch", None)] * len(numbers)
        pairs = list(zip(numbers, carried, strict=True))
        origins = {pair: (pair[0], pair[1] or self._epoch_of(pair[0]) or current) for pair in set(pairs)}
        return NamedGroups(ids, [origins[pair] for pair in pairs], not any(carried))

    def _epoch_of(self, group: int) -> str | None:
        every = self._with_id(group)
        in_use = [opened for opened in every if opened.room > 0] or every[-1:]
        if len(in_use) > 1:
            raise ConflictError(
                f"the number {group} may mean a group from before the table was restored, or one from after: "
                "give the GroupId that open returned, or a list of them"
            )
        return in_use[0].epoch if in_use else None

    def _with_id(self, group: int) -> list[_Opened]:
        return self._newer.get(group) or self._older.get(group, [])
