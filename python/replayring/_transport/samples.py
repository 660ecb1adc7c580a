"""The series of samples behind an iterator, and the updates that ride on them."""

import operator
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from .._cuda.slots import WantedGpu
from .._data.priorities import Update
from .._data.spec import TableSpec
from .._data.updates import (
    AnyUpdate,
    ReadyUpdate,
    Rewrite,
    arrive_by,
    body_bytes,
    have_arrived,
    join,
    kind_of,
    merge,
)
from .._errors import (
    AlreadyAppliedError,
    ConflictError,
    Error,
    ForbiddenError,
    InvalidError,
    NoSessionError,
    NotReadyError,
    OutOfSpaceError,
    TooLargeError,
    UnavailableError,
    logger,
)
from . import exits
from .call import Call, Reply
from .prefetch import DeferredCall, Prefetcher
from .retry import LAST_TRY, NO_WAIT, Options, deadline_after
from .sequence import new_writer_name
from .server import Target
from .verbs import DESCRIBE, NO_DEQUEUE

_LAST_WAIT_SECONDS = 10.0  # for updates that are still on a GPU, whose stream may be stuck for good
_SOCKET_BYTES = 192 << 10  # what a shared-memory session's socket takes at once
PASSING_ERRORS = (UnavailableError, NotReadyError, OutOfSpaceError, NoSessionError)
_REFUSALS = (InvalidError, TooLargeError, ForbiddenError)  # of an update that would never be applied
_READY = (Update, Rewrite)

Stamp = tuple[str, int]


class Pace(NamedTuple):
    """How an iterator draws."""

    depth: int
    seed: int | None
    rank: int
    timeout: float | None


class _Parcel(NamedTuple):
    """Updates of one kind that travel as one, and are applied once."""

    stamp: Stamp
    updates: list[AnyUpdate]


class _SampleRequest(NamedTuple):
    """A sample whose updates must be joined, and perhaps awaited from a GPU, before it is sent.

    The last parcel rides on it. Any others go by themselves when its turn comes.
    """

    call: Call
    parcels: list[_Parcel]

    def is_ready(self) -> bool:
        return len(self.parcels) == 1 and have_arrived(self.parcels[0].updates)


def _split(request: Any) -> tuple[Call, list[_Parcel]]:
    """Returns the bare sample, and the updates that it carries."""
    if isinstance(request, _SampleRequest):
        return request.call, request.parcels
    parcels = [_Parcel(request.stamp, [request.inputs])] if request.inputs else []
    return request.replace(inputs=None, epoch=None, stamp=None), parcels


