"""Appends each group's or stream's rows to one shard, and leaves a gap where a stream may have moved."""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._data.spec import TableSpec
from .._data.steps import hash_streams
from .._errors import ConflictError, Error, NoSessionError, NotReadyError, PartlyAppliedError
from .._transport import interrupts
from .._transport.call import Call, Reply
from .._transport.outbox import OUT_OF_ORDER
from .._transport.retry import Options, deadline_after, silence_within
from .ids import group_by_shard, join_rows, local_ids, pick_rows, shard_of
from .members import Shards, warn

_POLL_SECONDS = 0.1

_random = random.SystemRandom()


def group_by_home(streams: Array, homes: int) -> dict[int, Array]:
    """Spreads streams over so many shards or partitions, and returns the places of each one's rows."""
    return group_by_shard(hash_streams(streams, 32) * homes >> 32)


class _Route(NamedTuple):
    """Where the streams of one home shard go now."""

    shard: int
    returns: tuple[int, int]  # of the home and of this shard, when the route was chosen
    since: int  # the streams' rows below this id on that shard are from before the move


class StreamRouter:
    """A stream's number decides its home. While that is down, the nearest one before it stands in.

    Every append has `since`, so a shard also ends the streams that it held before it restarted. That covers
    the moves which other processes made meanwhile.
    """

    def __init__(self, shards: Shards, table: TableSpec) -> None:
        self._shards, self._has_streams, self._has_groups = shards, table.has_streams, bool(table.group_size)
        self._routes = {home: _Route(home, (0, 0), 0) for home in range(len(shards.servers))}

    def by_home(self, rows: Columns) -> dict[int, Array]:
        """Returns the places of each shard's rows. Rows that open their own groups all follow the first."""
        if "_group" in rows:
            return group_by_shard(shard_of(rows["_group"]))
        streams = rows["_stream"]
        homes = group_by_home(streams[:1] if self._has_groups else streams, len(self._shards.servers))
        return dict.fromkeys(homes, np.arange(len(streams))) if self._has_groups else homes

    def append(self, call: Call, rows: Columns, options: Options) -> Reply:
        deadline, count = deadline_after(options.timeout), len(next(iter(rows.values())))
        if count and ("_stream" in rows or "_group" in rows):
            homes = self.by_home(rows)
        else:
            homes = {_random.choice(self._shards.live(options)): np.arange(count)}
        parts: list[Columns] = []
        epochs: dict[int, str | None] = {}
        deliver: Callable[[int, Call, Options], tuple[int, Reply]] = self._deliver
        if count and "_group" in rows:
            deliver = self._deliver_to_group
        elif self._has_groups and ("_step" in rows or "_stream" not in rows or not self._has_streams):
            # A stream with no steps stays home: if it moved, it could be joined over the gap.
            deliver = self._deliver_anywhere
        for home, part in {home: pick_rows(rows, places) for home, places in homes.items()}.items():
            left = max(0.0, deadline - time.monotonic())
            try:
                on_one = options._replace(timeout=left, silence=silence_within(options.timeout))
                index, reply = deliver(home, call.replace(inputs=part), on_one)
            except Error as error:
                if not parts:
                    raise
                raise _partly_applied(parts, list(homes.values()), count, error) from error
            interrupts.defer()
            parts.append(reply.result)
            epochs.setdefault(index, reply.epoch)
        return Reply(join_rows(parts, list(homes.values())), self._shards.epoch_with(epochs))

    def _deliver_to_group(self, index: int, call: Call, options: Options) -> tuple[int, Reply]:
        """No other shard can take these rows. If theirs has lost its groups, they are refused."""
        shards, rows = self._shards, call.inputs
        refused = Reply({"_id": np.full(len(rows["_group"]), -1, np.int64)}, None)
        if not 0 <= index < len(shards.servers):
            return index, refused
        epoch = shards.epochs_in(call.epoch)[index] or None if call.epoch else None
        local = {**rows, "_group": local_ids(rows["_group"], index)}
        params = {"since": call.params.get("since"), "version": call.params.get("version")}
        try:
            return index, shards.insist(
                index, call.replace(params=params, inputs=local, epoch=epoch), options
            )
        except ConflictError as error:
            if isinstance(error, NoSessionError) or not shards.has_lost(index, epoch):
                raise
            warn(shards.servers[index], error)
            return index, refused

    def _deliver_anywhere(self, home: int, call: Call, options: Options) -> tuple[int, Reply]:
        """Rows that open their own groups go to any shard that has room, and to their home if that has."""
        deadline, wait, count = deadline_after(options.timeout), 0.0, len(self._shards.servers)
        while True:
            for other in range(home, home + count):
                timeout = max(0.0, min(wait, deadline - time.monotonic()))
                try:
                    return self._deliver(other % count, call, options._replace(timeout=timeout))
                except NotReadyError as error:
                    refusal = error
            if time.monotonic() >= deadline:
                raise refusal
            wait = _POLL_SECONDS

    def _deliver(self, home: int, call: Call, options: Options) -> tuple[int, Reply]:
        try:
            while True:
                index, since = self._shards.in_doubt_on(options.sequencer), 0
                if index is None:
                    if not (route := self._route(home, options)):
                        continue
                    index, since = route.shard, route.since
                params = {"since": since, **call.params} | ({} if self._has_streams else {"since": None})
                if reply := self._shards.try_change(index, call.replace(params=params, epoch=None), options):
                    if since and (local_ids(reply.result["_id"][:1], index) < since).any():
                        self._routes.pop(home, None)  # the shard has lost rows, or the whole table
                    return index, reply
        finally:
            if call.params == OUT_OF_ORDER:  # a new route puts a gap after these rows too
                self._routes.pop(home, None)

    def _route(self, home: int, options: Options) -> _Route | None:
        """Returns None if the shard that it chose turns out to be down."""
        shards = self._shards
        index = min(shards.live(options), key=lambda index: (home - index) % len(shards.servers))
        returns, route = (shards.returns[home], shards.returns[index]), self._routes.get(home)
        if route and (route.shard, route.returns) == (index, returns):
            return route
        for description in shards.each([index], shards.describe).values():
            self._routes[home] = route = _Route(index, returns, description["appended"])
            return route
        return None


def _partly_applied(parts: list[Columns], places: list[Array], count: int, cause: Error) -> Error:
    ids = np.full(count, -1, np.int64)
    for part, where in zip(parts, places, strict=False):
        ids[where] = part["_id"]
    error = PartlyAppliedError(
        f"{(ids >= 0).sum()} of {count} rows were appended, and then a shard failed: {cause}"
    )
    error.ids = ids
    return error
