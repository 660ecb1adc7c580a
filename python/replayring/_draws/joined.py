"""The samples of a mix whose tables are on several servers. Each is drawn by itself, and joined here.

The batch is the one that a single server would make of the same draws.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from .._data.arrays import Array, Columns
from .._data.priorities import make_update
from .._data.spec import TableSpec
from .._data.updates import Column, columns_of, cut, make_rewrite
from .._errors import Error, InvalidError
from .._fields import HAS
from .._ragged import LENGTH, Ragged
from .._transport.call import Reply, named_epochs
from .._transport.retry import NO_WAIT, Options
from .._transport.session import SlotMemory
from .table import TableStream, Updatable, check_priorities, copy_fields

_DEFAULT_GAMMA = 0.99


class Joiner:
    """Knows what to ask of each table, and how to make one batch of the replies."""

    def __init__(self, tables: Sequence[Updatable], params: Sequence[Mapping[str, Any]]) -> None:
        self._tables = tables
        self._names, self.params = [table.spec.name for table in tables], [dict(some) for some in params]
        self._wanted = None if params[0]["fields"] is None else params[0]["fields"].split(",")
        leaders = [place for place, some in enumerate(params) if some["n_step"] is not None]
        # Rows with no n_step, beside others that have one, get their `_discount` here. These go by place.
        self._gammas = {
            i: self._gamma(i, leaders) for i in range(len(params)) if leaders and i not in leaders
        }
        self.flags: dict[int, str] = {}  # the field that says that a row is terminated, or ""
        self._leader = tables[leaders[0] if leaders else 0]
        self._specs: list[TableSpec] = []  # that the flags are from
        for place in self._gammas:
            self.params[place]["gamma"] = None
        self._choose_flags()

    def _choose_flags(self) -> bool:
        """Follows the tables' specs, and reports whether that has changed a flag."""
        if (specs := [table.spec for table in self._tables]) == self._specs:
            return False
        flags = {place: _terminated(specs[place], self._leader.spec) for place in self._gammas}
        for place, flag in flags.items():
            if self._wanted is not None:
                self.params[place]["fields"] = ",".join(filter(None, {*self._wanted, flag}))
        was, self.flags, self._specs = self.flags, flags, specs
        return flags != was

    def draw(self, ask: Callable[[], Sequence[Reply]]) -> Reply:
        """`ask` gets a reply from each table, by `params`. It is called again if an alter changes a flag."""
        while True:
            try:
                replies = ask()
            except InvalidError:  # the flag that it named may be gone
                for table in self._tables if self._gammas else ():
                    table.refresh()
                if not self._choose_flags():
                    raise
                continue
            for table, reply in zip(self._tables, replies, strict=True):
                if self._gammas and reply.epoch != table.last_epoch:
                    table.follow(reply.epoch)
            if not self._choose_flags():
                return self._join(replies)

    def _gamma(self, place: int, leaders: Sequence[int]) -> float:
        asked = [place] if self.params[place]["gamma"] is not None else leaders
        gammas = {_DEFAULT_GAMMA if (g := self.params[i]["gamma"]) is None else float(g) for i in asked}
        if len(gammas) > 1 or not 0 <= min(gammas) <= 1:
            raise InvalidError(f"table {self._names[place]!r} needs a gamma from 0 to 1 for its _discount")
        return gammas.pop()

    def _join(self, replies: Sequence[Reply]) -> Reply:
        parts: list[Columns] = [reply.result for reply in replies]
        for table, reply in zip(self._tables, replies, strict=True):
            if ragged := table.ragged_in(reply):
                ragged.group(reply.result)
        for place, gamma in self._gammas.items():
            part, flag = parts[place], self.flags[place]
            if flag and flag not in part:
                raise InvalidError(f"table {self._names[place]!r} gave no flag {flag!r} while it was altered")
            if f"_mask.{flag}" in part:
                raise InvalidError(f"steps of {flag!r} leave no one flag for _discount; give n_step=1")
            part["_discount"] = np.full(len(part["_id"]), gamma, np.float32)
            if flag:
                part["_discount"][part[flag].ravel() != 0] = 0
        batch = {}
        for name in dict.fromkeys(name for part in parts for name in part):
            if self._is_given(name, parts):
                batch[name] = self._concatenate(name, parts)
        if self._wanted is None and all(name.startswith("_") for name in batch):
            raise InvalidError(f"the tables of the mix share no field: {self._list_fields(parts)}")
        batch["_table"] = np.repeat(np.arange(len(parts)), [len(part["_id"]) for part in parts])
        epochs = zip(self._names, replies, strict=True)
        return Reply(batch, ",".join(f"{name}={reply.epoch}" for name, reply in epochs))

    def _is_given(self, name: str, parts: Sequence[Columns]) -> bool:
        is_shared = all(name in part for part in parts)
        if name.startswith(HAS):
            return self._is_given(name.removeprefix(HAS), parts)
        if name.startswith(LENGTH) or name in ("_group", "_version"):
            return is_shared
        return name.startswith("_") or (is_shared and (self._wanted is None or name in self._wanted))

    def _list_fields(self, parts: Sequence[Columns]) -> str:
        fields = (", ".join(sorted(name for name in part if not name.startswith("_"))) for part in parts)
        return "; ".join(f"table {name!r} has {own}" for name, own in zip(self._names, fields, strict=True))

    def _concatenate(self, name: str, parts: Sequence[Columns]) -> Array:
        giver = next(place for place, part in enumerate(parts) if name in part)
        like, pieces = parts[giver][name], []
        for table, part in zip(self._names, parts, strict=True):
            if (piece := part.get(name)) is None:
                if not (name.startswith(("_mask.", HAS)) and name.partition(".")[2] in part):
                    gives = f"table {self._names[giver]!r} gives {name!r}"
                    raise InvalidError(f"{gives}, and table {table!r} has nothing to go with it")
                # The field came whole from the drawn row, or is not late in this table.
                piece = np.ones((len(part["_id"]), *like.shape[1:]), bool)
            elif _kind(piece) != _kind(like):
                raise InvalidError(
                    f"each draw's {name!r} is {_kind(like)} from table "
                    f"{self._names[giver]!r} and {_kind(piece)} from table {table!r}; "
                    "a mix needs the same windows and steps, and leaves out a field that is not in its fields"
                )
            pieces.append(piece)
        return np.concatenate(pieces)