class SampleStream(Prefetcher):
    """Each sample carries the updates made since the one before it was made.

    An update is kept until its sample's reply is returned. After a failure it is sent again, and its stamp
    stops it from undoing what was set in between.
    """

    def __init__(self, target: Target, call: Call, label: str, pace: Pace, gpu: WantedGpu | None) -> None:
        depth, seed, rank, timeout = pace
        deadline_after(timeout)
        if not call.verb.changes:  # replies that are drawn ahead may be dropped
            call = call.replace(params={**call.params, **NO_DEQUEUE})
        self.call, self._label, self._step = call, label, 0
        self._seed = None if seed is None else b"%d %d" % (operator.index(seed), operator.index(rank))
        self._room = 0  # for updates that are joined
        super().__init__(target, depth, timeout, gpu)
        exits.watch(self)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._pending: list[AnyUpdate] = []  # those that no sample carries yet
        self._writer, self._seq = new_writer_name(), 0
        self._seq_at_close = 0
        self._drop_carried()  # the parent sends its own

    @abstractmethod
    def _send(self, update: ReadyUpdate, stamp: Stamp, options: Options) -> None:
        """Sends an update with no sample. It may be applied already, or be for an earlier epoch."""

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def beta(self) -> float | None:
        """In a mix it is that of the first table that has one, and setting it sets every table's."""
        betas = (value for key, value in self.call.params.items() if key.startswith("beta"))
        return next((beta for beta in betas if beta is not None), None)

    @beta.setter
    def beta(self, beta: float | None) -> None:
        others = {key: value for key, value in self.call.params.items() if not key.startswith("beta.")}
        self.call = self.call.replace(params={**others, "beta": beta})

    def draw_again(self, fields: str | None) -> None:
        """Drops the batches that were drawn ahead, and asks for these fields from now on. Updates stay."""

        def changed(call: Call) -> Call:
            return call.replace(params={**call.params, "fields": fields})

        with self._lock:
            self._drop_pipeline()
            self.call = changed(self.call)
            for index, request in enumerate(self._calls.copy()):
                if isinstance(request, _SampleRequest):
                    self._calls[index] = request._replace(call=changed(request.call))
                elif isinstance(request, Call):
                    self._calls[index] = changed(request)

    def hold_update(self, update: AnyUpdate) -> None:
        """Keeps it for the next sample, or for `close`."""
        self._pending.append(update)

    def add_update(self, update: AnyUpdate) -> None:
        self._pending.append(update)
        if self._closed:
            self.close(NO_WAIT)

    def close(self, options: Options) -> None:
        """Sends every update that may not have been applied. After Ctrl-C or an outage, a later call does."""
        self.stop()
        with self._lock:
            if self._pending:
                self._add_call()
            parcels = [parcel for request in self._calls.copy() for parcel in _split(request)[1]]
            for parcel in self._arrived_soon(parcels) if options.fail_fast else parcels:
                try:
                    self._send_alone(parcel, options)
                except PASSING_ERRORS:
                    raise
                except Error as error:
                    self._late_errors.appendleft(error)
            if self._is_in_next:
                self._drop_carried()
            else:
                self._calls.clear()
            if self._seq != self._seq_at_close:
                self._target.send_owed(options)
                self._seq_at_close = self._seq
            errors, self._late_errors = self._late_errors, deque()
            if errors:
                raise errors[0]

    def _close_quietly(self) -> None:
        """Closes during an exception or an exit, when the caller can neither wait long nor take an error."""
        try:
            self.close(LAST_TRY)
        except Error as error:
            self._warn_unsent(error)
            self._drop_carried()

    def _add_call(self) -> None:
        call, pending, seq, seed = self.call, self._pending[:], self._seq, None
        if self._seed:
            digest = blake2b(b"%b %d" % (self._seed, self._step), digest_size=8).digest()
            seed = int.from_bytes(digest, "little")
        elif not pending:
            self._calls.append(call)
            return
        request: Call | _SampleRequest
        if not (count := len(pending)):
            request, stamps = Call(call.path, call.verb, call.params, None, None, seed), 0
        elif len(updates := pending if count == 1 else merge(pending)) == 1 and isinstance(
            update := updates[0], _READY
        ):  # the usual case needs no joining
            stamp, stamps = (self._writer, seq), 1
            request = Call(call.path, call.verb, call.params, update, update.epoch, seed, stamp)
        else:
            parcels = [_Parcel((self._writer, seq + i), part) for i, part in enumerate(self._divide(updates))]
            request, stamps = _SampleRequest(call.replace(seed=seed), parcels), len(parcels)
        if self._seq != seq:  # a signal handler has closed the stream, and taken these updates
            self._calls.append(call)
            return
        # No signal handler runs between these three steps, so Ctrl-C cannot lose an update or skip a seed.
        del self._pending[:count]
        self._seq, self._step = seq + stamps, self._step + 1
        self._calls.append(request)

    def _divide(self, updates: Sequence[AnyUpdate]) -> list[list[AnyUpdate]]:
        """Joins updates only as far as they surely fit a body, and the socket behind a call that waits."""
        room = min(self._room, _SOCKET_BYTES // (self.depth + 1)) if self._gpu else self._room
        parts: list[list[AnyUpdate]] = []
        size = 0
        for update in updates:
            size += body_bytes(update)
            if not parts or size > room or kind_of(update) != kind_of(parts[-1][0]):
                parts.append([])
                size = body_bytes(update)
            parts[-1].append(update)
        return parts

    def _resolve_deferred(self, call: DeferredCall, options: Options) -> Call:
        sample, parcels = _split(call)
        for parcel in parcels[:-1]:
            self._send_alone(parcel, options)
        if update := join(parcels[-1].updates, self._late_errors):
            return sample.replace(inputs=update, epoch=update.epoch, stamp=parcels[-1].stamp)
        return sample

    def _run(self, call: Call, options: Options) -> Reply:
        """If a sample with an update is refused, the two go one after the other, which settles the update."""
        try:
            reply = self._target.call(call, options)
        except (AlreadyAppliedError, ConflictError, *_REFUSALS) as error:
            if call.inputs is None or isinstance(error, NoSessionError):
                raise
            call, (parcel,) = _split(call)
            known = len(self._late_errors)
            if not isinstance(error, AlreadyAppliedError):
                self._send_alone(parcel, options)
            self._calls[0] = call
            if len(self._late_errors) > known:
                raise self._late_errors.pop() from None
            reply = self._target.call(call, options)
        # The reply fitted a slot and the server's limit. Half allows for bfloat16, which has been widened.
        self._room = self._room or sum(column.nbytes for column in reply.result.values()) // 2
        return reply

    def _drop_carried(self) -> None:
        for index in range(len(self._calls)):
            self._calls[index] = _split(self._calls[index])[0]

    def _arrived_soon(self, parcels: list[_Parcel]) -> list[_Parcel]:
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        arrived = [parcel._replace(updates=arrive_by(deadline, parcel.updates)) for parcel in parcels]
        if sum(len(parcel.updates) for parcel in arrived) < sum(len(parcel.updates) for parcel in parcels):
            self._warn_unsent("their GPU is busy")
        return arrived

    def _send_alone(self, parcel: _Parcel, options: Options) -> None:
        if update := join(parcel.updates, self._late_errors):
            try:
                self._send(update, parcel.stamp, options)
            except _REFUSALS as error:  # sending it again would stop the iterator for good
                self._late_errors.append(
                    type(error)(f"the update of an earlier batch was not applied: {error}")
                )

    def _warn_unsent(self, why: object) -> None:
        logger.warning("the last updates for %s were not sent: %s", self._label, why)


def send_update(target: Target, update: Call, options: Options, *, was_checked: bool) -> None:
    """Sends a stamped update, which may be applied already or be for an earlier epoch of the table.

    If it `was_checked` against the table, priorities that an alter has since done away with are dropped.
    """
    try:
        with suppress(AlreadyAppliedError):
            target.call(update, options)
    except NoSessionError:
        raise
    except InvalidError:
        if not (was_checked and has_lost_priorities(target, update.path, update.inputs)):
            raise
    except ConflictError as error:
        warn_stale(error)


def has_lost_priorities(target: Target, path: str, refused: Any) -> bool:
    """Reports whether an iterator's update sets priorities, in a table that now has none."""
    if "_priority" not in (refused if isinstance(refused, dict) else refused.columns()):
        return False
    return not TableSpec(target.call(Call(path, DESCRIBE), LAST_TRY).result).has_priorities


def warn_stale(error: Error) -> None:
    logger.warning("dropping updates for rows that are gone: %s", error)
