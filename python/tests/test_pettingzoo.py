"""The recorder gives each agent of a parallel environment a stream of exactly its own transitions."""

import re
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import generated_agents_parallel_v0
from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec
from test_gym import Rows
from test_interrupts import ctrl_c, every_moment, signal_at

from replayring import Field, gym

ROW = "obs", "action", "reward", "next_obs", "terminated", "truncated"


class Crowd(ParallelEnv):
    """Agents join and end at random. Each sees [its number, episode, step] in one array that changes."""

    metadata, render_mode = {"is_parallelizable": True}, None
    state_space, seen, moves = spaces.Discrete(999), spaces.Box(0, 999, (3,), np.int64), spaces.Discrete(3)

    def __init__(self, count=4, ends=0.08, starters=2):
        self.possible_agents = [f"a{number}" for number in range(count)]
        self.views = {agent: np.array([number, 0, 0]) for number, agent in enumerate(self.possible_agents)}
        self.rng, self.log, self.ends, self.starters = np.random.default_rng(0), [], ends, starters

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def state(self):
        return self.time

    def show(self):
        infos = {a: {"action_mask": np.int8(np.arange(3) != self.views[a][2] % 3)} for a in self.agents}
        return {agent: self.views[agent] for agent in self.agents}, infos

    def reset(self, seed=None, options=None):
        self.agents, self.waiting = list(self.views)[: self.starters], list(self.views)[self.starters :]
        for view in self.views.values():
            view[1:], self.time = (view[1] + 1, 0), 0
        return self.show()

    def step(self, actions):
        self.time += 1
        results = defaultdict(lambda: (0.0, False, False))
        for agent in self.agents:
            before = self.views[agent].tolist()
            self.views[agent][2] += 1
            reward, *ends = results[agent] = float(len(self.log)), *(self.rng.random(2) < self.ends).tolist()
            self.log.append((before, int(actions[agent]), reward, self.views[agent].tolist(), *ends))
        if self.waiting and self.rng.random() < 0.3:
            self.agents = [*self.agents, self.waiting.pop()]
        obs, infos = self.show()
        rewards, terminations, truncations = ({a: results[a][i] for a in self.agents} for i in range(3))
        self.agents = [agent for agent in self.agents if not any(results[agent][1:])]
        return obs, rewards, terminations, truncations, infos


class Edited(BaseParallelWrapper):
    """Lets a function change each step's results in place."""

    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def step(self, actions):
        self.edit(*(result := self.env.step(actions)))
        return result


def act(env):
    return env.step({agent: env.action_space(agent).sample() for agent in env.agents})


def play(env, steps=300):
    rng = np.random.default_rng(1)
    env.reset()
    for _ in range(steps):
        act(env)
        if not env.agents or rng.random() < 0.05:
            env.reset()


def streams_of(rows):
    """Returns each stream's rows, having checked that they follow each other and are one agent's."""
    streams = defaultdict(list)
    for stream, *row in rows.tuples("_stream", *ROW):
        assert row[3] == [*row[0][:2], row[0][2] + 1]
        streams[stream].append(row)
    for stream in streams.values():
        for earlier, later in pairwise(stream):
            assert later[0] == earlier[3] or (any(earlier[4:]) and later[0][::2] == [earlier[0][0], 0])
    return list(streams.values())


@pytest.mark.parametrize("lists_agents", [True, False])
def test_rows_are_the_true_transitions_as_agents_join_end_and_are_reset(lists_agents):
    crowd, rows = Crowd(), Rows()
    if not lists_agents:
        del crowd.possible_agents
    play(env := gym.record(crowd, rows))
    assert rows.tuples(*ROW) == crowd.log
    assert all(stream[0][0][2] == 0 for stream in streams_of(rows)), "an episode was split"
    assert {row["obs"][0] for row in rows} == {0, 1, 2, 3}
    assert [row.get("agent") for row in rows] == [row["obs"][0] if lists_agents else None for row in rows]
    assert rows[0].keys() - {"_stream"} == gym.fields(env, agent="a0").keys()


