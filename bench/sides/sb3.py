"""Stable-Baselines3, which has only uniform buffers."""

from itertools import cycle
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from ..data import ENVIRONMENTS, Columns, actor_steps, vector_steps
from .base import Side, Ways

NAMES = {"obs": "observations", "next_obs": "next_observations", "action": "actions"}
NAMES |= {"reward": "rewards", "terminated": "dones"}


class Buffer(Side):
    package = "stable-baselines3"

    def fill(self) -> None:
        torch.set_num_threads(1)  # NumPy does its work
        obs, action = self.rows.example["obs"], self.rows.example["action"]
        observations = spaces.Box(0, 255, obs.shape, obs.dtype.type)
        actions = spaces.Box(0, 1, action.shape) if action.shape else spaces.Discrete(18)
        b = self.buffer = ReplayBuffer(
            self.capacity, observations, actions, "cpu", n_envs=ENVIRONMENTS if self.kind == "vector" else 1
        )
        for name, store in self.columns(b).items():  # the buffer's arrays have the names of a batch's
            store[:] = self.rows.columns[name][0 : self.capacity].reshape(store.shape)
        b.timeouts[:], b.full = 0, True

    def size(self) -> int:
        return int(self.buffer.size() * self.buffer.n_envs)

    def sample(self, n: int) -> Ways:
        return {"sample": lambda: self.buffer.sample(n)}

    def add(self, rows: Columns) -> Ways:
        return self._adding(
            [{name: np.asarray(step[name])[None] for name in NAMES} for step in actor_steps(rows)]
        )

    def extend(self, rows: Columns) -> Ways:
        self.buffer.handle_timeout_termination = False  # or it reads a dict for each environment
        return self._adding(vector_steps(rows))

    def _adding(self, steps: list[Columns]) -> Ways:
        infos: list[Columns] = [{}] * self.buffer.n_envs
        add, ready = self.buffer.add, cycle([(*(step[name] for name in NAMES), infos) for step in steps])
        return {"add": lambda: add(*next(ready))}

    def columns(self, batch: Any) -> Columns:
        return {ours: getattr(batch, theirs) for ours, theirs in NAMES.items()}
