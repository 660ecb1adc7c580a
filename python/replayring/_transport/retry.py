"""The only retry loop: it waits for a table to be ready, and for a server to come back."""

import math
import ssl
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .._errors import AlreadyAppliedError, Error, InvalidError, NotReadyError, UnavailableError, logger
from . import interrupts
from .call import Call, Reply
from .channel import Channel
from .http import CONNECTION_ERRORS
from .sequence import Sequencer

if TYPE_CHECKING:
    from .server import Server

SILENCE_SECONDS, LEAST_SILENCE_SECONDS = 30.0, 3.0
_LONGEST_WAIT_SECONDS = 60.0  # a longer wait is several requests, so that a dead server is noticed
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_WARN_AFTER_SECONDS = 2.0
_REAL_WAIT_SECONDS = 10.0  # longer than failing to connect takes
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")  # by OpenSSL's version


class Cancel:
    """Lets another thread end the calls that have it among their options."""

    def __init__(self, outer: "Cancel | None" = None) -> None:
        """Setting `outer` sets this too. It must serve no other call meanwhile."""
        self._outer, self.was_set = outer, False
        self.channels: set[Channel] = outer.channels if outer else set()

    @property
    def is_set(self) -> bool:
        return self.was_set or (self._outer is not None and self._outer.is_set)

    def set(self) -> None:
        self.was_set = True
        for channel in self.channels.copy():
            channel.wire.hang_up()


class Options(NamedTuple):
    """How long to keep trying a call."""

    timeout: float | None = 0  # seconds to wait for the table to be ready; None is for ever
    fail_fast: bool = False  # give up on an absent server at once
    settle_doubt: bool = False  # but still retry a change in doubt
    silence: float = SILENCE_SECONDS  # beyond its wait for the table, after which a server counts as absent
    cancel: Cancel | None = None
    sequencer: Sequencer | None = None  # of a caller that sends a failed change again itself

    @property
    def is_cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.is_set


NO_WAIT, FAIL_FAST = Options(), Options(fail_fast=True)
LAST_TRY = Options(fail_fast=True, silence=LEAST_SILENCE_SECONDS)  # during an exception or an exit


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise InvalidError(f"timeout is {timeout}, want seconds that are not negative, or None")
    return time.monotonic() + timeout


def silence_within(timeout: float | None) -> float:
    """Returns how long a silent server may hold up a call that has this much time."""
    return SILENCE_SECONDS if timeout is None else min(max(timeout, LEAST_SILENCE_SECONDS), SILENCE_SECONDS)


def wait_until(deadline: float) -> float:
    """Returns how long one attempt may wait for its table."""
    return max(0.0, min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))


def call_with_retries(server: "Server", call: Call, options: Options, sequencer: Sequencer | None) -> Reply:
    """Sends the same call until it succeeds, is refused, or runs out of time.

    A change in doubt is never reported as refused. A refusal that does not settle the doubt counts as an
    outage, which ends in an UnavailableError that says so.

    A change that is in doubt when its call is cancelled is withdrawn. If it had been applied, its reply is
    returned all the same, so that the caller can give back what it took.
    """
    before = interrupts.current()
    try:
        return _keep_trying(server, call, options, sequencer)
    except interrupts.Interrupted:
        if not sequencer or call.verb.is_json or not _has_applied(server, sequencer):
            raise
    reply = _keep_trying(server, call, Options(silence=options.silence), sequencer)
    interrupts.resume(before)
    return reply


def _has_applied(server: "Server", sequencer: Sequencer) -> bool:
    """Withdraws the current change, unless it is too late. If the server stays away, so does the doubt."""
    with suppress(Error):
        if sequencer.may_have_applied:
            if server.call(sequencer.withdrawal()).result["applied"]:
                return True
            sequencer.next_change()
    return False


