"""The writer: takes rows one at a time, and sends them in batches from a thread."""

import math
import operator
import secrets
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ._data.arrays import Columns, add_once, flatten
from ._data.packing import BATCH_BYTES, Chunk, Packer
from ._data.spec import TableSpec
from ._data.steps import StepCounter
from ._data.varied_packing import ReadGroups, VariedPacker, packer_for
from ._errors import Error, InvalidError, UnavailableError, logger
from ._transport import exits, fork, interrupts, threads
from ._transport.outbox import Outbox, TableOutbox
from ._transport.retry import deadline_after
from ._transport.server import Server, Target

_BATCH_ROWS = 1024
_LIMITED_BATCH_ROWS = 256  # for a queue or a rate limit, where a larger append waits longer
_PENDING_BATCHES = 8
_LAST_FLUSH_SECONDS = 3.0  # with no batch acknowledged
_RECHECK_SECONDS = 0.1  # for the shard of rows that are set aside
_GAP: Chunk = (0, ())  # stands in the queue for rows that were refused

# By a client's first server, and then by a table's name and epoch.
_counters: WeakKeyDictionary[Server, dict[tuple[str, str], StepCounter]] = WeakKeyDictionary()


class Destination(NamedTuple):
    """Where a writer's rows go."""

    packer: Packer
    open_outbox: Callable[[], Outbox]  # called again in a forked child
    counter: StepCounter | None  # None if the rows need no `_step`
    blocks_writers: bool = False
    most_batch_rows: float = math.inf


def table_destination(
    target: Target,
    spec: TableSpec,
    timeout: float | None,
    read_groups: ReadGroups,
    catch_up: Callable[[], None],
) -> Destination:
    """A client's writers for one table share a counter, so that one can continue a stream of another."""
    deadline_after(timeout)
    counter = None
    if spec.has_episodes:
        counters = _counters.setdefault(target.servers[0], {})
        counter = counters.setdefault((spec.name, spec.epoch), StepCounter())
    packer = packer_for(spec.fields, spec, spec.stackings)
    if isinstance(packer, VariedPacker):
        packer.read_groups = read_groups
    return Destination(
        packer,
        partial(TableOutbox, target, spec, timeout, catch_up),
        counter,
        spec.blocks_writers,
        spec.capacity if spec.draws_remove_rows or spec.holds_rows else math.inf,
    )


