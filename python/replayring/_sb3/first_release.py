"""What version 0.1.0 stored differently: a buffer's state, and the rewards in an n-step table."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._data.arrays import Columns
from .._fields import Field

SLOTS = "reward_slots"


def upgrade(state: dict[str, Any]) -> dict[str, Any]:
    """Converts a pickled buffer's state, if that version saved it."""
    if "_loaded" not in state:
        return state
    gone = "pos", "full", "_loaded", "_connection", "_tails", "_held", "_unseen"
    shared = vars(state["_rows"])["definition"].get("frames", {}) if state["_rows"] else {}
    return {
        "_frame_stack": shared.get("stack", 0),
        **{name: value for name, value in state.items() if name not in gone},
        "_saved": state["_loaded"],
        "_saved_ahead": {},
        "_size": state["buffer_size"] * state["n_envs"],
        "_has_model": True,
        "_scale_actions": None,
        "on_gpu": False,
    }


class RewardSlots:
    """Fills two fields that every row of such a table must have, though the buffer reads only `reward`.

    `reward_slots` has the reward at the index `slot`, which cycles along a stream, and ends with a 1.
    Dropping them would need the role `admin`, and would conflict with a server's configuration file.
    """

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._n_steps = fields[SLOTS].shape[0] - 1
        self._counts: Counter[int] = Counter()

    def columns(self, rewards: Any, envs: Iterable[int]) -> Columns:
        values, slots = np.zeros((len(rewards), self._n_steps + 1)), np.zeros(len(rewards), np.int32)
        for row, env in enumerate(envs):
            slots[row] = self._counts[env] % self._n_steps
            self._counts[env] += 1
        values[np.arange(len(slots)), slots], values[:, -1] = rewards, 1
        return {SLOTS: values, "slot": slots}
