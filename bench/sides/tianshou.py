"""Tianshou."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np
from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer, VectorReplayBuffer

from ..data import ALPHA, BETA, ENVIRONMENTS, Columns, actor_steps, vector_steps
from .base import Side, Ways, random_priorities

NAMES = {"obs": "obs", "next_obs": "obs_next", "action": "act", "reward": "rew"}
NAMES |= {"terminated": "terminated", "truncated": "truncated"}


class Buffer(Side):
    package = "tianshou"

    def fill(self) -> None:
        if self.kind == "vector":
            self.buffer = VectorReplayBuffer(self.capacity, ENVIRONMENTS)
            for step in self.rows.chunks(self.capacity, size=ENVIRONMENTS):
                self.buffer.add(_own(step))
            return
        rows = {NAMES[name]: column for name, column in self.rows.between(0, self.capacity).items()}
        self.buffer = ReplayBuffer.from_data(**rows, done=rows["terminated"].copy())
        if self.prioritized:
            plain, self.buffer = self.buffer, PrioritizedReplayBuffer(self.capacity, ALPHA, BETA)
            self.buffer.update(plain)
            self.buffer.update_weight(np.arange(self.capacity), random_priorities(self.capacity))

    def size(self) -> int:
        return len(self.buffer)

    def sample(self, n: int) -> Ways:
        buffer, priorities = self.buffer, self.priorities[:n]

        def prioritized() -> Any:
            batch, indices = buffer.sample(n)
            buffer.update_weight(indices, priorities)
            return batch

        return {"sample": prioritized if self.prioritized else lambda: buffer.sample(n)[0]}

    def reader(self, n: int) -> Callable[[], Any]:
        """A vector buffer's parts all have one seed, so its own samples come from only a few steps."""
        rng = np.random.default_rng(0)
        return lambda: self.buffer[rng.integers(self.capacity, size=n)]

    def add(self, rows: Columns) -> Ways:
        return self._adding(actor_steps(rows))

    def extend(self, rows: Columns) -> Ways:
        return self._adding(vector_steps(rows))

    def _adding(self, steps: list[Columns]) -> Ways:
        add, ready = self.buffer.add, cycle([_own(step) for step in steps])
        return {"add, of a ready Batch": lambda: add(next(ready))}

    def columns(self, batch: Any) -> Columns:
        return {ours: batch[theirs] for ours, theirs in NAMES.items()}


def _own(rows: Columns) -> Any:
    return Batch({NAMES[name]: value for name, value in rows.items()})
