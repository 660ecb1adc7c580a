"""Learns chunks of 8 actions from the last two pictures of two cameras, from a table of single steps.

A robot follows a ball. One camera sees how far left it is, and the other how high. Its speed shows only in
two pictures in a row.
"""

import argparse
import os
from itertools import islice
from typing import Any

import numpy as np

import replayring

CAMERAS = {"front": (48, 48, 3), "wrist": (32, 32, 3)}
CHUNK, HISTORY, EPISODE = 8, 2, 30


def create(client: replayring.Client, capacity: int, device: str | None) -> replayring.Table:
    pictures = {camera: ("uint8", shape) for camera, shape in CAMERAS.items()}
    return client.create_table(
        "robot",
        capacity=capacity,
        fields={
            "obs": pictures,
            "next_obs": pictures,
            "action": ("float32", [2]),
            "reward": "float32",
            "terminated": "bool",
            "truncated": "bool",
        },
        episodes={},
        frames=[{"fields": [f"obs.{camera}", f"next_obs.{camera}"], "stack": 1} for camera in CAMERAS],
        device=device,
    )


def render(ball: Any) -> dict[str, Any]:
    """Each camera shows one coordinate of the ball, as a bright band."""
    pictures = {}
    for (camera, shape), coordinate in zip(CAMERAS.items(), ball, strict=True):
        band = 255 * np.exp(-(((np.linspace(0, 1, shape[0]) - coordinate) / 0.05) ** 2))
        pictures[camera] = np.broadcast_to(band.astype(np.uint8)[:, None, None], shape)
    return pictures


def demonstrate(table: replayring.Table, episodes: int) -> None:
    """Appends single steps. The right action is to move to where the ball will be next."""
    rng = np.random.default_rng(0)
    with table.writer() as writer:
        for _ in range(episodes):
            ball, velocity = rng.uniform(0.4, 0.6, 2), rng.uniform(-0.01, 0.01, 2)
            obs = render(ball)
            for step in range(EPISODE):
                ball = ball + velocity
                next_obs, ends = render(ball), {"terminated": False, "truncated": step == EPISODE - 1}
                writer.add({"obs": obs, "next_obs": next_obs, "action": ball, "reward": 1.0, **ends})
                obs = next_obs


def features(obs: replayring.Batch) -> Any:
    """Stands in for an encoder: where the band is in each picture, and a constant."""
    columns = []
    for camera in CAMERAS:
        brightness = obs[camera][..., 0, 0].astype(float)  # [n, HISTORY, height]
        columns.append(brightness @ np.linspace(0, 1, brightness.shape[-1]) / brightness.sum(axis=-1))
    return np.concatenate([*columns, np.ones((len(columns[0]), 1))], axis=1)


def train(table: replayring.Table, updates: int) -> None:
    """Fits a linear policy for each step of the chunk, by least squares over the actions that are there."""
    size = HISTORY * len(CAMERAS) + 1
    squares, products = np.zeros((CHUNK, size, size)), np.zeros((CHUNK, size, 2))
    steps = {"obs": range(1 - HISTORY, 1), "action": range(CHUNK)}
    with table.batches(64, steps=steps, pad="edge", fields=["obs", "action"], seed=0) as batches:
        for batch in islice(batches, updates):
            x, there = features(batch["obs"]), batch.masks["action"]
            squares += np.einsum("nk,ni,nj->kij", there, x, x)
            products += np.einsum("nk,ni,nka->kia", there, x, batch["action"])
        batch = next(batches)
    actions, there = batch["action"], batch.masks["action"]
    predicted = np.einsum("ni,kia->nka", features(batch["obs"]), np.linalg.solve(squares, products))
    print(f"a batch: obs.front {batch['obs.front'].shape}, action {actions.shape}")
    print(f"error of the learnt chunks {np.abs(predicted - actions)[there].mean():.4f}")
    print(f"error of repeating the first action {np.abs(actions[:, :1] - actions)[there].mean():.4f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--device", help='"disk" keeps the pictures in a file, and not in memory')
    options = parser.parse_args(argv)
    client = replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN"))
    table = create(client, options.episodes * EPISODE, options.device)
    demonstrate(table, options.episodes)
    print(f"{table.size()} rows held")
    train(table, options.updates)


if __name__ == "__main__":
    main()
