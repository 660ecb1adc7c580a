"""Hindsight batches take their goals from later in the same episode, and are rewarded for those goals."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from replayring import InvalidError, gym, hindsight
from replayring._data.arrays import flatten

pytestmark = pytest.mark.device

ENVS, STEPS, LENGTH = 2, 10, 5
GOAL = [-1, -1]


def nearness(achieved, goal):
    return -np.abs(achieved - goal).sum(axis=1)


def reached(achieved, goal):
    return (achieved == goal).all(axis=1)


def walks(client, reward="reward", **definition):
    """Two interleaved streams of two episodes each. A position is [episode, step]."""
    step, stream = np.divmod(np.arange(ENVS * STEPS), ENVS)
    position = np.stack([step // LENGTH * ENVS + stream, step % LENGTH], axis=1)
    goal = np.tile(GOAL, (len(step), 1))
    rows = {
        "obs.desired_goal": goal,
        "next_obs.desired_goal": goal,
        "next_obs.achieved_goal": position,
        reward: np.full(len(step), -99, np.float32),
        "terminated": np.zeros(len(step), bool),
        "truncated": position[:, 1] == LENGTH - 1,
    }
    like = {name: column[0] for name, column in rows.items()}
    table = client.create_table("walks", capacity=64, like=like, episodes={"reward": reward}, **definition)
    table.append(rows, stream=stream)
    return table


def test_relabelled_rows_aim_at_their_own_future_and_the_others_are_untouched(client):
    table, draws = walks(client), 4000
    batch = hindsight.sample(table, draws, nearness, terminated=reached, probability=0.75, seed=-3)
    chosen, achieved, goal = batch["_relabelled"], batch["next_obs.achieved_goal"], batch["obs.desired_goal"]

    assert abs(chosen.sum() - 0.75 * draws) < 5 * np.sqrt(draws * 0.75 * 0.25)
    np.testing.assert_array_equal(batch["next_obs.desired_goal"], goal)
    np.testing.assert_array_equal(goal[chosen, 0], achieved[chosen, 0])
    pairs = set(zip(achieved[chosen, 1].tolist(), goal[chosen, 1].tolist(), strict=True))
    assert pairs == {(now, later) for now in range(LENGTH) for later in range(now, LENGTH)}
    assert (goal[~chosen] == GOAL).all()
    np.testing.assert_array_equal(batch["reward"], np.where(chosen, nearness(achieved, goal), -99))
    np.testing.assert_array_equal(batch["terminated"], reached(achieved, goal))
    assert batch["reward"].dtype == np.float32
    assert (table.scan()["obs.desired_goal"] == GOAL).all()


def test_a_seed_fixes_the_batch_and_the_tables_own_names_are_used(client):
    table = walks(client, reward="r", sampler={"kind": "prioritized"})
    first, second = (hindsight.sample(table, 64, nearness, seed=7, beta=1.0) for _ in range(2))
    np.testing.assert_equal(dict(first), dict(second))
    np.testing.assert_array_equal(first["r"] != -99, first["_relabelled"])
    assert not first["terminated"].any()
    assert table.update(first.ids, priority=np.abs(first["r"])).found.all()


def test_a_nested_goal_is_relabelled_whole(client):
    steps = np.arange(6)
    goal = {"at": np.full(6, -1), "grip": {"width": np.full(6, -1)}}
    rows = {
        "obs": {"desired_goal": goal},
        "next_obs": {"desired_goal": goal, "achieved_goal": {"at": steps, "grip": {"width": 10 * steps}}},
        "reward": np.zeros(6, np.float32),
        "terminated": steps == 5,
        "truncated": steps < 0,
    }
    fields = {name: column.dtype for name, column in flatten(rows).items()}
    table = client.create_table("nested", capacity=6, fields=fields, episodes={})
    table.append(rows, stream=0)
    batch = hindsight.sample(table, 50, lambda now, aim: aim["grip"]["width"] - now["at"], probability=1)
    at, aim = batch["next_obs.achieved_goal.at"], batch["obs.desired_goal.at"]
    assert (aim >= at).all()
    np.testing.assert_array_equal(batch["next_obs.desired_goal.grip.width"], 10 * aim)
    np.testing.assert_array_equal(batch["reward"], 10 * aim - at)
    with pytest.raises(ValueError, match=r"no counterpart of obs\.desired_goal\.at"):
        hindsight.sample(table, 4, nearness, achieved="next_obs.achieved_goal.grip")


class Arm(gymnasium.Env):
    """Moves one further each step. It is paid for two things, and its goal has an odd key."""

    goal = spaces.Dict({"tip height": spaces.Discrete(99), "grip": spaces.Dict(width=spaces.Discrete(99))})
    observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
    action_space, reward_space = spaces.Discrete(1), spaces.Box(-99, 0, (2,))

    def compute_reward(self, achieved, goal):
        width = achieved["grip"]["width"] - goal["grip"]["width"]
        return np.stack([achieved["tip height"] - goal["tip height"], width], axis=-1)

    def look(self):
        now, aim = ({"tip height": at, "grip": {"width": 2 * at}} for at in (self.at, 40))
        return {"achieved_goal": now, "desired_goal": aim}

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self.look(), {}

    def step(self, action):
        self.at += 1
        return (obs := self.look()), self.compute_reward(*obs.values()), False, False, {}


def test_an_environments_own_function_gives_vector_rewards_for_its_dict_goals(client):
    table = client.create_table("arm", capacity=4, fields=gym.fields(arm := Arm()), episodes={})
    with table.writer() as writer:
        (env := gym.record(arm, writer)).reset()
        for _ in range(4):
            env.step(0)
    batch = hindsight.sample(table, 200, arm.compute_reward, seed=0)
    at, aim = batch["next_obs.achieved_goal.tip--20--height"], batch["obs.desired_goal.tip--20--height"]
    assert set(aim[batch["_relabelled"]]) == {1, 2, 3, 4}
    assert set(aim[~batch["_relabelled"]]) == {40}
    np.testing.assert_array_equal(batch["reward"], (at - aim)[:, None] * [1, 2])


def test_mistakes_are_named(client):
    table = walks(client)
    with pytest.raises(ValueError, match="probability is 80"):
        hindsight.sample(table, 4, nearness, probability=80)
    with pytest.raises(InvalidError, match=r"'terminated' holds 0\.5"):
        hindsight.sample(table, 4, nearness, terminated=lambda _, goal: np.full(4, 0.5), probability=1)
    with pytest.raises(ValueError, match="no field 'goal'"):
        hindsight.sample(table, 4, nearness, desired="goal")
    with pytest.raises(ValueError, match=r"'reward' has shape \(\), expected \(4,\)"):
        hindsight.sample(table, 4, lambda achieved, goal: np.linalg.norm(achieved - goal), probability=1)
