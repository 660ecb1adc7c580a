"""Opens the quickest kind of channel that a server, and the way to it, allow."""

import math
import ssl
import sys
import time
import weakref
from json import JSONDecodeError
from typing import Literal, get_args

from .._errors import Error, InvalidError, NoSessionError, UnauthorizedError, logger
from .call import Call, Refusal
from .channel import Channel
from .http import CONNECTION_ERRORS, Connection, parse_address
from .session import Session
from .shared import SharedSession
from .stream import StreamSession
from .verbs import INVITE

Transport = Literal["auto", "shared", "tcp", "http"]

_RECHECK_SECONDS = 60.0  # until a kind of session that was refused is asked for again
_HELLO_SECONDS = 10.0
_SPARE_CONNECTIONS = 8
_PROTOCOL = "replayring-session"


class Dialer:
    """Keeps the idle channels to one server. Lists append and pop atomically, so threads need no lock."""

    def __init__(self, url: str, token: str | None, ca_file: str | None, transport: Transport) -> None:
        if transport not in get_args(Transport):
            raise InvalidError(f'transport is {transport!r}, want "auto", "shared", "tcp" or "http"')
        self._url, self._token, self._transport = url, token, transport
        self._address = parse_address(url)
        # The system's certificates are slow to load, so they wait for the first connection.
        self._tls = ssl.create_default_context(cafile=ca_file) if ca_file and self._is_secure else None
        self._idle: dict[str, list[Channel]] = {"shared": [], "tcp": [], "http": []}
        self._refused_until = {
            kind: 0.0 if transport in (kind, "auto") else math.inf for kind in ("shared", "tcp")
        }
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def connection(self, silence: float) -> Channel:
        """Returns an idle or a new HTTP connection."""
        try:
            return _take(self._idle["http"]) or Connection(self._address, self._trust(), self._token, silence)
        except CONNECTION_ERRORS:
            self.note_outage()
            raise

    def for_tensors(self, silence: float) -> Channel:
        """Returns an idle or a new channel of the quickest kind. It raises if the server is absent."""
        return (
            _take(self._idle["shared"])
            or self._open_shared(silence)
            or _take(self._idle["tcp"])
            or self._open_tcp(silence)
            or self.connection(silence)
        )

    def for_large_file(self, silence: float) -> Channel:
        """Returns a new session with a ring of shared memory if it can, or else an HTTP connection."""
        if isinstance(session := self._open_shared(silence, StreamSession), StreamSession):
            try:
                session.map_ring()
                return session
            except BaseException as error:
                session.abandon()
                if not isinstance(error, Error):
                    raise
                logger.debug("no ring of shared memory, so the file goes over HTTP: %s", error)
        return self.connection(silence)

    def idle_for_tensors(self) -> Channel | None:
        """As `for_tensors`, but gives up where that would have to wait for the server."""
        for kind, idle in self._idle.items():
            if (channel := _take(idle)) or time.monotonic() >= self._refused_until.get(kind, 0):
                return channel
        return None

    def open_session(self, silence: float) -> Session | None:
        return self._open_shared(silence) or self._open_tcp(silence)

    def keep(self, channel: Channel) -> None:
        """Takes back a channel whose calls are all answered."""
        if not isinstance(channel, StreamSession):  # which has closed
            self._idle[channel.transport].append(channel)

    def note_outage(self) -> None:
        """Forgets that sessions were refused, since the cause may have been this outage and not a proxy."""
        if self._transport == "auto":
            self._refused_until.update(shared=0.0, tcp=0.0)

    @property
    def _is_secure(self) -> bool:
        return self._address.scheme == "https"

    def _trust(self) -> ssl.SSLContext | None:
        if self._is_secure and not self._tls:
            self._tls = ssl.create_default_context()
        return self._tls

    def _open_shared(self, silence: float, kind: type[SharedSession] = SharedSession) -> Session | None:
        if time.monotonic() < self._refused_until["shared"]:
            return None
        for _ in range(2):  # the first invitation may be from a server that has just died
            if isinstance(outcome := self._accept_invitation(silence, kind), Session):
                return outcome
        self._do_without("shared", f"cannot share memory with {self._url}: {outcome}")
        return None

    def _accept_invitation(self, silence: float, kind: type[SharedSession]) -> Session | str:
        """Returns a new session, or the reason why there can be none."""
        if sys.platform != "linux" or sys.implementation.name != "cpython":
            return "that needs CPython on Linux"
        connection = self.connection(silence)
        try:
            answer = connection.exchange(Call("/v1/local", INVITE), 0, silence)
        except JSONDecodeError as error:
            return str(error)
        except CONNECTION_ERRORS as error:
            if self._transport == "shared" or isinstance(error, TimeoutError):
                raise
            return str(error)  # a proxy may refuse a route by hanging up
        if len(self._idle["http"]) < _SPARE_CONNECTIONS:
            self.keep(connection)
        else:  # or a burst of calls would hold two descriptors each
            connection.close()
        if isinstance(answer, Refusal):
            return self._reason(answer, passing=("unavailable",))
        try:
            invitation = answer.result
            return kind(invitation["socket"], invitation["ticket"], min(_HELLO_SECONDS, silence))
        except (TimeoutError, BlockingIOError):  # it is here, but silent or busy
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"it is on another machine, or in a container with another network ({error})"

    def _open_tcp(self, silence: float) -> Session | None:
        if time.monotonic() < self._refused_until["tcp"]:
            return None
        connection, insists = self.connection(silence), self._transport == "tcp"
        assert isinstance(connection, Connection)
        try:
            connection.set_wait(0, min(_HELLO_SECONDS, silence))
            if not (refusal := connection.upgrade("/v1/session", _PROTOCOL)):
                session = Session(connection.wire)
                session.greet(_PROTOCOL)
                return session
        except BaseException as error:
            connection.abandon()
            if insists or not isinstance(error, CONNECTION_ERRORS):
                raise
            self._do_without("tcp", f"the upgrade of a connection to {self._url} broke off: {error}")
            if isinstance(error, TimeoutError):  # this attempt has had its time
                raise
            return None
        self.keep(connection)
        reason = self._reason(refusal, passing=("unavailable", "not_ready"))
        self._do_without("tcp", f"cannot open a session with {self._url}: {reason}")
        return None

    def _reason(self, refusal: Refusal, passing: tuple[str, ...]) -> str:
        """Returns why a session was refused, or raises where a call would be refused for the same reason."""
        error, may_be_a_proxys_rule = refusal.error, refusal.is_foreign and self._transport == "auto"
        if isinstance(error, UnauthorizedError) or (error.code in passing and not may_be_a_proxys_rule):
            raise type(error)(*error.args)  # a copy, or a cycle would keep the callers' batches alive
        return str(error)

    def _do_without(self, kind: str, why: str) -> None:
        if self._transport == kind:
            raise NoSessionError(why)
        logger.debug("%s", why)
        self._refused_until[kind] = time.monotonic() + _RECHECK_SECONDS


def _take(idle: list[Channel]) -> Channel | None:
    while idle:
        try:
            channel = idle.pop()
        except IndexError:  # another thread took the last one
            break
        if channel.wire.is_quiet():
            return channel
        channel.close()
    return None


def _close_all(pools: dict[str, list[Channel]]) -> None:
    for idle in pools.values():
        while channel := _take(idle):
            channel.close()
