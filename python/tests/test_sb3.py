"""The Stable-Baselines3 buffer gives the transitions that the library's own buffers give."""

import copy
import gc
import os
import pickle
import threading
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from test_interrupts import ctrl_c, every_moment, signal_at

import replayring
from replayring._transport.server import Server
from replayring.sb3 import NStepReplayBuffer, ReplayBuffer

BOX, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)
IMAGE = spaces.Box(0, 255, (2, 3, 3), np.uint8)
NESTED = spaces.Dict({"the image": IMAGE, "a.b": spaces.Box(-1, 1, (2,), np.float64), "a": CHOICE})
SMALL = {"buffer_size": 1000, "batch_size": 8, "seed": 0, "device": "cpu"}


@pytest.fixture
def ours(client, server):
    made = []

    def make(*arguments, **keywords):
        made.append(ReplayBuffer(*arguments, **{"device": "cpu", "url": server.url, **keywords}))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


def stack(space, count):
    if isinstance(space, spaces.Dict):
        return {key: stack(leaf, count) for key, leaf in space.items()}
    return np.stack([space.sample() for _ in range(count)])


def fill(steps, *targets):
    """Adds the same random steps to each buffer, with every kind of ending."""
    rng, first = np.random.default_rng(0), targets[0]
    obs, action, count = first.observation_space, first.action_space, first.n_envs
    obs.seed(0), action.seed(0)
    following = stack(obs, count)
    for _ in range(steps):
        done = rng.random(count) < 0.3
        infos = [{"TimeLimit.truncated": True} if end and rng.random() < 0.5 else {} for end in done]
        before, following = following, stack(obs, count)
        step = copy.copy(before), copy.copy(following), stack(action, count), rng.normal(0, 9, count), done
        for buffer in targets:
            buffer.add(*step, infos)


def seeded(buffer, count, env=None):
    np.random.seed(0)  # noqa: NPY002
    return buffer.sample(count, env)


def transitions(buffer, env=None):
    """Returns each part of every distinct transition, in the order of their bytes."""
    sample, parts = seeded(buffer, 2000, env), {}
    for name, value in sample._asdict().items():
        leaves = value if isinstance(value, dict) else {} if value is None else {"": value}
        parts |= {(name, key): leaf for key, leaf in leaves.items()}
    exact = [leaf.flatten(1).double() for (name, _), leaf in sorted(parts.items()) if "observ" in name]
    _, rows = np.unique(torch.cat([*exact, sample.rewards.round(decimals=2)], 1), axis=0, return_index=True)
    return type(sample), {name: leaf[rows] for name, leaf in parts.items()}


def assert_alike(buffer, reference, env=None):
    (kind, got), (want_kind, want) = transitions(buffer, env), transitions(reference, env)
    assert kind is want_kind
    torch.testing.assert_close(got, want)  # dtypes and shapes too
    assert len(got["rewards", ""]) == reference.size() * reference.n_envs
    assert (buffer.size(), buffer.pos, buffer.full) == (reference.size(), reference.pos, reference.full)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        (BOX, CHOICE),
        (IMAGE, spaces.Box(-1, 1, (2, 2), np.float64)),
        (CHOICE, spaces.MultiDiscrete([2, 3])),
        (spaces.MultiDiscrete([5, 6]), spaces.MultiBinary(3)),
        (spaces.MultiBinary([2, 2]), BOX),
        (NESTED, BOX),
    ],
)
def test_samples_equal_the_librarys_before_and_after_the_ring_wraps(ours, obs, action, n_envs):
    own = buffers.DictReplayBuffer if obs is NESTED else buffers.ReplayBuffer
    for steps in 5, 30:
        pair = ours(20, obs, action, n_envs=n_envs), own(20, obs, action, "cpu", n_envs)
        fill(steps, *pair)
        assert_alike(*pair)


