"""HerReplayBuffer relabels as Stable-Baselines3's own does."""

import pickle
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from test_sb3 import CHOICE, SMALL, distinct, seeded

import replayring
from replayring import gym
from replayring.sb3 import HerReplayBuffer

PLACE = spaces.Box(0, 1e6, (1,))


class Walk(gymnasium.Env):
    """Episode e reaches 10e + 1, 10e + 2 and 10e + 3 after its start. The goal is never reached."""

    observation_space = spaces.Dict({"achieved_goal": PLACE, "desired_goal": PLACE})
    action_space = CHOICE

    def __init__(self, first=0):
        self.at = first - 10

    def look(self):
        return {"achieved_goal": np.float32([self.at]), "desired_goal": np.float32([1e6])}

    def reset(self, *, seed=None, options=None):
        self.at += 10 - self.at % 10
        return self.look(), {}

    def step(self, action):
        self.at += 1
        return self.look(), -1.0, self.at % 20 == 3, self.at % 20 == 13, {"at": self.at}

    def compute_reward(self, achieved, goal, infos):
        return (goal - achieved)[:, 0] + [info.get("at", 0) / 4096 for info in infos]


def walks(count, first=0):
    return DummyVecEnv([lambda i=i: Walk(first + 1000 * i) for i in range(count)])


def model_of(env, buffer_class=HerReplayBuffer, buffer_size=1000, **options):
    keywords = {**SMALL, "buffer_size": buffer_size, "train_freq": 1, "policy_kwargs": {"net_arch": []}}
    return stable_baselines3.DQN(
        "MultiInputPolicy", env, replay_buffer_class=buffer_class, replay_buffer_kwargs=options, **keywords
    )


def goals(buffer):
    """Returns each pair of a place that a step reached and a goal that it was given in hindsight."""
    sample = seeded(buffer, 3000)
    pairs = distinct(sample.next_observations["achieved_goal"], sample.observations["desired_goal"])
    return {pair for pair in pairs if pair[1] != 1e6}


def expected(strategy, *episodes):
    allows = {"future": lambda at, goal, end: goal >= at, "final": lambda at, goal, end: goal == end}
    return {
        (at, goal)
        for episode in episodes
        for at in episode
        for goal in episode
        if strategy == "episode" or allows[strategy](at, goal, episode[-1])
    }


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_a_seed_gives_the_librarys_own_samples(client, server, strategy, tmp_path):
    options = {"goal_selection_strategy": strategy, "n_sampled_goal": 2, "copy_info_dict": True}
    model = model_of(VecNormalize(walks(2)), buffer_size=20, url=server.url, **options)
    own = model_of(VecNormalize(walks(2)), stable_baselines3.HerReplayBuffer, 20, **options)
    for each in model, own:
        each.set_random_seed(0)
        each.learn(28).save_replay_buffer(tmp_path / "rows")
        each.first = seeded(each.replay_buffer, 99, each.env)
        with pytest.warns(UserWarning, match="will be truncated"):
            each.load_replay_buffer(tmp_path / "rows")
        each.learn(4)
    with closing(model.replay_buffer) as buffer:
        torch.testing.assert_close(model.first, own.first)
        torch.testing.assert_close(seeded(buffer, 99), seeded(own.replay_buffer, 99))
        assert buffer.table.size() == 20


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("table", [None, "run"])
def test_goals_stay_within_episodes_after_the_number_of_environments_changes(client, server, strategy, table):
    options = {"url": server.url, "table": table, "goal_selection_strategy": strategy}
    with closing(model_of(walks(2), **options).learn(8).replay_buffer) as first:
        saved = pickle.dumps(first)
    model = model_of(walks(3, 5000), **options)
    if table is None:
        model.replay_buffer = pickle.loads(saved)
        model.replay_buffer.set_env(model.env)
    with closing(model.learn(12).replay_buffer) as buffer:
        # The two oldest rows fill no step of three.
        later = [(start + 1, start + 2, start + 3) for start in (5000, 6000, 7000)]
        assert goals(buffer) == expected(strategy, (2, 3), (1002, 1003), *later)


def test_infos_follow_their_rows_to_another_number_of_environments(client, server):
    with closing(
        model_of(walks(2), buffer_size=12, url=server.url, copy_info_dict=True).learn(18).replay_buffer
    ) as first:
        model = model_of(walks(3, 5000))
        model.replay_buffer = pickle.loads(pickle.dumps(first))
    with closing(model.learn(3).replay_buffer) as buffer:
        reached = buffer.next_observations["achieved_goal"][:, :, 0]
        assert [[info["at"] for info in step] for step in buffer.infos] == reached.tolist()


def test_a_recorded_table_gives_goals_until_its_rows_are_overwritten(client, server):
    table = client.create_table("demos", capacity=6, fields=gym.fields(Walk()), episodes={})
    with table.writer() as writer:
        env = gym.record(Walk(500), writer)
        for _ in range(2):
            env.reset()
            for _ in range(3):
                env.step(0)
    model = model_of(walks(1), buffer_size=6, url=server.url, table="demos")
    with closing(model.replay_buffer) as buffer:
        assert goals(buffer) == expected("future", (501, 502, 503), (511, 512, 513))
        model.learn(4)
        assert goals(buffer) == expected("future", (512, 513), (1, 2, 3))
        with pytest.warns(UserWarning, match="will be truncated"):
            buffer.truncate_last_trajectory()
        assert goals(buffer) == expected("future", (512, 513), (1, 2, 3), (11,))
        buffer.reset()
        with pytest.raises(RuntimeError, match="end of the first episode"):
            buffer.sample(1)


def test_a_table_without_episodes_is_refused(client, server):
    client.create_table("plain", capacity=1000, fields=gym.fields(Walk()))
    with pytest.raises(replayring.InvalidError, match="no episodes"):
        model_of(walks(1), url=server.url, table="plain").learn(1)
