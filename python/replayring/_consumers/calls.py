"""A table's calls for consumers and groups."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

from .._batch import Batch
from .._data.arrays import Array
from .._data.offsets import Pad, Steps
from .._errors import ConflictError, Error, InvalidError
from .._graph.trace import tracing
from .._table_base import TableBase
from .._transport.call import Call, Reply
from .._transport.retry import Options
from .._transport.verbs import ACK, CONSUME, EXPIRE, OPEN, RELEASE, RENEW, SEAL, Verb
from .amount import whole
from .batch import ConsumedBatch
from .consumer import Consumer
from .groups import GroupId, Opener
from .order import Order, consume_params
from .origins import RecentGroups
from .reader import ConsumerReader

_T = TypeVar("_T")


class ConsumerCalls(TableBase):
    """The part of `Table` that hands rows from generators to scorers and trainers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recent_groups = RecentGroups()

    @overload
    def open(self, n: None = None, *, version: int = 0, timeout: float | None = None) -> GroupId: ...

    @overload
    def open(self, n: int, *, version: int = 0, timeout: float | None = None) -> list[GroupId]: ...

    def open(self, n: int | None = None, *, version: int = 0, timeout: float | None = None) -> Any:
        """Opens a group and returns its id, or n and returns a list. It waits while `max_open` are live.

        `version` is that of the weights which make the rows. One that has expired is an AbortedError.
        """
        if tracing():
            groups = self._node(OPEN, {}, {}, {"n": n, "version": version}).groups
            return groups[0] if n is None else groups
        params = {"n": 1 if n is None else whole("n", n), "version": whole("version", version)}
        call = Call(self._spec.path, OPEN, params)

        def finish(reply: Reply) -> GroupId | list[GroupId]:
            self._mark(reply)
            groups = [GroupId(group, reply.epoch) for group in reply.result["_group"].tolist()]
            self._recent_groups.note_opened(groups, self._spec.group_size or 0)
            return groups[0] if n is None else groups

        return Opener(self._target, self.name).take(call, Options(timeout), finish)

    def seal(self, group: Any) -> Batch:
        """Ends open groups now, as their timeout would. `found` says which of them were open."""
        return self._by_group(SEAL, group)

    def expire(self, below: int) -> None:
        """Drops every group whose version is below this. From then on, no such group can be opened."""
        if tracing():
            self._node(EXPIRE, {}, {}, {"below": below})
        else:
            self._target.call(Call(self._spec.path, EXPIRE, {"below": whole("below", below)}))

    def consumer(self, name: str) -> Consumer:
        """Returns one of the consumers in the table's definition."""
        return Consumer(self, name)

    def consume(
        self,
        consumer: str,
        n: int,
        *,
        at_least: int | None = None,
        budget: Mapping[str, int] | None = None,
        seed: int | None = None,
        fields: str | Sequence[str] | None = None,
        steps: "Steps | None" = None,
        pad: Pad | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> ConsumedBatch:
        """Takes up to n rows, windows or groups for a consumer, once `at_least` are available: n by default.

        A `budget` such as {"tokens": 16384} stops before the row that would pass it, though the first always
        comes. With a `device` the batch holds torch tensors. The other keywords are as for `sample`.
        """
        params = consume_params(self, consumer, n, at_least, budget, fields, steps, pad, n_step, gamma)
        if not tracing():
            return Order(self, params, seed, device).take(Options(timeout))
        self._consumer(consumer)
        return self._node(CONSUME, {}, {}, {**params, "seed": seed})  # type: ignore[return-value]

    def ack(
        self,
        consumer: str,
        ids: Any,
        leases: Any,
        values: Mapping[str, Any] | None = None,
        *,
        priorities: Any = None,
    ) -> Batch:
        """Is a batch's `ack`, for a graph or for leases from another process. Check its `found`."""
        return self._by_id(
            ACK, ids, {"consumer": consumer}, {} if values is None else values, priorities, leases
        )

    def renew(self, consumer: str, ids: Any, leases: Any) -> Batch:
        """Is a batch's `renew`, for a graph or for leases from another process."""
        return self._by_id(RENEW, ids, {"consumer": consumer}, {}, None, leases)

    def release(self, consumer: str, ids: Any, leases: Any, *, failed: bool = False) -> Batch:
        """Is a batch's `release`, for a graph or for leases from another process."""
        return self._by_id(RELEASE, ids, {"consumer": consumer, "failed": failed or None}, {}, None, leases)

    def _by_group(self, verb: Verb, group: Any) -> Batch:
        if tracing():
            return self._node(verb, {}, {"_group": group}, {})

        def send(ids: Array, epoch: str) -> Batch:
            if ids.ndim > 1:
                raise InvalidError(
                    f"the groups have the shape {list(ids.shape)}, want one id or a list of them"
                )
            return self._change(Call(self._spec.path, verb, {}, {"_group": ids.reshape(-1)}, epoch))

        return self._with_groups(group, math.inf, send)

    def _with_groups(self, given: Any, rows: float, send: Callable[[Array, str], _T]) -> _T:
        """Calls `send` with the groups' ids and their epoch. Those from before a restore count as dropped.

        `rows` is how many rows it sends in all, or infinity if it ends the groups.
        """
        groups = self._recent_groups.read(given, self._spec.epoch)
        try:
            result = send(groups.ids, groups.epoch(self._spec.epoch))
        except ConflictError:
            self._catch_up()
            if not (rest := groups.without_stale(self._spec.epoch)):
                raise
            result = send(rest.ids, rest.epoch(self._spec.epoch))
        self._recent_groups.note_sent(groups, rows, self._spec.epoch)
        return result

    def _read_groups(self, given: Any, rows: int) -> tuple[Array, str]:
        """Returns the ids and the epoch of the groups of rows that a writer will send."""
        return self._with_groups(given, rows, lambda ids, epoch: (ids, epoch))

    def _catch_up(self) -> None:
        """Follows a conflict over groups, so that after a restore plain ids mean the new table's."""
        with suppress(Error):
            self._refresh()

    def _forget_kept_rows(self) -> None:
        for name in self._spec.consumers:
            ConsumerReader(self._target, self._spec, name).forget_finished()
