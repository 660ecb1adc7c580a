"""A table whose rows are spread over several servers."""

import random
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._cuda.fallback import SHARDED
from .._data.arrays import Array, Columns
from .._data.spec import TableSpec
from .._errors import ConflictError, InvalidError
from .._fields import ROW_EXTRAS, check_names, conform, conform_rows, convert
from .._transport.call import Call, Reply
from .._transport.retry import NO_WAIT, Options
from .._transport.server import Server
from .._transport.verbs import UPDATE
from .draw import dequeue, draw
from .ids import MOST_SHARDS, join_rows, local_ids, shard_of
from .members import Shards, warn

_TOTALLED = ("capacity", "size", "holes", "ready", "appended", "sampled", "bytes", "mass")
_DEFAULT_SCAN = 1000
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_random = random.SystemRandom()


class ShardedTable:
    """The target that spreads each call as its verb says. Its epoch lists the shards' epochs."""

    def __init__(self, servers: Sequence[Server], path: str, definition: Mapping[str, Any] | None) -> None:
        if len(servers) > MOST_SHARDS:
            raise InvalidError(f"got {len(servers)} servers, want at most {MOST_SHARDS}")
        self._shards = Shards(servers, path, definition)
        self._shards.open()
        self._spec = TableSpec(self._shards.description)
        # For each home shard: the shard that now takes its streams, and a salt to XOR with their numbers.
        self._routes = [(home, 0) for home in range(len(servers))]

    @property
    def description(self) -> Mapping[str, Any]:
        return {**self._shards.description, "epoch": ",".join(self._shards.epochs)}

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        return Reply(self._spread(call, options), ",".join(self._shards.epochs))

    def open_session(self) -> str:
        return SHARDED

    def divide(self, rows: Columns) -> list[Columns]:
        return [_pick(rows, places) for places in _groups(self._homes(rows["_stream"])).values()]

    def _spread(self, call: Call, options: Options) -> Any:
        match call.verb.spread:
            case "by stream":
                return self._by_stream(call, options)
            case "by mass":
                return draw(self._shards, self._update_first(call), options, self._spec.has_priorities)
            case "any one":
                return dequeue(self._shards, self._update_first(call), options)
            case "by id":
                return self._by_id(call)
            case "in order":
                return self._in_order(call)
            case "all":
                return self._on_all(call, options)
            case "summed":
                return self._summed()
        raise AssertionError(f"{call.verb} does not say how it spreads over shards")

    def _update_first(self, call: Call) -> Call:
        """Applies the update that a sample carries, and returns the sample without it."""
        if call.inputs:
            self._by_id(Call(call.path, UPDATE, inputs=call.inputs, epoch=call.epoch))
        return call.replace(verb=self._spec.draw_verb, inputs=None, epoch=None)

    def _on_all(self, call: Call, options: Options) -> Any:
        indexes = range(len(self._routes))
        for index in indexes:
            self._shards.describe(index)  # raises before a change that would reach only some shards
        first, *_ = [self._shards.call(index, call, options) for index in indexes]
        if call.verb.is_json and first:  # the new description, after a tune
            self._shards.description = first
        return first

    def _summed(self) -> dict[str, Any]:
        found = self._shards.each_live(self._shards.describe)
        first = next(iter(found.values()))
        totals = Counter[str]()
        for shard in found.values():
            totals.update({key: shard[key] for key in _TOTALLED if key in shard})
        shards = [found.get(index) for index in range(len(self._routes))]
        return {**first, **totals, "epoch": ",".join(self._shards.epochs), "shards": shards}

    def _homes(self, streams: Array) -> Array:
        """Hashes streams to shards: alike in every process, and evenly for consecutive streams too."""
        fraction = (streams.view(np.uint64) * _HASH_FACTOR) >> np.uint64(32)
        return ((fraction * np.uint64(len(self._routes))) >> np.uint64(32)).astype(np.int64)

    def _by_stream(self, call: Call, options: Options) -> Columns:
        rows = conform_rows(call.columns(), self._spec.fields)
        options = options._replace(fail_fast=True, settle_doubt=True)
        if "_stream" not in rows or not len(rows["_stream"]):
            return self._deliver(_random.choice(self._shards.live()), call, rows, options)
        groups = _groups(self._homes(rows["_stream"]))
        parts = [self._deliver(home, call, _pick(rows, places), options) for home, places in groups.items()]
        return join_rows(parts, list(groups.values()))

    def _deliver(self, home: int, call: Call, rows: Columns, options: Options) -> Columns:
        """Sends rows to their home, or to the shard that stands in for it."""
        while True:
            index, salt = self._route_of(home)
            salted = {**rows, "_stream": rows["_stream"] ^ salt} if salt and "_stream" in rows else rows
            if (result := self._shards.try_call(index, call.replace(inputs=salted), options)) is not None:
                return result

    def _route_of(self, home: int) -> tuple[int, int]:
        """Returns the shard that now takes a home's streams, and their salt.

        Each move picks a new salt, which renumbers the streams. Otherwise a shard could link the rows before
        and after a gap into one episode.
        """
        live = self._shards.live()
        with self._shards.lock:
            index, _ = self._routes[home]
            if index not in live or (index != home and home in live):
                self._routes[home] = (home if home in live else _random.choice(live), secrets.randbits(62))
            return self._routes[home]

    def _by_id(self, call: Call) -> Columns:
        """Sends each row to the shard that its id names. The rows of a shard that is down are not found."""
        inputs, epochs = self._conform_with_ids(call.columns()), str(call.epoch).split(",")
        if len(epochs) != len(self._routes):
            raise ConflictError(
                f"the ids come from {len(epochs)} servers, but this table is on {len(self._routes)}"
            )
        groups = _groups(shard_of(inputs["_id"]))

        def ask(index: int) -> Any:
            rows = _pick(inputs, groups[index])
            rows["_id"] = local_ids(rows["_id"], index)
            try:
                return self._shards.call(index, call.replace(inputs=rows, epoch=epochs[index] or None))
            except ConflictError as error:  # the shard has lost its rows since it gave out these ids
                warn(self._shards.servers[index], error)
                return None

        answers = self._shards.each([index for index in self._shards.live() if index in groups], ask)
        parts = {index: answer for index, answer in answers.items() if answer is not None}
        if not parts:  # any shard can give the reply for ids that are not found
            absent = {**inputs, "_id": np.full_like(inputs["_id"], -1)}
            return self._first_answer(call.replace(inputs=absent, epoch=None))
        return join_rows(list(parts.values()), [groups[index] for index in parts], len(inputs["_id"]))

    def _first_answer(self, call: Call) -> Columns:
        while (result := self._shards.try_call(self._shards.live()[0], call)) is None:
            pass
        return result

    def _conform_with_ids(self, inputs: Columns) -> Columns:
        """Checks the whole request first, so that a bad value changes no shard."""
        ids, fields = convert("_id", inputs["_id"], "int64"), self._spec.fields
        values = {name: array for name, array in inputs.items() if name != "_id"}
        check_names(values, fields, complete=False)
        checked = {"_id": ids}
        for name, array in values.items():
            lead = ids.shape[:1] if name in ROW_EXTRAS else ids.shape  # a window has one priority
            checked[name] = conform(name, array, ROW_EXTRAS.get(name) or fields[name], lead)
        return checked if ids.ndim else {name: array[np.newaxis] for name, array in checked.items()}

    def _in_order(self, call: Call) -> Columns:
        """Reads shard after shard, which is the order of the ids."""
        params = call.params
        start = np.array([max(0, params["from"] or 0)], np.int64)
        first = int(shard_of(start)[0])
        left = _DEFAULT_SCAN if params["n"] is None else params["n"]
        parts: list[Columns] = []
        for index in self._shards.live():
            if index >= first and (left or not parts):
                page = {**params, "n": left, "from": local_ids(start, index)[0] if index == first else None}
                if rows := self._shards.try_call(index, call.replace(params=page)):
                    parts.append(rows)
                    left -= len(rows["_id"])
        if not parts:
            return self._first_answer(call.replace(params={**params, "n": 0, "from": None}))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _groups(shards: Array) -> dict[int, Array]:
    """Returns the places of each shard's rows, in order."""
    return {int(index): np.flatnonzero(shards == index) for index in np.unique(shards)}


def _pick(rows: Columns, places: Array) -> Columns:
    return {name: column if len(places) == len(column) else column[places] for name, column in rows.items()}
