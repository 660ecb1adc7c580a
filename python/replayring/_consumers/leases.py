"""The leases of one batch, from its consume until each is acked or released."""

import math
import time
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .._data.arrays import Array, Columns
from .._data.spec import TableSpec
from .._errors import (
    AlreadyAppliedError,
    ConflictError,
    Error,
    InvalidError,
    NoSessionError,
    NotFoundError,
    PartlyAppliedError,
    UnavailableError,
    logger,
)
from .._shards.ids import shard_of
from .._shards.target import ShardedTable, sender_to_owner
from .._transport import fork, interrupts
from .._transport.call import Call, Reply
from .._transport.claims import NO_LEASE
from .._transport.retry import LAST_TRY, NO_WAIT, Options
from .._transport.sequence import Sequencer
from .._transport.server import Server, Target
from .._transport.verbs import ACK, RELEASE, RENEW, Verb
from .keeper import NAP_SECONDS, RETRY_SECONDS, keeper_of
from .terms import terms_of

# What has become of a lease.
HELD = 0
ACKED, RELEASED, LOST = 1, 2, 3  # the server has answered so, and the caller has yet to be told
TOLD = 4
TO_RETURN, TO_FAIL = 5, 6  # it is to be released with no caller waiting: at no cost, or as failed
RETURNED = 7

_RENEWALS_PER_LEASE = 3
_LONGEST_PAUSE_SECONDS = 10.0

_idle_sequencers: WeakKeyDictionary[Server, list[Sequencer]] = WeakKeyDictionary()


class _Request(NamedTuple):
    """A call to one server about the leases at some places."""

    call: Call
    places: Array
    mark: int = 0  # of an ack


