"""The writer: takes rows one at a time, and sends them in batches from a thread."""

import atexit
import math
import operator
import secrets
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from ._data.arrays import Columns
from ._data.packing import Chunk, Packer
from ._data.spec import TableSpec
from ._errors import ConflictError, Error, InvalidError, TooLargeError, logger
from ._fields import add_extra, conform_rows, leading_axes
from ._transport import fork
from ._transport.call import Call
from ._transport.retry import Cancel, Options, deadline_after
from ._transport.sequence import Sequencer
from ._transport.server import Target
from ._transport.verbs import APPEND

_BATCH_ROWS, _BATCH_BYTES = 1024, 4 << 20
_LIMITED_BATCH_ROWS = 256  # for a queue or a rate limit, where a larger append waits longer
_PENDING_BATCHES = 8
_LAST_FLUSH_SECONDS = 3.0

_open_writers: WeakSet["Writer"] = WeakSet()


class Writer:
    """Appends rows in the background, in order and once each. Get one from `Table.writer`.

    When a send fails, the next call raises the error and adds nothing. The rows stay queued, and the call
    after that tries them again.
    """

    def __init__(
        self,
        target: Target,
        spec: TableSpec,
        stream: int | None,
        batch_size: int | None,
        interval: float,
        max_pending: int | None,
        timeout: float | None,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("max_pending", max_pending)):
            if value is not None and operator.index(value) < 1:
                raise InvalidError(f"{name} is {value}, want at least 1")
        if not interval >= 0:
            raise InvalidError(f"interval is {interval}, want seconds that are not negative")
        deadline_after(timeout)
        self._target, self._path, self._interval, self._timeout = target, spec.path, interval, timeout
        self._packer = Packer(spec)
        most = _LIMITED_BATCH_ROWS if spec.blocks_writers else _BATCH_ROWS
        batch_size = batch_size or max(1, min(most, _BATCH_BYTES // self._packer.row_bytes))
        self._max_pending = max_pending or _PENDING_BATCHES * batch_size
        capacity = spec.capacity if spec.draws_remove_rows else batch_size
        self._batch_size = min(batch_size, self._max_pending, capacity)
        self._closed = False
        self._start_afresh(stream)
        fork.watch(self)
        _open_writers.add(self)

    def _start_afresh(self, stream: int | None) -> None:
        self._stream = secrets.randbits(62) if stream is None else operator.index(stream)
        self._lock = threading.RLock()  # reentrant, since a signal handler may close the writer
        self._changed = threading.Condition(self._lock)
        self._chunks: deque[Chunk] = deque()
        self._outbox: deque[Columns] = deque()  # for the sender thread. A batch in doubt is never split
        self._added = self._sent = self._flush_to = 0  # rows, counted from the start
        self._due = 0.0  # when a batch that is not full is sent
        self._sender: threading.Thread | None = None
        self._failure: Exception | None = None
        self._sequencer, self._cancel = Sequencer(), Cancel()

    def _after_fork(self) -> None:
        self._start_afresh(None)  # the parent sends the rows that were queued

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a writer cannot be pickled: pass its table, and call table.writer() there")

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

    def add(self, row: Mapping[str, Any], *, stream: int | None = None, priority: Any = None) -> None:
        """Checks and copies one row. Blocks while `max_pending` rows are unsent."""
        chunk = 1, self._packer.pack_row(row, stream, priority, self._stream)
        with self._lock:
            waiting = self._added - self._sent + 1
            if self._sender and self._batch_size != waiting <= self._max_pending and not self._closed:
                # The usual case: there is room, and the row does not fill a batch, so nobody waits or wakes.
                # The count goes first: Python runs signal handlers after calls, so Ctrl-C cannot split these.
                self._added += 1
                self._chunks.append(chunk)
                return
        self._enqueue(chunk)

    def extend(self, columns: Mapping[str, Any], *, streams: Any = None, priorities: Any = None) -> None:
        """Checks and copies a batch, such as one step of a vector environment with a stream for each row."""
        fields = self._packer.fields
        rows = self._packer.as_columns(columns)
        lead = leading_axes(rows, fields)
        if streams is None and "_stream" not in rows:
            streams = self._stream
        add_extra(rows, "_stream", streams, lead)
        add_extra(rows, "_priority", priorities, lead)
        self._enqueue(*self._packer.pack_rows(conform_rows(rows, fields), self._batch_size))

    def flush(self) -> None:
        """Returns when the server has every row added so far."""
        self._flush(math.inf)

    def close(self) -> None:
        """Flushes and stops. If that fails, it raises the error and drops the unsent rows."""
        if not self._closed:
            try:
                self.flush()
            finally:
                self._abandon()

    def _enqueue(self, *chunks: Chunk) -> None:
        count = sum(chunk[0] for chunk in chunks)
        with self._lock:
            self._check()
            while self._added - self._sent >= self._max_pending:
                self._wake_sender()
                self._changed.wait()
                self._check()
            waiting = self._added - self._sent
            self._added += count  # first, as in `add`
            self._chunks.extend(chunks)
            if not self._sender or waiting < self._batch_size <= self._added - self._sent:
                self._wake_sender()

    def _flush(self, seconds: float) -> None:
        with self._lock:
            self._check()
            target = self._flush_to = self._added
            deadline = time.monotonic() + seconds
            while self._sent < target and (left := deadline - time.monotonic()) > 0:
                self._wake_sender()
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
                self._check()

    def _check(self) -> None:
        if self._closed:
            raise Error("the writer is closed")
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure

    def _close_quietly(self) -> None:
        """Closes during an exception or an exit, when the caller can neither wait long nor take an error."""
        try:
            if not self._closed:
                self._flush(_LAST_FLUSH_SECONDS)
        except Exception as error:
            logger.warning("the writer's last flush failed: %s", error)
        finally:
            self._abandon()

    def _abandon(self) -> None:
        with self._lock:
            if self._added > self._sent and not self._closed:
                logger.warning("the writer closed with %d rows unsent", self._added - self._sent)
            self._closed = True
            self._cancel.set()
            self._changed.notify_all()

    def _wake_sender(self) -> None:
        if self._sender and self._sender.is_alive():
            self._changed.notify_all()
        else:
            self._due = time.monotonic() + self._interval
            thread = threading.Thread(target=self._send_all, name="replayring-writer", daemon=True)
            thread.start()
            self._sender = thread

    def _send_all(self) -> None:
        """Runs until nothing is left or a send fails, so an idle writer has no thread."""
        try:
            while (chunks := self._next_batch()) is not None:
                if chunks:
                    self._outbox.extend(self._target.divide(self._packer.unpack(chunks)))
                self._send_first()
        except Exception as error:
            with self._lock:
                self._failure, self._sender = error, None
                self._changed.notify_all()

    def _next_batch(self) -> list[Chunk] | None:
        """Waits until there is something to send. Returns no chunks while the outbox has rows."""
        with self._lock:
            if self._sender is not threading.current_thread():  # Ctrl-C interrupted `_wake_sender`
                return None
            while self._added > self._sent and not self._closed:
                if self._outbox:
                    return []
                left = self._due - time.monotonic()
                if left <= 0 or self._sent < self._flush_to or self._added - self._sent >= self._batch_size:
                    return self._take()
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            self._sender = None
            return None

    def _take(self) -> list[Chunk]:
        """Takes a batch's worth of chunks, which either all have priorities or all lack them."""
        taken = [self._chunks.popleft()]
        rows, width = taken[0][0], len(taken[0][1])
        while self._chunks:
            count, columns = self._chunks[0]
            if rows + count > self._batch_size or len(columns) != width:
                return taken
            taken.append(self._chunks.popleft())
            rows += count
        self._due = time.monotonic() + self._interval
        return taken

    def _send_first(self) -> None:
        rows = self._outbox[0]
        count = len(rows["_stream"])
        options = Options(self._timeout, cancel=self._cancel, sequencer=self._sequencer)
        try:
            self._target.call(Call(self._path, APPEND, inputs=rows), options)
        except (ConflictError, TooLargeError):
            # The batch is above --max-body, or a queue cannot hold it beside the rows that its reader waits
            # for. A refusal means that it is not in doubt, so it can be split.
            if count == 1:
                raise
            self._outbox[0] = {name: column[count // 2 :] for name, column in rows.items()}
            self._outbox.appendleft({name: column[: count // 2] for name, column in rows.items()})
            return
        self._outbox.popleft()
        with self._lock:
            self._sent += count
            self._changed.notify_all()


@atexit.register
def _close_all() -> None:
    for writer in list(_open_writers):
        writer._close_quietly()