class Writer:
    """Sends rows in the background, in order and once each. Get one from `Table.writer` or `kafka.writer`.

    When a send fails, the next call raises the error and adds nothing. The rows stay queued, and the call
    after that tries them again.

    It numbers each stream's rows with `_step`, and skips a number after a call that added nothing.
    """

    # Ctrl-C, or a signal handler that closes, may come at any call, so no call lies between the steps of a
    # change. The callers' lock is reentrant, and the sender thread wakes all who wait before it takes it.

    def __init__(
        self,
        destination: Destination,
        stream: int | None,
        batch_size: int | None,
        interval: float,
        max_pending: int | None,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("max_pending", max_pending)):
            if value is not None and operator.index(value) < 1:
                raise InvalidError(f"{name} is {value}, want at least 1")
        if not interval >= 0:
            raise InvalidError(f"interval is {interval}, want seconds that are not negative")
        self._packer, self._open_outbox, self._counter, blocks_writers, most_rows = destination
        # Each batch has a fixed cost, so one large `extend` stays one batch if nothing speaks against that.
        keeps_whole, fitting = not (batch_size or blocks_writers), _fitting(self._packer.sent_bytes)
        unshared = batch_size or _fitting(self._packer.row_bytes)
        batch_size = batch_size or min(_LIMITED_BATCH_ROWS if blocks_writers else _BATCH_ROWS, fitting)
        # Shared frames make batches longer, but rows that share none would take all their bytes in the queue.
        pending = max(2 * batch_size, _PENDING_BATCHES * min(batch_size, unshared))
        self._interval, self._max_pending = interval, max_pending or pending
        self._batch_size = int(min(batch_size, self._max_pending, most_rows))
        self._chunk_rows = min(fitting, self._max_pending) if keeps_whole else self._batch_size
        # A backlog goes in longer batches, but leaves the callers room to add the next one meanwhile.
        self._backlog_rows = max(self._batch_size, min(self._chunk_rows, self._max_pending // 2))
        self._packer.expect_batches(max(self._batch_size, self._chunk_rows))
        # The quick path of `add` counts no bytes.
        self._quick_rows = 0 if isinstance(self._packer, VariedPacker) else self._max_pending
        self._max_bytes = math.inf if max_pending else _PENDING_BATCHES * BATCH_BYTES
        self._closed = False  # to new rows
        self._start_afresh(stream)
        fork.watch(self)
        exits.watch(self)

    def _start_afresh(self, stream: int | None) -> None:
        self._stream = secrets.randbits(62) if stream is None else operator.index(stream)
        self._lock = threading.RLock()
        self._chunks: list[Chunk] = []  # callers add at its end, and only the sender takes from its start
        self._outbox = self._open_outbox()
        self._counter_id = _new_counter_id()
        # Set if the last call added nothing: its rows, or no chunks if they cannot be offered again.
        self._not_added: list[Chunk] | None = None
        self._added = self._taken = self._flush_to = 0  # rows, counted from the start
        self._added_bytes = self._taken_bytes = 0  # likewise, if rows differ in size
        self._due = 0.0  # when a batch that is not full is sent
        self._is_sending = False
        self._failure: Exception | None = None
        self._nudges: SimpleQueue[None] = SimpleQueue()  # for the sender
        self._waiters: deque[SimpleQueue[None]] = deque()  # each is woken once, by the sender

    def _after_fork(self) -> None:
        self._start_afresh(None)  # the parent sends the rows that were queued

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a writer cannot be pickled: make one in each process, as with table.writer()")

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_quietly()

    @property
    def stream(self) -> int:
        """The stream of rows that name none. A random one is below 2**62, so `stream + i` are streams too."""
        return self._stream

    @property
    def refused(self) -> int:
        """How many rows the table has turned away, since their groups had ended or they could never fit."""
        return self._outbox.refused

    def add(
        self,
        row: Mapping[str, Any],
        *,
        stream: int | None = None,
        priority: Any = None,
        step: Any = None,
        group: Any = None,
    ) -> None:
        """Checks and copies one row. Blocks while `max_pending` rows are unsent.

        `step` is its place in its stream or episode. By default it is one more than the stream's last.
        A table with groups needs the row's `group`.
        """
        chunk = None
        try:
            if group is not None:
                add_once(row := flatten(row), "_group", group)
            chunk = self._packer.pack_row(row, stream, step, priority, self._stream)
            with self._lock:
                # The usual case: there is room, and the row does not fill a batch, so nobody waits or wakes.
                if (
                    self._added - self._outbox.sent < self._quick_rows
                    and self._added - self._taken + 1 != self._batch_size
                    and self._is_sending
                    and not self._closed
                    and self._not_added is None
                ):
                    self._added += 1
                    self._chunks.append(chunk)
                    is_queued = True
                else:
                    is_queued = False
            if not is_queued:
                self._enqueue([chunk])
            elif not self._is_sending:  # it has just ended
                self._wake_sender()
        except BaseException as error:
            self._note_refusal([chunk] if chunk else [], error)
            raise

    def extend(
        self,
        columns: Mapping[str, Any],
        *,
        streams: Any = None,
        priorities: Any = None,
        steps: Any = None,
        groups: Any = None,
        version: int | None = None,
    ) -> None:
        """Checks and copies a batch, such as one step of a vector environment with a stream for each row.

        `streams`, `priorities` and `groups` may be one number. `steps` has one for each row. With no
        `groups`, the rows of a table that has them must be whole groups, which are opened with `version`.
        """
        chunks = []
        try:
            if groups is not None:
                add_once(columns := flatten(columns), "_group", groups)
            if streams is None and not (isinstance(columns, Mapping) and "_stream" in columns):
                streams = self._stream
            extras = {"_stream": streams, "_priority": priorities, "_step": steps}
            chunks = self._packer.pack_batch(columns, extras, version, self._chunk_rows)
            self._enqueue(chunks)
        except BaseException as error:
            self._note_refusal(chunks, error)
            raise

    def flush(self) -> None:
        """Returns when the server, or Kafka, has every row added so far."""
        self._check()
        self._flush(math.inf)

    def close(self) -> None:
        """Flushes and stops. After an error or Ctrl-C the rows are kept, and another `close` tries again."""
        self._close(math.inf)

    def _close_quietly(self) -> None:
        """Closes during an exception or an exit, when the caller can neither wait long nor take an error."""
        try:
            self._close(_LAST_FLUSH_SECONDS)
        except Exception as error:
            logger.warning("the writer's last flush failed: %s", error)
            self._outbox.abandon()
            self._nudges.put(None)
        self._note_loss()  # whatever ended the caller may have come between a step and its row

    def _close(self, patience: float) -> None:
        with self._lock:
            self._closed, self._failure = True, None  # the rows get another try
        try:
            if not self._outbox.is_abandoned:
                self._flush(patience)
                self._outbox.close()
        except Exception:
            unsent = self._added - self._outbox.sent + self._outbox.stranded
            logger.warning("the writer closed with %d rows unsent or unacknowledged", unsent)
            raise

    @property
    def _is_batch_full(self) -> bool:
        return self._added - self._taken >= self._batch_size or self._queued_bytes >= BATCH_BYTES

    @property
    def _queued_bytes(self) -> int:
        return self._added_bytes - self._taken_bytes

    def _can_add(self) -> bool:
        has_room = (
            self._added - self._outbox.sent < self._max_pending and self._queued_bytes < self._max_bytes
        )
        return has_room or self._closed

    def _check(self) -> None:
        if self._closed:
            raise Error("the writer is closed")
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _note_refusal(self, chunks: list[Chunk], error: BaseException) -> None:
        """Makes the next call put a gap in every stream, unless it offers just these rows again."""
        is_all_that_is_missing = isinstance(error, Exception) and self._not_added in (None, chunks)
        self._not_added = chunks if is_all_that_is_missing else []

    def _note_loss(self) -> None:
        if self._counter:
            self._counter.note_loss()

    def _enqueue(self, chunks: list[Chunk]) -> None:
        count, size = sum(chunk[0] for chunk in chunks), sum(self._packer.sizes(chunks))
        self._check()
        self._wait_until(self._can_add, math.inf)
        with self._lock:
            if self._closed:
                raise Error("the writer is closed")
            if count and self._not_added is not None:
                chunks, self._not_added = chunks if chunks == self._not_added else [_GAP, *chunks], None
            self._added, self._added_bytes = self._added + count, self._added_bytes + size
            self._chunks.extend(chunks)
        if not self._is_sending or self._is_batch_full:
            self._wake_sender()

    def _flush(self, patience: float) -> None:
        target = self._added

        def is_flushed() -> bool:
            if self._flush_to < target:
                self._flush_to = target
            return self._outbox.has_all_before(target)

        self._wait_until(is_flushed, patience)
        if self._not_added is not None:  # and the next row of its stream may come from another writer
            self._note_loss()

    def _wait_until(self, is_done: Callable[[], bool], patience: float) -> None:
        """Raises the sender's failure, or gives up after `patience` seconds in which no batch has gone."""
        while not is_done():
            woken: SimpleQueue[None] = SimpleQueue()
            self._waiters.append(woken)
            self._raise_failure()
            if self._outbox.is_abandoned:
                raise Error("the writer is closed")
            self._wake_sender()
            try:
                if not is_done():
                    interrupts.get(woken, None if patience == math.inf else patience)
            except Empty:
                raise UnavailableError(f"no batch was acknowledged for {patience:g} s") from None

    def _wake_sender(self) -> None:
        if self._is_sending:
            self._nudges.put(None)
            return
        start, due = threads.starter("replayring-writer", self._send_all), time.monotonic() + self._interval
        with self._lock:
            if self._is_sending or self._failure:
                self._nudges.put(None)
                return
            try:
                self._is_sending, self._due = True, due
                start()
            except RuntimeError:  # Python 3.12 starts no thread while it exits
                self._flush_to = self._added
                self._send_all(_LAST_FLUSH_SECONDS)

    def _send_all(self, patience: float | None = None) -> None:
        """Runs until nothing is left or a send fails, so an idle writer has no thread."""
        try:
            while self._await_batch():
                self._outbox.send_one(patience)
                if self._counter:
                    self._counter.note_progress(self._counter_id)
                # Callers that woke sooner would take the interpreter while the server has nothing to do.
                if self._chunks and self._is_batch_full and not self._outbox.has_batch:
                    self._outbox.put(self._next_batch())
                self._wake_waiters()
        except Exception as error:
            if self._counter:
                self._counter.note_stall(self._counter_id)
            self._failure, self._flush_to = error, 0
        finally:
            self._is_sending = False
        self._wake_waiters()
        if self._chunks and not self._failure and not self._outbox.is_abandoned:  # added as it was ending
            self._wake_sender()

    def _await_batch(self) -> bool:
        """Waits until the outbox has something to send, and returns False if nothing is left."""
        while not self._nudges.empty():
            self._nudges.get()
        while not self._outbox.is_abandoned:
            if self._outbox.has_batch:
                return True
            if not self._chunks:
                if not self._outbox.has_all_before(min(self._flush_to, self._taken)):
                    return True
                if not self._outbox.stranded:
                    return False
                with suppress(Empty):
                    self._nudges.get(timeout=_RECHECK_SECONDS)
                continue
            left = self._due - time.monotonic()
            if left <= 0 or self._taken < self._flush_to or self._is_batch_full:
                self._outbox.put(self._next_batch())
            else:
                with suppress(Empty):
                    self._nudges.get(timeout=min(left, threading.TIMEOUT_MAX))
        return False

    def _next_batch(self) -> Columns:
        if self._chunks[0] is _GAP:  # go on as another writer would, after one that lost rows
            del self._chunks[0]
            self._note_loss()
            self._counter_id = _new_counter_id()
        rows = self._packer.unpack(*self._take())
        if self._counter:
            rows["_step"] = self._counter.number(rows["_stream"], rows.get("_step"), self._counter_id)
        return rows

    def _take(self) -> tuple[list[Chunk], int, Mapping[str, Any]]:
        """Takes a batch's worth of chunks that have the same extras, with their row count and defaults.

        A chunk may be a single row, so the loops are all in C.
        """
        _, alike = next(groupby(self._chunks[: self._backlog_rows], operator.itemgetter(1)))
        totals = list(accumulate(map(operator.itemgetter(0), alike)))
        taken = self._chunks[: max(1, bisect_right(totals, self._backlog_rows))]
        if sizes := list(accumulate(self._packer.sizes(taken))):
            del taken[max(1, bisect_right(sizes, BATCH_BYTES)) :]
        defaults: Mapping[str, Any] = {}
        if changes := self._packer.partly_given(taken):
            # An alter may have changed a default. If that is not known, the batch ends where it is needed.
            defaults = self._outbox.read_defaults()
            del taken[min((at for name, at in changes.items() if name not in defaults), default=len(taken)) :]
        if sizes:
            self._taken_bytes += sizes[len(taken) - 1]
        del self._chunks[: len(taken)]
        if not self._chunks:
            self._due = time.monotonic() + self._interval
        self._taken += (rows := totals[len(taken) - 1])
        return taken, rows, defaults

    def _wake_waiters(self) -> None:
        with suppress(IndexError):
            for _ in range(len(self._waiters)):
                self._waiters.popleft().put(None)


def _fitting(row_bytes: int) -> int:
    return max(1, BATCH_BYTES // row_bytes)


def _new_counter_id() -> int:
    return 1 + secrets.randbits(62)
