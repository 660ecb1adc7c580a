"""Hindsight experience replay: samples rows as if their goal had been one that the episode later reached."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._batch import Batch
from ._table import Table

__all__ = ["sample"]

_Judge = Callable[[NDArray[Any], NDArray[Any]], ArrayLike]


def sample(
    table: Table,
    n: int,
    reward: _Judge,
    *,
    terminated: _Judge | None = None,
    probability: float = 0.8,
    achieved: str = "next_obs.achieved_goal",
    desired: str | Sequence[str] = ("obs.desired_goal", "next_obs.desired_goal"),
    seed: int | None = None,
    **options: Any,
) -> Batch:
    """Samples n rows of a table with episodes, and relabels each with the given probability.

    A relabelled row's `desired` fields become the `achieved` field of itself or of a later row of its
    episode. Its reward becomes `reward(achieved, goal)`, and likewise its terminated flag if that function is
    given. Both are called once, with all the relabelled rows. The batch marks those rows in `_relabelled`.
    The table does not change. Other options go to `Table.sample`.
    """
    if not 0 <= probability <= 1:
        raise ValueError(f"probability is {probability}, expected 0 to 1")
    desired = [desired] if isinstance(desired, str) else desired
    roles = table._spec.episode_roles
    drawn = table.sample(n, future=achieved, seed=seed, **options)
    batch = dict(drawn)
    goals = batch.pop(f"_future.{achieved}")
    rng = np.random.default_rng(None if seed is None else seed % 2**64)
    chosen = rng.random(drawn.ids.shape) < probability
    chosen &= drawn.get("_mask", True)  # not a window's padding

    def column(name: str) -> NDArray[Any]:
        if name not in batch:
            raise ValueError(f"the batch has no field {name!r}, only {', '.join(drawn.fields)}")
        return np.asarray(batch[name])

    def replace(name: str, values: ArrayLike) -> None:
        changed, values = column(name).copy(), np.asarray(values)
        if values.shape != (want := changed[chosen].shape):
            raise ValueError(f"the relabelled rows' {name!r} has shape {values.shape}, expected {want}")
        changed[chosen] = values
        batch[name] = changed

    for name in desired:
        replace(name, goals[chosen])
    for role, judge in ("reward", reward), ("terminated", terminated):
        if judge is not None and chosen.any():
            replace(roles.get(role, role), judge(column(achieved)[chosen], goals[chosen]))
    return Batch({**batch, "_relabelled": chosen})
