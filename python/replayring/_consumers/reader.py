"""Takes a consumer's rows, so that no exception on the way loses any."""

import math
from typing import ClassVar

from .._data.spec import TableSpec
from .._errors import AlreadyAppliedError, StrandedError, logger
from .._shards.target import ShardedTable
from .._transport.call import Call, Reply
from .._transport.claims import Claim, cut_reply
from .._transport.retry import Options
from .._transport.server import Target
from .amount import Amount
from .gathering import Gathering
from .leases import Leases
from .taker import Taker

_LOOK_BACK_SECONDS = 1.0  # for rows that another call has put back meanwhile


class ConsumerReader(Taker):
    """Leased rows that no caller has got are released. Others are finished, so they go to the next call."""

    _AMOUNTS: ClassVar = {"n": None, "at_least": None, "budget": None}

    def __init__(self, target: Target, table: TableSpec, consumer: str, amount: Amount | None = None) -> None:
        super().__init__(target, table.name, table.epoch, consumer)
        self._table, self._consumer, self._amount = table, consumer, amount
        self._is_leased = bool(table.consumers[consumer].get("lease"))
        if not self._is_leased:
            self._longest_wait = _LOOK_BACK_SECONDS

    def undo(self, rows: Reply) -> None:
        if "_lease" in rows.result:
            Leases(self._target, self._table, self._consumer, rows).give_back()

    def give_back(self, call: Call, rows: Reply) -> None:
        if not self._is_leased:  # a batch gives back its own leases
            self._keep_for_next(call, rows)
            self._call_keeper()  # which tells of them if the process ends first

    def forget_finished(self) -> None:
        """Drops the rows that were kept for the next call, as the table is cleared."""
        if not self._is_leased:
            self.forget()

    def due(self) -> float | None:
        if self._is_leased:
            return super().due()
        return math.inf if self._left_over() else None

    def wind_up(self) -> None:
        if self._is_leased:
            super().wind_up()
        elif left := self._left_over():
            logger.warning(
                "consumer %r of table %r has finished %s rows that no call returned; a lease would keep them",
                self._consumer,
                self._table.name,
                sum(claim.count for claim in left) or "perhaps some",
            )

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        assert self._amount
        if self._is_leased:
            self._clean(claim, options)
        else:
            if claim.rows:
                self._group(claim.rows)
            self._settle(claim, options)
        while not self._gather(claim, call, options, self._amount):
            logger.warning(
                "a restart lost a batch of consumer %r; it comes when its lease ends", self._consumer
            )
        assert claim.rows
        if (end := self._amount.fit(claim.rows)) < claim.count:
            self._group(claim.rows)
            wanted, rest = cut_reply(claim.rows, slice(end)), cut_reply(claim.rows, slice(end, None))
            if self._is_leased:
                self.undo(rest)
            else:
                self.give_back(call, rest)
            claim.rows = wanted
        return claim.rows, None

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