def test_time_limits_count_as_ends_only_when_asked(ours):
    keywords = {"n_envs": 2, "handle_timeout_termination": False}
    pair = ours(40, BOX, BOX, **keywords), buffers.ReplayBuffer(40, BOX, BOX, "cpu", **keywords)
    fill(20, *pair)
    assert_alike(*pair)


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize(("n_steps", "n_envs"), [(1, 2), (2, 1), (5, 3)])
def test_n_step_returns_equal_the_librarys_with_each_reward_clipped(ours, n_steps, n_envs, is_normalized):
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_obs=1, clip_reward=2) if is_normalized else None
    if env:
        env.obs_rms.mean[:], env.obs_rms.var[:], env.ret_rms.var = 0.25, 0.5, 9.0
    keywords = {"n_envs": n_envs, **({"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {})}
    own = buffers.NStepReplayBuffer if n_steps > 1 else buffers.ReplayBuffer
    pair = ours(42, BOX, BOX, **keywords), own(42, BOX, BOX, "cpu", **keywords)
    fill(59, *pair)
    assert_alike(*pair, env)


class Counter(gymnasium.Env):
    """Episode e shows 100e, 100e + 1 and so on, and pays 1 a step."""

    observation_space, action_space = spaces.Box(0, 1e6, (1,)), CHOICE

    def __init__(self, first=0):
        self.count = first - 100

    def reset(self, *, seed=None, options=None):
        self.count += 100 - self.count % 100
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, False, False, {}


def counting_model(server, env, settings=(), **options):
    options = {"url": server.url, "n_steps": 3, "gamma": 1, **options}
    keywords = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options, **SMALL}
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return DQN(policy, env, train_freq=1, policy_kwargs={"net_arch": []}, **keywords, **dict(settings))


def returns(buffer):
    """Maps each observation to where its transition leads. Every step on the way must have paid 1."""
    sample = buffer.sample(1000)
    torch.testing.assert_close(sample.rewards, sample.next_observations - sample.observations)
    return dict(torch.cat([sample.observations, sample.next_observations], 1).tolist())


def count_up(buffer, *starts):
    for start in starts:
        obs = np.float32(start) + 1000 * np.arange(buffer.n_envs)
        nothing = np.zeros(buffer.n_envs, int)
        obs = obs.astype(np.float32)
        buffer.add(obs, obs + 1, nothing, nothing + 1, nothing > 0, [{}] * buffer.n_envs)


@pytest.mark.parametrize("cause", ["learn", "set_env", "load_replay_buffer", "nothing"])
def test_an_n_step_return_stops_where_the_model_reset_its_environment(client, server, cause, tmp_path):
    model = counting_model(server, Counter()).learn(2)
    if cause == "set_env":
        model.set_env(Counter(100))
    if cause == "load_replay_buffer":
        model.save_replay_buffer(tmp_path / "rows")
        model.load_replay_buffer(tmp_path / "rows")
    model.learn(2, reset_num_timesteps=cause in ("learn", "load_replay_buffer"))
    want = {0: 3, 1: 4, 2: 4, 3: 4} if cause == "nothing" else {0: 2, 1: 2, 100: 102, 101: 102}
    assert returns(model.replay_buffer) == want
    model.replay_buffer.close()


def test_only_the_environment_that_was_reset_is_cut(ours):
    buffer = ours(20, Counter.observation_space, CHOICE, n_envs=2, n_steps=3, gamma=1)
    count_up(buffer, 0, [1, 50])
    assert returns(buffer) == {0: 2, 1: 2, 1000: 1001, 1050: 1051}


def test_a_loaded_buffer_does_not_join_the_rows_around_a_removed_one(ours):
    buffer = ours(20, Counter.observation_space, CHOICE, n_steps=3, gamma=1)
    count_up(buffer, *range(5))
    buffer.table.remove([2])
    loaded = pickle.loads(pickle.dumps(buffer))
    assert returns(loaded) == returns(buffer) == {0: 2, 1: 2, 3: 5, 4: 5}
    loaded.close()


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("following", [1, 2], ids=["the step again", "the next step"])
def test_ctrl_c_in_add_joins_no_rows_wrongly(ours, n_envs, following):
    buffer = ours(20, Counter.observation_space, CHOICE, n_envs=n_envs, n_steps=3, gamma=1)

    def trial(moment):
        buffer.reset()
        count_up(buffer, 0)
        with signal_at(moment, ctrl_c) as fired:
            count_up(buffer, 1)
        count_up(buffer, following, following + 1)
        assert returns(buffer)[following + 1] == following + 2
        return fired

    every_moment(trial)


def test_ctrl_c_while_held_steps_are_sent_loses_and_repeats_none(ours):
    buffer = ours(20, Counter.observation_space, CHOICE)

    def trial(moment):
        buffer.reset()
        count_up(buffer, 0, 1, 2)
        with signal_at(moment, ctrl_c) as fired:
            buffer._ring._empty_stage()
        count_up(buffer, 3)
        assert buffer.observations[: buffer.size()].ravel().tolist() == [0, 1, 2, 3]
        return fired

    every_moment(trial)


def test_steps_are_held_back_only_while_nobody_else_can_read_the_table(ours):
    private, named = (ours(20, Counter.observation_space, CHOICE, table=name) for name in (None, "run"))
    count_up(private, 0, 1, 2), count_up(named, 0, 1, 2)
    assert (len(private._ring.stage.steps), named._ring.stage.steps) == (2, [])
    assert private.table.size() == 3
    count_up(private, 3)
    assert private._ring.stage.steps == []
    private.close()
    with pytest.raises(replayring.Error, match="closed"):
        count_up(private, 4)


@pytest.mark.parametrize(
    ("last", "message"),
    [(np.float32([0.5, 1]), "holds 0.5"), (np.int64([1, 256]), "holds 256"), (np.uint8([7]), "the shape")],
)
def test_a_last_observation_that_the_model_cast_or_broadcast_is_refused(client, server, last, message):
    class Odd(Counter):
        observation_space = spaces.Box(0, 255, (2,), np.uint8)

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.uint8), {}

        def step(self, action):
            return last, 1.0, False, True, {}

    model = counting_model(server, DummyVecEnv([Odd]))
    with pytest.raises(replayring.InvalidError, match=f"terminal_observation.*{message}"):
        model.learn(1)
    assert model.replay_buffer.size() == 0
    model.replay_buffer.close()


@pytest.mark.parametrize("is_dict", [False, True])
def test_a_normalized_last_image_is_stored_as_the_environment_gave_it(client, server, is_dict):
    def wrap(value):
        return {"image": value} if is_dict else value

    last = np.arange(18, dtype=np.uint8).reshape(IMAGE.shape)

    class Pixels(Counter):
        observation_space = spaces.Dict(wrap(IMAGE)) if is_dict else IMAGE

        def reset(self, *, seed=None, options=None):
            return wrap(np.zeros(IMAGE.shape, np.uint8)), {}

        def step(self, action):
            return wrap(last), 1.0, False, True, {}

    env = VecNormalize(DummyVecEnv([Pixels]), training=False)
    (env.obs_rms["image"] if is_dict else env.obs_rms).var[:] = 7
    with closing(counting_model(server, env).learn(1).replay_buffer) as buffer:
        stored = buffer.table.scan()["next_obs.image" if is_dict else "next_obs"]
    np.testing.assert_array_equal(stored, [last])


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_subclasss_get_samples_sees_what_the_librarys_would(client, server, n_steps):
    def make(base, **options):
        class Mirrored(base):
            def _get_samples(self, batch_inds, env=None):
                batch = super()._get_samples(batch_inds, env)
                mirrored = self.to_torch(-self.observations[batch_inds, 0, :])
                return batch._replace(observations=mirrored)

            def to_torch(self, array, copy=True):
                return super().to_torch(array, copy).double()

        return Mirrored(20, BOX, BOX, "cpu", 2, **options)

    options = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    own = make(buffers.NStepReplayBuffer if options else buffers.ReplayBuffer, **options)
    with closing(make(ReplayBuffer, url=server.url, **options)) as buffer:
        for steps in 4, 13:
            fill(steps, buffer, own)
            torch.testing.assert_close(seeded(buffer, 50), seeded(own, 50), rtol=1e-5, atol=1e-5)
            if n_steps > 1:  # the next fill starts elsewhere, which only ours notices
                buffer.reset(), own.reset()


def test_a_position_whose_row_was_removed_is_never_sampled_as_zeros(client, server):
    class ByPositions(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(batch_inds, env)

    with closing(ByPositions(9, Counter.observation_space, CHOICE, "cpu", url=server.url)) as buffer:
        count_up(buffer, 5, 6)
        buffer.table.remove([1])
        np.random.seed(0)  # noqa: NPY002
        assert {buffer.sample(1).observations.item() for _ in range(9)} == {5}
        with pytest.raises(replayring.NotFoundError, match="no row"):
            buffer.sample(100)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_the_models_n_steps_and_gamma_are_used_unless_others_are_given(client, server):
    for options, want in ({}, {0.5**3, 0.5**2, 0.5}), ({"n_steps": 2}, {0.5**2, 0.5}):
        keywords = {"replay_buffer_kwargs": {"url": server.url, **options}, **SMALL}
        model = DQN(
            "MlpPolicy", Counter(), n_steps=3, gamma=0.5, replay_buffer_class=ReplayBuffer, **keywords
        )
        with closing(model.learn(4).replay_buffer) as buffer:
            assert set(buffer.sample(200).discounts.ravel().tolist()) == want


@pytest.mark.filterwarnings("ignore:`n_steps=2` is ignored")
def test_the_n_step_class_takes_the_models_settings_and_a_change_counts_at_once(client, server):
    keywords = {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"url": server.url}}
    model = DQN("MlpPolicy", Counter(), n_steps=2, gamma=0.5, **keywords, **SMALL)
    with closing(model.learn(4).replay_buffer) as buffer:
        assert buffer.sample(200).discounts.unique().tolist() == [0.25, 0.5]
        buffer.gamma = 0.25
        assert buffer.sample(200).discounts.unique().tolist() == [0.0625, 0.25]
        buffer.n_steps = 1
        assert buffer.sample(200).rewards.shape == (200, 1)


def test_reading_pos_leaves_a_named_table_to_be_made_by_the_first_step(ours):
    buffer = ours(10, spaces.Box(0, 255, (4, 16, 16), np.uint8), CHOICE, table="run")
    assert (buffer.pos, buffer.full) == (0, False)  # as `learn` does with optimize_memory_usage
    planes = np.arange(5, dtype=np.uint8).repeat(256).reshape(5, 16, 16)
    buffer.add(planes[:4], planes[1:], 0, 0, False, [{}])
    assert buffer.table.info()["frames"]["stack"] == 4


def test_a_users_write_to_the_newest_flags_is_refused_if_it_cannot_be_stored(ours):
    buffer = ours(10, Counter.observation_space, CHOICE, optimize_memory_usage=True, n_steps=2, gamma=1)
    count_up(buffer, 0, 1)
    with pytest.raises(replayring.InvalidError):
        buffer.dones[1] = True


def test_a_model_with_optimize_memory_usage_learns_again_on_several_servers(client, server, start_server):
    keywords = {"replay_buffer_kwargs": {"url": [server.url, start_server().url]}, **SMALL}
    model = DQN(
        "MlpPolicy", Counter(), replay_buffer_class=ReplayBuffer, optimize_memory_usage=True, **keywords
    )
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(4).learn(4)
    with closing(model.replay_buffer) as buffer:
        assert buffer.size() == 8


@pytest.mark.parametrize("n_steps", [1, 3])
def test_learning_again_with_optimize_memory_usage_keeps_the_runs_apart(client, server, n_steps):
    model = counting_model(server, Counter(), {"optimize_memory_usage": True}, n_steps=n_steps).learn(2)
    with pytest.warns(UserWarning, match="truncated"):
        model.learn(2)
    with closing(model.replay_buffer) as buffer:
        want = {0: 1, 1: 2, 100: 101, 101: 102} if n_steps == 1 else {0: 2, 1: 2, 100: 102, 101: 102}
        assert returns(buffer) == want


@pytest.mark.parametrize("n_steps", [1, 3])
def test_batches_of_tensors_give_what_arrays_do(ours, n_steps):
    """With the CPU in the place of a GPU."""
    space = spaces.Box(0, 4, (3,))
    keywords = {"n_envs": 2, "n_steps": n_steps, "gamma": 0.9, "scale_actions": True}
    pair = [ours(30, NESTED, space, **keywords) for _ in range(2)]
    fill(20, *pair)
    pair[0]._ring.home.is_on_gpu = True
    assert_alike(*pair)
    assert torch.is_tensor(pair[0]._drawn.parts["reward"])


def test_a_lone_environments_step_needs_no_batch_axis(ours):
    pair = ours(5, BOX, CHOICE), buffers.ReplayBuffer(5, BOX, CHOICE, "cpu")
    for buffer in pair:
        buffer.add(np.ones(3), np.zeros(3), np.array(2), 0.5, True, [{}])
    assert_alike(*pair)


@pytest.mark.parametrize(("channels", "frame_stack"), [(1, None), (3, None), (3, 4)])
def test_stacked_frames_are_stored_once(client, server, channels, frame_stack):
    class Pixels(Counter):
        observation_space = spaces.Box(0, 255, (32, 32, channels), np.uint8, seed=0)

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 1.0, False, False, {}

    env = VecFrameStack(DummyVecEnv([Pixels]), 4)
    model = counting_model(server, env, {"learning_starts": 999}, n_steps=1, frame_stack=frame_stack)
    with closing(model.learn(9).replay_buffer) as buffer:
        info = buffer.table.info()
        np.testing.assert_array_equal(buffer.next_observations[8], model._last_obs)
    assert info["frames"]["capacity"] - info["free_frames"][0] == 2 + 9  # with the black one and the first
    assert info["bytes"] < 1.3 * 1000 * 32 * 32 * channels


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}])
def test_frames_that_share_nothing_cost_no_rows(ours, n_envs, options):
    space = spaces.Box(0, 255, (4, 16, 16), np.uint8)
    pair = (
        ours(60, space, CHOICE, n_envs=n_envs, **options),
        buffers.ReplayBuffer(60, space, CHOICE, "cpu", n_envs),
    )
    for _ in range(150 // n_envs):
        step = stack(space, n_envs), stack(space, n_envs), *np.zeros((3, n_envs), int), [{}] * n_envs
        for buffer in pair:
            buffer.add(*step)
    info = pair[0].table.info()
    assert ("frames" in info, info["size"], info["evicted_early"]) == (True, 60, 0)
    np.testing.assert_array_equal(pair[0].observations, pair[1].observations)


def distinct(*columns):
    return set(zip(*(column.ravel().tolist() for column in columns), strict=True))


def test_a_dropped_buffer_removes_its_table_or_stops_its_server(client, server):
    remote, private = ReplayBuffer(9, BOX, BOX, url=server.url), ReplayBuffer(9, BOX, BOX)
    assert client.tables() == [], "a model that is loaded only to act needs no server"
    fill(1, remote, private)
    pid = private._ring.home.client.pid
    assert len(client.tables()) == 1
    del remote, private
    assert client.tables() == []
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_buffer_may_be_collected_on_the_thread_that_holds_its_writers_lock(client, server):
    held = [ReplayBuffer(9, BOX, BOX, url=server.url)]
    fill(1, *held)
    lock, others = held[0]._ring.writer._lock, set(threading.enumerate())

    def drop():
        with lock:
            held.clear()
            gc.collect(0)

    dropper = threading.Thread(target=drop, daemon=True)
    dropper.start()
    dropper.join()
    for thread in set(threading.enumerate()) - others:
        if not thread.daemon:  # the cleanup's. It waits for the writer's, which may not have started yet
            thread.join()
    assert client.tables() == []


def test_32_batches_share_a_request_until_a_hundredth_of_the_rows_are_new(ours, monkeypatch):
    buffer, verbs, call = ours(2000, CHOICE, CHOICE), [], Server.call
    monkeypatch.setattr(Server, "call", lambda *a: verbs.append(a[1].verb.name) or call(*a))
    fill(1000, buffer)
    batches = [buffer.sample(32) for _ in range(65)]
    assert verbs.count("sample") == 3
    assert len({batch.rewards.numpy().tobytes() for batch in batches}) == 65
    for steps, requests in (10, 3), (1, 4):
        fill(steps, buffer)
        buffer.sample(32)
        assert verbs.count("sample") == requests
    assert len(buffer.sample(5).rewards) == 5


def test_mistakes_are_refused_with_the_cause(ours):
    for keywords, message in [
        ({"token": "x"}, "REPLAYRING_TOKEN"),
        ({"frame_stack": 2}, "does not divide"),
        ({"n_steps": 3}, "needs gamma"),
        ({"n_steps": 0}, "n_steps is 0"),
        ({"url": replayring.connect()}, "url is a Client"),
    ]:
        with pytest.raises(replayring.InvalidError, match=message):
            ours(9, BOX, BOX, **keywords)
    with pytest.raises(TypeError, match="n_sampled_goal"):
        ours(9, BOX, BOX, n_sampled_goal=4)
    buffer, image = ours(9, IMAGE, CHOICE), np.zeros((1, 2, 3, 3))
    with pytest.raises(replayring.NotReadyError):
        buffer.sample(1)
    for obs, message in (image.swapaxes(1, 3), r"obs has the shape \[1, 3, 3, 2\]"), (image + 256, "256"):
        with pytest.raises(replayring.InvalidError, match=message):
            buffer.add(obs, image, 0, 0, False, [{}])
    assert (buffer.size(), buffer.pos) == (0, 0)