def _keep_trying(server: "Server", call: Call, options: Options, sequencer: Sequencer | None) -> Reply:
    deadline, outage = deadline_after(options.timeout), None
    last_try = deadline if call.verb.waits else time.monotonic() + server.retry
    if sequencer:
        sequencer.use_server(server.url)
    # An earlier attempt may arrive after a refusal. So that stands only once the seq has been withdrawn.
    refusal: Exception | None = None
    has_arrived = False
    while True:
        interrupts.check()
        wait, began, current = wait_until(deadline), time.monotonic(), outage.options if outage else options
        try:
            if refusal and sequencer and not has_arrived:
                has_arrived = server.attempt(sequencer.withdrawal(), 0, current, None).result["applied"]
                if not has_arrived:
                    sequencer.next_change()
                    break
            return server.attempt(call, wait, current, sequencer)
        except AlreadyAppliedError:
            raise
        except (Error, *CONNECTION_ERRORS) as error:
            in_doubt = sequencer is not None and sequencer.may_have_applied
            if isinstance(error, NotReadyError) and time.monotonic() < last_try:
                outage = None
                interrupts.sleep(_FIRST_PAUSE_SECONDS)  # a server with too many waiters refuses at once
            elif not in_doubt and (mistake := _tls_mistake(server.url, error)):
                raise mistake from error
            elif in_doubt and call.verb.once:
                _Outage(server, FAIL_FAST, is_change=True).pause(error, 0, in_doubt)  # which raises
            elif in_doubt or isinstance(error, (UnavailableError, *CONNECTION_ERRORS)):
                outage = outage or _Outage(server, options, is_change=sequencer is not None)
                outage.pause(error, min(wait, time.monotonic() - began), in_doubt)
            elif sequencer and not has_arrived and sequencer.needs_withdrawal(call.verb):
                refusal = error
            else:
                raise
    raise refusal


def _tls_mistake(url: str, error: Exception) -> Error | None:
    """Explains a failure of TLS that no retry would mend."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return Error(f"cannot trust {url}: {error.verify_message}; see ca_file=")
    if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS:
        return Error(f"{url} does not speak TLS ({error.reason}): use http://, or give the server --tls-cert")
    return None


class _Outage:
    """Paces one call's retries while its server is absent, and ends them."""

    def __init__(self, server: "Server", options: Options, is_change: bool) -> None:
        self._server, self._options, self._is_change = server, options, is_change
        self._since: float | None = None
        self._pause, self._warned = _FIRST_PAUSE_SECONDS, False

    @property
    def options(self) -> Options:
        """For the next attempt, whose silence must not stretch the retries far beyond their time."""
        left = self._server.retry - (time.monotonic() - (self._since or 0))
        return self._options._replace(silence=min(self._options.silence, silence_within(math.ceil(left))))

    def pause(self, cause: Exception, waited: float, in_doubt: bool) -> None:
        """Sleeps before the next attempt, or raises. The failed one may have `waited` for its table."""
        now, url, retry, options = time.monotonic(), self._server.url, self._server.retry, self._options
        if self._since is None:
            self._since = now
        elif waited >= _REAL_WAIT_SECONDS and not isinstance(cause, TimeoutError):
            self._since += waited  # the server was there, and something such as a proxy cut the wait short
        lasted = now - self._since
        fails_fast = options.fail_fast and not (in_doubt and options.settle_doubt)
        if lasted >= retry or fails_fast or options.is_cancelled:
            tried = f" after {lasted:.1f} s of retries" if lasted else ""
            outcome = "; the request may have been applied" if in_doubt else "; nothing was changed"
            message = f"{url} is unavailable{tried} ({cause}){outcome if self._is_change else ''}"
            failure = UnavailableError(message)
            failure._is_in_doubt = in_doubt
            raise failure from cause
        if lasted >= _WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            logger.warning("%s is unavailable (%s); retrying for up to %g s", url, cause, retry)
        interrupts.sleep(min(self._pause, retry - lasted))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
