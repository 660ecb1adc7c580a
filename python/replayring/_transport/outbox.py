"""A writer's batches, from when they are made until a server has them."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._data.arrays import Columns
from .._data.axes import exceeds_axes
from .._data.frames import take_rows
from .._data.refit import refit
from .._data.spans import VERSION, rows_together
from .._data.spec import TableSpec
from .._errors import (
    AbortedError,
    AlreadyAppliedError,
    ConflictError,
    Error,
    InvalidError,
    NoSessionError,
    StrandedError,
    TooLargeError,
    logger,
)
from .call import Call, bare_epoch
from .retry import LAST_TRY, Cancel, Options
from .sequence import Sequencer
from .server import Target
from .verbs import APPEND, DESCRIBE

OUT_OF_ORDER = {"since": 2**63 - 1}  # the parameters of an append that continues no stream


class Outbox(Protocol):
    """Sends batches in order, and each once. Only the sender thread changes it, except to end it."""

    sent: int  # rows that have arrived, or that are set aside
    refused: int  # those of them that the table turned away, since their groups had ended or they cannot fit

    @property
    def has_batch(self) -> bool:
        """Whether there are rows to send now."""

    @property
    def is_abandoned(self) -> bool: ...

    @property
    def stranded(self) -> int:
        """How many rows are set aside."""

    def has_all_before(self, count: int) -> bool:
        """Reports whether the first `count` rows have arrived."""

    def read_defaults(self) -> Mapping[str, Any]:
        """Returns the defaults that the table has now, as far as it can find them out. It does not raise."""

    def put(self, rows: Columns) -> None:
        """Takes the next batch, once the last has gone."""

    def send_one(self, patience: float | None = None) -> None:
        """Sends some of the rows, or raises and keeps them. `patience` shortens the wait."""

    def abandon(self) -> None:
        """Ends any send. No rows are sent after this."""

    def close(self) -> None:
        """Lets go of its connections, once every row has arrived."""


def halves(rows: Columns, group_size: int | None) -> list[Columns]:
    """Returns none for one row, or for one group that must stay whole."""
    together = rows_together(rows, group_size)
    middle = len(rows["_stream"]) // together // 2 * together
    return [take_rows(rows, half) for half in (slice(middle), slice(middle, None))] if middle else []


@dataclass(eq=False)
class _Parts:
    """Appends that go in order, under one sequencer."""

    first: int = 0  # the writer's count of rows before their batch
    rows: deque[Columns] = field(default_factory=deque)
    sequencer: Sequencer = field(default_factory=Sequencer)


class TableOutbox:
    """The outbox that appends to a table.

    Rows that are in doubt go nowhere else, and in no other shape. If their shard is down they are set aside
    until it is back, so that the other rows can go on.
    """

    def __init__(
        self, target: Target, spec: TableSpec, timeout: float | None, catch_up: Callable[[], None]
    ) -> None:
        """It calls `catch_up` on finding that the table has been restored or made again."""
        self._target, self._spec, self._timeout, self._catch_up = target, spec, timeout, catch_up
        self._cancel = Cancel()
        self._next = _Parts()
        self._stranded: list[_Parts] = []  # each is in doubt on a shard that was down
        self._through = 0  # the rows up to the end of the newest batch
        self._has_warned = False
        self._logged: set[type] = set()  # the kinds of reason for refused rows
        self.sent = self.refused = 0

    @property
    def has_batch(self) -> bool:
        return bool(self._next.rows) or any(self._target.can_settle(p.sequencer) for p in self._stranded)

    @property
    def is_abandoned(self) -> bool:
        return self._cancel.is_set

    @property
    def stranded(self) -> int:
        return sum(len(rows["_stream"]) for parts in self._stranded.copy() for rows in parts.rows.copy())

    def has_all_before(self, count: int) -> bool:
        return self._next.first >= count and all(parts.first >= count for parts in self._stranded.copy())

    def abandon(self) -> None:
        self._cancel.set()

    def close(self) -> None:
        pass  # the connections are the client's

    def read_defaults(self) -> Mapping[str, Any]:
        try:
            options = LAST_TRY._replace(cancel=self._cancel)
            now = TableSpec(self._target.call(Call(self._spec.path, DESCRIBE), options).result)
        except Error:  # the send meets it too
            return {}
        return {
            name: x for name, x in now.defaults.items() if now.fields[name] == self._spec.fields.get(name)
        }

    def put(self, rows: Columns) -> None:
        self._through += len(rows["_stream"])
        self._next.rows.extend(self._target.divide(rows))

    def send_one(self, patience: float | None = None) -> None:
        """Sends the next rows. Those set aside come first if their shard is back, or nothing else is left.

        With `patience`, it waits no longer for the table, and not at all for an absent server.
        """
        options = Options(
            self._timeout if patience is None else patience, patience is not None, cancel=self._cancel
        )
        for parts in sorted(self._stranded, key=lambda parts: not self._target.can_settle(parts.sequencer)):
            if (is_back := self._target.can_settle(parts.sequencer)) or not self._next.rows:
                try:
                    self._send_first(parts, OUT_OF_ORDER, options)
                except StrandedError:
                    if not is_back:
                        raise
                if not parts.rows:
                    self._stranded.remove(parts)
                return
        parts = self._next
        try:
            self.sent += self._send_first(parts, {}, options)
        except StrandedError:
            rows = parts.rows[0]
            self._stranded.append(_Parts(parts.first, deque([rows]), parts.sequencer))
            parts.sequencer = Sequencer()
            self.sent += len(parts.rows.popleft()["_stream"])
        if not parts.rows:
            parts.first = self._through

    def _send_first(self, parts: _Parts, params: dict[str, int], options: Options) -> int:
        """Returns how many rows have gone."""
        rows = parts.rows[0]
        count, inputs = len(rows["_stream"]), dict(rows)
        if VERSION in inputs:
            params = {**params, "version": int(inputs.pop(VERSION)[0])}
        call = Call(self._spec.path, APPEND, params, inputs, getattr(rows.get("_group"), "epoch", None))
        try:
            with suppress(AlreadyAppliedError):
                reply = self._target.call(call, options._replace(sequencer=parts.sequencer))
                if self._spec.group_size:
                    self._note_refused(int((reply.result["_id"] < 0).sum()), "their groups have ended")
            parts.rows.popleft()
        except (AbortedError, ConflictError, InvalidError, TooLargeError) as error:
            # A refusal means that the rows are not in doubt, so they can take another shape.
            if isinstance(error, NoSessionError):
                raise
            instead = self._in_place_of(rows, error, parts.sequencer.url, options)
            if not instead and not self._is_hopeless(call, error, options):
                raise
            parts.rows.popleft()
            parts.rows.extendleft(reversed(instead))
            self._note_refused(count := 0 if instead else count, error)
        parts.sequencer.next_change()
        return count

    def _in_place_of(self, rows: Columns, error: Error, url: str, options: Options) -> list[Columns]:
        """Returns other appends of some refused rows, if there are any that might be taken."""
        if isinstance(error, InvalidError):
            # Lengths or groups may add up to more than the table could ever take at once.
            may_fit = self._spec.ragged or self._spec.holds_rows or self._spec.group_size
            return self._refit(rows, url, options) or (halves(rows, self._spec.group_size) if may_fit else [])
        # The batch is above --max-body, or the table cannot hold it beside the rows that a reader waits for.
        return [] if isinstance(error, AbortedError) else halves(rows, self._spec.group_size)

    def _is_hopeless(self, call: Call, error: Error, options: Options) -> bool:
        """Reports whether the table will never take one row, or one group, though it may take others."""
        if isinstance(error, AbortedError):  # its version has expired
            return "version" in call.params
        if isinstance(error, TooLargeError):  # where rows have one size, none would ever go
            return bool(self._spec.ragged)
        if not (call.epoch if isinstance(error, ConflictError) else self._spec.ragged):
            return False
        now = self._target.call(Call(call.path, DESCRIBE), options._replace(timeout=0)).result
        if isinstance(error, InvalidError):
            return exceeds_axes(call.inputs, next(filter(None, now.get("shards", [now]))).get("ragged") or {})
        if is_replaced := bool(now["epoch"] != bare_epoch(call.epoch)):
            self._catch_up()
        return is_replaced

    def _note_refused(self, count: int, why: object) -> None:
        if count and type(why) not in self._logged:
            self._logged.add(type(why))
            logger.warning(
                "table %r has turned away some rows, which writer.refused counts: %s",
                self._spec.name,
                str(why),
            )
        self.refused += count

    def _refit(self, rows: Columns, url: str, options: Options) -> list[Columns]:
        """Returns refused rows as the table on one server now takes them, or nothing if that is no different.

        It remembers nothing of the table, which another alter may give its priorities or a field back.
        """
        server = next((server for server in self._target.servers if server.url == url), None)
        if server is None:
            return []
        now = TableSpec(server.call(Call(self._spec.path, DESCRIBE), options._replace(timeout=0)).result)
        refitted = refit(rows, self._spec, now)
        if refitted and not self._has_warned:
            self._has_warned = True
            lost = sorted(rows.keys() & {*self._spec.fields, "_priority"} - refitted[0].keys())
            logger.warning(
                "table %r has changed since its writer was made, which now sends some rows twice%s; "
                "open the table again for a new writer",
                now.name,
                f" and leaves out {', '.join(lost)}" if lost else "",
            )
        return refitted