def _kind(column: Any) -> str:
    """Describes one draw's value. Columns of one kind can be joined."""
    if isinstance(column, Ragged):
        return f"{column.dtype} {[*column.lengths.shape[1:], column._axis, *column.values.shape[1:]]}"
    return f"{column.dtype} {list(column.shape[1:])}"


def _terminated(spec: TableSpec, leader: TableSpec) -> str:
    flag = (spec if spec.has_episodes else leader).episode_roles.get("terminated", "")
    if flag and (flag not in spec.fields or np.prod(spec.fields[flag].shape) != 1):
        raise InvalidError(
            f"table {spec.name!r} has no flag {flag!r}, so its rows can have no _discount "
            f"to go with the n_step of table {leader.name!r}"
        )
    return flag


class JoinedStream:
    """Each table has a stream of its own, which prefetches and carries its share of the updates."""

    slot_memory: SlotMemory = "none"  # joining copies

    def __init__(self, streams: Sequence[TableStream], joiner: Joiner) -> None:
        self._streams, self._joiner, self.depth = streams, joiner, streams[0].depth
        self._tables = [stream.table for stream in streams]
        ends = list(accumulate(params["n"] for params in joiner.params))
        self._rows = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._flags = joiner.flags  # that the streams were drawn for
        self._drawn: list[Reply] = []  # for a batch whose next table then raised

    @property
    def beta(self) -> float | None:
        return next((stream.beta for stream in self._streams if stream.beta is not None), None)

    @beta.setter
    def beta(self, beta: float | None) -> None:
        for stream in self._streams:
            stream.beta = beta

    def next(self) -> Reply:
        return self._joiner.draw(self._ask)

    def _ask(self) -> list[Reply]:
        drawn, self._drawn = self._drawn, []
        if self._flags != self._joiner.flags:  # what was drawn ahead may lack the new ones
            for stream, params in zip(self._streams, self._joiner.params, strict=True):
                stream.draw_again(params["fields"])
            drawn, self._flags = [], self._joiner.flags
        try:
            for stream in self._streams[len(drawn) :]:
                drawn.append(stream.next())
        except BaseException:
            self._drawn = drawn
            raise
        return drawn

    def set_priorities(self, ids: Any, priorities: Any, epoch: str | None) -> None:
        self._follow(epoch)
        check_priorities(self._tables)
        self._divide(columns_of(make_update(ids, priorities, epoch)), epoch)

    def set_fields(
        self, ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any], epoch: str | None
    ) -> None:
        self._follow(epoch)
        self._divide(copy_fields(self._tables, ids, values, batch), epoch)

    def _follow(self, epoch: str | None) -> None:
        for table, (_, own) in zip(self._tables, named_epochs(epoch), strict=True):
            table.follow(own)

    def _divide(self, values: dict[str, Column], epoch: str | None) -> None:
        """Every stream has its share before a closed one sends, which may fail."""
        for stream, rows, (_, own) in zip(self._streams, self._rows, named_epochs(epoch), strict=True):
            if stream.table.spec.has_priorities or "_priority" not in values:
                stream.hold_update(make_rewrite(cut(values, rows), own))
        if self._streams[0].is_closed:
            self.close(NO_WAIT)

    def close(self, options: Options) -> None:
        for stream in self._streams:
            stream.stop()
        errors = []
        for stream in self._streams:
            try:
                stream.close(options)
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _close_quietly(self) -> None:
        for stream in self._streams:
            stream._close_quietly()
