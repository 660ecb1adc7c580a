"""cpprb."""

from itertools import cycle
from typing import Any

import cpprb
import numpy as np

from ..data import ALPHA, BETA, Columns, actor_steps, vector_steps
from .base import Side, Ways, random_priorities

STACKED = ("obs", "next_obs")


class Buffer(Side):
    package = "cpprb"

    def fill(self, shares_frames: bool = False) -> None:
        self.shares_frames = shares_frames
        example = self._own(self.rows.example)
        fields = {name: {"shape": v.shape or 1, "dtype": v.dtype} for name, v in example.items()}
        if self.prioritized:
            self.buffer = cpprb.PrioritizedReplayBuffer(self.capacity, fields, alpha=ALPHA)
        elif shares_frames:
            del fields["next_obs"]
            self.buffer = cpprb.ReplayBuffer(self.capacity, fields, next_of="obs", stack_compress="obs")
        else:
            self.buffer = cpprb.ReplayBuffer(self.capacity, fields)
        for chunk in self.rows.chunks(self.capacity):
            if self.prioritized:
                chunk["priorities"] = random_priorities(len(chunk["reward"]))
            self.buffer.add(**self._own(chunk))
            if shares_frames and chunk["terminated"][-1]:
                self.buffer.on_episode_end()

    def _own(self, rows: Columns) -> Columns:
        """To share frames, cpprb needs the stack on the last axis."""
        stacks = STACKED if self.shares_frames else ()
        return rows | {name: np.moveaxis(rows[name], -3, -1).copy() for name in stacks}

    def columns(self, batch: Any) -> Columns:
        stacks = STACKED if self.shares_frames else ()
        return super().columns(batch) | {name: np.moveaxis(batch[name], -1, -3) for name in stacks}

    def size(self) -> int:
        return int(self.buffer.get_stored_size())

    def sample(self, n: int) -> Ways:
        buffer, priorities = self.buffer, self.priorities[:n]

        def prioritized() -> Columns:
            batch: Columns = buffer.sample(n, beta=BETA)
            buffer.update_priorities(batch["indexes"], priorities)
            return batch

        return {"sample": prioritized if self.prioritized else lambda: buffer.sample(n)}

    def add(self, rows: Columns) -> Ways:
        buffer, steps = self.buffer, cycle([_as_batch(step) for step in actor_steps(self._own(rows))])

        def with_episodes() -> None:
            buffer.add(**(step := next(steps)))
            if step["terminated"].item():
                buffer.on_episode_end()

        if self.shares_frames:
            return {"add, with next_of and stack_compress": with_episodes}
        return {"add": lambda: buffer.add(**next(steps))}

    def extend(self, rows: Columns) -> Ways:
        buffer, steps = self.buffer, cycle(vector_steps(rows))
        return {"add, ignoring episodes": lambda: buffer.add(**next(steps))}


def _as_batch(step: Columns) -> Columns:
    """cpprb adds a row a tenth faster if its values already have the shapes of a batch of one."""
    return {name: np.atleast_1d(value)[None] for name, value in step.items()}
