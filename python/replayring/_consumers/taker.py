"""Gives back what a failed or interrupted call has taken: leases, or open groups."""

import time
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from .._errors import AlreadyAppliedError, Error, NotReadyError, UnavailableError
from .._shards.target import ShardedTable
from .._transport.call import Call, Reply
from .._transport.claims import Claim, Claimant, Send
from .._transport.retry import LAST_TRY, Cancel, Options, silence_within
from .._transport.sequence import Sequencer
from .keeper import RETRY_SECONDS, keeper_of

_T = TypeVar("_T")


class Taker(Claimant):
    """What no caller has got stays in a claim. The keeper undoes it, or else the next call does."""

    @abstractmethod
    def undo(self, rows: Reply) -> None:
        """Gives back what a reply holds. It makes one brief try, and leaves any more to the keeper."""

    def _new_claim(self) -> Claim:
        return Claim(Sequencer())

    def take(self, call: Call, options: Options, finish: Callable[[Reply], _T]) -> _T:
        waits, cancel = keeper_of(self._target).waits, Cancel(options.cancel)

        def end_wait(rows: Reply) -> _T:  # since no call may follow `take`
            waits.discard(cancel)
            return finish(rows)

        try:
            waits.add(cancel)
            return super().take(call, options._replace(cancel=cancel), end_wait)
        except BaseException as error:
            waits.discard(cancel)
            self._call_keeper()
            if cancel.was_set and isinstance(error, UnavailableError):
                raise Error("the client was closed during the call") from None
            raise

    def give_back(self, call: Call, rows: Reply) -> None:
        self.undo(rows)

    def __eq__(self, other: object) -> bool:
        """Those that share their claims are one chore for the keeper."""
        return isinstance(other, Taker) and self._claims is other._claims

    def __hash__(self) -> int:
        return hash(self._claims)

    def due(self) -> float | None:
        return self._claims.due if time.monotonic() < self._claims.give_up_at and self._left_over() else None

    def tend(self) -> None:
        self._claims.due = time.monotonic() + RETRY_SECONDS
        errors = []
        for claim in self._left_over():
            try:
                self._claim_and_clean(claim)
            except Error as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def wind_up(self) -> None:
        self.tend()

    def _call_keeper(self) -> None:
        self._claims.due = now = time.monotonic()
        self._claims.give_up_at = now + max(self._target.servers[0].retry, 2 * RETRY_SECONDS)
        keeper_of(self._target).watch(self)

    def _left_over(self) -> list[Claim]:
        return [claim for claim in self._claims.all if not claim.user and (claim.rows or claim.is_owed)]

    def _claim_and_clean(self, claim: Claim) -> None:
        user = object()
        try:
            with self._claims.lock:
                claim.user = claim.user or user
            if claim.user is user:
                self._clean(claim, LAST_TRY)
        finally:
            if claim.user is user:
                claim.user = None

    def _clean(self, claim: Claim, options: Options) -> None:
        """Leaves the claim empty, with nothing in doubt."""
        self._undo_rows(claim)  # first, since they may be from other shards than the doubt
        with suppress(AlreadyAppliedError):  # the reply was lost in a restart, and its leases will run out
            self._settle(claim, options)
        self._undo_rows(claim)

    def _undo_rows(self, claim: Claim) -> None:
        if claim.rows:
            self.undo(claim.rows)
            claim.rows = None

    def _settle(self, claim: Claim, options: Options) -> None:
        """Gets the reply to a call in doubt, or makes sure that it is never applied. It takes nothing new."""
        if not claim.is_owed:
            return
        target, at_once = (
            self._target,
            options._replace(timeout=0, silence=min(options.silence, silence_within(options.timeout))),
        )
        send: Send = target.sender_for(claim.sequencer) if isinstance(target, ShardedTable) else target.call
        withdrawn = send(claim.sequencer.withdrawal(), at_once)
        if withdrawn and withdrawn.result["applied"]:
            with suppress(NotReadyError):  # the table has been made again
                claim.ask_again(send, at_once)
        claim.is_open = False
