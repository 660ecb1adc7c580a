"""Stable-Baselines3, which has only uniform buffers."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from ..data import Columns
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
        b = self.buffer = ReplayBuffer(self.capacity, observations, actions, device="cpu")
        for name, store in self.columns(b).items():  # the buffer's arrays have the names of a batch's
            store[:] = self.rows.columns[name][: self.capacity].reshape(store.shape)
        b.timeouts[:], b.full = 0, True

    def size(self) -> int:
        return int(self.buffer.size())

    def sample(self, n: int) -> Ways:
        return {"sample": lambda: self.buffer.sample(n)}

    def add(self, row: Columns) -> Ways:
        obs, next_obs, action, reward, done = (np.asarray(row[name])[None] for name in NAMES)
        add = self.buffer.add
        infos: list[Columns] = [{}]
        return {"add": lambda: add(obs, next_obs, action, reward, done, infos)}

    def columns(self, batch: Any) -> Columns:
        return {ours: getattr(batch, theirs) for ours, theirs in NAMES.items()}
