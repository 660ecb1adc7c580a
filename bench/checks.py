"""No call is timed until it has been seen to do its work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .data import EPISODE, WINDOW, Columns, require
from .sides.base import Side


def _draw(side: Side, call: Callable[[], Any], n: int) -> Any:
    if side.n_step:
        return side.rows.identify_transitions(call(), side.n_step)
    return side.rows.identify(side.columns(call()), (n, WINDOW) if side.kind == "sequence" else (n,))


def check_sample(side: Side, way: str, call: Callable[[], Any], n: int) -> None:
    drawn = np.concatenate([_draw(side, call, n) for _ in range(max(2, 128 // n))])
    half = min(side.capacity, side.rows.capacity) / 2
    require(np.ptp(drawn) > half, "the draws keep to part of the buffer")
    distinct = side.capacity * -np.expm1(-drawn.size / side.capacity)  # expected of even draws
    require(len(np.unique(drawn)) > 0.7 * distinct, "the draws repeat")
    if side.kind == "sequence":
        require((np.diff(drawn) == 1).all(axis=1).mean() > 0.9, "the windows are not consecutive rows")
        within = drawn[:, 0] // EPISODE == drawn[:, -1] // EPISODE
        require(within.all() or "ignoring episode ends" in way, "a window crosses an episode's end")
    if side.prioritized:
        _check_updates(side, call, n)


def _check_updates(side: Side, call: Callable[[], Any], n: int) -> None:
    """Rows that are given high priorities must come back. Drawing them again then undoes that."""
    usual, rounds = side.priorities.copy(), max(64 * 256 // n, 4 + 2 * side.most_prefetched)
    side.priorities[:] = side.capacity
    *earlier, last = (_draw(side, call, n) for _ in range(rounds))
    side.priorities[:] = usual
    require(np.isin(last, earlier).mean() > 0.6, "updated priorities do not change the draws")
    for _ in range(max(400 * 256 // n, 3 * rounds)):
        call()


def check_write(side: Side, call: Callable[[], Any], written: Columns, n: int) -> None:
    """Rows that the buffer has never held must turn up in its samples. A call writes `n` of them."""
    numbers = written["reward"]
    for _ in range(max(side.capacity // 500, 2 * len(numbers)) // n + 1):
        call()
    side.flush()
    sample = side.reader(64)
    is_found = any(np.isin(_draw(side, sample, 64), numbers).any() for _ in range(400))
    require(is_found, "the rows were not stored")
