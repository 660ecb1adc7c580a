"""A mix of two tables, against an iterator for each."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

import replayring

from . import wire
from .arena import Arena
from .data import Rows, require
from .results import Result, Timing, at_least, ratio
from .system import is_shared_memory, serve
from .turns import take_turns

MIX, JOINED, APART = "mix", "two iterators, concatenated", "two iterators"


def _fill(client: replayring.Client, name: str, rows: Rows, sampler: str) -> replayring.Table:
    table = client.create_table(name, capacity=rows.capacity, like=rows.example, sampler=sampler)
    for chunk in rows.chunks():
        table.append(chunk)
    return table


def _check(batch: replayring.Batch, rows: Rows, n: int) -> None:
    require(is_shared_memory(batch["obs"]), "the batches are not in shared memory")
    require(batch.tables.tolist() == [0] * (n // 2) + [1] * (n // 2), "the halves are not even")
    for name, column in batch.fields.items():
        require(np.array_equal(column, rows.columns[name][batch.ids]), f"wrong values in {name}")


def mix(arena: Arena, workload: str, sampler: str, n: int) -> Result:
    """The first table is uniform, and the second has the sampler. Each step updates any priorities."""
    arena.empty()
    rows, result, half = Rows(arena.rows(workload)), Result(), n // 2
    errors = np.random.default_rng(0).random(n, np.float32) if sampler == "prioritized" else None
    with ExitStack() as cleanup:
        server = cleanup.enter_context(serve(str(arena.scratch)))
        client = cleanup.enter_context(replayring.connect(server.url))
        demos, online = _fill(client, "demos", rows, "uniform"), _fill(client, "online", rows, sampler)
        mixed = cleanup.enter_context(replayring.mix({demos: half, online: half}).batches())
        firsts, seconds = (cleanup.enter_context(table.batches(half)) for table in (demos, online))

        def step_mixed() -> None:
            batch = next(mixed)
            if errors is not None:
                batch.update_priorities(errors)

        def step_apart() -> tuple[replayring.Batch, replayring.Batch]:
            first, second = next(firsts), next(seconds)
            if errors is not None:
                second.update_priorities(errors[half:])
            return first, second

        def step_joined() -> object:
            first, second = step_apart()
            return {name: np.concatenate([first[name], second[name]]) for name in first}

        next(mixed)
        for _ in range(16):
            _check(next(mixed), rows, n)
        sides: dict[str, Callable[[], object]] = {MIX: step_mixed, JOINED: step_joined, APART: step_apart}
        for name in sides:
            result.timings[name] = Timing(
                f"{half} + {half}, prefetch={mixed.prefetch}", transport=wire.SHARED
            )
        take_turns(arena, result, sides, mixed.prefetch, server.pid)
    speed = ratio(result.timings[JOINED].wall, result.timings[MIX].wall)
    result.verdicts = [at_least("speed against two iterators whose batches are concatenated", speed, 1)]
    return result
