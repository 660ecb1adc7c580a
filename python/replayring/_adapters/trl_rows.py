"""Turns consumed groups into the lists that TRL works on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._consumers.batch import ConsumedBatch
from .._errors import InvalidError

_ROUNDING = 1e-3  # a log-probability may be this far above 0


class Row(NamedTuple):
    prompt_ids: list[int]
    completion_ids: list[int]
    logprobs: list[float]
    env_mask: list[int]
    rewards: list[float]
    staleness: int
    is_filler: bool = False


class Expected(NamedTuple):
    """What the trainer needs its rows to agree with."""

    rewards: Sequence[str]
    size: int
    temperature: float
    vocabulary: int
    version: int


def rows_of(batch: ConsumedBatch, expected: Expected) -> list[Row]:
    """Returns `size` rows for each group in turn. Raises InvalidError for a row that cannot be trained on.

    TRL finds a row's group by its position, so a short group is filled up with copies of its own rows.
    These have NaN rewards, which keeps them out of the advantages. The trainer masks them out of the loss.
    """
    rows: list[Row] = []
    for group, indexes in batch.by_group().items():
        real = [_row(batch, index, expected) for index in indexes]
        for index, row in zip(indexes, real, strict=True):
            if fault := _fault(batch, index, row, expected):
                raise InvalidError(
                    f"row {batch.ids[index]} of group {int(group)} {fault}. "
                    f"To go on without that group, call table.remove(group={int(group)})"
                )
        filler = [row._replace(rewards=[math.nan] * len(row.rewards), is_filler=True) for row in real]
        rows += (real + filler * expected.size)[: expected.size]
    return rows


def _row(batch: ConsumedBatch, index: int, expected: Expected) -> Row:
    completion = batch["completion_ids"][index]
    sampled = batch["env_mask"][index] != 0 if "env_mask" in batch else np.ones(len(completion), bool)
    return Row(
        batch["prompt_ids"][index].tolist(),
        completion.tolist(),
        np.where(sampled, batch["logprobs"][index], 0.0).tolist(),  # a tool's tokens may have any value
        sampled.astype(int).tolist(),
        [float(batch[name][index]) for name in expected.rewards],
        expected.version - int(batch.versions[index]),
    )


def _fault(batch: ConsumedBatch, index: int, row: Row, expected: Expected) -> str | None:
    tokens, temperature = row.prompt_ids + row.completion_ids, float(batch["temperature"][index])
    if lacking := [name for name, has in batch.has.items() if not has[index]]:
        return f"lacks {lacking}, which belong in the consumer's needs"
    if not (row.prompt_ids and row.completion_ids):
        return "has an empty prompt or completion"
    if min(tokens) < 0 or max(tokens) >= expected.vocabulary:
        return f"has a token outside the model's vocabulary of {expected.vocabulary}"
    if not all(-math.inf < logprob <= _ROUNDING for logprob in row.logprobs):
        return "has logprobs that are positive, infinite or NaN"
    if any(map(math.isinf, row.rewards)):
        return "has an infinite reward"
    if not math.isclose(temperature, expected.temperature, rel_tol=1e-6):
        return f"was sampled at temperature {temperature:g}, and the trainer's is {expected.temperature:g}"
    if row.staleness < 0:
        return f"has version {batch.versions[index]}, and the trainer's weights have only {expected.version}"
    return None
