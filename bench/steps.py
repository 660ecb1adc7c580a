"""Action chunks and observation histories by `steps`, against a plain table that stores them in each row."""

from contextlib import ExitStack

import numpy as np

import replayring

from .arena import Arena
from .data import EPISODE, Columns, Rows, require
from .results import Result, at_least, ratio
from .system import is_shared_memory, serve
from .turns import race_iterators

STEPS = {"action": range(8), "obs": range(-1, 1)}
FIELDS = ("obs", "action", "reward", "terminated", "truncated")
STEPPED, PLAIN = "steps", "plain gather"


def _assembled(rows: Rows, numbers: np.ndarray) -> Columns:
    """Returns what `steps` should give for some rows, with each mask as the field `mask.NAME`."""
    columns = {name: rows.columns[name][numbers] for name in FIELDS if name not in STEPS}
    first = numbers[:, None] // EPISODE * EPISODE
    for name, offsets in STEPS.items():
        wanted = numbers[:, None] + offsets
        nearest = wanted.clip(first, np.minimum(first + EPISODE, rows.capacity) - 1)
        columns |= {name: rows.columns[name][nearest], f"mask.{name}": nearest == wanted}
    return columns


def _fill(client: replayring.Client, rows: Rows) -> tuple[replayring.Table, replayring.Table]:
    like = {name: rows.example[name] for name in FIELDS}
    stepped = client.create_table("steps", capacity=rows.capacity, like=like, episodes={})
    like = {name: column[0] for name, column in _assembled(rows, np.arange(1)).items()}
    plain = client.create_table("plain", capacity=rows.capacity, like=like)
    for chunk in rows.chunks():
        ids = stepped.append({name: chunk[name] for name in FIELDS}, stream=0)
        plain.append(_assembled(rows, np.asarray(ids)))
    return stepped, plain


def _check(batch: replayring.Batch, rows: Rows) -> None:
    require(is_shared_memory(batch["obs"]), "the batches are not in shared memory")
    for name, want in _assembled(rows, np.asarray(batch.ids)).items():
        require(np.array_equal(batch.get(name, batch.get(f"_{name}")), want), f"wrong values in {name}")


def steps(arena: Arena, workload: str, n: int) -> Result:
    arena.empty()
    rows = Rows(arena.rows(workload))
    with ExitStack() as cleanup:
        server = cleanup.enter_context(serve(str(arena.scratch)))
        stepped, plain = _fill(cleanup.enter_context(replayring.connect(server.url)), rows)
        sides = {STEPPED: stepped.batches(n, steps=STEPS, pad="edge"), PLAIN: plain.batches(n)}
        for batches in sides.values():
            next(cleanup.enter_context(batches))
            for _ in range(16):
                _check(next(batches), rows)
        result = race_iterators(arena, sides, n, server.pid)
    speed = ratio(result.timings[PLAIN].wall, result.timings[STEPPED].wall)
    result.verdicts = [at_least("speed against a plain gather of as many bytes", speed, 0.8)]
    return result