class Leases:
    """Threads may end different leases at once. It takes no lock, so a finalizer may call `let_go`."""

    def __init__(self, target: Target, table: TableSpec, consumer: str, rows: Reply) -> None:
        self._target, self._path, self._epoch = target, table.path, rows.epoch
        self.consumer, self._keeper = consumer, keeper_of(target)
        self.ids, self._leases = np.array(rows.result["_id"]), np.array(rows.result["_lease"])
        self.states = np.where(self._leases == NO_LEASE, TOLD, HELD).astype(np.int8)
        self.marks = np.zeros(len(self.states), np.int64)  # of the ack that finished each row
        self._terms = terms_of(target, table, consumer)
        self._tended_at = time.monotonic()
        self._due = math.inf  # of a release, or of another try after a failure
        self._give_up_at = 0.0  # on releasing
        self._pause = RETRY_SECONDS  # after the next failure
        self._doubts: list[tuple[_Request, Sequencer]] = []
        self.is_inherited = self.was_wound_up = False
        fork.watch(self)

    def _after_fork(self) -> None:
        """The parent goes on holding them. A child may ack or release them, but only by saying so."""
        self.is_inherited, self._doubts = True, []

    @property
    def is_sharded(self) -> bool:
        return isinstance(self._target, ShardedTable)

    def keep(self) -> None:
        """Has the client's thread renew them from now on."""
        self._keeper.watch(self)

    def ack(self, places: Array, values: Columns, mark: int = 0) -> None:
        """The rows that it finishes get `mark`, even if that is only learned later."""
        requests = self._requests(ACK, places, {"_id": self.ids[places], **values})
        self._end([request._replace(mark=mark) for request in requests])

    def release(self, places: Array, failed: bool) -> None:
        self._end(self._requests(RELEASE, places, failed=failed))

    def renew(self, places: Array, options: Options = NO_WAIT) -> Array:
        """Returns which were found. A shard that fails does not keep the others from being asked."""
        found, errors = np.zeros(len(self.states), bool), []
        for request in self._requests(RENEW, places):
            try:
                found[request.places] = self._send(request.call, options)
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return found[places]

    def settle(self) -> None:
        """Learns the outcome of each ack or release that was left in doubt."""
        self._end([])

    def detach(self) -> None:
        self.states[self.states == HELD] = TOLD
        self.keep()

    def are_all_held(self) -> bool:
        """Renews them with one brief try, and reports whether every one was found."""
        return bool((self.states == HELD).all() and self.renew(np.arange(len(self.states)), LAST_TRY).all())

    def let_go(self) -> None:
        """Leaves it to the client's thread to release those that are still held. It does not wait."""
        self._owe(TO_RETURN, slice(None), 0)

    def give_back(self, *, failed: bool = False, places: Array | slice = slice(None)) -> None:
        """Makes one brief try at releasing those that are still held, and leaves any more to that thread."""
        self._owe(TO_FAIL if failed else TO_RETURN, places, RETRY_SECONDS)
        try:
            self._return()
        except Error as error:
            logger.debug("cannot release rows of consumer %r now: %s", self.consumer, error)
        self.keep()

    def _owe(self, state: int, places: Array | slice, delay: float) -> None:
        if not self.is_inherited and (is_held := self.states[places] == HELD).any():
            now = time.monotonic()
            # A restart starts their time again, so it is worth trying for as long as a call would.
            self._give_up_at = now + max(self._terms.seconds, self._target.servers[0].retry)
            self.states[places] = np.where(is_held, state, self.states[places])
            self._due = min(self._due, now + delay)
            self.keep()

    def due(self) -> float | None:
        has_work = ((states := self.states) == HELD) | (states == TO_RETURN) | (states == TO_FAIL)
        if self.is_inherited or not has_work.any():
            return None
        renewal = self._tended_at + self._terms.seconds / _RENEWALS_PER_LEASE
        # However long the lease is, some batch renews soon, since the reply tells of an alter.
        look = max(self._tended_at, self._terms.asked_at) + NAP_SECONDS
        return min(self._due, renewal, look)

    def tend(self) -> None:
        self._tended_at, self._due = time.monotonic(), math.inf
        try:
            try:
                if len(held := np.flatnonzero(self.states == HELD)):
                    self._terms.asked_at = self._tended_at
                    self.renew(held, LAST_TRY)
            finally:
                self._return()
        except Exception:
            self._tended_at = self._terms.asked_at = time.monotonic()
            self._due = self._tended_at + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            raise
        self._pause = RETRY_SECONDS

    def wind_up(self) -> None:
        self.was_wound_up |= bool((self.states == HELD).any())
        self.let_go()
        self._give_up_at = 0.0
        self._return()

    def _return(self) -> None:
        """Makes one try at the releases that no caller waits for. Sending one twice does no harm."""
        errors = []
        for state in () if self.is_inherited else (TO_FAIL, TO_RETURN):
            places = np.flatnonzero(self.states == state)
            for request in self._requests(RELEASE, places, failed=state == TO_FAIL):
                try:
                    self._send(request.call, LAST_TRY)
                except (AlreadyAppliedError, NotFoundError):
                    pass
                except Error as error:
                    errors.append(error)
                    if time.monotonic() < self._give_up_at:
                        continue
                self.states[request.places] = RETURNED
        if errors:
            raise errors[0]

    def _requests(
        self, verb: Verb, places: Array, inputs: Columns | None = None, *, failed: bool = False
    ) -> list[_Request]:
        """Returns a request for each server that has some of these leases."""
        if not len(places):
            return []
        first_ids = self.ids[places] if self.ids.ndim == 1 else self.ids[places, 0]
        columns = {"_id": first_ids, **(inputs or {}), "_lease": self._leases[places]}
        params = {"consumer": self.consumer, "failed": failed or None}
        call = Call(self._path, verb, params, columns, self._epoch)
        if not isinstance(self._target, ShardedTable):
            return [_Request(call, places)]
        return [_Request(part, places[where]) for part, where in self._target.divide_by_id(call)]

    def _end(self, requests: list[_Request]) -> None:
        """Sends again what is in doubt, and then these. One shard's absence does not stop the others."""
        absent, was_applied, before = [], False, interrupts.current()
        for request in [*[None] * len(self._doubts), *requests]:
            try:
                self._deliver(request)
            except UnavailableError as error:
                if not self.is_sharded:
                    raise
                absent.append(error)
            else:
                was_applied = True
                interrupts.defer()  # so that a cancelled call reaches every shard or none
        if was_applied:
            interrupts.resume(before)
        if absent and was_applied:
            raise PartlyAppliedError(
                f"some shards have applied their part, but not: {absent[0]}"
            ) from absent[0]
        if absent:
            raise absent[0]

    def _deliver(self, new: _Request | None) -> None:
        """Sends a new request, or else the oldest one in doubt. After an exception it may still be so."""
        if not new and not self._doubts:  # another thread has taken it
            return
        idle = _idle_sequencers.setdefault(self._target.servers[0], [])
        request, sequencer = (new, _take_sequencer(idle)) if new else self._doubts.pop(0)
        try:
            try:
                found = self._send(request.call, Options(sequencer=sequencer))
            except AlreadyAppliedError:
                if request.call.verb is ACK:  # whose reply even a restart keeps, so the table has gone
                    sequencer.next_change()
                    raise
                found = np.ones(len(request.places), bool)
            before, ended = self.states[request.places], ACKED if request.call.verb is ACK else RELEASED
            self.marks[request.places[found]] = request.mark
            self.states[request.places] = np.where(found, ended, np.where(before == HELD, LOST, before))
            sequencer.next_change()
        finally:
            if sequencer.may_have_applied:
                self._doubts.append((request, sequencer))
            else:
                sequencer.next_change()
                idle.append(sequencer)
        self.keep()

    def _send(self, call: Call, options: Options) -> Array:
        """Returns which leases were found. None is, after a restore, or an alter that took the lease away."""
        try:
            reply = sender_to_owner(self._target)(call, options)
        except NoSessionError:
            raise
        except (ConflictError, InvalidError) as error:
            shard = int(shard_of(call.inputs["_id"])[0])
            if isinstance(error, InvalidError) and self._terms.lease_on(shard):
                raise
            logger.debug("the leases of consumer %r are void: %s", self.consumer, error)
            return np.zeros(len(call.inputs["_lease"]), bool)
        if call.verb is RENEW:
            with suppress(Error):  # the next renewal tries again
                self._terms.follow(reply.epoch)
        found: Array = reply.result["_found"]
        return found


def _take_sequencer(idle: list[Sequencer]) -> Sequencer:
    try:
        return idle.pop()
    except IndexError:
        return Sequencer()
