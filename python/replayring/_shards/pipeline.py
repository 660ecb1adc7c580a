"""Prefetches from several shards, with one request to each for a block of batches."""

from collections import deque
from collections.abc import Callable
from itertools import groupby

from .._data.updates import body_bytes, join, kind_of
from .._errors import Error, TooLargeError
from .._transport.call import Call, Reply
from .._transport.pipeline import Series
from .._transport.retry import Cancel, Options
from .._transport.session import SlotMemory
from .._transport.slots import slot_size
from .block import Block
from .draw import Draw
from .members import Shards


class BlockPipeline:
    """A block holds only calls that were sent, so no batch is drawn earlier than it would be by itself.

    The next block is asked for when a quarter of the depth is left. That depends on no timing.
    """

    slot_memory: SlotMemory = "none"

    def __init__(self, shards: Shards, series: Series, owe: Callable[[Call], None]) -> None:
        self._shards, self._owe, self._depth = shards, owe, series.depth
        self._cancel = Cancel()
        self._options = Options(series.timeout, cancel=self._cancel)
        self._batch_bytes = slot_size(series.example)
        self._most = max(1, shards.block_bytes // self._batch_bytes) if series.is_small else 1
        self._masses = shards.masses if series.call.seed is None else {}  # other calls must not sway a seed
        self._resent = series.depth  # the first calls, which an earlier pipeline may have had
        self._waiting: list[Call] = []
        self._draw: Draw | None = None
        self._block: Block | None = None

    def send(self, call: Call) -> None:
        self._waiting.append(call)
        if len(self._waiting) >= self._depth:
            try:
                self._begin_if_due()
            except Error:
                self._cancel.set()  # so `receive` fails

    def receive(self) -> Reply | None:
        try:
            if not self._block and not self._cancel.is_set:
                self._begin_if_due()
                self._land()
            if not self._block:
                return None
            reply = self._block.pop()
            self._begin_if_due()
            return reply
        except Error:
            return None

    def interrupt(self) -> None:
        self._cancel.set()

    def finish(self) -> None:
        if self._draw:
            self._draw.abandon()

    def _begin_if_due(self) -> None:
        if self._waiting and not self._draw and len(self._block or ()) <= self._depth // 4:
            calls, self._waiting = self._waiting[: self._most], self._waiting[self._most :]
            self._owe_updates(calls)
            self._draw = Draw(self._shards, calls, self._options)
            self._draw.begin(self._masses)

    def _land(self) -> None:
        assert self._draw
        try:
            self._block = self._draw.finish()
        except TooLargeError:  # for the next pipeline
            self._shards.block_bytes = (
                min(self._shards.block_bytes, len(self._draw.calls) * self._batch_bytes) // 2
            )
            raise
        self._masses, self._draw = self._draw.masses, None

    def _owe_updates(self, calls: list[Call]) -> None:
        """Joins them under the last stamp. One that may have been applied must keep its own."""
        resent, fresh = calls[: self._resent], calls[self._resent :]
        self._resent -= len(resent)
        for call in resent:
            if call.inputs:
                self._owe(call)
        for _, run in groupby((call for call in fresh if call.inputs), self._kind):
            same = list(run)
            self._owe(same[-1].replace(inputs=join([call.inputs for call in same], deque())))

    def _kind(self, call: Call) -> object:
        """An update that is larger than a batch is joined with no other, since a body might not hold them."""
        return kind_of(call.inputs) if body_bytes(call.inputs) <= self._batch_bytes else call.stamp
