"""Requests to one server: pooled connections, waiting, and retries that apply once."""

import http.client
import json
import logging
import math
import secrets
import ssl
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

from .._data.arrays import to_json
from .._data.safetensors import CONTENT_TYPE
from .._errors import (
    ConflictError,
    Error,
    InvalidError,
    NotReadyError,
    UnauthorizedError,
    UnavailableError,
    from_reply,
)
from . import fork
from .http import Connection, Response, parse_address
from .session import Body, Link

logger = logging.getLogger("replayring")
_Pooled = TypeVar("_Pooled", Connection, Link)

_LONGEST_WAIT_SECONDS = 60.0  # a longer wait is several requests, so that a dead server is noticed
_SILENCE_SECONDS = 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_WARN_AFTER_SECONDS = 2.0
_REMOTE_SECONDS = 60.0  # until a server that shared no memory is asked again
_REAL_WAIT_SECONDS = 10.0  # longer than failing to connect takes


class Ticket:
    """A writer's name and the number of its current request, by which the server recognises a repeat."""

    def __init__(self) -> None:
        self.writer, self.seq = secrets.token_hex(12), 0


class Cancel:
    """Lets another thread end a request."""

    def __init__(self) -> None:
        self.is_set = False
        self.connection: Connection | Link | None = None

    def set(self) -> None:
        self.is_set = True
        if connection := self.connection:
            connection.hang_up()


@dataclass(slots=True)
class Policy:
    """How hard to try."""

    timeout: float | None = 0  # seconds to wait for readiness; None is for ever
    changes: bool = False  # the request changes state, so it goes with a ticket
    ticket: Ticket | None = None  # for a caller that may send the request again itself
    hasty: bool = False  # give up on an absent server at once, unless a change may have reached it
    cancel: Cancel | None = None


@dataclass(slots=True)
class Request:
    method: str
    path: str
    params: Mapping[str, Any] = field(default_factory=dict)
    body: Sequence[bytes | memoryview] = ()
    binary: bool = False
    needs_ready: bool = False  # otherwise a 429 can only mean overload
    # In place of a body: gives each attempt one, and the places of the inputs that it put on the link's GPU.
    pack: Callable[[Link | None], tuple[Body, str]] | None = None


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise InvalidError(f"timeout is {timeout}, want seconds that are not negative, or None")
    return time.monotonic() + timeout


def wait_until(deadline: float) -> float:
    """Returns how long one request may wait for its table."""
    return max(0.0, min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))


def silence_after(wait: float) -> float:
    """Returns the seconds without a reply after which such a request's server counts as gone."""
    return math.ceil(wait) + _SILENCE_SECONDS


