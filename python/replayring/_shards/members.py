"""Keeps track of which of a table's servers are up."""

import itertools
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from .._data.axes import has_lengths
from .._data.spec import TableSpec
from .._errors import (
    ConflictError,
    Error,
    NotFoundError,
    ShardWarning,
    StrandedError,
    UnavailableError,
    logger,
)
from .._fields import parse_fields
from .._transport import exits, fork, interrupts, threads
from .._transport.call import Call, Reply, bare_epoch, open_call, revision_of
from .._transport.pipeline import SOCKET_BYTES
from .._transport.retry import FAIL_FAST, LAST_TRY, Options
from .._transport.sequence import Sequencer
from .._transport.server import Server
from .._transport.verbs import DESCRIBE
from .figures import setting
from .ids import global_ids
from .owed import Owed

_T = TypeVar("_T")

_PROBE_SECONDS = 0.5
_POLL_SECONDS = 0.2
_MUST_AGREE = ("fields", "sampler", "evict", "episodes", "sequence", "consumers", "groups")
_TUNABLE = ("min_size", "rate_limit")
_ALTERABLE = (*_MUST_AGREE, *_TUNABLE, "capacity", "ragged", "frames", "device")
_ID_COLUMNS = ("_id", "_group")  # whose numbers hold their shard's
_ABSENT = (UnavailableError, NotFoundError)


def list_names(servers: Sequence[Server], collection: str) -> list[str]:
    """Lists the names on all the servers that answer. It waits for the last one if no other has answered."""
    names: set[str] | None = None
    for server in servers:
        fail_fast = names is not None or server is not servers[-1]
        try:
            listed = server.call(Call(f"/v1/{collection}", DESCRIBE), Options(fail_fast=fail_fast)).result
        except UnavailableError as error:
            if not fail_fast:
                raise
            warn(server, error)
        else:
            names = (names or set()) | {item["name"] for item in listed[collection]}
    return sorted(names or ())


def warn(server: Server, cause: Error) -> None:
    warnings.warn(f"carrying on without the shard at {server.url}: {cause}", ShardWarning, stacklevel=2)


def _changed_like(description: Mapping[str, Any], definition: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the definition with all that `tune` or `alter` may have changed on a live shard."""
    keys = _ALTERABLE if description.get("altered") else _TUNABLE
    kept = {key: value for key, value in definition.items() if key not in keys}
    return kept | {key: setting(description, key) for key in keys if description.get(key) is not None}


def _disagreement(one: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Names a key in which two shards differ, unless an alter that has reached only one can explain it."""
    if one.get("altered") == other.get("altered"):
        return next((key for key in _MUST_AGREE if setting(one, key) != setting(other, key)), None)
    ours, theirs = parse_fields(one["fields"]), parse_fields(other["fields"])
    return "fields" if any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys()) else None


