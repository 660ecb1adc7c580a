"""The ids of groups, and opening them."""

import time
from contextlib import suppress
from typing import ClassVar

from .._errors import AlreadyAppliedError, ConflictError, Error, NotFoundError
from .._shards.target import sender_to_owner
from .._transport.call import Call, Reply, resource_path
from .._transport.claims import Claim
from .._transport.retry import LAST_TRY, Options
from .._transport.server import Target
from .._transport.verbs import SEAL
from .keeper import RETRY_SECONDS, keeper_of
from .taker import Taker


class GroupId(int):
    """A group's id, which keeps the epoch of its table through copies and pickle."""

    epoch: str | None

    def __new__(cls, group: int, epoch: str | None = None) -> "GroupId":
        made = super().__new__(cls, group)
        made.epoch = epoch
        return made


class Opener(Taker):
    """Its source is the table's name. A group that no caller has got is sealed, which drops it."""

    _AMOUNTS: ClassVar = {"n": None, "version": None}

    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        self._clean(claim, options)
        claim.ask(self._target.call, call, options)
        assert claim.rows
        return claim.rows, None

    def undo(self, rows: Reply) -> None:
        if len(rows.result["_group"]):
            call = Call(resource_path("tables", self._source[0]), SEAL, {}, dict(rows.result), rows.epoch)
            sealing = _Sealing(self._target, call)
            try:
                with suppress(Error):
                    sealing.tend()
            finally:
                keeper_of(self._target).watch(sealing)


class _Sealing:
    """Seals some groups on one server, for as long as a call would retry."""

    def __init__(self, target: Target, call: Call) -> None:
        self._send, self._call = sender_to_owner(target), call
        self._due: float | None = time.monotonic() + RETRY_SECONDS
        self._give_up_at = time.monotonic() + target.servers[0].retry

    def due(self) -> float | None:
        return self._due

    def tend(self) -> None:
        now = time.monotonic()
        self._due = now + RETRY_SECONDS if now < self._give_up_at else None
        with suppress(AlreadyAppliedError, ConflictError, NotFoundError):
            self._send(self._call, LAST_TRY)
        self._due = None

    def wind_up(self) -> None:
        if self._due is not None:
            self.tend()
