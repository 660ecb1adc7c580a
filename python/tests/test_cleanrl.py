"""Makes the calls that CleanRL's off-policy scripts make, with no keyword of ours."""

import copy
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics

PAGE = (Path(__file__).parents[2] / "docs/guide/cleanrl.md").read_text(encoding="utf-8")
PARTS = "observations", "next_observations", "actions", "rewards", "dones"


@pytest.fixture
def make_buffer():
    """Gives the class that the guide's changed line imports."""
    exec(re.search(r"^\+(from .*)", PAGE, re.MULTILINE)[1], names := {})
    made = []

    def make(size, envs, device, **options):
        pair = envs.single_observation_space, envs.single_action_space
        made.append(names["ReplayBuffer"](size, *pair, device, handle_timeout_termination=False, **options))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


class Noise(gymnasium.Env):
    """Its episodes end in turn by termination and by a time limit."""

    def __init__(self, observation_space, action_space, length):
        self.observation_space, self.action_space, self.length = observation_space, action_space, length
        self.count = 0

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {"lives": 3}

    def step(self, action):
        self.count += 1
        ends = self.count % (2 * self.length) == self.length, self.count % (2 * self.length) == 0
        return self.observation_space.sample(), self.count / 3, *ends, {"lives": 3}


def vector(make, count=1):
    return SyncVectorEnv(
        [lambda: RecordEpisodeStatistics(make())] * count, autoreset_mode=AutoresetMode.SAME_STEP
    )


def flat(*parts):
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float32).tobytes()


def train(envs, rb, steps):
    """Returns the transitions and the last sample, having checked every sample against the transitions."""
    transitions = []
    obs, _ = envs.reset(seed=1)
    for step in range(steps):
        actions = np.array([envs.single_action_space.sample() for _ in range(envs.num_envs)])
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.copy()
        for index in np.flatnonzero(truncations):
            real_next_obs[index] = infos["final_obs"][index]
        rb.add(obs, real_next_obs, actions, rewards, terminations, infos)
        transitions += map(flat, obs, real_next_obs, actions, rewards, terminations)
        obs = next_obs
        if step % 10 == 9:
            data = rb.sample(16)
            assert set(map(flat, *(getattr(data, part).numpy() for part in PARTS))) <= set(transitions)
    return transitions, data


def stored(rb):
    rows = rb.table.scan(n=rb.table.size())
    return list(map(flat, *(rows[name] for name in ("obs", "next_obs", "action", "reward", "terminated"))))


def test_continuous_control_with_doubles_from_several_environments(make_buffer):
    def make():
        return Noise(spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-1, 1, (2,)), 7)

    envs = vector(make, 2)
    envs.single_observation_space = copy.copy(envs.single_observation_space)  # Noise samples its own
    envs.single_observation_space.dtype = np.float32
    rb = make_buffer(100, envs, torch.device("cpu"), n_envs=2)
    transitions, data = train(envs, rb, 30)
    assert stored(rb) == transitions
    assert [(getattr(data, part).dtype, *getattr(data, part).shape) for part in PARTS] == [
        (torch.float32, 16, width) for width in (3, 3, 2, 1, 1)
    ]


@pytest.mark.parametrize("options", [{"optimize_memory_usage": True}, {}], ids=["dqn_atari", "sac_atari"])
def test_atari_stacks_share_their_frames_and_fill_the_buffer(make_buffer, options):
    def make():
        return FrameStackObservation(Noise(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4), 25), 4)

    rb = make_buffer(200, envs := vector(make), "cpu", **options)
    transitions, data = train(envs, rb, 250)
    assert stored(rb) == transitions[-200:]
    assert (data.observations.dtype, data.observations.shape) == (torch.uint8, (16, 4, 84, 84))
    assert (data.actions.dtype, data.actions.shape) == (torch.int64, (16, 1))
    assert rb.table.info()["bytes"] < 200 * 2 * 84 * 84  # whole stacks would take eight frames a row
