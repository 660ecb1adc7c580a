"""Keeps track of which of a table's servers are up."""

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .._data.arrays import Columns
from .._errors import ConflictError, Error, NotFoundError, ShardWarning, UnavailableError, logger
from .._transport import fork
from .._transport.call import Call, open_call
from .._transport.retry import FAIL_FAST, Options
from .._transport.server import Server
from .._transport.verbs import DESCRIBE
from .ids import global_ids

_T = TypeVar("_T")

_PROBE_SECONDS = 0.5
_POLL_SECONDS = 0.2
_SPARE_THREADS = 8
_MUST_AGREE = ("fields", "sampler", "episodes", "sequence")
_TUNABLE = ("min_size", "rate_limit")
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


def _tuned_like(description: Mapping[str, Any], definition: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the definition with a live shard's min_size and rate_limit, which `tune` may have changed."""
    kept = {key: value for key, value in definition.items() if key not in _TUNABLE}
    return kept | {key: description[key] for key in _TUNABLE if description.get(key) is not None}


class Shards:
    """One table on each of several servers. A shard that fails is left out until a probe finds it again."""

    def __init__(self, servers: Sequence[Server], path: str, definition: Mapping[str, Any] | None) -> None:
        self.servers, self.path, self._definition = servers, path, definition
        self.epochs = [""] * len(servers)
        self.description: Mapping[str, Any] = {}  # from the first shard that answers
        self._faults: dict[int, Error] = {}  # why each shard that is down was left out
        self._after_fork()
        fork.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        learned = {"epochs": self.epochs, "description": self.description}
        return Shards, (self.servers, self.path, self._definition), learned

    def _after_fork(self) -> None:
        self.lock = threading.Lock()
        self._pool = ThreadPoolExecutor(len(self.servers) + _SPARE_THREADS, "replayring-shard")
        self._next_probe = dict.fromkeys(self._faults, 0.0)  # a shard is absent here during its probe

    def open(self) -> None:
        """Opens or creates the table on every server that is up, and waits if none is."""
        found = self.each(range(len(self.servers)), lambda i: self.describe(i, self._definition))
        for index, description in found.items():
            self._accept(index, description)
        self.live()

    def live(self) -> list[int]:
        """Returns the shards that are up. While there are none, it retries as one server's client would."""
        deadline = time.monotonic() + self.servers[0].retry
        while True:
            with self.lock:
                faults = dict(self._faults)
                up = [index for index in range(len(self.servers)) if index not in faults]
                due = [index for index, at in self._next_probe.items() if not up or at <= time.monotonic()]
                for index in due:
                    del self._next_probe[index]
            probes = [self._pool.submit(self._probe, index, up) for index in due]
            if up:
                return up
            if any(probe.result() for probe in probes):
                continue
            if not any(isinstance(fault, UnavailableError) for fault in faults.values()):
                raise type(faults[0])(*faults[0].args)
            if time.monotonic() >= deadline:
                raise UnavailableError("every shard is down: " + "; ".join(map(str, faults.values())))
            time.sleep(_POLL_SECONDS)

    def call(self, index: int, call: Call, options: Options = FAIL_FAST) -> Any:
        """Runs a call on one shard. It turns the reply's ids into the whole table's."""
        try:
            reply = self.servers[index].call(call, options)
        except NotFoundError as error:
            # If the table is still the same, then the server lacks the route, and must not pass for down.
            if not call.verb.is_json and self.describe(index)["epoch"] == self.epochs[index]:
                raise Error(f"{self.servers[index].url} is too old for this call: {error}") from error
            raise
        if not call.verb.is_json and "_id" in reply.result:
            reply.result["_id"] = global_ids(reply.result["_id"], index)
            self.epochs[index] = reply.epoch or ""
        return reply.result

    def try_call(self, index: int, call: Call, options: Options = FAIL_FAST) -> Columns | None:
        """As `call`, but leaves out a shard that is down, and then returns None."""
        try:
            return dict(self.call(index, call, options))
        except _ABSENT as error:
            if options.is_cancelled:
                raise
            self._leave_out(index, error)
            return None

    def describe(self, index: int, definition: Mapping[str, Any] | None = None) -> Any:
        return self.call(index, open_call(self.path, definition))

    def each(self, indexes: Iterable[int], action: Callable[[int], _T]) -> dict[int, _T]:
        """Runs an action on several shards at once, and leaves out those that are down. It must not wait."""
        futures = {index: self._pool.submit(action, index) for index in indexes}
        results, faults = {}, {}
        for index, future in futures.items():
            try:
                results[index] = future.result()
            except _ABSENT as error:
                faults[index] = error
        for index, fault in faults.items():
            self._leave_out(index, fault, quietly=not results and isinstance(fault, NotFoundError))
        return results

    def each_live(self, action: Callable[[int], _T]) -> dict[int, _T]:
        """Runs an action on all the shards that are up, until at least one answers."""
        while not (results := self.each(self.live(), action)):
            pass
        return results

    def _leave_out(self, index: int, cause: Error, *, quietly: bool = False) -> None:
        with self.lock:
            if index in self._faults:
                return
            self._faults[index] = cause
            self._next_probe[index] = time.monotonic() + _PROBE_SECONDS
        if not quietly:
            warn(self.servers[index], cause)

    def _probe(self, index: int, up: list[int]) -> bool:
        """Tries to bring back a shard that was left out, and reports whether it did."""
        try:
            # Create a missing table only while another shard has it. If none has, it was deleted on purpose.
            definition = None if self.description else self._definition
            if up:
                living = self.describe(up[0], None)
                definition = self._definition and _tuned_like(living, self._definition)
            self._accept(index, self.describe(index, definition))
        except Error as error:
            with self.lock:
                self._faults[index] = error
                self._next_probe[index] = time.monotonic() + _PROBE_SECONDS
            return False
        with self.lock:
            del self._faults[index]
        logger.info("the shard at %s is back", self.servers[index].url)
        return True

    def _accept(self, index: int, description: Mapping[str, Any]) -> None:
        self.description = self.description or description
        for key in _MUST_AGREE:
            if description.get(key) != self.description.get(key):
                raise ConflictError(
                    f"table {description['name']!r} at {self.servers[index].url} has {key} "
                    f"{description.get(key)}, but another shard has {self.description.get(key)}"
                )
        self.epochs[index] = description["epoch"]