def test_an_environment_converted_from_turns_is_recorded():
    crowd, rows = Crowd(starters=4), Rows()
    play(gym.record(aec_to_parallel(parallel_to_aec(crowd)), rows), 50)
    assert rows.tuples(*ROW) == crowd.log


def test_returns_masks_and_states_follow_each_agent(client):
    crowd, options = Crowd(2, ends=0), {"action_mask": True, "state": True}
    table = client.create_table("crowd", capacity=16, fields=gym.fields(crowd, **options), episodes={})
    with table.writer() as writer:
        env = gym.record(crowd, writer, **options)
        for _ in range(2):
            env.reset()
            act(env)
            act(env)
    batch = table.get(table.scan().ids, n_step=3, gamma=0.5)
    assert batch["agent"].tolist() == [0, 1] * 4
    assert batch["reward"].tolist() == [1, 2.5, 2, 3, 7, 8.5, 6, 7]
    assert (batch["state"].tolist(), batch["next_state"].tolist()) == ([0, 0, 1, 1] * 2, [2] * 8)
    assert batch["action_mask"].tolist() == ([[0, 1, 1]] * 2 + [[1, 0, 1]] * 2) * 2
    assert batch["next_action_mask"].tolist() == [[1, 1, 0]] * 8


def test_agents_may_see_text(client):
    class Named(Crowd):
        seen = spaces.Text(9)

        def show(self):
            return {agent: f"{agent}t{self.time}" for agent in self.agents}, {}

    table = client.create_table("named", capacity=4, fields=gym.fields(crowd := Named()))
    with table.writer() as writer:
        play(gym.record(crowd, writer), 1)
    assert (table.scan()["obs"], table.scan()["next_obs"]) == (["a0t0", "a1t0"], ["a0t1", "a1t1"])


def test_masks_have_the_form_that_sampling_takes():
    crowd = Crowd()
    crowd.moves = spaces.Dict(go=spaces.MultiDiscrete([2, 5]), say=spaces.MultiBinary(4))
    fields = gym.fields(crowd, action_mask=True)
    masks = {name: field.shape for name, field in fields.items() if name.startswith("action_mask")}
    assert masks == {"action_mask.go.0": (2,), "action_mask.go.1": (5,), "action_mask.say": (4,)}


def test_each_agent_may_have_its_own_writer_or_none():
    crowd, first, others = Crowd(), Rows(), Rows()
    crowd.observation_space = lambda agent: spaces.Box(0, 999, (3,)) if agent == "a0" else crowd.seen
    for call in partial(gym.fields, crowd), partial(gym.record, crowd, first):
        with pytest.raises(ValueError, match=r"'obs' is .*float32.* for agent 'a0', but .*int64.* for 'a1'"):
            call()
    assert gym.fields(crowd, agent="a0")["obs"] == Field("float32", (3,))
    play(gym.record(crowd, {"a0": first, "a1": None, "a2": others, "a3": others}), 60)
    assert first.tuples(*ROW) == [row for row in crowd.log if row[0][0] == 0]
    assert others.tuples(*ROW) == [row for row in crowd.log if row[0][0] > 1]


def test_vector_rewards_follow_each_agents_reward_space():
    class LinearizeReward(BaseParallelWrapper):
        weights = {"a0": [1, 1]}  # noqa: RUF012

    crowd, rows = Crowd(2), Rows()
    crowd.reward_space = lambda agent: spaces.Box(-9, 9, (2,))
    env = Edited(crowd, lambda obs, rewards, *_: rewards.update({a: [r, -1] for a, r in rewards.items()}))
    play(gym.record(env, rows), 1)
    assert (gym.fields(env)["reward"].shape, rows.tuples("reward")) == ((2,), [([0, -1],), ([1, -1],)])
    assert [gym.fields(LinearizeReward(env), agent=a)["reward"].shape for a in crowd.views] == [(), (2,)]


