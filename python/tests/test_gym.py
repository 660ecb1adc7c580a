"""The recorder writes exactly the transitions that environments made, and never joins two episodes."""

import multiprocessing
import os
import subprocess
import sys
import threading
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from test_interrupts import ctrl_c, every_moment, signal_at

from replayring import Field, InvalidError, gym

every_mode = pytest.mark.parametrize("mode", AutoresetMode)


class Rows(list):
    """A writer that keeps the arrays it is given, so that a later change to one shows."""

    def extend(self, columns, *, streams):
        for index, stream in enumerate(streams):
            self.append({"_stream": stream} | {name: column[index] for name, column in columns.items()})

    def tuples(self, *names):
        return [tuple(row[name].tolist() for name in names) for row in self]


class FiveSix(gymnasium.Env):
    """Counts from 5, is cut off at 6, and starts later episodes at 0."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(1)
    count = None

    def reset(self, *, seed=None, options=None):
        self.count = 5 if self.count is None else 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, self.count == 6, {}


class Diary(gymnasium.Env):
    """Logs its true transitions. It shows [name, episode, step] in one array that it keeps changing."""

    observation_space, action_space = spaces.Box(0, 10_000, (3,), np.int64), spaces.Box(0, 9, (1,), np.int64)

    def __init__(self, name=0):
        self.obs, self.log, self.rng = np.array([name, 0, 0]), [], np.random.default_rng(name)

    def reset(self, *, seed=None, options=None):
        self.obs[1:] = self.obs[1] + 1, 0
        return self.obs, {}

    def step(self, action):
        before, ends = self.obs.tolist(), (self.rng.random(2) < 0.15).tolist()
        self.obs[2] += 1
        self.log.append((before, action.tolist(), float(len(self.log)), self.obs.tolist(), *ends))
        action[:] = 0  # as an environment that clips in place does
        return self.obs if not any(ends) else self.obs.copy(), self.log[-1][2], *ends, {}


def check_against(rows, logs):
    written = rows.tuples("obs", "action", "reward", "next_obs", "terminated", "truncated")
    for name, log in enumerate(logs):
        assert len(log) > 50
        assert [row for row in written if row[0][0] == name] == log
    streams = {}
    for (stream,), row in zip(rows.tuples("_stream"), written, strict=True):
        streams.setdefault(stream, []).append(row)
    for stream in streams.values():
        assert stream[0][0][2] == 0, "an episode was split over two streams"
        for earlier, later in pairwise(stream):
            assert later[0] == earlier[3] or (any(earlier[4:]) and later[0][0] == earlier[0][0])


@every_mode
def test_the_final_observation_is_stored_and_the_reset_step_is_not(mode):
    rows = Rows()
    envs = gym.record(SyncVectorEnv([FiveSix], autoreset_mode=mode), rows)
    envs.reset()
    envs.step(np.array([0]))
    if mode is AutoresetMode.NEXT_STEP:
        envs.step(np.array([0]))
    if mode is AutoresetMode.DISABLED:
        envs.reset(options={"reset_mask": np.array([True])})
    obs, *_ = envs.step(np.array([0]))
    assert obs.tolist() == [1]
    assert rows.tuples("obs", "next_obs", "truncated") == [(5, 6, True), (0, 1, False)]
    assert rows[0]["_stream"] == rows[1]["_stream"]


@pytest.fixture
def threads_for_workers(monkeypatch):
    """Runs AsyncVectorEnv's own workers over real pipes, but in threads: forking the tests is slow."""

    def thread(target, name, args):
        own = [Connection(os.dup(arg.fileno())) if isinstance(arg, Connection) else arg for arg in args]
        return threading.Thread(target=target, name=name, args=own)

    monkeypatch.setattr(multiprocessing.get_context(), "Process", thread)


