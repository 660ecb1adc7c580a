"""Makes one batch of a consumer's rows on several shards."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._errors import NotReadyError, UnavailableError
from .._shards.members import Shards
from .._transport.call import Call
from .._transport.claims import Claim
from .._transport.retry import Options, deadline_after, silence_within
from .amount import Amount

_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.1, 2.0
_WAITERS_PER_POLL = 8  # more of them poll less often, since between them they wait on every shard


class Gathering:
    """The shards take turns at being asked first. If that one has too few rows, others add theirs.

    It takes part of a batch only after the shards' figures have shown enough, so that two processes
    seldom hold a part each. If another process was quicker, leased parts are released.
    """

    def __init__(
        self,
        shards: Shards,
        claim: Claim,
        call: Call,
        amount: Amount,
        undo: Callable[[Claim], None] | None,
    ) -> None:
        """`undo` releases the claim's rows. It is None if they have no leases."""
        self._shards, self._claim, self._call, self._amount, self._undo = shards, claim, call, amount, undo
        self._consumer: str = call.params["consumer"]
        self._options, self._refusals = Options(), dict[int, str]()
        self._tried: dict[int, int] = {}  # the figures that last fell short of a budget

    def run(self, options: Options, waiters: int) -> None:
        """Returns once the claim has a batch. `waiters` is how many of this client's calls want one."""
        deadline, wait = deadline_after(options.timeout), 0.0
        self._options = Options(
            fail_fast=True, silence=silence_within(options.timeout), cancel=options.cancel
        )
        while not self._round(self._shards.in_turn(self._consumer, options), wait):
            if options.is_cancelled:
                raise UnavailableError("the consume was cancelled")
            if (left := deadline - time.monotonic()) <= 0 and self._refusals:
                reasons = [f"{self._shards.servers[i].url}: {why}" for i, why in self._refusals.items()]
                raise NotReadyError("the shards have too little, even together; " + "; ".join(reasons))
            poll = min(_POLL_SECONDS * max(1, waiters / _WAITERS_PER_POLL), _LONGEST_POLL_SECONDS)
            wait = max(0.0, min(poll, left))

    def _round(self, order: list[int], wait: float) -> bool:
        """Waits a while for the first shard, and then looks at all of them."""
        if self._ask_whole(order, wait):
            return True
        if not (lacking := self._amount.less(self._claim.rows)):
            return True
        if lacking.at_least <= 1:
            return self._ask_each_whole(order[1:])
        counts = self._shards.each(filter(self._shards.is_up, order), self._available, self._options)
        stocked = {index: counts[index] for index in order if counts.get(index)}
        # Without a lease a part cannot be given back, so a whole batch from one shard is safer.
        whole = [i for i, count in stocked.items() if lacking.budget or count >= lacking.at_least]
        if (lacking.budget or not self._undo) and self._ask_each_whole(whole):
            return True
        may_pass_budget = lacking.budget and self._undo and len(stocked) > 1 and stocked != self._tried
        if sum(stocked.values()) < lacking.at_least and not may_pass_budget:
            return False
        self._tried = stocked
        for index, count in stocked.items():
            before = self._amount.count(self._claim.rows)
            self._add_from([index])
            if lacking.budget and 0 < self._amount.count(self._claim.rows) - before < count:
                self._add_from([index])  # only its next row can show that the budget is what stopped it
        if not (lacking := self._amount.less(self._claim.rows)) or not lacking.at_least:
            return True
        if self._undo:
            self._undo(self._claim)
        return False

    def _ask_each_whole(self, order: list[int]) -> bool:
        return any(self._ask_whole(order[first:], 0) for first in range(len(order)))

    def _ask_whole(self, order: list[int], wait: float) -> bool:
        """Asks the first shard for all that is lacking. If it has enough, the others fill the batch up."""
        if (lacking := self._amount.less(self._claim.rows)) and not self._ask(order[0], lacking, wait):
            return False
        if not self._amount.budget:  # whose first row always comes, and would mostly have to go back
            self._add_from(order[1:])
        return True

    def _add_from(self, order: list[int]) -> None:
        for index in order:
            if lacking := self._amount.less(self._claim.rows):
                self._ask(index, lacking._replace(at_least=1), 0)

    def _ask(self, index: int, amount: Amount, wait: float) -> bool:
        """Adds one shard's rows to the claim, and reports whether it answered with some."""
        before, call = self._claim.rows, amount.asked_by(self._call)
        try:
            if self._shards.is_up(index):
                self._claim.ask(partial(self._shards.ask, index), call, self._options._replace(timeout=wait))
        except NotReadyError as error:
            self._refusals[index] = str(error)
        return self._claim.rows is not before

    def _available(self, index: int) -> int:
        with suppress(KeyError):  # an alter that adds the consumer has yet to reach this shard
            return int(
                self._shards.describe(index, options=self._options)["consumers"][self._consumer]["available"]
            )
        return 0
