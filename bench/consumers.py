"""A consume and its ack, as a table holds more rows or more open groups."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import replayring

from .arena import Arena
from .data import require
from .results import Result, at_most, ratio
from .system import serve
from .turns import ENDLESS, race_calls

FIELDS = {"obs": ("float32", 17), "number": "int64", "score": replayring.Field("float32", late=True)}
GROUP, OPEN_GROUPS = 8, 10_000
_CHUNK = 1000 * GROUP


def _fill(client: replayring.Client, name: str, rows: int, **keys: Any) -> replayring.Table:
    by = "group" if "groups" in keys else "row"
    consumer = {"needs": [], "lease": "60s", "passes": ENDLESS, "by": by}
    table = client.create_table(name, capacity=rows, fields=FIELDS, consumers={"score": consumer}, **keys)
    for first in range(0, rows, _CHUNK):
        numbers = np.arange(first, min(first + _CHUNK, rows))
        table.append({"obs": np.zeros((len(numbers), 17), np.float32), "number": numbers})
    return table


def _step(table: replayring.Table, count: int, scores: np.ndarray) -> replayring.Batch:
    batch = table.consume("score", count)
    batch.ack({"score": scores})
    return batch


def _checked_step(table: replayring.Table, count: int, n: int) -> Callable[[], object]:
    step = partial(_step, table, count, np.ones(n, np.float32))
    ids = np.concatenate([step().ids for _ in range(4)])
    require(len(np.unique(ids)) == 4 * n, "rows were given twice in one pass")
    stored = table.get(ids)
    require(np.array_equal(stored["number"], ids), "wrong values")
    require(stored.has["score"].all() and (stored["score"] == 1).all(), "the scores were not written")
    return step


def consumers(arena: Arena, grown: str, n: int) -> Result:
    """`grown` is "rows" or "groups"."""
    arena.empty()
    few = arena.size.control // 10 // GROUP * GROUP
    with ExitStack() as cleanup:
        server = cleanup.enter_context(serve(str(arena.scratch)))
        client = cleanup.enter_context(replayring.connect(server.url))
        if grown == "rows":
            tables = {f"{rows:,} rows": _fill(client, f"rows-{rows}", rows) for rows in (few, 10 * few)}
        else:
            tables = {}
            for count in 0, OPEN_GROUPS:
                table = _fill(client, f"open-{count}", few, groups={"size": GROUP, "timeout": "1h"})
                if count:
                    table.open(count)
                require(table.info()["groups"]["open"] == count, "the groups are not open")
                tables[f"{count:,} open groups"] = table
        count = n if grown == "rows" else n // GROUP
        calls = {name: _checked_step(table, count, n) for name, table in tables.items()}
        result = race_calls(arena, calls, f"consume and ack of {n} rows", server.pid)
    small, large = calls
    slowdown = ratio(result.timings[large].wall, result.timings[small].wall)
    result.verdicts = [at_most(f"time with {large} against {small}", slowdown, 1.5)]
    return result