@every_mode
@pytest.mark.usefixtures("threads_for_workers")
@pytest.mark.parametrize(
    "vector",
    [partial(SyncVectorEnv, copy=False), AsyncVectorEnv, partial(AsyncVectorEnv, shared_memory=False)],
    ids=["sync", "async", "piped"],
)
def test_vector_rows_are_the_true_transitions_through_full_and_partial_resets(vector, mode):
    rows, rng = Rows(), np.random.default_rng(1)
    inner = vector([partial(Diary, name) for name in range(3)], autoreset_mode=mode)
    envs = gym.record(inner, rows)
    envs.reset()
    for _ in range(200):
        _, _, terminated, truncated, _ = envs.step(rng.integers(1, 10, (3, 1)))
        mask = (rng.random(3) < 0.1) | ((terminated | truncated) & (mode is AutoresetMode.DISABLED))
        if rng.random() < 0.05:
            envs.reset()
        elif mask.any():
            envs.reset(options={"reset_mask": mask})
    logs = inner.get_attr("log")
    envs.close()
    check_against(rows, logs)


@pytest.mark.parametrize("autoreset", [False, True])
def test_single_rows_are_the_true_transitions_through_resets(autoreset):
    rows, rng, diary = Rows(), np.random.default_rng(2), Diary()
    env = gym.record(gymnasium.wrappers.Autoreset(diary) if autoreset else diary, rows)
    env.reset()
    for _ in range(200):
        _, _, terminated, truncated, _ = env.step(rng.integers(1, 10, 1))
        if rng.random() < 0.1 or ((terminated or truncated) and not autoreset):
            env.reset()
    check_against(rows, [diary.log])


def test_an_environment_that_ignores_the_reset_mask_is_not_spliced():
    rows = Rows()
    envs = gym.record(gymnasium.make_vec("CartPole-v1", 2), rows)
    envs.reset(seed=0)
    before, *_ = envs.step(np.array([0, 0]))
    after, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(np.array([0, 0]))
    assert (rows[1]["_stream"] == rows[3]["_stream"]) == np.array_equal(before[1], after[1])
    assert rows[3]["obs"].tolist() == after[1].tolist()


def test_ale_environments_keep_their_own_autoreset_modes():
    make = partial(AtariVectorEnv, "pong", 1, num_threads=1, max_num_frames_per_episode=40, noop_max=0)
    same, later = make(autoreset_mode="SameStep"), make(autoreset_mode="NextStep")
    episodes = []
    for inner in same, later:
        rows = Rows()
        envs = gym.record(inner, rows)
        envs.reset(seed=0)
        while sum(row["truncated"] for row in rows) < 2:
            envs.step(np.array([2]))
        episodes.append(rows.tuples("obs", "next_obs", "truncated"))
    assert episodes[0] == episodes[1]


def test_a_row_that_could_not_be_written_breaks_the_stream():
    class Flaky(Rows):
        def extend(self, columns, *, streams):
            if columns["obs"][0] == 1:
                raise OSError("no room")
            super().extend(columns, streams=streams)

    rows = Flaky()
    env = gym.record(FiveSix(), rows)
    env.reset()
    env.reset()
    env.step(0)
    with pytest.raises(OSError, match="no room"):
        env.step(0)
    env.step(0)
    env.step(0)
    assert rows.tuples("obs", "next_obs") == [(0, 1), (3, 4)]
    assert rows[0]["_stream"] != rows[1]["_stream"]


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("before", range(4))
@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("resets", [False, True])
def test_ctrl_c_anywhere_invents_no_row_and_joins_none_wrongly(mode, before, call, resets):
    class Triples(Diary):
        def step(self, action):
            self.obs[2] += 1
            return self.obs.copy(), 0.0, False, self.obs[2] == 3, {}

    def trial(moment):
        rows = Rows()
        vector = mode and SyncVectorEnv([Triples], copy=False, autoreset_mode=mode)
        env = gym.record(vector or gymnasium.wrappers.Autoreset(Triples()), rows)
        step = partial(env.step, env.action_space.sample())
        env.reset()
        for _ in range(2 + before):
            step()
        with signal_at(moment, ctrl_c) as fired:
            step() if call == "step" else env.reset()
        if resets:
            env.reset()
        for _ in range(4):
            step()
        last = {}
        for stream, obs, next_obs in rows.tuples("_stream", "obs", "next_obs"):
            assert next_obs == [*obs[:2], obs[2] + 1], fired
            assert stream not in last or last[stream] == obs or (last[stream][2], obs[2]) == (3, 0), fired
            last[stream] = next_obs
        assert len(rows) >= 4
        return fired

    every_moment(trial)


