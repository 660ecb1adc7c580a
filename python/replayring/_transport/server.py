"""Where calls go: a `Target`, and the target that is one server."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from .._cuda.fallback import NOT_LOCAL
from .._data.arrays import Columns
from .._errors import AlreadyAppliedError, ConflictError, NotFoundError, UnavailableError
from .call import Call, Refusal, Reply, bare_epoch
from .dialer import Dialer, Transport
from .http import CONNECTION_ERRORS
from .pipeline import Pipeline, SerialPipeline, Series, ThreadPipeline, on_session
from .retry import NO_WAIT, SILENCE_SECONDS, Options, call_with_retries
from .sequence import Sequencer
from .verbs import DESCRIBE, READ, RUN


class Target(Protocol):
    """One server, or a table's shards on several."""

    @property
    def servers(self) -> Sequence["Server"]: ...

    def call(self, call: Call, options: Options = NO_WAIT) -> Reply:
        """Runs a call, with the waits and retries that its verb and the options allow."""

    def open_pipeline(self, series: Series) -> Pipeline:
        """Returns the quickest way to run these calls ahead of their use."""

    def divide(self, rows: Columns) -> list[Columns]:
        """Splits rows into appends that each succeed or fail whole."""

    def can_settle(self, sequencer: Sequencer) -> bool:
        """Reports whether to send a change in doubt again now. Not so while its shard is left out."""

    def send_owed(self, options: Options) -> None:
        """Sends the priorities that it has kept for shards, and warns of any that it must keep longer."""


class Server:
    """One server, and the way to it. Threads, forks and pickles may all share one."""

    def __init__(
        self, url: str, token: str | None, retry: float, ca_file: str | None, transport: Transport
    ) -> None:
        self.url, self.token, self.retry, self.ca_file = url, token, retry, ca_file
        self._transport, self.dialer = transport, Dialer(url, token, ca_file, transport)
        self._sequencers: dict[str, list[Sequencer]] = {}  # the idle ones
        self._last_applied: tuple[str, int] | None = None  # the writer and the seq of that change

    def __reduce__(self) -> tuple[Any, ...]:
        return Server, (self.url, self.token, self.retry, self.ca_file, self._transport)

    @property
    def servers(self) -> Sequence["Server"]:
        return (self,)

    def close(self) -> None:
        self.dialer.close()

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
        verb, dialer, cancel, silence = call.verb, self.dialer, options.cancel, options.silence
        has_tensors = verb.method == "POST" and not (verb.is_json or verb.streams)
        if has_tensors:
            channel = dialer.for_tensors(silence)
        else:
            channel = dialer.for_large_file(silence) if verb.is_large else dialer.connection(silence)
        try:
            if cancel:
                cancel.channels.add(channel)
                if cancel.is_set:
                    channel.abandon()
                    raise ConnectionAbortedError("the request was cancelled")
            begin = partial(sequencer.begin_attempt, verb, self._last_applied) if sequencer else None
            answer = channel.exchange(call, wait, silence, begin)
        except CONNECTION_ERRORS:
            if not options.is_cancelled:
                dialer.note_outage()
            raise
        finally:
            if cancel:
                cancel.channels.discard(channel)
        dialer.keep(channel)
        if isinstance(answer, Refusal):
            if isinstance(answer.error, UnavailableError):
                dialer.note_outage()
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
            channel = self.dialer.for_tensors(SILENCE_SECONDS)
        except CONNECTION_ERRORS as error:
            raise UnavailableError(f"{self.url} is unavailable ({error})") from error
        self.dialer.keep(channel)
        return channel.transport

    def open_pipeline(self, series: Series) -> Pipeline:
        if session := self.dialer.open_session(SILENCE_SECONDS):
            return on_session(session, series)
        if series.gpu:
            series.gpu.fallback.warn(NOT_LOCAL)
        return ThreadPipeline(SerialPipeline(self, series.timeout))
