"""A writer's batches, from when they are made until a server has them."""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from .._data.arrays import Columns
from .._errors import AlreadyAppliedError, ConflictError, StrandedError, TooLargeError
from .call import Call
from .retry import Cancel, Options
from .sequence import Sequencer
from .server import Target
from .verbs import APPEND

OUT_OF_ORDER = {"since": 2**63 - 1}  # the parameters of an append that continues no stream


class _Stranded(NamedTuple):
    """Rows that are in doubt on a shard that is down."""

    first: int  # the writer's count of rows before their batch
    rows: Columns
    sequencer: Sequencer


class Outbox:
    """Sends batches in order, and each once. Only the sender thread changes it, except to abandon it.

    Rows that are in doubt go nowhere else, and in no other shape. If their shard is down they are set aside
    until it is back, so that the other rows can go on.
    """

    def __init__(self, target: Target, path: str, timeout: float | None) -> None:
        self._target, self._path = target, path
        self._cancel = Cancel()
        self._options = Options(timeout, cancel=self._cancel)
        self._sequencer = Sequencer()
        self._parts: deque[Columns] = deque()  # of one batch
        self._stranded: list[_Stranded] = []
        self._before = self._through = 0  # the rows before that batch, and with it
        self.sent = 0  # rows that a server has, or that are set aside

    @property
    def has_batch(self) -> bool:
        return bool(self._parts)

    @property
    def is_abandoned(self) -> bool:
        return self._cancel.is_set

    @property
    def stranded(self) -> int:
        return sum(len(aside.rows["_stream"]) for aside in self._stranded)

    def has_all_before(self, count: int) -> bool:
        """Reports whether the servers have the first `count` rows."""
        return self._before >= count and all(aside.first >= count for aside in self._stranded.copy())

    def abandon(self) -> None:
        self._cancel.set()

    def limit_wait(self, seconds: float) -> None:
        self._options = self._options._replace(timeout=seconds, fail_fast=True)

    def put(self, rows: Columns) -> None:
        """Takes the next batch, once the last has gone."""
        self._through += len(rows["_stream"])
        self._parts.extend(self._target.divide(rows))

    def send_one(self) -> None:
        """Sends the next rows. Those set aside come first if their shard is back, or nothing else is left."""
        for index, aside in enumerate(self._stranded):
            if not self._parts or self._target.can_settle(aside.sequencer):
                try:
                    self._send(aside.rows, aside.sequencer, OUT_OF_ORDER)
                    del self._stranded[index]
                except StrandedError:
                    if not self._parts:
                        raise
                return
        rows = self._parts[0]
        count = len(rows["_stream"])
        try:
            self._send(rows, self._sequencer, {})
        except StrandedError:
            self._stranded.append(_Stranded(self._before, rows, self._sequencer))
            self._sequencer = Sequencer()
        except (ConflictError, TooLargeError):
            # The batch is above --max-body, or a queue cannot hold it beside the rows that its reader waits
            # for. A refusal means that it is not in doubt, so it can be split.
            if count == 1:
                raise
            self._parts[0] = {name: column[count // 2 :] for name, column in rows.items()}
            self._parts.appendleft({name: column[: count // 2] for name, column in rows.items()})
            self._sequencer.next_change()
            return
        self._sequencer.next_change()
        self._parts.popleft()
        self.sent += count
        if not self._parts:
            self._before = self._through

    def _send(self, rows: Columns, sequencer: Sequencer, params: dict[str, int]) -> None:
        with suppress(AlreadyAppliedError):
            self._target.call(
                Call(self._path, APPEND, params, rows), self._options._replace(sequencer=sequencer)
            )
