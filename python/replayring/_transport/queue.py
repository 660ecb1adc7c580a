"""Takes rows from a queue, so that no exception on the way loses any."""

import math
import operator
from contextlib import suppress
from typing import ClassVar

from .._errors import NotReadyError
from . import interrupts
from .call import Call, Reply
from .claims import LOOK_BACK_SECONDS, Claim, Claimant, cut_reply
from .retry import Options
from .sequence import Sequencer


class QueueReader(Claimant):
    """Its source is the queue's name and epoch."""

    _AMOUNTS: ClassVar = {"n": None}

    @property
    def _longest_wait(self) -> float:  # type: ignore[override]
        """Under asyncio, a call that is cancelled may put rows back while this one waits on the server."""
        return LOOK_BACK_SECONDS if interrupts.current() else math.inf

    def _new_claim(self) -> Claim:
        return Claim(Sequencer(takes_any_reply=True))

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        if claim.is_owed:
            with suppress(NotReadyError):  # then it had taken nothing
                claim.ask_again(self._target.call, options._replace(timeout=0))
        n = operator.index(call.params["n"])
        while not claim.rows or not 0 <= n <= claim.count:  # the reply may be to an earlier call, for fewer
            if claim.rows:
                self._group(claim.rows)
            lacking = (
                call.replace(params={**call.params, "n": n - claim.count}) if claim.rows and n > 0 else call
            )
            claim.ask(self._target.call, lacking, options)
        rest = None
        if claim.count > n:
            self._group(claim.rows)
            rest = cut_reply(claim.rows, slice(n, None))
        return cut_reply(claim.rows, slice(n)), rest
