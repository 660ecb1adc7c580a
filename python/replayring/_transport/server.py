"""Where calls go: a `Target`, and the target that is one server."""

import math
import ssl
import sys
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from typing import Any, Protocol

from .._cuda.fallback import NOT_LOCAL
from .._data.arrays import Columns
from .._errors import (
    AlreadyAppliedError,
    ConflictError,
    Error,
    NoSharedMemoryError,
    NotFoundError,
    UnauthorizedError,
    UnavailableError,
    logger,
)
from .call import Call, Refusal, Reply, bare_epoch
from .channel import Channel
from .http import CONNECTION_ERRORS, Connection, parse_address
from .retry import NO_WAIT, SILENCE_SECONDS, Options, call_with_retries
from .sequence import Sequencer
from .session import Session
from .verbs import DESCRIBE, INVITE, READ, RUN

_REMOTE_SECONDS = 60.0  # until a server that shared no memory is asked again


class Target(Protocol):
    """One server, or a table's shards on several."""

    @property
    def servers(self) -> Sequence["Server"]: ...

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        """Runs a call, with the waits and retries that its verb and the options allow."""

    def open_session(self) -> Session | str:
        """Returns a new session that reaches the whole target, or the reason why there is none."""

    def divide(self, rows: Columns) -> list[Columns]:
        """Splits rows into appends that each succeed or fail whole."""

    def can_settle(self, sequencer: Sequencer) -> bool:
        """Reports whether to send a change in doubt again now. Not so while its shard is left out."""

    def send_owed(self, options: Options) -> None:
        """Sends the priorities that it has kept for shards, and warns of any that it must keep longer."""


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
        self._sequencers: dict[str, list[Sequencer]] = {}  # the idle ones
        self._last_applied: tuple[str, int] | None = None  # the writer and the seq of that change
        weakref.finalize(self, _close_all, self._connections, self._sessions)

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self.url, self.token, self.retry, self.ca_file, self._transport)

    @property
    def servers(self) -> Sequence["Server"]:
        return (self,)

    def close(self) -> None:
        _close_all(self._connections, self._sessions)

    def divide(self, rows: Columns) -> list[Columns]:
        return [rows]

    def can_settle(self, sequencer: Sequencer) -> bool:
        return True

    def send_owed(self, options: Options) -> None:
        pass

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        if options.sequencer or call.stamp or not call.verb.changes:
            return call_with_retries(self, call, options, options.sequencer)
        if call.verb.spread == "all" and not call.epoch:
            return Reply(self.call_on_epoch(call, self.epoch_of(call.path), options), None)
        if call.verb.is_json:  # it has no seq, so its sequencer only tracks the doubt
            return call_with_retries(self, call, options, Sequencer())
        # The server counts only roughly for runs that change nothing, so each graph has writers of its own.
        idle = self._sequencers.setdefault(call.path if call.verb is RUN else "", [])
        try:
            # The one that was used last, so that a change that was given up cannot come after this one.
            sequencer = idle.pop()
        except IndexError:
            sequencer = Sequencer()
        try:
            sequencer.next_change()
            return call_with_retries(self, call, options, sequencer)
        finally:
            idle.append(sequencer)

    def call_on_epoch(self, call: Call, epoch: str, options: Options = NO_WAIT) -> Any:
        """Deletes, clears or tunes what has this epoch, so that a retry spares one that was made meanwhile.

        It succeeds if nothing has that epoch any more, since an earlier attempt may be what deleted it.
        """
        try:
            return self.call(call.replace(epoch=epoch), options).result
        except (AlreadyAppliedError, NotFoundError):
            return None
        except ConflictError:
            with suppress(NotFoundError):
                if self.epoch_of(call.path) == epoch:
                    raise
            return None

    def epoch_of(self, path: str) -> str:
        if path.startswith("/v1/variables/"):  # which have no description of their own
            return str(bare_epoch(self.call(Call(path, READ, {"fields": ""})).epoch))
        return str(self.call(Call(path, DESCRIBE)).result["epoch"])

    def attempt(self, call: Call, wait: float, options: Options, sequencer: Sequencer | None) -> Reply:
        """Sends a call once, over a session if it can, and raises a refusal."""
        verb, pool, cancel, silence = call.verb, self._sessions, options.cancel, options.silence
        channel = self._take_session(silence) if verb.method == "POST" and not verb.is_json else None
        if channel is None:
            pool = self._connections
            channel = _take_usable(pool) or Connection(self._address, self._tls, self.token, silence)
        try:
            if cancel:
                cancel.channels.add(channel)
                if cancel.is_set:
                    raise ConnectionAbortedError("the request was cancelled")
            channel.set_wait(wait, silence)
            begin = partial(sequencer.begin_attempt, verb, self._last_applied) if sequencer else None
            channel.send(call, begin)
            answer = channel.receive()
        except BaseException:  # Ctrl-C too: hanging up withdraws a call that is waiting
            channel.hang_up()
            channel.close()
            raise
        finally:
            if cancel:
                cancel.channels.discard(channel)
        pool.append(channel)
        if isinstance(answer, Refusal):
            try:
                raise sequencer.record(verb, answer) if sequencer else answer.error
            finally:
                del answer  # or a cycle through the traceback would keep the callers' batches and slots alive
        if sequencer and not verb.is_json:
            applied = sequencer.acknowledge()
            if verb is not RUN:
                self._last_applied = applied
        return answer

    def transport(self) -> str:
        """Finds out how tensors travel now."""
        self.call(Call("/readyz", DESCRIBE))  # waits for a server that is absent
        try:
            session = self._take_session(SILENCE_SECONDS)
        except CONNECTION_ERRORS as error:
            raise UnavailableError(f"{self.url} is unavailable ({error})") from error
        if session:
            self._sessions.append(session)
        return "shared" if session else "http"

    def open_session(self, silence: float = SILENCE_SECONDS) -> Session | str:
        if time.monotonic() < self._remote_until:
            return NOT_LOCAL
        for _ in range(2):  # the first invitation may be from a server that has just died
            outcome = self._accept_invitation(silence)
            if isinstance(outcome, Session):
                return outcome
        if self._transport == "shared":
            raise NoSharedMemoryError(f"cannot share memory with {self.url}: {outcome}")
        logger.debug("using HTTP, for lack of shared memory with %s: %s", self.url, outcome)
        self._remote_until = time.monotonic() + _REMOTE_SECONDS
        return NOT_LOCAL

    def _take_session(self, silence: float) -> Channel | None:
        session = _take_usable(self._sessions) or self.open_session(silence)
        return None if isinstance(session, str) else session

    def _accept_invitation(self, silence: float) -> Session | str:
        """Returns a new session, or the reason why there can be none. It raises if the server is absent."""
        if sys.platform != "linux" or sys.implementation.name != "cpython":
            return "that needs CPython on Linux"
        try:
            invitation = self.attempt(Call("/v1/local", INVITE), 0, Options(silence=silence), None).result
        except (UnavailableError, UnauthorizedError):
            raise
        except (Error, JSONDecodeError) as refusal:
            return str(refusal)
        try:
            return Session(invitation["socket"], invitation["ticket"], silence)
        except (TimeoutError, BlockingIOError):  # it is here, but silent or busy
            raise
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