def test_a_forked_recorder_takes_new_streams(monkeypatch):
    rows = Rows()
    env = gym.record(Diary(), rows)
    env.reset()
    env.step(np.ones(1))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    env.step(np.ones(1))
    assert rows[0]["_stream"] != rows[1]["_stream"]


def test_recorders_seeded_alike_have_different_streams():
    rows = Rows()
    for _ in range(2):
        env = gym.record(gymnasium.make("CartPole-v1"), rows)
        env.reset(seed=0)
        env.step(0)
    assert rows[0]["_stream"] != rows[1]["_stream"]


class Nested(gymnasium.Env):
    def __init__(self):
        arm = spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Dict(angle=spaces.Box(-1, 1, (), np.float64))])
        self.observation_space = spaces.Dict(image=spaces.Box(0, 255, (2, 3), np.uint8), arm=arm)
        self.action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([4, 5])])
        self.shown = []

    def reset(self, *, seed=None, options=None):
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], {}

    def step(self, action):
        return self.reset()[0], 1, True, False, {}


def test_fields_follow_nested_spaces():
    obs = {
        "arm.0": Field("int8", (2, 2)),
        "arm.1.angle": Field("float64", ()),
        "image": Field("uint8", (2, 3)),
    }
    assert gym.fields(Nested()) == {
        **{f"{root}.{name}": field for root in ("obs", "next_obs") for name, field in obs.items()},
        "action.0": Field("int64", ()),
        "action.1": Field("int64", (2,)),
        "reward": Field("float32", ()),
        "terminated": Field("bool", ()),
        "truncated": Field("bool", ()),
    }
    assert gym.fields(SyncVectorEnv([Nested] * 2)) == gym.fields(Nested())


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_nested_values_reach_the_table(client, mode):
    inner = [Nested(), Nested()] if mode else [Nested()]
    env = SyncVectorEnv([lambda e=e: e for e in inner], autoreset_mode=mode) if mode else inner[0]
    table = client.create_table("nested", capacity=4, fields=gym.fields(env), episodes={})
    action = env.action_space.sample()
    with table.writer() as writer:
        env = gym.record(env, writer)
        env.reset()
        env.step(action)
    rows = table.scan()
    for step, root in enumerate(["obs", "next_obs"]):
        shown = [each.shown[step] for each in inner]
        np.testing.assert_array_equal(rows[f"{root}.image"], [obs["image"] for obs in shown])
        np.testing.assert_array_equal(rows[f"{root}.arm.0"], [obs["arm"][0] for obs in shown])
        np.testing.assert_array_equal(rows[f"{root}.arm.1.angle"], [obs["arm"][1]["angle"] for obs in shown])
    np.testing.assert_array_equal(rows["action.0"], np.reshape(action[0], -1))
    np.testing.assert_array_equal(rows["action.1"], np.reshape(action[1], (-1, 2)))


class Told(gymnasium.Env):
    """Repeats what it is told, for two steps."""

    action_space = spaces.Text(9, min_length=0, charset="aé")
    observation_space = spaces.Dict(heard=action_space)

    def reset(self, *, seed=None, options=None):
        self.heard = ""
        return {"heard": ""}, {}

    def step(self, action):
        self.heard += action
        return {"heard": self.heard}, 1.0, len(self.heard) > 1, False, {}


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_text_is_stored_as_strings(client, mode):
    env = SyncVectorEnv([Told], autoreset_mode=mode) if mode else Told()
    table = client.create_table("told", capacity=4, fields=gym.fields(env), episodes={})
    with table.writer() as writer:
        (env := gym.record(env, writer)).reset()
        env.reset()
        for word in "aé":
            env.step((word,) if mode else word)
    rows = table.get(table.scan().ids, n_step=2)
    assert (rows["obs.heard"], rows["action"], rows["next_obs.heard"]) == (["", "a"], ["a", "é"], ["aé"] * 2)


