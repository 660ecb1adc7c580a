"""Makes batches of the rows that several shards have drawn."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._transport.call import Call, Reply
from .ids import join_rows, keep_shared

_DEFAULT_BETA = 0.4
_TINY = np.finfo(np.float64).tiny


class Totals(NamedTuple):
    """What a shard says of itself with a sample."""

    ready: int  # rows or windows that can be drawn
    mass: float  # the sum of their sampling weights
    least: float  # the smallest of those weights


class Part(NamedTuple):
    shard: int
    epoch: str | None
    totals: Totals
    rows: Columns


class Block:
    """The draws of some samples that differ only in beta. They get the whole table's probabilities."""

    def __init__(
        self,
        calls: Sequence[Call],
        parts: Sequence[Part],
        totals: Mapping[int, Totals],
        order: Array,
        epoch: str,
        is_weighted: bool,
    ) -> None:
        """`totals` are those of the shards that could be drawn from, and `order` shuffles the draws."""
        self._calls, self._epoch, self._is_weighted = deque(calls), epoch, is_weighted
        mass = sum(shard.mass for shard in totals.values())
        self._whole = Totals(
            sum(t.ready for t in totals.values()), mass, min(t.least for t in totals.values())
        )
        pieces = [part.rows for part in parts]
        keep_shared(pieces)
        for part in parts:
            share = totals[part.shard].mass / mass
            part.rows["_probability"] = np.multiply(part.rows["_probability"], share, dtype=np.float64)
        self._places: list[Array] = []  # of each batch's rows, if there are several
        if len(calls) == 1:  # one copy, since the rows may be large
            ends = np.cumsum([len(piece["_id"]) for piece in pieces])
            self._rows = join_rows(pieces, np.split(order, ends[:-1]))
        else:
            self._rows = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
            self._places = list(order.reshape(len(calls), -1))

    def __len__(self) -> int:
        return len(self._calls)

    def pop(self) -> Reply:
        """Returns the reply to the oldest call, in memory of its own."""
        call, batch = self._calls.popleft(), self._rows
        if self._places:
            places = self._places.pop()
            batch = {
                name: x.take(places, 0) if type(x) is np.ndarray else x[places] for name, x in batch.items()
            }
        if self._is_weighted:
            batch["_weight"] = self._weights(batch["_probability"], call.params)
        batch["_probability"] = batch["_probability"].astype(np.float32)
        return Reply(batch, self._epoch)

    def _weights(self, probabilities: Array, params: Mapping[str, Any]) -> Array:
        beta = _DEFAULT_BETA if params["beta"] is None else float(params["beta"])
        probabilities = np.maximum(probabilities, _TINY)  # float32 may have made one 0
        unit = probabilities.min()
        if params["normalize"] == "none":
            unit = 1 / self._whole.ready
        elif params["normalize"] == "table":
            unit = min(unit, self._whole.least / self._whole.mass)
        weights: Array = (probabilities / unit) ** -beta
        return weights.astype(np.float32)