@pytest.mark.filterwarnings("ignore:.*possible_agents")
def test_pettingzoos_own_api_test_passes():
    parallel_api_test(gym.record(Crowd(), rows := Rows(), action_mask=True), 50)
    assert all(row["action_mask"][row["action"]] for row in rows)
    assert len(streams_of(rows)) >= 2

    generated, by_shape = generated_agents_parallel_v0.parallel_env(), defaultdict(Rows)
    env = gym.record(generated, lambda agent: by_shape[generated.observation_space(agent).shape])
    parallel_api_test(env, 30)
    assert len(by_shape) > 1
    assert all(row["obs"].shape == shape for shape, rows in by_shape.items() for row in rows)


def test_an_agent_that_leaves_with_no_flag_takes_a_new_stream_when_it_is_back():
    crowd, rows = Crowd(2, ends=0), Rows()

    def skip_a_turn(obs, *_):
        crowd.agents = ["a0"] if crowd.time == 1 else ["a0", "a1"]
        obs.update(crowd.views)

    play(gym.record(Edited(crowd, skip_a_turn), rows), 3)
    assert sorted(map(len, streams_of(rows))) == [1, 1, 3]


def test_an_ended_agent_gives_no_more_rows_though_it_stays_listed():
    crowd, rows = Crowd(1, ends=1), Rows()
    play(gym.record(Edited(crowd, lambda *_: setattr(crowd, "agents", ["a0"])), rows), 3)
    assert (len(crowd.log), rows.tuples(*ROW)) == (3, crowd.log[:1])


def test_only_a_terminated_agent_may_go_without_a_last_observation():
    def hide(is_terminated, obs, rewards, terminations, truncations, infos):
        obs.clear(), infos.clear()
        terminations["a0"] = is_terminated

    rows = Rows()
    play(gym.record(Edited(Crowd(1, ends=1), partial(hide, True)), rows, action_mask=True), 1)
    assert rows.tuples("next_obs", "next_action_mask", "terminated") == [([0, 1, 0], [0, 1, 1], True)]
    with pytest.raises(ValueError, match="'a0' acted, but the step gave it no observation"):
        play(gym.record(Edited(Crowd(1, ends=1), partial(hide, False)), rows), 1)


@pytest.mark.parametrize("call", [act, lambda env: env.reset()], ids=["step", "reset"])
@pytest.mark.parametrize("lists_agents", [True, False])
def test_ctrl_c_anywhere_invents_no_row_and_joins_none_wrongly(call, lists_agents):
    def trial(moment):
        crowd, rows = Crowd(2, ends=0), Rows()
        if not lists_agents:
            del crowd.possible_agents
        play(env := gym.record(crowd, rows), 1)
        with signal_at(3 * moment, ctrl_c) as fired:
            call(env)
        for _ in range(2):
            act(env)
        assert sum(map(len, streams_of(rows))) >= 4
        return fired

    every_moment(trial)


def test_mistakes_are_named_before_the_environment_moves():
    crowd, rows = Crowd(2), Rows()
    with pytest.raises(TypeError, match="parallel_env"):
        gym.record(parallel_to_aec(crowd), rows)
    with pytest.raises(TypeError, match=r"table\.writer\(\), but got str"):
        gym.record(crowd, "replay")
    with pytest.raises(ValueError, match="'a1' has no writer"):
        gym.record(crowd, {"a0": rows})
    for call in partial(gym.record, crowd, {"a9": rows}), partial(gym.fields, crowd, agent="a9"):
        with pytest.raises(ValueError, match="'a9' is not among the possible_agents"):
            call()
    with pytest.raises(ValueError, match="lists no possible_agents"):
        gym.fields(generated_agents_parallel_v0.parallel_env())
    with pytest.raises(ValueError, match="the info of agent 'a0' has none"):
        play(gym.record(Edited(Crowd(ends=0), lambda *result: result[4].clear()), rows, action_mask=True))
    (env := gym.record(crowd, rows)).reset()
    with pytest.raises(ValueError, match="'a1' is live, but has no action"):
        env.step({"a0": 0})
    assert (crowd.log, rows) == ([], [])


def test_the_guides_examples_run(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/recording.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://127.0.0.1:7420", server.url), {"env": (crowd := Crowd(2))})
    sizes = [client.table(name).size() for name in ("agents", "a0", "a1")]
    assert sizes == [len(crowd.log) - 2, 1, 1]
    assert client.table("replay").size() > 700
