"""Draws from a table with 90% of its rows removed, against the same table with none removed."""

from contextlib import ExitStack

import numpy as np

import replayring

from .arena import Arena
from .data import BETA, Rows, require
from .results import Result, at_least, ratio
from .sides.base import random_priorities
from .sides.ours import DEFINITIONS
from .system import is_shared_memory, serve
from .turns import race_iterators

REMOVED, WHOLE = "90% removed", "none removed"


def _fill(client: replayring.Client, name: str, rows: Rows, kind: str) -> replayring.Table:
    table = client.create_table(name, capacity=rows.capacity, like=rows.example, **DEFINITIONS[kind])
    for chunk in rows.chunks():
        table.append(chunk, priority=None if kind == "uniform" else random_priorities(len(chunk["reward"])))
    return table


def _check(batch: replayring.Batch, rows: Rows, is_held: np.ndarray) -> None:
    require(is_shared_memory(batch["obs"]), "the batches are not in shared memory")
    require(is_held[batch.ids].all(), "a removed row was drawn")
    require(np.array_equal(batch["obs"], rows.columns["obs"][batch.ids]), "wrong values in obs")


def removal(arena: Arena, kind: str, n: int) -> Result:
    arena.empty()
    rows = Rows(arena.rows("control"))
    is_held = {REMOVED: np.random.default_rng(0).random(rows.capacity) < 0.1}
    is_held[WHOLE] = np.ones(rows.capacity, bool)
    with ExitStack() as cleanup:
        server = cleanup.enter_context(serve(str(arena.scratch)))
        client, sides = cleanup.enter_context(replayring.connect(server.url)), {}
        for number, (name, held) in enumerate(is_held.items()):
            table = _fill(client, f"table-{number}", rows, kind)
            table.remove(np.flatnonzero(~held))
            require(table.size() == held.sum(), "the rows were not removed")
            batches = table.batches(n, beta=None if kind == "uniform" else BETA)
            next(cleanup.enter_context(batches))
            for _ in range(16):
                _check(next(batches), rows, held)
            sides[name] = batches
        result = race_iterators(arena, sides, n, server.pid)
    speed = ratio(result.timings[WHOLE].wall, result.timings[REMOVED].wall)
    result.verdicts = [at_least("speed against the table with none removed", speed, 0.8)]
    return result
