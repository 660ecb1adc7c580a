"""A DQN on CartPole that takes half of each batch from demonstrations, and half from its own play."""

import argparse
import os

import gymnasium
import numpy as np

import replayring
from examples.cartpole.dqn import Learner
from examples.cartpole.trainer import mean_return
from replayring import gym

BATCH = 128
EXPLORATION = 0.1
SLIPS = 0.2  # how often the demonstrator acts at random, so that its rows show how to recover


def demonstrate(table: replayring.Table, rows: int, rng: np.random.Generator) -> None:
    """Records a controller that pushes the cart under the pole. A real project would import a dataset."""
    with table.writer() as writer:
        env = gym.record(gymnasium.make("CartPole-v1"), writer)
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        for _ in range(rows):
            action = rng.integers(2) if rng.random() < SLIPS else int(obs @ [0.1, 0.5, 10, 2] > 0)
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                obs, _ = env.reset()


def learn(demos: replayring.Table, online: replayring.Table, steps: int, rng: np.random.Generator) -> None:
    learner = Learner(rng)
    half_and_half = replayring.mix({demos: BATCH // 2, online: {"n": BATCH // 2, "n_step": 3}})
    with online.writer() as writer, half_and_half.batches(gamma=0.99, beta=0.4) as batches:
        env = gym.record(gymnasium.make("CartPole-v1"), writer)
        obs, _ = env.reset(seed=int(rng.integers(2**31)))
        for step in range(-BATCH + 1, steps + 1):  # the first steps only fill the online table
            action = rng.integers(2) if rng.random() < EXPLORATION else learner.online.act(obs[None])[0]
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                obs, _ = env.reset()
            if step > 0:
                batch = next(batches)
                batch.update_priorities(learner.learn(batch))  # the demonstrations have none, and are skipped
            if step > 0 and (step % 1000 == 0 or step == steps):
                print(f"step {step:6}  return {mean_return(learner.online, 20, rng):6.1f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--rows", type=int, default=5000, help="of demonstrations")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    client = replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN"))
    rng = np.random.default_rng(options.seed)

    fields = gym.fields(gymnasium.make("CartPole-v1"))
    demos = client.create_table("cartpole-demos", capacity=100_000, fields=fields, episodes={})
    online = client.create_table(
        "cartpole-online", capacity=100_000, fields=fields, episodes={}, sampler="prioritized", min_size=BATCH
    )
    demonstrate(demos, options.rows - demos.size(), rng)
    learn(demos, online, options.steps, rng)


if __name__ == "__main__":
    main()
