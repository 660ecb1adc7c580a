"""Trains a model of CartPole while it plays. Each batch starts with the windows that it has not seen yet.

Replayed windows fill the rest, so new experience is learnt at once and old experience is not forgotten.
"""

import argparse
import os
from typing import Any

import gymnasium
import numpy as np
import torch

import replayring
from examples.recurrent_sequences import LENGTH, Predictor, positions_only
from replayring import gym

BATCH, STEPS_PER_UPDATE = 16, 32
NAMES = "obs", "action", "next_obs", "_mask"


def create(client: replayring.Client, env: gymnasium.Env[Any, Any]) -> replayring.Table:
    return client.create_table(
        "world",
        capacity=100_000,
        fields=gym.fields(env),
        episodes={},
        sequence={"length": LENGTH, "ends": "pad"},
        consumers={"fresh": {"stride": LENGTH, "hold": False}},
    )


def draw(table: replayring.Table, n: int) -> tuple[dict[str, Any], int]:
    """Returns n windows, and how many of them, at the front, are fresh."""
    try:
        parts: list[replayring.Batch] = [table.consume("fresh", n, at_least=1, timeout=0)]
    except replayring.NotReadyError:
        parts = []
    fresh = sum(len(part.ids) for part in parts)
    if fresh < n:
        parts.append(table.sample(n - fresh))
    return {name: np.concatenate([part[name] for part in parts]) for name in NAMES}, fresh


def train(client: replayring.Client, updates: int) -> None:
    torch.manual_seed(0)
    env, model = positions_only(), Predictor()
    table, adam = create(client, env), torch.optim.Adam(model.parameters(), lr=1e-2)
    seen = 0
    with table.writer() as writer:
        env = gym.record(env, writer)
        env.reset(seed=0)
        env.action_space.seed(0)
        for update in range(1, updates + 1):
            for _ in range(STEPS_PER_UPDATE):
                if any(env.step(env.action_space.sample())[2:4]):
                    env.reset()
            writer.flush()
            windows, fresh = draw(table, BATCH)
            batch = {name: torch.from_numpy(array) for name, array in windows.items()}
            error = model(batch).sum() / batch["_mask"].sum()
            adam.zero_grad()
            error.backward()
            adam.step()
            seen += fresh
            if update % 100 == 0 or update in (1, updates):
                counts = f"{seen} fresh windows, {update * BATCH - seen} replayed"
                print(f"update {update:4}  error {error.item():.3f}  {counts}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--updates", type=int, default=500)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # the network is too small to gain from more
    train(replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN")), options.updates)


if __name__ == "__main__":
    main()
