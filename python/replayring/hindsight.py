"""Hindsight experience replay: samples rows as if their goal had been one that the episode later reached."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._batch import Batch
from ._data.arrays import as_array
from ._data.keys import key_of, nest
from ._fields import convert, dtype_name
from ._table import Table

__all__ = ["sample"]

_Judge = Callable[[Any, Any], ArrayLike]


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
    given. Both are called once, with all the relabelled rows: as arrays, or as dicts of arrays if the goal is
    nested. The batch marks those rows in `_relabelled`. The table does not change. Other options go to
    `Table.sample`.
    """
    if not 0 <= probability <= 1:
        raise ValueError(f"probability is {probability}, expected 0 to 1")
    desired = [desired] if isinstance(desired, str) else desired
    roles = table._spec.episode_roles
    drawn = table.sample(n, future=achieved, seed=seed, **options)
    batch = dict(drawn)
    leaves = _leaves(achieved, table.fields)
    futures = {leaf: batch.pop(f"_future.{achieved}{leaf}") for leaf in leaves}
    rng = np.random.default_rng(None if seed is None else seed % 2**64)
    chosen = rng.random(drawn.ids.shape) < probability

    def column(name: str) -> NDArray[Any]:
        if name not in batch:
            raise ValueError(f"the batch has no field {name!r}, only {', '.join(drawn.fields)}")
        return np.asarray(batch[name])

    def replace(name: str, values: ArrayLike) -> None:
        changed, values = column(name).copy(), as_array(name, values)
        if values.shape != (want := changed[chosen].shape):
            raise ValueError(f"the relabelled rows' {name!r} has shape {values.shape}, expected {want}")
        changed[chosen] = convert(name, values, dtype_name(changed.dtype))
        batch[name] = changed

    for name in desired:
        if extra := [name + leaf for leaf in _leaves(name, table.fields) if leaf not in leaves]:
            raise ValueError(f"{achieved!r} has no counterpart of {', '.join(extra)}")
        for leaf, future in futures.items():
            replace(name + leaf, future[chosen])
    reached = {leaf: column(achieved + leaf) for leaf in leaves}
    for role, judge in ("reward", reward), ("terminated", terminated):
        if judge is not None and chosen.any():
            replace(roles.get(role, role), judge(_as_goal(reached, chosen), _as_goal(futures, chosen)))
    return Batch({**batch, "_relabelled": chosen})


def _leaves(name: str, fields: Iterable[str]) -> list[str]:
    """Returns what follows `name` in each of its fields: "" for a plain field, or ".key" for nested ones."""
    if name in fields:
        return [""]
    return [field.removeprefix(name) for field in fields if field.startswith(f"{name}.")]


def _as_goal(leaves: dict[str, NDArray[Any]], rows: NDArray[np.bool_]) -> Any:
    """Returns some rows of a goal, as an array or as nested dicts of arrays."""
    return _with_own_keys(nest({f"goal{leaf}": values[rows] for leaf, values in leaves.items()})["goal"])


def _with_own_keys(goal: Any) -> Any:
    """Spells the keys as the environment does, so that its `compute_reward` finds them."""
    if not isinstance(goal, dict):
        return goal
    return {key_of(key): _with_own_keys(part) for key, part in goal.items()}