def resource_path(collection: str, name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidError(f"the name is {name!r}, want a string that is not empty")
    return f"/v1/{collection}/{quote(name, safe='')}"


class Server:
    """A server's address and the idle connections to it. Threads, forks and pickles may all share one."""

    def __init__(
        self, url: str, token: str | None, retry: float, ca_file: str | None, transport: str
    ) -> None:
        self.url, self.retry = url, retry
        self._arguments = (url, token, retry, ca_file, transport)
        self._must_share = transport == "shared"
        self._remote_until = math.inf if transport == "http" else 0.0
        self._address = parse_address(url)
        self._tls = ssl.create_default_context(cafile=ca_file) if self._address.scheme == "https" else None
        authorization = {"Authorization": f"Bearer {token}"} if token else {}
        self._json_headers = {**authorization, "Content-Type": "application/json"}
        self._binary_headers = {**authorization, "Content-Type": CONTENT_TYPE, "Accept": CONTENT_TYPE}
        # list.append and list.pop are atomic, so these need no lock.
        self._connections: list[Connection] = []
        self._links: list[Link] = []
        self._tickets: list[Ticket] = []
        weakref.finalize(self, _close_all, self._connections)
        weakref.finalize(self, _close_all, self._links)
        fork.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, self._arguments

    def _after_fork(self) -> None:
        self.close()
        self._tickets.clear()

    def close(self) -> None:
        _close_all(self._connections)
        _close_all(self._links)

    def transport(self) -> str:
        """Finds out how tensors travel now."""
        self.json("GET", "/readyz")  # waits for a server that is absent
        try:
            link = self.link()
        except OSError as error:
            raise UnavailableError(f"{self.url} is unavailable ({error})") from error
        if link:
            self._links.append(link)
        return "shared" if link else "http"

    def link(self, *, fresh: bool = False) -> Link | None:
        """Takes a session on shared memory, or returns None where HTTP must do. OSError means an outage."""
        link = None if fresh else _take_usable(self._links)
        if link or time.monotonic() < self._remote_until:
            return link
        for _ in range(2):  # the first invitation may be from a server that has just died
            outcome = self._accept_invitation()
            if isinstance(outcome, Link):
                return outcome
        if self._must_share:
            raise ConflictError(f"cannot share memory with {self.url}: {outcome}")
        logger.debug("using HTTP, for lack of shared memory with %s: %s", self.url, outcome)
        self._remote_until = time.monotonic() + _REMOTE_SECONDS
        return None

    def _accept_invitation(self) -> Link | str:
        """Returns a new session, or the reason why there can be none."""
        if sys.platform != "linux" or sys.implementation.name != "cpython":
            return "that needs CPython on Linux"
        try:
            response = self._attempt(Request("POST", "/v1/local"), [], 0, _Outage(self, Policy()))
        except http.client.HTTPException as error:
            raise ConnectionError(repr(error)) from error
        if response.status != http.HTTPStatus.OK:
            refusal = from_reply(response.status, response.body.tobytes())
            if isinstance(refusal, UnavailableError):
                raise ConnectionError(str(refusal))
            if isinstance(refusal, UnauthorizedError):
                raise refusal
            return str(refusal)
        try:
            invitation = json.loads(response.body.tobytes())
            return Link(invitation["socket"], invitation["ticket"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"it is on another machine, or in a container with another network ({error})"

    def json(self, method: str, path: str, document: Any = None, *, hasty: bool = False) -> Any:
        """Makes a request that is harmless to repeat, and returns the JSON reply."""
        request = Request(method, path, body=[] if document is None else [to_json(document)])
        body = self.send(request, Policy(hasty=hasty)).body
        return json.loads(body.tobytes()) if body.size else None

    def send(self, request: Request, policy: Policy) -> Response:
        if not policy.changes or policy.ticket:
            return self._persist(request, policy, policy.ticket)
        try:
            ticket = self._tickets.pop()
        except IndexError:
            ticket = Ticket()
        # A ticket is not used again after an exception, since its request may still be on its way.
        response = self._persist(request, policy, ticket)
        ticket.seq += 1
        self._tickets.append(ticket)
        return response

    def _persist(self, request: Request, policy: Policy, ticket: Ticket | None) -> Response:
        query = spell_query(request.params)
        if ticket:
            query.append(f"writer={ticket.writer}&seq={ticket.seq}")
        deadline = deadline_after(policy.timeout)
        last_try = deadline if request.needs_ready else time.monotonic() + self.retry
        outage = _Outage(self, policy)
        while True:
            wait = wait_until(deadline)
            began = time.monotonic()
            try:
                response = self._attempt(request, query, wait, outage)
            except ssl.SSLCertVerificationError as error:
                raise Error(f"cannot trust {self.url}: {error.verify_message}; see ca_file=") from error
            except (OSError, http.client.HTTPException) as error:
                if not isinstance(error, TimeoutError):
                    outage.excuse(min(wait, time.monotonic() - began))
                outage.pause(error)
                continue
            if 200 <= response.status < 300:
                return response
            refusal = from_reply(response.status, response.body.tobytes())
            if isinstance(refusal, UnavailableError):
                outage.excuse(min(wait, time.monotonic() - began))
                outage.pause(refusal)
            elif isinstance(refusal, NotReadyError) and time.monotonic() < last_try:
                outage = _Outage(self, policy)
                time.sleep(_FIRST_PAUSE_SECONDS)  # a server with too many waiters refuses at once
            else:
                raise refusal

    def _attempt(self, request: Request, query: list[str], wait: float, outage: "_Outage") -> Response:
        if wait:
            query = [*query, spell_wait(wait)]
        target = request.path + ("?" + "&".join(query) if query else "")
        headers = self._binary_headers if request.binary else self._json_headers
        link = self.link() if request.binary and request.method == "POST" else None
        connection = link or _take_usable(self._connections) or Connection(self._address, self._tls)
        cancel = outage.policy.cancel or Cancel()
        cancel.connection = connection
        try:
            if cancel.is_set:
                raise ConnectionAbortedError("the request was cancelled")
            body, on_gpu = request.pack(link) if request.pack else (request.body, "")
            was_in_doubt, outage.in_doubt = outage.in_doubt, outage.policy.changes
            silence = silence_after(wait)
            if isinstance(connection, Link):
                response = connection.exchange(target, body, silence, on_gpu)
            else:
                target = self._address.prefix + target
                response = connection.exchange(request.method, target, headers, body, silence)
        except BaseException:  # Ctrl-C too: hanging up withdraws a request that is waiting
            connection.hang_up()
            connection.close()
            raise
        finally:
            cancel.connection = None
        if response.status == http.HTTPStatus.SERVICE_UNAVAILABLE:
            outage.in_doubt = was_in_doubt
        if isinstance(connection, Link):
            self._links.append(connection)
        else:
            self._connections.append(connection)
        return response


class _Outage:
    """Paces one request's retries, and ends them."""

    __slots__ = ("_pause", "_server", "_since", "_warned", "in_doubt", "policy")

    def __init__(self, server: Server, policy: Policy) -> None:
        self.policy = policy
        self.in_doubt = False  # a change was sent, and no answer came
        self._server = server
        self._since: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS
        self._warned = False

    def excuse(self, seconds: float) -> None:
        """Time spent waiting for a table, on a connection that was dropped later, is no outage."""
        if self._since is not None and seconds >= _REAL_WAIT_SECONDS:
            self._since += seconds

    def pause(self, cause: Exception) -> None:
        now = time.monotonic()
        self._since = self._since or now
        lasted, url, retry = now - self._since, self._server.url, self._server.retry
        cancelled = self.policy.cancel is not None and self.policy.cancel.is_set
        if lasted >= retry or cancelled or (self.policy.hasty and not self.in_doubt):
            tried = f" after {lasted:.1f} s of retries" if lasted else ""
            outcome = "the request may have been applied" if self.in_doubt else "nothing was changed"
            raise UnavailableError(f"{url} is unavailable{tried} ({cause}); {outcome}") from cause
        if lasted >= _WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            logger.warning("%s is unavailable (%s); retrying for up to %g s", url, cause, retry)
        time.sleep(min(self._pause, retry - lasted))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)


def spell_query(params: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_spell(value)}" for key, value in params.items() if value is not None]


def spell_wait(seconds: float) -> str:
    return f"timeout={math.ceil(seconds * 1000)}ms"


def _spell(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if hasattr(value, "item"):  # a NumPy or torch scalar
        value = value.item()
    return str(value).lower() if isinstance(value, bool) else quote(str(value), safe=",")


def _take_usable(idle: list[_Pooled]) -> _Pooled | None:
    while True:
        try:
            connection = idle.pop()
        except IndexError:
            return None
        if connection.is_usable():
            return connection
        connection.close()


def _close_all(connections: list[_Pooled]) -> None:
    while True:
        try:
            connections.pop().close()
        except IndexError:
            return
