"""Keeps track of which of a table's servers are up."""

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .._errors import ConflictError, Error, NotFoundError, ShardWarning, UnavailableError
from .._transport import fork
from .._transport.resource import Resource
from .._transport.server import Server, logger

_T = TypeVar("_T")

_PROBE_SECONDS = 0.5
_POLL_SECONDS = 0.2
_SPARE_THREADS = 8
_MUST_AGREE = ("fields", "sampler", "episodes", "sequence")
_TUNABLE = ("min_size", "rate_limit")

ABSENT = (UnavailableError, NotFoundError)


def list_names(servers: Sequence[Server], collection: str) -> list[str]:
    """Lists what any of the servers that answer holds. The last is waited for if no other did."""
    names: set[str] | None = None
    for server in servers:
        hasty = names is not None or server is not servers[-1]
        try:
            listed = server.json("GET", f"/v1/{collection}", hasty=hasty)[collection]
        except UnavailableError as error:
            if not hasty:
                raise
            warn(server, error)
        else:
            names = (names or set()) | {item["name"] for item in listed}
    return sorted(names or ())


def warn(server: Server, cause: Error) -> None:
    warnings.warn(f"carrying on without the shard at {server.url}: {cause}", ShardWarning, stacklevel=2)


def _tuned_like(description: Mapping[str, Any], definition: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in definition.items() if key not in _TUNABLE}
    return kept | {key: description[key] for key in _TUNABLE if description.get(key) is not None}


class Shards:
    """One table on each of several servers. A shard that fails is left out until a probe finds it again."""

    def __init__(self, servers: Sequence[Server], name: str, definition: Mapping[str, Any] | None) -> None:
        self.resources = [Resource(server, "tables", name) for server in servers]
        self.epochs = [""] * len(servers)
        self.description: Mapping[str, Any] = {}
        self._definition = definition
        self._faults: dict[int, Error] = {}
        self._after_fork()
        fork.watch(self)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.resources, self.epochs, self.description, self._definition

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.resources, self.epochs, self.description, self._definition = state
        self._faults = {}
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.Lock()
        self._pool = ThreadPoolExecutor(len(self.resources) + _SPARE_THREADS, "replayring-shard")
        self._next_probe = dict.fromkeys(self._faults, 0.0)  # lacks the shards that are being probed

    def open(self) -> None:
        """Opens or creates the table on every server that is up, and waits if none is."""
        found = self.each(range(len(self.resources)), lambda i: self._describe(i, self._definition))
        for index, description in found.items():
            self._accept(index, description)
        self.live()

    def live(self) -> list[int]:
        """Returns the shards that are up. While there are none, it retries as one server's client would."""
        deadline = time.monotonic() + self.resources[0].server.retry
        while True:
            with self.lock:
                faults = dict(self._faults)
                up = [index for index in range(len(self.resources)) if index not in faults]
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

    def each(self, indexes: Iterable[int], action: Callable[[int], _T]) -> dict[int, _T]:
        """Runs an action that does not wait on several shards at once, and leaves out those that are down."""
        futures = {index: self._pool.submit(action, index) for index in indexes}
        results, faults = {}, {}
        for index, future in futures.items():
            try:
                results[index] = future.result()
            except ABSENT as error:
                faults[index] = error
        for index, fault in faults.items():
            self.fail(index, fault, quietly=not results and isinstance(fault, NotFoundError))
        return results

    def fail(self, index: int, cause: Error, *, quietly: bool = False) -> None:
        with self.lock:
            if index in self._faults:
                return
            self._faults[index] = cause
            self._next_probe[index] = time.monotonic() + _PROBE_SECONDS
        if not quietly:
            warn(self.resources[index].server, cause)

    def _probe(self, index: int, up: list[int]) -> bool:
        try:
            # A table is made again only while it lives on elsewhere: one that is gone everywhere was deleted.
            definition = None if self.description else self._definition
            if up:
                living = self._describe(up[0], None)
                definition = self._definition and _tuned_like(living, self._definition)
            self._accept(index, self._describe(index, definition))
        except Error as error:
            with self.lock:
                self._faults[index] = error
                self._next_probe[index] = time.monotonic() + _PROBE_SECONDS
            return False
        with self.lock:
            del self._faults[index]
        logger.info("the shard at %s is back", self.resources[index].server.url)
        return True

    def _describe(self, index: int, definition: Mapping[str, Any] | None) -> Any:
        return self.resources[index].open(definition, hasty=True)

    def _accept(self, index: int, description: Mapping[str, Any]) -> None:
        self.description = self.description or description
        for key in _MUST_AGREE:
            if description.get(key) != self.description.get(key):
                raise ConflictError(
                    f"table {description['name']!r} at {self.resources[index].server.url} has {key} "
                    f"{description.get(key)}, but another shard has {self.description.get(key)}"
                )
        self.epochs[index] = description["epoch"]
