"""Where calls go: a `Target`, and the target that is one server."""

import math
import ssl
import sys
import time
import weakref
from json import JSONDecodeError
from typing import Any, Protocol

from .._cuda.fallback import NOT_LOCAL
from .._data.arrays import Columns
from .._errors import ConflictError, Error, UnauthorizedError, UnavailableError, logger
from . import fork
from .call import Call, Refusal, Reply
from .channel import Channel
from .http import CONNECTION_ERRORS, Connection, parse_address
from .retry import NO_WAIT, Cancel, Options, call_with_retries
from .sequence import Sequencer
from .session import Session
from .verbs import DESCRIBE, INVITE

_REMOTE_SECONDS = 60.0  # until a server that shared no memory is asked again


class Target(Protocol):
    """One server, or a table's shards on several."""

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        """Runs a call, with the waits and retries that its verb and the options allow."""

    def open_session(self) -> Session | str:
        """Returns a new session that reaches the whole target, or the reason why there is none."""

    def divide(self, rows: Columns) -> list[Columns]:
        """Splits rows into appends that each succeed or fail whole."""


class Server:
    """A server's address and the idle channels to it. Threads, forks and pickles may all share one."""

    def __init__(
        self, url: str, token: str | None, retry: float, ca_file: str | None, transport: str
    ) -> None:
        self.url, self.token, self.retry, self.ca_file = url, token, retry, ca_file
        self._transport = transport
        self._remote_until = math.inf if transport == "http" else 0.0
        self._address = parse_address(url)
        self._tls = ssl.create_default_context(cafile=ca_file) if self._address.scheme == "https" else None
        # list.append and list.pop are atomic, so these need no lock.
        self._connections: list[Channel] = []
        self._sessions: list[Channel] = []
        self._sequencers: list[Sequencer] = []
        weakref.finalize(self, _close_all, self._connections, self._sessions)
        fork.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self.url, self.token, self.retry, self.ca_file, self._transport)

    def _after_fork(self) -> None:
        self._sequencers.clear()  # they are the parent's writers

    def close(self) -> None:
        _close_all(self._connections, self._sessions)

    def divide(self, rows: Columns) -> list[Columns]:
        return [rows]

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        if options.sequencer or not call.verb.changes:
            return call_with_retries(self, call, options, options.sequencer)
        try:
            sequencer = self._sequencers.pop()
        except IndexError:
            sequencer = Sequencer()
        try:
            return call_with_retries(self, call, options, sequencer)
        finally:
            if not sequencer.is_in_doubt:  # otherwise its seq may yet be applied, and suits no other call
                self._sequencers.append(sequencer)

    def attempt(self, call: Call, wait: float, cancel: Cancel | None, sequencer: Sequencer | None) -> Reply:
        """Sends a call once, over a session if it can, and raises a refusal."""
        verb, pool = call.verb, self._sessions
        channel = self._take_session() if verb.method == "POST" and not verb.is_json else None
        if channel is None:
            pool = self._connections
            channel = _take_usable(pool) or Connection(self._address, self._tls, self.token)
        try:
            if cancel:
                cancel.channel = channel
                if cancel.is_set:
                    raise ConnectionAbortedError("the request was cancelled")
            channel.set_wait(wait)
            channel.send(call, sequencer)
            answer = channel.receive()
        except BaseException:  # Ctrl-C too: hanging up withdraws a call that is waiting
            channel.hang_up()
            channel.close()
            raise
        finally:
            if cancel:
                cancel.channel = None
        if sequencer:
            sequencer.record(verb, answer)
        pool.append(channel)
        if isinstance(answer, Refusal):
            raise answer.error
        return answer

    def transport(self) -> str:
        """Finds out how tensors travel now."""
        self.call(Call("/readyz", DESCRIBE))  # waits for a server that is absent
        try:
            session = self._take_session()
        except CONNECTION_ERRORS as error:
            raise UnavailableError(f"{self.url} is unavailable ({error})") from error
        if session:
            self._sessions.append(session)
        return "shared" if session else "http"

    def open_session(self) -> Session | str:
        if time.monotonic() < self._remote_until:
            return NOT_LOCAL
        for _ in range(2):  # the first invitation may be from a server that has just died
            outcome = self._accept_invitation()
            if isinstance(outcome, Session):
                return outcome
        if self._transport == "shared":
            raise ConflictError(f"cannot share memory with {self.url}: {outcome}")
        logger.debug("using HTTP, for lack of shared memory with %s: %s", self.url, outcome)
        self._remote_until = time.monotonic() + _REMOTE_SECONDS
        return NOT_LOCAL

    def _take_session(self) -> Channel | None:
        session = _take_usable(self._sessions) or self.open_session()
        return None if isinstance(session, str) else session

    def _accept_invitation(self) -> Session | str:
        """Returns a new session, or the reason why there can be none. It raises if the server is absent."""
        if sys.platform != "linux" or sys.implementation.name != "cpython":
            return "that needs CPython on Linux"
        try:
            invitation = self.attempt(Call("/v1/local", INVITE), 0, None, None).result
        except (UnavailableError, UnauthorizedError):
            raise
        except (Error, JSONDecodeError) as refusal:
            return str(refusal)
        try:
            return Session(invitation["socket"], invitation["ticket"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            return f"it is on another machine, or in a container with another network ({error})"


def _take_usable(idle: list[Channel]) -> Channel | None:
    while idle:
        try:
            channel = idle.pop()
        except IndexError:  # another thread took the last one
            break
        if channel.is_usable():
            return channel
        channel.close()
    return None


def _close_all(*pools: list[Channel]) -> None:
    for idle in pools:
        while channel := _take_usable(idle):
            channel.close()