def test_any_key_of_a_dict_space_makes_a_field(client):
    env = Nested()
    env.observation_space = spaces.Dict({"joint angles": spaces.Discrete(2), "arm/tip.x": spaces.Discrete(2)})
    table = client.create_table("keys", capacity=4, fields=gym.fields(env), episodes={})
    with table.writer() as writer:
        recorded = gym.record(env, writer)
        recorded.reset()
        recorded.step(env.action_space.sample())
    assert table.scan()["obs.joint--20--angles"] == [env.shown[0]["joint angles"]]
    assert table.scan()["next_obs.arm/tip.x"] == [env.shown[1]["arm/tip.x"]]


def test_the_final_observation_is_found_in_a_list_of_infos():
    rows = Rows()
    envs = gym.record(DictInfoToList(SyncVectorEnv([FiveSix], autoreset_mode=AutoresetMode.SAME_STEP)), rows)
    envs.reset()
    envs.step([0])
    assert rows.tuples("obs", "next_obs", "truncated") == [(5, 6, True)]


class Finals(gymnasium.vector.VectorWrapper):
    """Two same-step environments whose episodes last one step, with these entries in their info."""

    def __init__(self, space, **info):
        def make():
            env = Nested()
            env.observation_space = space
            return env

        super().__init__(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP))
        self.info = info

    def step(self, actions):
        return *self.env.step(actions)[:4], self.info

    def recorded(self):
        envs = gym.record(self, rows := Rows())
        envs.reset()
        envs.step(envs.action_space.sample())
        return rows


BYTES = spaces.Box(0, 255, (2,), np.uint8)


def test_final_observations_may_be_batched_like_the_others():
    first, second = np.array([[1, 2], [3, 4]]), np.array([[5, 6], [7, 8]])
    want = [([1, 2], [5, 6]), ([3, 4], [7, 8])]
    keyed = Finals(spaces.Dict(a=BYTES, b=BYTES), final_obs={"a": first, "b": second})
    assert keyed.recorded().tuples("next_obs.a", "next_obs.b") == want
    paired = Finals(spaces.Tuple([BYTES, BYTES]), final_obs=(first, second))
    assert paired.recorded().tuples("next_obs.0", "next_obs.1") == want


def test_a_final_observation_is_never_cast_broadcast_or_made_up():
    for last, message in ([0.5, 1], "holds 0.5"), ([1, 256], "holds 256"), ([7], r"has the shape \[1\]"):
        with pytest.raises(InvalidError, match=f"'final_obs' {message}"):
            Finals(BYTES, final_obs=[[1, 2], last]).recorded()
    for info in (
        {},
        {"final_obs": [[1, 2], None]},
        {"final_obs": np.ones((2, 2)), "_final_obs": [True, False]},
    ):
        with pytest.raises(ValueError, match="no final_obs"):
            Finals(BYTES, **info).recorded()


def test_a_vector_reward_needs_a_field_of_its_shape(client):
    env = gymnasium.wrappers.TransformReward(FiveSix(), lambda reward: np.array([reward, -2]))
    scalar = client.create_table("scalar", capacity=4, fields=gym.fields(env))
    vector = client.create_table("vector", capacity=4, fields=gym.fields(env) | {"reward": ("float32", [2])})

    def record(table):
        with table.writer() as writer:
            recorded = gym.record(env, writer)
            recorded.reset()
            recorded.step(0)
        return table.scan()["reward"].tolist()

    assert record(vector) == [[1, -2]]
    with pytest.raises(InvalidError, match="'reward' has the shape"):
        record(scalar)


class TwoAims(FiveSix):
    reward_space = spaces.Box(-2, 1, (2,))

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.array([1.0, -2]), *rest


class TwoAimsVector(SyncVectorEnv):
    """Makes room for the rewards as MO-Gymnasium's does."""

    def __init__(self, count):
        super().__init__([TwoAims] * count)
        self.reward_space, self._rewards = TwoAims.reward_space, np.zeros((count, 2))


