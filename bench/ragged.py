"""Rollouts of different lengths, against the same bytes in rows of one length."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import replayring
from replayring import Field, Ragged

from .arena import Arena
from .data import require
from .results import Result, at_least, ratio
from .system import is_shared_memory, serve
from .turns import ENDLESS, race_calls

SHORTEST, LONGEST = 256, 4096
MEAN = (SHORTEST + LONGEST) // 2
DTYPES = {"ids": "int32", "logp": "float32", "ref": "float32"}
BATCHES_HELD = 8
RAGGED, LISTS, PLAIN = "Ragged", "lists of arrays", "one length"


def _batches(n: int) -> dict[str, dict[str, Any]]:
    """Returns one batch's values in each side's form. The lengths come in pairs that add up alike."""
    rng = np.random.default_rng(0)
    half = rng.integers(SHORTEST, LONGEST + 1, n // 2)
    lengths = rng.permutation(np.append(half, 2 * MEAN - half))
    values = {name: rng.integers(1 << 15, size=n * MEAN).astype(dtype) for name, dtype in DTYPES.items()}
    ragged = {name: Ragged(steps, lengths) for name, steps in values.items()}
    return {
        RAGGED: ragged,
        LISTS: {name: [row.copy() for row in rows] for name, rows in ragged.items()},
        PLAIN: {name: steps.reshape(n, MEAN) for name, steps in values.items()},
    }


def _fill(client: replayring.Client, side: str, batch: Mapping[str, Any], **keys: Any) -> replayring.Table:
    capacity = BATCHES_HELD * len(batch["ids"])
    fields = {name: Field(dtype, (MEAN,)) for name, dtype in DTYPES.items()}
    if side != PLAIN:
        fields = {name: Field(dtype, ragged="tokens") for name, dtype in DTYPES.items()}
        keys["ragged"] = {"tokens": {"capacity": capacity * MEAN, "max": LONGEST}}
    table = client.create_table(side.replace(" ", "-"), capacity=capacity, fields=fields, **keys)
    for _ in range(BATCHES_HELD):
        table.append(batch)
    require(table.size() == capacity, "the table is not full")
    return table


def _values(column: Any) -> Any:
    return column.values if isinstance(column, Ragged) else column.ravel()


def _check(batch: replayring.Batch, want: Mapping[str, Ragged]) -> None:
    for name, rows in want.items():
        require(np.array_equal(_values(batch[name]), rows.values), f"wrong values in {name}")
        if isinstance(batch[name], Ragged):
            require(np.array_equal(batch[name].lengths, rows.lengths), f"wrong lengths in {name}")


def ragged(arena: Arena, verb: str, n: int) -> Result:
    arena.empty()
    batches = _batches(n)
    with ExitStack() as cleanup:
        server = cleanup.enter_context(serve(str(arena.scratch)))
        calls: dict[str, Callable[[], Any]] = {}
        for side in batches if verb == "append" else (RAGGED, PLAIN):
            client = cleanup.enter_context(replayring.connect(server.url))  # with slots of its own
            require(client.transport == "shared", "the client shares no memory with the server")
            if verb == "append":
                table = _fill(client, side, batches[side])
                calls[side] = partial(table.append, batches[side])
                _check(table.get(calls[side]()), batches[RAGGED])
                continue
            table = _fill(client, side, batches[side], consumers={"train": {"passes": ENDLESS}})
            calls[side] = partial(table.consume, "train", n)
            for _ in range(BATCHES_HELD):
                _check(calls[side](), batches[RAGGED])
            require(is_shared_memory(_values(calls[side]()["ids"])), "the batches are not in shared memory")
        result = race_calls(arena, calls, f"{verb} of {n} rows", server.pid)
    for side in [side for side in calls if side != PLAIN]:
        speed = ratio(result.timings[PLAIN].wall, result.timings[side].wall)
        result.verdicts.append(at_least(f"speed with {side} against rows of one length", speed, 0.7))
    return result
