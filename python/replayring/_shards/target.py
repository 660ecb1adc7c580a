"""A table whose rows are spread over several servers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._cuda.fallback import SHARDED
from .._data.arrays import Array, Columns
from .._data.frames import conform_append
from .._data.spec import TableSpec
from .._errors import (
    AlreadyAppliedError,
    ConflictError,
    Error,
    InvalidError,
    NoSessionError,
    NotReadyError,
    PartlyAppliedError,
    StrandedError,
    UnavailableError,
)
from .._fields import ROW_EXTRAS, Field, check_names, conform, convert, fields_for
from .._transport import threads
from .._transport.call import Call, Reply, bare_epoch
from .._transport.claims import Send
from .._transport.pipeline import Pipeline, SerialPipeline, Series, ThreadPipeline
from .._transport.retry import LEAST_SILENCE_SECONDS, NO_WAIT, Cancel, Options
from .._transport.sequence import Sequencer
from .._transport.server import Server, Target
from .._transport.verbs import EXPIRE, UPDATE
from .draw import can_guess, dequeue, draw
from .figures import add_up
from .ids import (
    MOST_SHARDS,
    global_ids,
    group_by_shard,
    join_rows,
    keep_shared,
    local_ids,
    pick_rows,
    shard_of,
)
from .members import Shards, warn
from .pipeline import BlockPipeline
from .streams import StreamRouter

_LEASE = Field("int64")
_DEFAULT_SCAN = 1000


class ShardedTable:
    """The target that spreads each call as its verb says. Its epoch lists the shards' epochs."""

    def __init__(self, servers: Sequence[Server], path: str, definition: Mapping[str, Any] | None) -> None:
        if len(servers) > MOST_SHARDS:
            raise InvalidError(f"got {len(servers)} servers, want at most {MOST_SHARDS}")
        self._shards = Shards(servers, path, definition)
        self._shards.open()
        self._spec = TableSpec(self._shards.description)
        self._router = StreamRouter(self._shards, self._spec)

    def take_up(self, description: Mapping[str, Any]) -> None:
        """Goes by one shard's description from now on, as after an alter."""
        spec, router = TableSpec(description), self._router  # which knows the streams that have moved
        if (spec.has_streams, spec.group_size) != (self._spec.has_streams, self._spec.group_size):
            router = StreamRouter(self._shards, spec)
        self._shards.description, self._spec, self._router = description, spec, router

    @property
    def servers(self) -> Sequence[Server]:
        return self._shards.servers

    @property
    def shards(self) -> Shards:
        return self._shards

    @property
    def description(self) -> Mapping[str, Any]:
        timeline = self._shards.epoch_with({})
        return {**self._shards.description, "epoch": bare_epoch(timeline), "timeline": timeline}

    def open_pipeline(self, series: Series) -> Pipeline:
        if series.gpu:
            series.gpu.fallback.warn(SHARDED)
        if not can_guess(self._shards, series.call) or not series.call.params["n"]:
            return ThreadPipeline(SerialPipeline(self, series.timeout))
        blocks = BlockPipeline(self._shards, series, self._owe)
        return blocks if series.is_small else ThreadPipeline(blocks)

    def divide(self, rows: Columns) -> list[Columns]:
        return [pick_rows(rows, places) for places in self._router.by_home(rows).values()]

    def divide_by_id(self, call: Call) -> list[tuple[Call, Array]]:
        """Checks a call that names rows, and returns each shard's part with the places of its rows."""
        inputs = self._conform_with_ids(call.columns())
        by_shard = group_by_shard(shard_of(inputs["_id"])).values()
        return [(call.replace(inputs=pick_rows(inputs, places)), places) for places in by_shard]

    def call_owner(self, call: Call, options: Options) -> Reply:
        """Runs a call whose rows or groups are all on one shard, and waits for it as for one server."""
        ((index, (part, _)),) = self._split(call, call.columns()).items()
        return self._shards.insist(index, part, options)

    def sender_for(self, sequencer: Sequencer) -> Send:
        """Returns a way to the shard where a change is in doubt, which raises if that is down."""
        index = self._shards.in_doubt_on(sequencer)
        assert index is not None

        def send(call: Call, options: Options) -> Reply:
            if not (self._shards.is_up(index) and (reply := self._shards.ask(index, call, options))):
                raise StrandedError(f"the shard at {sequencer.url} is down")
            return reply

        return send

    def can_settle(self, sequencer: Sequencer) -> bool:
        index = self._shards.in_doubt_on(sequencer)
        return index is None or self._shards.is_up(index)

    def send_owed(self, options: Options) -> None:
        for index in self._shards.send_owed(options._replace(silence=LEAST_SILENCE_SECONDS)):
            warn(
                self.servers[index],
                UnavailableError("its updates are kept until it is back, or this process ends"),
            )

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        match call.verb.spread:
            case "by stream" if options.sequencer:  # from a writer, which fits its rows to each shard itself
                return self._router.append(call, call.columns(), options)
            case "by stream":
                columns, spec = call.columns(), self._spec
                rows = conform_append(
                    columns, fields_for(columns, spec.fields, spec.optional), spec.stackings
                )
                return self._router.append(call, rows, options)
            case "by mass":
                return self._by_mass(call, options)
            case "any one":
                if call.inputs:
                    raise InvalidError(f"table {self._spec.name!r} is a queue, so it refuses '_priority'")
                return dequeue(self._shards, call, options)
            case "by id" if call.stamp:
                self._owe(call)
                on_one = options._replace(fail_fast=True)
                self._shards.each_live(lambda index: self._shards.owed[index].send(on_one), options)
                return Reply({}, None)
            case "by id":
                return self._by_id(call)
            case "in order":
                return self._in_order(call)
            case "by episode":
                return self._by_episode(call)
            case "all" if call.verb is EXPIRE:
                self._shards.expire(call)
                return Reply({}, None)
            case "all":
                return Reply(self._on_all(call, options), None)
            case "summed":
                return Reply(self._summed(), None)
        raise AssertionError(f"{call.verb} does not say how it spreads over shards")

    def _by_mass(self, call: Call, options: Options) -> Reply:
        """Each shard gets its part of the sample's update before it is next asked anything."""
        sample = call.replace(verb=self._spec.draw_verb, inputs=None, epoch=None, stamp=None)
        if call.inputs and not call.stamp:  # so that a bad parameter changes nothing
            n = min(0, operator.index(call.params["n"]))
            draw(self._shards, sample.replace(params={**call.params, "n": n}), options)
        if call.inputs:
            self._owe(call)
        try:
            return draw(self._shards, sample, options)
        except NotReadyError as error:
            if call.inputs:
                error.args = (f"{error}; the priorities that came with the sample are set",)
            raise

    def _owe(self, call: Call) -> None:
        update = Call(call.path, UPDATE, inputs=call.inputs, epoch=call.epoch, stamp=call.stamp)
        # An iterator has checked its updates, against a description that may be later than this one.
        inputs = call.columns() if call.stamp else self._conform_with_ids(call.columns())
        for index, (part, _) in self._split(update, inputs).items():
            self._shards.owed[index].add(part)

    def _on_all(self, call: Call, options: Options) -> Any:
        shards, indexes = self._shards, range(len(self.servers))
        # This raises before a change that would reach only some shards.
        epochs = [shards.describe(index)["epoch"] for index in indexes]
        results = []
        for index in indexes:
            try:
                results.append(shards.servers[index].call_on_epoch(call, epochs[index], options))
            except Error as error:
                if not results:
                    raise
                raise PartlyAppliedError(
                    f"the first {index} shards applied the change, but not: {error}"
                ) from error
        if call.verb.is_json and results[0]:  # the new description, after a tune
            shards.description = results[0]
        return results[0]

    def _summed(self) -> dict[str, Any]:
        found = self._shards.each_live(self._shards.describe)
        timeline = self._shards.epoch_with({index: shard["timeline"] for index, shard in found.items()})
        shards = [found.get(index) for index in range(len(self.servers))]
        whole = {"epoch": bare_epoch(timeline), "timeline": timeline, "shards": shards}
        return add_up(list(found.values())) | whole

    def _split(self, call: Call, inputs: Columns) -> dict[int, tuple[Call, Array]]:
        """Returns, for each shard that the ids name, its call and the places of its rows."""
        epochs = self._shards.epochs_in(call.epoch)
        calls, key = {}, _key_of(inputs)
        for index, places in group_by_shard(shard_of(inputs[key])).items():
            if 0 <= index < len(epochs):
                rows = pick_rows(inputs, places)
                rows[key] = local_ids(rows[key], index)
                calls[index] = call.replace(inputs=rows, epoch=epochs[index] or None), places
        return calls

    def _by_id(self, call: Call) -> Reply:
        """Sends each row to the shard that its id names. The rows of a shard that is down are not found."""
        inputs, live, cancel = self._conform_with_ids(call.columns()), self._shards.live(), Cancel()
        key = _key_of(inputs)
        calls = {index: part for index, part in self._split(call, inputs).items() if index in live}

        def ask(index: int) -> Reply | None:
            if not call.verb.changes:
                return self._unless_replaced(index, self._shards.try_call, calls[index][0])
            return self._unless_replaced(
                index, self._shards.try_change, calls[index][0], Options(cancel=cancel)
            )

        outcomes = threads.run_each(ask, calls, cancel)
        _raise_worst(list(outcomes.values()), call.verb.changes)
        parts = {index: reply.result for index, reply in outcomes.items() if isinstance(reply, Reply)}
        if not parts:  # any shard can give the reply for ids that are not found
            absent = {**inputs, key: np.full_like(inputs[key], -1)}
            return self._first_answer(call.replace(inputs=absent, epoch=None))
        keep_shared(list(parts.values()))
        return Reply(join_rows(list(parts.values()), [calls[i][1] for i in parts], len(inputs[key])), None)

    def _by_episode(self, call: Call) -> Reply:
        """Asks the shard that the episode's id names. One that is down, or has lost its rows, gives none."""
        live, member = self._shards.live(), np.array([call.params["episode"]], np.int64)
        for index, (part, _) in self._split(call, {"_id": member}).items():
            params = {**call.params, "episode": int(part.inputs["_id"][0])}
            if params["from"] is not None:
                params["from"] = max(0, params["from"] - int(global_ids(np.array(0), index)))
            scan = part.replace(params=params, inputs=None)
            if index in live and (reply := self._unless_replaced(index, self._shards.try_call, scan)):
                return Reply(reply.result, self._shards.epoch_with({index: reply.epoch}))
        return self._first_answer(call.replace(params={**call.params, "episode": -1}, epoch=None))

    def _unless_replaced(self, index: int, ask: Callable[..., Reply | None], *arguments: Any) -> Reply | None:
        """Asks a shard about ids. Warns and returns None if it has lost its rows since it gave them."""
        try:
            return ask(index, *arguments)
        except NoSessionError:
            raise
        except ConflictError as error:
            warn(self.servers[index], error)
            return None

    def _first_answer(self, call: Call) -> Reply:
        while not (reply := self._shards.try_call(self._shards.live()[0], call)):
            pass
        return Reply(reply.result, self._shards.epoch_with({}))

    def _conform_with_ids(self, inputs: Columns) -> Columns:
        """Checks the whole request first, so that a bad value changes no shard."""
        key, fields, extras = _key_of(inputs), self._spec.fields, {**ROW_EXTRAS, "_lease": _LEASE}
        ids = convert(key, inputs[key], "int64")
        values = {name: array for name, array in inputs.items() if name != key}
        check_names(values, fields, complete=False, extras=extras)
        checked = {key: ids}
        for name, array in values.items():
            lead = ids.shape[:1] if name in extras else ids.shape  # a window has one priority
            checked[name] = conform(name, array, extras.get(name) or fields[name], lead)
        return checked if ids.ndim else {name: array[np.newaxis] for name, array in checked.items()}

    def _in_order(self, call: Call) -> Reply:
        """Reads shard after shard, which is the order of the ids."""
        params = call.params
        start = np.array([max(0, params["from"] or 0)], np.int64)
        first = int(shard_of(start)[0])
        left = _DEFAULT_SCAN if params["n"] is None else params["n"]
        pages: dict[int, Reply] = {}
        for index in self._shards.live():
            if index >= first and (left or not pages):
                page = {**params, "n": left, "from": local_ids(start, index)[0] if index == first else None}
                if reply := self._shards.try_call(index, call.replace(params=page)):
                    pages[index] = reply
                    left -= len(reply.result["_id"])
        if not pages:
            return self._first_answer(call.replace(params={**params, "n": 0, "from": None}))
        parts = [page.result for page in pages.values()]
        keep_shared(parts)
        rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return Reply(rows, self._shards.epoch_with({index: page.epoch for index, page in pages.items()}))


def sender_to_owner(target: Target) -> Callable[[Call, Options], Reply]:
    """Returns the way to run calls whose rows or groups are all on one server."""
    return target.call_owner if isinstance(target, ShardedTable) else target.call


def _key_of(inputs: Columns) -> str:
    """Returns the name of the column that says which shard each row is for."""
    return "_id" if "_id" in inputs else "_group"


def _raise_worst(outcomes: Sequence[Reply | Exception | None], is_change: bool) -> None:
    """Raises if any shard has given no reply. A refusal stays one only if no shard may have been changed."""
    lost = [outcome for outcome in outcomes if isinstance(outcome, AlreadyAppliedError | StrandedError)]
    refusals = [outcome for outcome in outcomes if isinstance(outcome, Exception) and outcome not in lost]
    if refusals and is_change and (lost or any(isinstance(outcome, Reply) for outcome in outcomes)):
        raise PartlyAppliedError(
            f"some shards have applied their part, but not: {refusals[0]}"
        ) from refusals[0]
    if failures := refusals + sorted(lost, key=lambda error: not isinstance(error, StrandedError)):
        raise failures[0]
