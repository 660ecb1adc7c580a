"""Takes a consumer's rows, so that no exception on the way loses any."""

import math
from typing import ClassVar

from .._data.spec import TableSpec
from .._errors import AlreadyAppliedError, StrandedError, logger
from .._shards.target import ShardedTable
from .._transport.call import Call, Reply, revision_of
from .._transport.claims import LOOK_BACK_SECONDS, NO_LEASE, Claim, cut_reply
from .._transport.retry import Options
from .._transport.server import Target
from .._transport.verbs import DESCRIBE
from .amount import Amount
from .gathering import Gathering
from .leases import Leases
from .taker import Taker


class ConsumerReader(Taker):
    """Leased rows that no caller has got are released. Others are finished, so they go to the next call.

    Since an alter may add or remove the lease at any time, the rows themselves say which they are.
    """

    _AMOUNTS: ClassVar = {"n": None, "at_least": None, "budget": None}

    def __init__(self, target: Target, table: TableSpec, consumer: str, amount: Amount | None = None) -> None:
        super().__init__(target, table.name, table.epoch, consumer)
        self._table, self._consumer, self._amount = table, consumer, amount
        self._is_leased = bool(table.consumers[consumer].get("lease"))
        if not self._is_leased:
            self._longest_wait = LOOK_BACK_SECONDS

    def undo(self, rows: Reply) -> None:
        if "_lease" in rows.result:
            Leases(self._target, self._table, self._consumer, rows).give_back()

    def give_back(self, call: Call, rows: Reply) -> None:
        if finished := self._finished(rows):  # a batch gives back its own leases
            self._keep_for_next(call, finished)
            self._call_keeper()  # which tells of them if the process ends first

    def _undo_rows(self, claim: Claim) -> None:
        if claim.rows:
            self.undo(claim.rows)
            claim.rows = self._finished(claim.rows)

    def _finished(self, rows: Reply) -> Reply | None:
        """Returns the rows that have no lease, if there are any."""
        if "_lease" not in rows.result:
            return rows
        if not (is_finished := rows.result["_lease"] == NO_LEASE).any():
            return None
        self._group(rows)
        finished = cut_reply(rows, is_finished)
        del finished.result["_lease"]
        return finished

    def forget_finished(self) -> None:
        """Drops the rows that were kept for the next call, as the table is cleared."""
        for claim in self._left_over():
            if not self._may_have_leases(claim):
                self.forget(claim)

    def due(self) -> float | None:
        if any(map(self._may_have_leases, left := self._left_over())):
            return super().due()
        return math.inf if left else None

    def _may_have_leases(self, claim: Claim) -> bool:
        return (claim.is_owed and self._is_leased) or bool(claim.rows and "_lease" in claim.rows.result)

    def wind_up(self) -> None:
        try:
            super().wind_up()
        finally:
            self._tell_of_finished()

    def _tell_of_finished(self) -> None:
        if left := [claim for claim in self._left_over() if not self._may_have_leases(claim)]:
            logger.warning(
                "consumer %r of table %r has finished %s rows that no call returned; a lease would keep them",
                self._consumer,
                self._table.name,
                sum(claim.count for claim in left) or "perhaps some",
            )

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        assert self._amount
        if claim.rows and "_lease" not in claim.rows.result:
            self._group(claim.rows)
        if self._is_leased:
            self._clean(claim, options)
        else:
            self._settle(claim, options)
            self._undo_rows(claim)
        while not self._gather(claim, call, options, self._amount):
            logger.warning(
                "a restart lost a batch of consumer %r; it comes when its lease ends", self._consumer
            )
        assert claim.rows
        if (end := self._fit(claim.rows, self._amount)) < claim.count:
            self._group(claim.rows)
            wanted, rest = cut_reply(claim.rows, slice(end)), cut_reply(claim.rows, slice(end, None))
            self.undo(rest)
            self.give_back(call, rest)
            claim.rows = wanted
        return claim.rows, None

    def _fit(self, rows: Reply, amount: Amount) -> int:
        """Returns how many rows make a batch. It cuts no group, even just after an alter to `by`."""
        end = amount.fit(rows)
        if end < len(rows.result["_id"]) and revision_of(rows.epoch) != self._table.revision:
            now = self._target.call(Call(self._table.path, DESCRIBE)).result.get("consumers") or {}
            return amount._replace(by_group=now.get(self._consumer, {}).get("by") == "group").fit(rows)
        return end

    def _gather(self, claim: Claim, call: Call, options: Options, amount: Amount) -> bool:
        """Adds what the claim's rows lack. Returns False if a reply with leases was lost for good."""
        lacking = amount.less(claim.rows)
        if not lacking or (claim.count and not lacking.at_least):
            return True
        if claim.rows:
            self._group(claim.rows)
        try:
            if isinstance(self._target, ShardedTable):
                waiters = sum(other.user is not None for other in self._claims.all)
                undo = self._undo_rows if self._is_leased else None
                Gathering(self._target.shards, claim, call, amount, undo).run(options, waiters)
            else:
                claim.ask(self._target.call, lacking.asked_by(call) if claim.rows else call, options)
        except StrandedError:
            if claim.rows:  # they need not wait for the shard that is down
                self._keep_for_next(call, claim.rows)
                claim.rows = None
            self._call_keeper()
            raise
        except AlreadyAppliedError:
            if not self._is_leased:
                raise
            return False
        return True
