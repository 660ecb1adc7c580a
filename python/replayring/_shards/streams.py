"""Appends each stream's rows to one shard, and leaves a gap wherever a stream may have been on another."""

import random
import time
from typing import NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._data.steps import hash_streams
from .._errors import Error, PartlyAppliedError
from .._transport.call import Call, Reply
from .._transport.outbox import OUT_OF_ORDER
from .._transport.retry import Options, deadline_after, silence_within
from .ids import group_by_shard, join_rows, local_ids, pick_rows
from .members import Shards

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

    def __init__(self, shards: Shards, has_streams: bool) -> None:
        self._shards, self._has_streams = shards, has_streams
        self._routes = {home: _Route(home, (0, 0), 0) for home in range(len(shards.servers))}

    def by_home(self, streams: Array) -> dict[int, Array]:
        return group_by_home(streams, len(self._shards.servers))

    def append(self, call: Call, rows: Columns, options: Options) -> Reply:
        deadline, count = deadline_after(options.timeout), len(next(iter(rows.values())))
        if count and "_stream" in rows:
            groups = self.by_home(rows["_stream"])
        else:
            groups = {_random.choice(self._shards.live(options)): np.arange(count)}
        parts: list[Columns] = []
        epochs: dict[int, str | None] = {}
        for home, places in groups.items():
            left = max(0.0, deadline - time.monotonic())
            try:
                part = call.replace(inputs=pick_rows(rows, places))
                index, reply = self._deliver(
                    home, part, options._replace(timeout=left, silence=silence_within(options.timeout))
                )
            except Error as error:
                if not parts:
                    raise
                raise _partly_applied(parts, list(groups.values()), count, error) from error
            parts.append(reply.result)
            epochs.setdefault(index, reply.epoch)
        return Reply(join_rows(parts, list(groups.values())), self._shards.epoch_with(epochs))

    def _deliver(self, home: int, call: Call, options: Options) -> tuple[int, Reply]:
        try:
            while True:
                index, since = self._shards.in_doubt_on(options.sequencer), 0
                if index is None:
                    if not (route := self._route(home, options)):
                        continue
                    index, since = route.shard, route.since
                params = {"since": since, **call.params} if self._has_streams else {}
                if reply := self._shards.try_change(index, call.replace(params=params), options):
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
