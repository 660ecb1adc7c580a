"""A table whose rows are spread over several servers."""

import dataclasses
import random
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._data.arrays import Array, Columns
from .._errors import ConflictError, InvalidError
from .._fields import ROW_EXTRAS, check_names, conform, conform_rows, convert, parse_fields
from .._transport.resource import Reply
from .._transport.server import Policy, Server
from .draw import sample
from .ids import MOST_SHARDS, join_rows, local_ids, shard_of, tag
from .members import ABSENT, Shards, warn

_TOTALLED = ("capacity", "size", "ready", "appended", "sampled", "bytes", "mass")
_DEFAULT_SCAN = 1000
_SPREAD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_HASTY = Policy(hasty=True)
_random = random.SystemRandom()


class ShardedStore:
    """Its epoch is the shards' epochs, joined by commas."""

    def __init__(self, servers: Sequence[Server], name: str, definition: Mapping[str, Any] | None) -> None:
        if len(servers) > MOST_SHARDS:
            raise InvalidError(f"got {len(servers)} servers, want at most {MOST_SHARDS}")
        self._shards = Shards(servers, name, definition)
        self._shards.open()
        self._fields = parse_fields(self._shards.description["fields"])
        # For the streams whose home is each shard: where they go now, and what their numbers are XORed with.
        self._routes = [(home, 0) for home in range(len(servers))]

    @property
    def description(self) -> Mapping[str, Any]:
        return {**self._shards.description, "epoch": ",".join(self._shards.epochs)}

    def call(self, verb: str, tensors: Columns, params: Mapping[str, Any], policy: Policy) -> Reply:
        if verb == "append":
            reply = self._append(conform_rows(tensors, self._fields), policy)
        elif verb == "sample":
            if tensors:
                self._route("update", tensors, {"epoch": params["epoch"]})
            reply = sample(self._shards, {**params, "epoch": None}, policy)
        elif verb == "scan":
            reply = self._scan(params)
        elif verb == "clear":
            reply = {}
            for index in self._every_shard():
                self._shards.resources[index].call(verb, tensors, params, policy)
        else:
            reply = self._route(verb, tensors, params)
        return Reply(reply, ",".join(self._shards.epochs))

    def manage(self, method: str, document: Any = None) -> Any:
        resources = self._shards.resources
        if method != "GET":
            replies = [resources[index].manage(method, document) for index in self._every_shard()]
            self._shards.description = replies[0] or self._shards.description
            return replies[0]
        found: dict[int, Any] = {}
        while not found:
            found = self._shards.each(self._shards.live(), lambda i: resources[i].manage("GET", hasty=True))
        first = next(iter(found.values()))
        totals = {key: sum(shard[key] for shard in found.values()) for key in _TOTALLED if key in first}
        shards = [found.get(index) for index in range(len(resources))]
        return {**first, **totals, "epoch": ",".join(self._shards.epochs), "shards": shards}

    def divide(self, rows: Columns) -> list[Columns]:
        return [_pick(rows, places) for places in _groups(self._homes(rows["_stream"])).values()]

    def _every_shard(self) -> range:
        """Returns all the shards, or raises before a change that would reach only some."""
        for resource in self._shards.resources:
            resource.manage("GET", hasty=True)
        return range(len(self._shards.resources))

    def _homes(self, streams: Array) -> Array:
        """The same in every process, and even for consecutive streams as well as random ones."""
        fraction = (streams.view(np.uint64) * _SPREAD) >> np.uint64(32)
        return ((fraction * np.uint64(len(self._routes))) >> np.uint64(32)).astype(np.int64)

    def _append(self, rows: Columns, policy: Policy) -> Columns:
        if "_stream" not in rows or not len(rows["_stream"]):
            return self._deliver(_random.choice(self._shards.live()), rows, policy)
        groups = _groups(self._homes(rows["_stream"]))
        parts = [self._deliver(home, _pick(rows, places), policy) for home, places in groups.items()]
        return join_rows(parts, list(groups.values()))

    def _deliver(self, home: int, rows: Columns, policy: Policy) -> Columns:
        while True:
            index, salt = self._route_of(home)
            body = {**rows, "_stream": rows["_stream"] ^ salt} if salt and "_stream" in rows else rows
            try:
                reply = self._shards.resources[index].call(
                    "append", body, {}, dataclasses.replace(policy, hasty=True)
                )
            except ABSENT as error:
                if policy.cancel and policy.cancel.is_set:
                    raise
                self._shards.fail(index, error)
            else:
                return tag(self._shards, index, reply)

    def _route_of(self, home: int) -> tuple[int, int]:
        """Streams that move get new numbers, so that no shard joins rows across the part that it missed."""
        live = self._shards.live()
        with self._shards.lock:
            index, _ = self._routes[home]
            if index not in live or (index != home and home in live):
                self._routes[home] = (home if home in live else _random.choice(live), secrets.randbits(62))
            return self._routes[home]

    def _route(self, verb: str, body: Columns, params: Mapping[str, Any]) -> Columns:
        """Sends each row of a get or an update to the shard that its id names."""
        body = self._conform_keyed(body)
        epochs = str(params["epoch"]).split(",")
        if len(epochs) != len(self._routes):
            raise ConflictError(
                f"the ids come from {len(epochs)} servers, but this table is on {len(self._routes)}"
            )
        groups = _groups(shard_of(body["_id"]))

        def ask(index: int) -> Columns | None:
            rows = _pick(body, groups[index])
            rows["_id"] = local_ids(rows["_id"], index)
            resource = self._shards.resources[index]
            try:
                return resource.call(verb, rows, {**params, "epoch": epochs[index] or None}, _HASTY).tensors
            except ConflictError as error:  # the shard has lost its rows since it gave out these ids
                warn(resource.server, error)
                return None

        answers = self._shards.each([index for index in self._shards.live() if index in groups], ask)
        parts = {index: answer for index, answer in answers.items() if answer is not None}
        if not parts:
            return self._nothing_found(verb, body, params)
        return join_rows(list(parts.values()), [groups[index] for index in parts], len(body["_id"]))

    def _nothing_found(self, verb: str, body: Columns, params: Mapping[str, Any]) -> Columns:
        """Has any shard answer for ids that it does not hold."""
        absent = {**body, "_id": np.full_like(body["_id"], -1)}
        return self._first_answer(verb, absent, {**params, "epoch": None})

    def _first_answer(self, verb: str, body: Columns, params: Mapping[str, Any]) -> Columns:
        while True:
            index = self._shards.live()[0]
            try:
                return self._shards.resources[index].call(verb, body, params, _HASTY).tensors
            except ABSENT as error:
                self._shards.fail(index, error)

    def _conform_keyed(self, body: Columns) -> Columns:
        """Checks the whole request first, so that a bad value changes no shard."""
        ids = convert("_id", body["_id"], "int64")
        values = {name: array for name, array in body.items() if name != "_id"}
        check_names(values, self._fields, complete=False)
        checked = {"_id": ids}
        for name, array in values.items():
            field, lead = (
                (ROW_EXTRAS[name], ids.shape[:1]) if name in ROW_EXTRAS else (self._fields[name], ids.shape)
            )
            checked[name] = conform(name, array, field, lead)
        return checked if ids.ndim else {name: array[np.newaxis] for name, array in checked.items()}

    def _scan(self, params: Mapping[str, Any]) -> Columns:
        start = np.array([max(0, params["from"] or 0)], np.int64)
        first = int(shard_of(start)[0])
        left = _DEFAULT_SCAN if params["n"] is None else params["n"]
        parts: list[Columns] = []
        for index in self._shards.live():
            if index >= first and (left or not parts):
                window = {**params, "n": left, "from": local_ids(start, index)[0] if index == first else None}
                try:
                    reply = self._shards.resources[index].call("scan", {}, window, _HASTY)
                except ABSENT as error:
                    self._shards.fail(index, error)
                    continue
                parts.append(tag(self._shards, index, reply))
                left -= len(parts[-1]["_id"])
        if not parts:
            return self._first_answer("scan", {}, {**params, "n": 0, "from": None})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _groups(shards: Array) -> dict[int, Array]:
    """Returns the places of each shard's rows, in order."""
    return {int(index): np.flatnonzero(shards == index) for index in np.unique(shards)}


def _pick(rows: Columns, places: Array) -> Columns:
    return {name: column if len(places) == len(column) else column[places] for name, column in rows.items()}
