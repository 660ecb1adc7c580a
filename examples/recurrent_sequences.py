"""Trains a GRU on prioritized windows of CartPole episodes whose velocities are hidden.

It predicts how the cart and the pole will move. One observation cannot tell that, so the error is high on a
window's first step and falls once the network has some history.
"""

import argparse
import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import TransformObservation
from torch import nn

import replayring
from replayring import gym

LENGTH = 16
BURN_IN = 4  # a window's first steps, in which the state has little history
MOVE_SCALE = 50  # steps in a second: makes a change of position a velocity


def positions_only() -> gymnasium.Env[Any, Any]:
    positions = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    return TransformObservation(gymnasium.make("CartPole-v1"), lambda obs: obs[::2], positions)


def collect(client: replayring.Client, steps: int) -> replayring.Table:
    env = positions_only()
    table = client.create_table(
        "windows",
        capacity=100_000,
        fields=gym.fields(env),
        episodes={},
        sequence={"length": LENGTH, "stride": LENGTH // 2, "ends": "pad"},
        sampler={"kind": "prioritized"},
    )
    with table.writer() as writer:
        env = gym.record(env, writer)
        env.reset(seed=0)
        env.action_space.seed(0)
        for _ in range(steps):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()
    return table


class Predictor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.GRU(3, 32, batch_first=True)
        self.head = nn.Linear(32, 2)

    def forward(self, batch: Mapping[str, Any]) -> Any:
        """Returns the squared error of each step, shaped [n, LENGTH], and 0 on a window's padding."""
        states, _ = self.memory(torch.cat([10 * batch["obs"], 2.0 * batch["action"][..., None] - 1], dim=2))
        moves = MOVE_SCALE * (batch["next_obs"] - batch["obs"])
        return (self.head(states) - moves).square().mean(dim=2) * batch["_mask"]


def train(table: replayring.Table, steps: int) -> None:
    torch.manual_seed(0)
    predictor = Predictor()
    adam = torch.optim.Adam(predictor.parameters(), lr=1e-2)
    update = None
    for step in range(1, steps + 1):
        drawn = table.sample(64, beta=1.0, update=update)
        batch = {name: torch.from_numpy(array) for name, array in drawn.items()}
        errors, mask = predictor(batch), batch["_mask"]
        window_errors = errors.sum(dim=1) / mask.sum(dim=1)
        adam.zero_grad()
        (batch["_weight"] * window_errors).mean().backward()
        adam.step()
        update = (drawn.ids, window_errors.detach())  # one priority for each window
        if step % 200 == 0 or step == steps:
            first, later = errors[:, 0].mean(), errors[:, BURN_IN:].sum() / mask[:, BURN_IN:].sum()
            print(f"step {step:5}  error with no history {first:.3f}, with history {later:.3f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # the network is too small to gain from more
    client = replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN"))
    train(collect(client, options.rows), options.steps)


if __name__ == "__main__":
    main()
