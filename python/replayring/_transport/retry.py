"""The only retry loop: it waits for a table to be ready, and for a server to come back."""

import math
import ssl
import time
from typing import TYPE_CHECKING, NamedTuple

from .._errors import Error, InvalidError, NotReadyError, UnavailableError, logger
from .call import Call, Reply
from .channel import Channel
from .http import CONNECTION_ERRORS
from .sequence import Sequencer

if TYPE_CHECKING:
    from .server import Server

_LONGEST_WAIT_SECONDS = 60.0  # a longer wait is several requests, so that a dead server is noticed
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_WARN_AFTER_SECONDS = 2.0
_REAL_WAIT_SECONDS = 10.0  # longer than failing to connect takes


class Cancel:
    """Lets another thread end a call."""

    is_set = False
    channel: Channel | None = None

    def set(self) -> None:
        self.is_set = True
        if channel := self.channel:
            channel.hang_up()


class Options(NamedTuple):
    """How long to keep trying a call."""

    timeout: float | None = 0  # seconds to wait for the table to be ready; None is for ever
    fail_fast: bool = False  # give up on an absent server at once
    settle_doubt: bool = False  # but retry a change in doubt, because the caller would take it elsewhere
    cancel: Cancel | None = None
    sequencer: Sequencer | None = None  # of a caller that sends a failed change again itself

    @property
    def is_cancelled(self) -> bool:
        return self.cancel is not None and self.cancel.is_set


NO_WAIT, FAIL_FAST = Options(), Options(fail_fast=True)


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise InvalidError(f"timeout is {timeout}, want seconds that are not negative, or None")
    return time.monotonic() + timeout


def wait_until(deadline: float) -> float:
    """Returns how long one attempt may wait for its table."""
    return max(0.0, min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS))


def call_with_retries(server: "Server", call: Call, options: Options, sequencer: Sequencer | None) -> Reply:
    """Sends the same call until it succeeds, is refused, or runs out of time.

    A change in doubt is never reported as refused. A refusal that does not settle the doubt counts as an
    outage, which ends in an UnavailableError that says so.
    """
    deadline, outage = deadline_after(options.timeout), None
    last_try = deadline if call.verb.waits else time.monotonic() + server.retry
    if sequencer:
        sequencer.use_server(server.url)
    while True:
        wait, began = wait_until(deadline), time.monotonic()
        try:
            return server.attempt(call, wait, options.cancel, sequencer)
        except (Error, *CONNECTION_ERRORS) as error:
            in_doubt = sequencer is not None and sequencer.is_in_doubt
            if isinstance(error, NotReadyError) and time.monotonic() < last_try:
                outage = None
                time.sleep(_FIRST_PAUSE_SECONDS)  # a server with too many waiters refuses at once
            elif isinstance(error, ssl.SSLCertVerificationError) and not in_doubt:
                raise Error(f"cannot trust {server.url}: {error.verify_message}; see ca_file=") from error
            elif in_doubt or isinstance(error, (UnavailableError, *CONNECTION_ERRORS)):
                outage = outage or _Outage(server, options)
                outage.pause(error, min(wait, time.monotonic() - began), in_doubt)
            else:
                raise


class _Outage:
    """Paces one call's retries while its server is absent, and ends them."""

    def __init__(self, server: "Server", options: Options) -> None:
        self._server, self._options = server, options
        self._since: float | None = None
        self._pause, self._warned = _FIRST_PAUSE_SECONDS, False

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
            outcome = "the request may have been applied" if in_doubt else "nothing was changed"
            raise UnavailableError(f"{url} is unavailable{tried} ({cause}); {outcome}") from cause
        if lasted >= _WARN_AFTER_SECONDS and not self._warned:
            self._warned = True
            logger.warning("%s is unavailable (%s); retrying for up to %g s", url, cause, retry)
        time.sleep(min(self._pause, retry - lasted))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
