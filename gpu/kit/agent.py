"""A DQN agent whose environments, table and network are all on the GPU."""

import copy
from typing import Any

import numpy as np
from frameworks import load_torch
from server import serve
from setting import Setting
from sharing import gpu_batches

import replayring

ENVS, STEPS, BATCH = 128, 300, 256
SIDE, EPISODE_STEPS = 8, 16
UNTRAINED_AT_MOST, TRAINED_AT_LEAST = 0.4, 0.85  # shares of the episodes that reach the goal


class Grids:
    """In each grid, a walker must reach a goal. Only that is rewarded, so values must be bootstrapped."""

    def __init__(self, torch: Any, device: str, count: int) -> None:
        self._torch, self._device, self._count = torch, device, count
        self._moves = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]], device=device)
        self._walker, self._goal = self._places(), self._places()
        self._age = torch.zeros(count, dtype=torch.int64, device=device)

    def _places(self) -> Any:
        return self._torch.randint(SIDE, (self._count, 2), device=self._device)

    def observe(self) -> Any:
        return (self._goal - self._walker) / (SIDE / 4)

    def step(self, action: Any) -> dict[str, Any]:
        """Returns the transitions, and starts a new episode wherever one has ended."""
        obs = self.observe()
        self._walker, self._age = (self._walker + self._moves[action]).clamp(0, SIDE - 1), self._age + 1
        reached, expired = (self._walker == self._goal).all(1), self._age == EPISODE_STEPS
        rows = {"obs": obs, "action": action, "reward": reached.float(), "next_obs": self.observe()}
        ended = reached | expired
        self._walker = self._torch.where(ended[:, None], self._places(), self._walker)
        self._goal = self._torch.where(ended[:, None], self._places(), self._goal)
        self._age = self._age * ~ended
        return rows | {"terminated": reached, "truncated": expired}


class Agent:
    def __init__(self, torch: Any, device: str) -> None:
        self._torch, self._device, nn = torch, device, torch.nn
        self._net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))
        self._target = copy.deepcopy(self._net.to(device)).requires_grad_(False)
        self._optimizer = torch.optim.Adam(self._net.parameters(), lr=3e-3)

    def act(self, obs: Any, epsilon: float) -> Any:
        greedy = self._net(obs).argmax(1)
        explores = self._torch.rand(len(obs), device=self._device) < epsilon
        return self._torch.where(explores, self._torch.randint_like(greedy, 4), greedy)

    def learn(self, batch: replayring.DrawnBatch) -> None:
        want = batch["reward"] + batch.discounts * self._target(batch["next_obs"]).amax(1)
        error = self._net(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - want
        batch.update_priorities(error.detach().abs())
        self._optimizer.zero_grad()
        (batch.weights * error.square()).mean().backward()
        self._optimizer.step()
        for slow, fast in zip(self._target.parameters(), self._net.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.05)

    def success(self) -> float:
        """Returns the share of 1,000 episodes in which the greedy policy reaches the goal."""
        grids = Grids(self._torch, self._device, 1000)
        reached = [grids.step(self.act(grids.observe(), 0))["terminated"] for _ in range(EPISODE_STEPS)]
        return float(self._torch.stack(reached).any(0).float().mean())


def an_agent_learns(setting: Setting, seed: int = 0) -> None:
    """Trains from prioritized 3-step batches. The ring wraps several times."""
    torch, device = load_torch(setting), setting.array_device
    torch.manual_seed(seed)
    agent, grids = Agent(torch, device), Grids(torch, device, ENVS)
    fields = {"obs": ("float32", 2), "next_obs": ("float32", 2), "action": "int64", "reward": "float32"}
    fields |= {"terminated": "bool", "truncated": "bool"}
    before = agent.success()
    with serve(setting) as server:
        table = server.client.create_table(
            "replay", capacity=64 * ENVS, fields=fields, sampler="prioritized", episodes={}
        )

        def collect(epsilon: float) -> None:
            table.append(grids.step(agent.act(grids.observe(), epsilon)), stream=np.arange(ENVS))

        for _ in range(EPISODE_STEPS):
            collect(1)
        with gpu_batches(table, BATCH, seed=seed, n_step=3, gamma=0.9, beta=0.4) as batches:
            for step in range(STEPS):
                collect(max(0.1, 1 - 2 * step / STEPS))
                agent.learn(next(batches))
    after = agent.success()
    print(f"It reached the goal in {before:.0%} of episodes at first, and {after:.0%} after {STEPS} steps.")
    if before > UNTRAINED_AT_MOST or after < TRAINED_AT_LEAST:
        raise AssertionError(f"want at most {UNTRAINED_AT_MOST:.0%}, and then {TRAINED_AT_LEAST:.0%} or more")