@pytest.mark.parametrize("count", [None, 1, 2, 3])
def test_a_reward_space_gives_vector_returns(client, count):
    env = TwoAimsVector(count) if count else gymnasium.wrappers.TimeLimit(TwoAims(), 9)
    table = client.create_table("aims", capacity=16, fields=gym.fields(env), episodes={})
    with table.writer() as writer:
        env = gym.record(env, writer)
        env.reset()
        env.reset()
        for _ in range(2):
            env.step(env.action_space.sample())
    rewards = table.get(table.scan().ids, n_step=2, gamma=0.5)["reward"]
    assert rewards.tolist() == [[1.5, -3]] * (count or 1) + [[1, -2]] * (count or 1)


def test_a_wrapper_that_adds_up_the_rewards_makes_the_field_one_number():
    class LinearReward(gymnasium.Wrapper):
        pass

    class MOClipReward(gymnasium.RewardWrapper):
        pass

    summed, declared = (gymnasium.wrappers.TransformReward(TwoAims(), np.sum) for _ in range(2))
    declared.reward_space = spaces.Box(0, 1, (3,))
    envs = summed, LinearReward(TwoAims()), MOClipReward(TwoAims()), declared
    assert [gym.fields(gymnasium.Wrapper(env))["reward"].shape for env in envs] == [(), (), (2,), (3,)]


def test_actions_may_be_tensors_that_need_grad():
    import torch

    rows, env = Rows(), FiveSix()
    env.action_space = spaces.Box(0, 1, (1,))
    env = gym.record(env, rows)
    env.reset()
    env.step(torch.tensor([0.5], requires_grad=True))
    assert rows.tuples("action") == [([0.5],)]


def test_n_step_returns_stop_at_a_manual_reset(client):
    env = FiveSix()
    table = client.create_table("cut", capacity=8, fields=gym.fields(env), episodes={})
    with table.writer() as writer:
        env = gym.record(env, writer)
        env.reset()
        for _ in range(2):
            env.reset()
            env.step(0)
            env.step(0)
    batch = table.sample(200, n_step=3, gamma=0.5, seed=0)
    windows = zip(*(batch[name].tolist() for name in ("_id", "reward", "next_obs", "_discount")), strict=True)
    assert set(windows) == {(0, 1.5, 2, 0.25), (1, 1, 2, 0.5), (2, 1.5, 2, 0.25), (3, 1, 2, 0.5)}


def test_what_cannot_be_recorded_is_refused_with_the_cause():
    env = Nested()
    env.observation_space = spaces.Dict(note=spaces.Sequence(BYTES))
    with pytest.raises(TypeError, match=r"obs\.note is a Sequence space"):
        gym.fields(env)
    env.observation_space = spaces.Dict({"a.b": spaces.Discrete(2), "a": spaces.Dict(b=spaces.Discrete(2))})
    with pytest.raises(ValueError, match=r"both be the field 'obs\.a\.b'"):
        gym.fields(env)
    with pytest.raises(TypeError, match=r"table\.writer\(\), but got dict"):
        gym.record(FiveSix(), {})
    with pytest.raises(TypeError, match="state is for a ParallelEnv"):
        gym.fields(FiveSix(), state=True)
    env = Nested()
    env.reset = lambda **_: ({"image": np.zeros((2, 3))}, {})
    with pytest.raises(InvalidError, match=r"'obs\.arm\.0' is in the space, but not in the value"):
        gym.record(env, Rows()).reset()
    with pytest.raises(ValueError, match="only some of its environments"):
        gym.record(AtariVectorEnv("pong", 2, batch_size=1), Rows())
    envs = gymnasium.make_vec("CartPole-v1", 1)
    envs.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        gym.record(envs, Rows())


def test_the_package_and_hindsight_import_without_gymnasium():
    code = "import sys; sys.modules['gymnasium'] = None; import replayring, replayring.hindsight"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rows_lack_a_late_field_that_the_environment_does_not_give(client):
    fields = gym.fields(env := FiveSix()) | {"bonus": Field("float32", late=True)}
    table = client.create_table("t", capacity=8, fields=fields, episodes={})
    with table.writer() as writer:
        (recorded := gym.record(env, writer)).reset()
        recorded.step(0)
    stored = table.scan()
    assert (stored["next_obs"].tolist(), stored.has["bonus"].tolist()) == ([6], [False])
