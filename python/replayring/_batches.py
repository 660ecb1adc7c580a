"""An endless iterator of samples, drawn ahead of their use."""

import operator
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ._batch import Batch, with_epoch
from ._cuda.fallback import FallbackWarning
from ._cuda.slots import HOST_IDS, WantedGpu
from ._data.arrays import as_array
from ._data.priorities import AnyUpdate, Update, arrive_by, have_arrived, join, make_update
from ._data.spec import TableSpec
from ._data.torch import find_device, to_torch
from ._errors import AlreadyAppliedError, ConflictError, Error, InvalidError, logger
from ._transport.call import Call, Reply
from ._transport.prefetch import Prefetcher
from ._transport.retry import FAIL_FAST, NO_WAIT, Options, deadline_after
from ._transport.server import Target
from ._transport.verbs import UPDATE

_DEFAULT_PREFETCH, _MOST_PREFETCH = 3, 64
_LAST_WAIT_SECONDS = 10.0  # for priorities that are still on a GPU, whose stream may be stuck for good
_epoch_of = operator.attrgetter("epoch")


class DrawnBatch(Batch):
    """A batch from `Table.batches`. Its memory is not reused while any part of it is referenced."""

    __slots__ = ("_epoch", "_ids", "_stream")

    def __init__(
        self, tensors: Mapping[str, Any], ids: Any, epoch: str | None, stream: "SampleStream"
    ) -> None:
        self._tensors, self._ids, self._epoch, self._stream = tensors, ids, epoch, stream

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._tensors,)

    def update_priorities(self, priorities: Any) -> None:
        """Sets a priority for each row or window. They are copied now, and go with the next request.

        A CUDA array is read in the background, so a bad value in it raises from a later `next` or `close`.
        """
        ids = self._ids if type(self._ids) is np.ndarray else as_array("_id", self._ids)  # from the GPU
        self._stream.add_update(make_update(ids if ids.ndim == 1 else ids[:, 0], priorities, self._epoch))


class Batches(Iterator[DrawnBatch]):
    """Get one from `Table.batches`. It goes on after an error, and ends when it is closed or dropped."""

    def __init__(self, stream: "SampleStream") -> None:
        self._stream, self._convert = stream, stream.convert
        weakref.finalize(self, self._stream.close_quietly)  # batches keep the stream alive, but not this

    def __next__(self) -> DrawnBatch:
        reply = self._stream.next()
        tensors, epoch = reply.result, reply.epoch
        ids = tensors["_id"]
        if self._convert is None:
            tensors["_id"] = with_epoch(ids, epoch)
            return DrawnBatch(tensors, ids, epoch, self._stream)
        if isinstance(ids, np.ndarray):
            tensors, ids = self._convert(tensors), ids.copy()
        else:  # the batch is on the GPU already
            ids = tensors.pop(HOST_IDS, ids)
        tensors["_id"].epoch = epoch  # for Table.update and Table.get
        return DrawnBatch(tensors, ids, epoch, self._stream)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator of batches cannot be pickled: pass its table, and call batches() there")

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stream.close_quietly()

    @property
    def prefetch(self) -> int:
        """How many batches are drawn beyond the one last returned."""
        return self._stream.depth

    @property
    def is_shared(self) -> bool:
        """Whether batches are now prefetched straight into shared memory. That starts with the first."""
        return self._stream.slot_memory != "none"

    @property
    def is_on_gpu(self) -> bool:
        """Whether that memory is the GPU's, so that the rows never leave it."""
        return self._stream.slot_memory == "gpu"

    @property
    def beta(self) -> float | None:
        """Set it to anneal the weights. The batches that are already drawn keep the old value."""
        beta: float | None = self._stream.call.params["beta"]
        return beta

    @beta.setter
    def beta(self, beta: float | None) -> None:
        if beta is not None and not 0 <= beta <= np.finfo(np.float32).max:
            raise InvalidError(f"beta is {beta}, want a finite number that is not negative")
        call = self._stream.call
        self._stream.call = call.replace(params={**call.params, "beta": beta})

    def close(self) -> None:
        """Stops drawing, and sends the priorities that have not gone yet. Any thread may call it."""
        self._stream.close(NO_WAIT)


def _depth(prefetch: int | None, spec: TableSpec) -> int:
    if prefetch is None:
        return 0 if spec.draws_remove_rows else _DEFAULT_PREFETCH
    if not 0 <= operator.index(prefetch) <= _MOST_PREFETCH:
        raise InvalidError(f"prefetch is {prefetch}, want 0 to {_MOST_PREFETCH}")
    if spec.draws_remove_rows and prefetch:
        raise InvalidError(f"prefetch is {prefetch}, want 0 for a queue: rows taken ahead could be lost")
    return operator.index(prefetch)


def _wanted_gpu(place: Any, spec: TableSpec) -> WantedGpu | None:
    """Returns the GPU that the server should gather into, if any.

    A queue's batches always go through the host, because the server keeps them there for a retry.
    """
    if place is None or place.type != "cuda" or not spec.is_on_gpu or spec.draws_remove_rows:
        return None
    return WantedGpu(place.index, FallbackWarning(f"batches of table {spec.name!r}"))


class SampleRequest(NamedTuple):
    """A sample whose updates must be joined into one, and perhaps awaited from a GPU, before it is sent."""

    call: Call
    updates: list[AnyUpdate]  # of one epoch
    errors: deque[Error]  # collects an error for each update that holds a bad value

    def is_ready(self) -> bool:
        return have_arrived(self.updates)

    def resolve(self) -> Call:
        update = join(self.updates, self.errors)
        return self.call.replace(inputs=update, epoch=update.epoch) if update else self.call