class Shards:
    """One table on each of several servers. A shard that fails is left out until a probe finds it again.

    It takes no lock that it could wait for, so a signal handler may call it while it is being called.
    """

    def __init__(self, servers: Sequence[Server], path: str, definition: Mapping[str, Any] | None) -> None:
        self.servers, self.path, self._definition = servers, path, definition
        self.epochs = [""] * len(servers)  # the latest that each has given
        self.returns = [0] * len(servers)  # how often each has been taken back
        self.description: Mapping[str, Any] = {}  # from the first shard that answers
        self._specs: dict[int, TableSpec] = {}  # as each last described itself
        self.masses: Mapping[int, float] = {}  # as the last sample found them
        self.block_bytes = SOCKET_BYTES  # the most that one request for several batches asks for
        self._faults: dict[int, Error] = {}  # why each shard that is down was left out
        self._down_since: dict[int, float] = {}
        self._turns: dict[str, Iterator[int]] = {}
        self._expiries: dict[int, Call] = {}  # each goes before its shard is taken back
        self.owed = [Owed(server) for server in servers]  # each goes before any other call to its shard
        self._after_fork()
        fork.watch(self)
        exits.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        learned = {"epochs": self.epochs, "returns": self.returns, "description": self.description}
        return Shards, (self.servers, self.path, self._definition), {**learned, "_specs": self._specs}

    def _after_fork(self) -> None:
        self._probing = [threading.Lock() for _ in self.servers]
        self._is_watched = [False] * len(self.servers)

    def open(self) -> None:
        """Opens or creates the table on every server that is up, and waits if none is."""
        found = self.each(range(len(self.servers)), lambda i: self.describe(i, self._definition))
        for index, description in found.items():
            self._accept(index, description)
        self.live()

    def live(self, options: Options = FAIL_FAST) -> list[int]:
        """Returns the shards that are up. While there are none, it retries as one server's client would."""
        deadline = time.monotonic() + self.servers[0].retry
        while True:
            faults = self._faults.copy()
            if up := [index for index in range(len(self.servers)) if index not in faults]:
                for index in faults:
                    self._watch(index)
                return up
            threads.run_all([partial(self._probe, index) for index in faults])
            if len(faults := self._faults.copy()) < len(self.servers):
                continue
            if not any(isinstance(fault, UnavailableError) for fault in faults.values()):
                raise type(faults[0])(*faults[0].args)
            if time.monotonic() >= deadline or options.is_cancelled:
                raise UnavailableError("every shard is down: " + "; ".join(map(str, faults.values())))
            interrupts.sleep(_POLL_SECONDS)

    def in_turn(self, taker: str, options: Options) -> list[int]:
        """Returns the shards that are up, beginning with the next one each time for the same taker."""
        live = self.live(options)
        first = next(self._turns.setdefault(taker, itertools.count())) % len(live)
        return live[first:] + live[:first]

    def is_up(self, index: int) -> bool:
        if is_down := index in self._faults:
            self._watch(index)
        return not is_down

    def epoch_with(self, given: Mapping[int, str | None]) -> str:
        """Returns the whole table's epoch, with those that some shards have given in their replies."""
        return ",".join(given.get(index) or epoch for index, epoch in enumerate(self.epochs))

    def epochs_in(self, epoch: str | None) -> list[str]:
        """Splits the epoch that came with some ids into the shards' own."""
        if len(epochs := str(epoch).split(",")) != len(self.servers):
            raise ConflictError(
                f"the ids come from {len(epochs)} servers, but this table is on {len(self.servers)}"
            )
        return epochs

    def drew_evenly(self, index: int, epoch: str | None) -> bool:
        """Reports whether a shard is known to have had a uniform sampler when it gave a reply."""
        spec = self._spec_at(index, epoch)
        return spec is not None and spec.revision == revision_of(epoch) and not spec.draws_by_priority

    def _spec_at(self, index: int, epoch: str | None) -> TableSpec | None:
        """Returns a shard's description, asking again if a reply with this epoch outdates it."""
        spec = self._specs.get(index)
        if not spec or spec.revision != revision_of(epoch):
            with suppress(Error):
                description = self.servers[index].call(Call(self.path, DESCRIBE), LAST_TRY).result
                spec = self._specs[index] = TableSpec(description)
        return spec

    def in_doubt_on(self, sequencer: Sequencer | None) -> int | None:
        """Returns the shard that may have applied the sequencer's change. No other may be sent it."""
        if sequencer and sequencer.may_have_applied:
            return [server.url for server in self.servers].index(sequencer.url)
        return None

    def call(self, index: int, call: Call, options: Options = FAIL_FAST) -> Reply:
        """Runs a call on one shard, after the priorities that it is owed."""
        if owed := self.owed[index]:
            owed.send(options)
        try:
            reply = self.servers[index].call(call, options)
        except NotFoundError as error:
            # If the table is still the same, then the server lacks the route, and must not pass for down.
            if not call.verb.is_json and self.describe(index)["epoch"] == bare_epoch(self.epochs[index]):
                raise Error(f"{self.servers[index].url} is too old for this call: {error}") from error
            raise
        return reply if call.verb.is_json else self.adopt(index, reply, self.epochs[index])

    def adopt(self, index: int, reply: Reply, known: str) -> Reply:
        """Turns a reply's ids into the whole table's. Its epoch counts if none has come since `known`."""
        if has_lengths(reply.result) and (spec := self._spec_at(index, reply.epoch)) and spec.ragged:
            spec.ragged.group(reply.result)  # so that its rows can be cut and joined
        for name in reply.result.keys() & _ID_COLUMNS:
            reply.result[name] = global_ids(reply.result[name], index)
            if self.epochs[index] == known:
                self.epochs[index] = reply.epoch or ""
        return reply

    def send_owed(self, options: Options) -> list[int]:
        """Tries the shards that are left out too, and returns those that are still owed priorities."""
        owing = [index for index, owed in enumerate(self.owed) if owed]
        for _ in range(2):  # the first failure may be of the connection alone
            self.each(owing, lambda index: self.owed[index].send(options._replace(fail_fast=True)))
            owing = [index for index in owing if self.owed[index]]
        return owing

    def _close_quietly(self) -> None:
        with suppress(Error, ShardWarning):
            self.send_owed(LAST_TRY)
        for server, owed in zip(self.servers, self.owed, strict=True):
            if owed:
                logger.warning("the last updates for %s at %s were not sent", self.path, server.url)

    def try_call(self, index: int, call: Call, options: Options = FAIL_FAST) -> Reply | None:
        """As `call`, but leaves out a shard that is down. It returns None then, if no change is in doubt."""
        try:
            return self.call(index, call, options)
        except _ABSENT as error:
            if options.is_cancelled:
                raise
            self._leave_out(index, error)
            if getattr(error, "_is_in_doubt", False) or self.in_doubt_on(options.sequencer) is not None:
                raise StrandedError(str(error)) from error
            return None

    def ask(self, index: int, call: Call, options: Options) -> Reply | None:
        """As `try_call`, but it never waits for the shard, and the reply has the whole table's epoch."""
        on_one = options._replace(fail_fast=True)
        reply = self.try_call(index, call, on_one)
        return reply and Reply(reply.result, self.epoch_with({index: reply.epoch}))

    def try_change(self, index: int, call: Call, options: Options) -> Reply | None:
        """As `try_call`, but a change in doubt is retried as on one server."""
        return self.try_call(index, call, options._replace(fail_fast=True, settle_doubt=True))

    def insist(self, index: int, call: Call, options: Options) -> Reply:
        """Runs a call that no other shard can take, unless that has been down for `retry` seconds.

        With `fail_fast` it does not wait for the shard at all.
        """
        on_one = options._replace(fail_fast=True, settle_doubt=not options.fail_fast)
        while True:
            if not (fault := self._faults.get(index)):
                if reply := self.try_call(index, call, on_one):
                    return reply
                continue
            self._watch(index)
            if not options.fail_fast:
                self._probe(index)
                if not (fault := self._faults.get(index)):
                    continue
            if isinstance(fault, NotFoundError):
                self.each_live(self.describe)  # which raises if the whole table has gone
                raise ConflictError(f"the shard at {self.servers[index].url} has lost its rows: {fault}")
            if not isinstance(fault, UnavailableError):
                raise type(fault)(*fault.args)
            down_for = time.monotonic() - self._down_since[index]
            if options.fail_fast or options.is_cancelled or down_for >= self.servers[index].retry:
                is_in_doubt = self.in_doubt_on(options.sequencer) is not None
                outcome = "the request may have been applied" if is_in_doubt else "nothing was changed there"
                kind = StrandedError if is_in_doubt else UnavailableError
                raise kind(
                    f"the shard at {self.servers[index].url} has been down for {down_for:.1f} s; {outcome}"
                )
            interrupts.sleep(_POLL_SECONDS)

    def has_lost(self, index: int, epoch: str | None) -> bool:
        """Reports whether a shard no longer has the table that had this epoch."""
        if index in self._faults:
            return isinstance(self._faults.get(index), NotFoundError)
        description = self.describe(index)
        self.epochs[index] = description["timeline"]
        return bare_epoch(epoch) not in (None, description["epoch"])

    def expire(self, call: Call) -> None:
        """Expires groups on every shard. One that is down does so before this object uses it again."""
        for index in range(len(self.servers)):
            owed = self._expiries.get(index, call)
            self._expiries[index] = max(call, owed, key=lambda each: each.params["below"])
        self.each_live(self._send_expiry)
        for index in self._expiries.keys() & self._faults.keys():
            warn(self.servers[index], UnavailableError("its groups expire when this process finds it again"))

    def _send_expiry(self, index: int) -> None:
        if call := self._expiries.get(index):
            try:
                self.servers[index].call_on_epoch(call, self.describe(index)["epoch"], FAIL_FAST)
            except _ABSENT:
                raise
            except Error:
                self._expiries.pop(index, None)
                raise
            if self._expiries.get(index) is call:
                self._expiries.pop(index, None)

    def describe(
        self, index: int, definition: Mapping[str, Any] | None = None, options: Options = FAIL_FAST
    ) -> Any:
        return self.call(index, open_call(self.path, definition), options).result

    def each(
        self, indexes: Iterable[int], action: Callable[[int], _T], options: Options = FAIL_FAST
    ) -> dict[int, _T]:
        """Runs an action on several shards at once, and leaves out those that are down. It must not wait."""
        return self.sift(threads.run_each(action, indexes), options)

    def sift(self, outcomes: Mapping[int, _T | Exception], options: Options) -> dict[int, _T]:
        """Returns the results, leaves out the shards that are down, and raises any other error."""
        results = {i: outcome for i, outcome in outcomes.items() if not isinstance(outcome, Exception)}
        for index, outcome in outcomes.items():
            if isinstance(outcome, _ABSENT) and not options.is_cancelled:
                self._leave_out(index, outcome, quietly=not results and isinstance(outcome, NotFoundError))
            elif isinstance(outcome, Exception):
                raise outcome
        return results

    def each_live(self, action: Callable[[int], _T], options: Options = FAIL_FAST) -> dict[int, _T]:
        """Runs an action on all the shards that are up, until at least one answers."""
        while not (results := self.each(self.live(options), action, options)):
            pass
        return results

    def _leave_out(self, index: int, cause: Error, *, quietly: bool = False) -> None:
        if index not in self._faults:
            self._down_since[index] = time.monotonic()
        if self._faults.setdefault(index, cause) is cause:
            self._watch(index)
            if not quietly:
                warn(self.servers[index], cause)

    def _watch(self, index: int) -> None:
        """Probes a shard that was left out, on a thread, until it is back or this object is dropped."""
        if not self._is_watched[index]:
            start = threads.starter("replayring-probe", partial(_keep_probing, weakref.ref(self), index))
            with suppress(RuntimeError):  # Python is exiting
                self._is_watched[index] = True
                start()

    def _probe(self, index: int) -> None:
        """Tries to bring back a shard that was left out."""
        if not self._probing[index].acquire(blocking=False):
            return
        try:
            if index in self._faults:
                self._accept(index, self._reopen(index))
                self._send_expiry(index)
                self.returns[index] += 1
                del self._faults[index]
                logger.info("the shard at %s is back", self.servers[index].url)
        except Error as error:
            self._faults[index] = error
        finally:
            self._probing[index].release()

    def _reopen(self, index: int) -> Any:
        """Creates a missing table only while another shard has it. If none has, it was deleted on purpose."""
        try:
            return self.describe(index, None if self.description else self._definition)
        except NotFoundError:
            for other in range(len(self.servers)):
                if self._definition and other not in self._faults:
                    with suppress(*_ABSENT):
                        return self.describe(index, _changed_like(self.describe(other), self._definition))
            raise

    def _accept(self, index: int, description: Mapping[str, Any]) -> None:
        self.description = self.description or description
        if key := _disagreement(description, self.description):
            raise ConflictError(
                f"table {description['name']!r} at {self.servers[index].url} has {key} "
                f"{setting(description, key)}, but another shard has {setting(self.description, key)}"
            )
        if description.get("altered", 0) > self.description.get("altered", 0):
            self.description = description
        self.epochs[index], self._specs[index] = description["timeline"], TableSpec(description)


def _keep_probing(reference: "weakref.ref[Shards]", index: int) -> None:
    while True:
        try:
            interrupts.sleep(_PROBE_SECONDS)
        except interrupts.Interrupted:
            if shards := reference():
                shards._is_watched[index] = False
            raise
        if not (shards := reference()):
            return
        shards._probe(index)
        if not isinstance(shards._faults.get(index), UnavailableError):  # after a refusal, a call asks again
            shards._is_watched[index] = False
            if not isinstance(shards._faults.get(index), UnavailableError):  # it may just have failed again
                return
            shards._is_watched[index] = True
        del shards
