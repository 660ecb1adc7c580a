"""PPO on CartPole. A consumer deals out each rollout in shuffled minibatches, for several epochs."""

import argparse
import os
from collections import deque
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import nn
from torch.distributions import Categorical

import replayring

ENVS, STEPS, EPOCHS, MINIBATCH = 16, 64, 4, 256
ROLLOUT = ENVS * STEPS
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def create(client: replayring.Client) -> replayring.Table:
    numbers = dict.fromkeys(["logp", "advantage", "target"], "float32")
    return client.create_table(
        "ppo",
        capacity=ROLLOUT,
        fields={"obs": ("float32", [4]), "action": "int64", **numbers},
        consumers={"learn": {"order": "random", "passes": EPOCHS}},
    )


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, outputs)) for outputs in (2, 1)
        )

    def policy(self, obs: Any) -> Any:
        return Categorical(logits=self.actor(torch.as_tensor(obs)), validate_args=False)

    def value(self, obs: Any) -> Any:
        return 20 * self.critic(torch.as_tensor(obs))[..., 0]  # returns reach 1 / (1 - GAMMA)

    def loss(self, batch: Mapping[str, Any]) -> Any:
        ratio = (self.policy(batch["obs"]).log_prob(batch["action"]) - batch["logp"]).exp()
        advantage = (batch["advantage"] - batch["advantage"].mean()) / (batch["advantage"].std() + 1e-8)
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        return 0.01 * (self.value(batch["obs"]) - batch["target"]).square().mean() - gain.mean()


class Actor:
    """Plays ENVS games at once, and keeps the returns of the last episodes."""

    def __init__(self, seed: int) -> None:
        same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.envs = gymnasium.make_vec("CartPole-v1", ENVS, "sync", vector_kwargs=same_step)
        self.obs, _ = self.envs.reset(seed=seed)
        self.running, self.returns = np.zeros(ENVS), deque[float](maxlen=ENVS)

    @torch.no_grad()
    def rollout(self, agent: Agent) -> dict[str, Any]:
        """Returns ROLLOUT rows, with generalised advantage estimates."""
        steps = [self.step(agent) for _ in range(STEPS)]
        rows = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
        advantage, goes_on = rows.pop("error"), rows.pop("goes_on")
        for t in reversed(range(STEPS - 1)):
            advantage[t] += GAMMA * LAMBDA * goes_on[t] * advantage[t + 1]
        rows |= {"advantage": advantage, "target": advantage + rows.pop("value")}
        return {name: column.reshape(ROLLOUT, *column.shape[2:]) for name, column in rows.items()}

    def step(self, agent: Agent) -> dict[str, Any]:
        obs, policy = self.obs, agent.policy(self.obs)
        action, value = policy.sample(), agent.value(obs).numpy()
        self.obs, reward, terminated, truncated, info = self.envs.step(action.numpy())
        ended, next_obs = terminated | truncated, self.obs.copy()
        for env in np.flatnonzero(ended):
            next_obs[env] = info["final_obs"][env]
        self.running += reward
        self.returns.extend(self.running[ended])
        self.running[ended] = 0
        error = reward + GAMMA * ~terminated * agent.value(next_obs).numpy() - value
        logp = policy.log_prob(action)
        return {"obs": obs, "action": action, "logp": logp, "value": value, "error": error, "goes_on": ~ended}


def train(table: replayring.Table, rollouts: int, seed: int) -> None:
    torch.manual_seed(seed)
    agent, actor = Agent(), Actor(seed)
    adam = torch.optim.Adam(agent.parameters(), lr=3e-3)
    rng = np.random.default_rng(seed)
    for number in range(1, rollouts + 1):
        table.append(actor.rollout(agent))
        for _ in range(EPOCHS * ROLLOUT // MINIBATCH):
            batch = table.consume("learn", MINIBATCH, seed=int(rng.integers(2**31)))
            adam.zero_grad()
            agent.loss({name: torch.from_numpy(array) for name, array in batch.fields.items()}).backward()
            adam.step()
        if number % 5 == 0 or number in (1, rollouts):
            print(f"step {number * ROLLOUT:6}  return {np.mean(actor.returns):5.1f}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--rollouts", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # the networks are too small to gain from more
    table = create(replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN")))
    table.clear()  # an interrupted run leaves rows of another policy
    train(table, options.rollouts, options.seed)


if __name__ == "__main__":
    main()