def _split(request: Any) -> tuple[Call, list[AnyUpdate]]:
    """Returns the bare sample, and the updates that it carries."""
    if isinstance(request, SampleRequest):
        return request.call, request.updates
    return request.replace(inputs=None, epoch=None), [request.inputs] if request.inputs else []


class SampleStream(Prefetcher):
    """The samples of one iterator. Each carries the priorities set since the one before it was made.

    An update is kept until its sample's reply is returned. Setting the same priorities again does no harm, so
    the samples need no seq.
    """

    def __init__(
        self,
        target: Target,
        spec: TableSpec,
        params: Mapping[str, Any],
        prefetch: int | None,
        seed: int | None,
        rank: int,
        device: Any,
        timeout: float | None,
    ) -> None:
        deadline_after(timeout)
        self.call, self._spec, self._step = Call(spec.path, spec.draw_verb, params), spec, 0
        self._seed = None if seed is None else b"%d %d" % (operator.index(seed), operator.index(rank))
        place = None if device is None else find_device(device)
        self.convert = None if place is None else to_torch(place, spec.fields)
        super().__init__(target, _depth(prefetch, spec), timeout, _wanted_gpu(place, spec))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._pending: list[AnyUpdate] = []  # those that no sample carries yet
        self._drop_carried()  # the parent sends its own

    def add_update(self, update: AnyUpdate) -> None:
        if not self._spec.has_priorities:
            name, sampler = self._spec.name, self._spec.sampler_name
            raise InvalidError(f"table {name!r} is {sampler}, and only a prioritized one has priorities")
        self._pending.append(update)
        if self._closed:
            self.close(NO_WAIT)

    def close(self, options: Options) -> None:
        """Sends every update that may not have been applied. If Ctrl-C ends it, a later call sends them."""
        self.stop()
        with self._lock:
            pending = self._pending.copy()
            updates = [update for request in self._calls for update in _split(request)[1]] + pending
            try:
                self._send_alone(self._arrived_soon(updates) if options.fail_fast else updates, options)
            except Error as error:
                self._late_errors.appendleft(error)
            self._drop_carried()
            del self._pending[: len(pending)]
            errors, self._late_errors = self._late_errors, deque()
            if errors:
                raise errors[0]

    def close_quietly(self) -> None:
        """Closes during an exception or an exit, when the caller can neither wait long nor take an error."""
        try:
            self.close(FAIL_FAST)
        except (Error, RuntimeError) as error:  # a thread pool raises RuntimeError as Python exits
            self._warn_unsent(error)

    def _new_call(self) -> Call | SampleRequest:
        call, pending, seed = self.call, self._pending, None
        if self._seed:
            digest = blake2b(b"%b %d" % (self._seed, self._step), digest_size=8).digest()
            seed = int.from_bytes(digest, "little")
        elif not pending:
            return call
        request: Call | SampleRequest
        if not (count := len(pending)):
            request = Call(call.path, call.verb, call.params, None, None, seed)
        elif count == 1 and type(update := pending[0]) is Update:  # the usual case needs no joining
            request = Call(call.path, call.verb, call.params, update, update.epoch, seed)
        else:
            updates = list(next(groupby(pending, _epoch_of))[1])  # the oldest that have one epoch
            request, count = SampleRequest(call.replace(seed=seed), updates, self._late_errors), len(updates)
        # Python runs signal handlers only at calls and loops. There is neither between here and the place
        # where the prefetcher keeps the request, so Ctrl-C cannot lose an update or skip a seed.
        del pending[:count]
        self._step += 1
        return request

    def _run(self, call: Call, options: Options) -> Reply:
        """If the update is for an earlier epoch of the table, drops it and samples again."""
        try:
            return self._target.call(call, options)
        except ConflictError as error:
            if call.inputs is None:
                raise
            _warn_stale(error)
        self._drop_carried(call.epoch)
        return self._target.call(_split(call)[0], options)

    def _drop_carried(self, epoch: str | None = None) -> None:
        """Takes the updates off the samples: those of one epoch, or all."""
        for index in range(len(self._calls)):
            call, updates = _split(self._calls[index])
            if updates and epoch in (None, updates[0].epoch):
                self._calls[index] = call

    def _arrived_soon(self, updates: list[AnyUpdate]) -> list[AnyUpdate]:
        arrived = arrive_by(time.monotonic() + _LAST_WAIT_SECONDS, updates)
        if len(arrived) < len(updates):
            self._warn_unsent("their GPU is busy")
        return arrived

    def _send_alone(self, updates: list[AnyUpdate], options: Options) -> None:
        """Sends updates without a sample, in one call for each epoch."""
        for epoch, same in groupby(updates, _epoch_of):
            if update := join(list(same), self._late_errors):
                try:
                    with suppress(AlreadyAppliedError):
                        self._target.call(Call(self.call.path, UPDATE, inputs=update, epoch=epoch), options)
                except ConflictError as error:
                    _warn_stale(error)

    def _warn_unsent(self, why: object) -> None:
        logger.warning("the last priorities for table %r were not sent: %s", self._spec.name, why)


def _warn_stale(error: ConflictError) -> None:
    logger.warning("dropping priorities for rows that are gone: %s", error)
