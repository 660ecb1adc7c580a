"""The Stable-Baselines3 buffer gives the transitions that the library's own buffers give."""

import copy
import gc
import os
import pickle
import threading
from contextlib import nullcontext

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from test_interrupts import ctrl_c, every_moment, signal_at

import replayring
from replayring._adapters.pages import write_pages
from replayring._transport.server import Server
from replayring.sb3 import ReplayBuffer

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


def transitions(buffer, env=None):
    """Returns each part of every distinct transition, in the order of their bytes."""
    np.random.seed(0)  # noqa: NPY002
    sample, parts = buffer.sample(2000, env), {}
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


def counting_model(server, env, **options):
    options = {"url": server.url, "n_steps": 3, "gamma": 1, **options}
    keywords = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": options, **SMALL}
    return DQN("MlpPolicy", env, train_freq=1, policy_kwargs={"net_arch": []}, **keywords)


def returns(buffer):
    """Maps each observation to where its transition leads. Every step on the way must have paid 1."""
    sample = buffer.sample(1000)
    torch.testing.assert_close(sample.rewards, sample.next_observations - sample.observations)
    return dict(torch.cat([sample.observations, sample.next_observations], 1).tolist())


def count_up(buffer, *starts):
    for start in starts:
        obs = np.float32(start) + 1000 * np.arange(buffer.n_envs)
        nothing = np.zeros(buffer.n_envs, int)
        buffer.add(obs, obs + 1, nothing, nothing + 1, nothing, [{}] * buffer.n_envs)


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


@pytest.mark.parametrize("is_terminated", [False, True])
def test_a_normalized_last_image_is_refused_only_if_a_target_would_use_it(client, server, is_terminated):
    class Pixels(Counter):
        observation_space = IMAGE

        def reset(self, *, seed=None, options=None):
            return np.zeros(IMAGE.shape, np.uint8), {}

        def step(self, action):
            return np.full(IMAGE.shape, 3, np.uint8), 1.0, is_terminated, not is_terminated, {}

    env = VecNormalize(DummyVecEnv([Pixels]), training=False)
    env.obs_rms.var[:] = 4
    model = counting_model(server, env)
    with nullcontext() if is_terminated else pytest.raises(replayring.InvalidError, match="VecNormalize"):
        model.learn(1)
    assert model.replay_buffer.size() == is_terminated
    model.replay_buffer.close()


def test_a_subclasss_hooks_are_called_or_refused(client, server):
    class Mirrored(ReplayBuffer):
        def _get_samples(self, batch_inds, env=None): ...

    class Doubles(ReplayBuffer):
        def to_torch(self, array, copy=True):
            return super().to_torch(array, copy).double()

    with pytest.raises(TypeError, match="Mirrored overrides _get_samples"):
        Mirrored(9, BOX, BOX)
    buffer = Doubles(9, BOX, BOX, "cpu", url=server.url)
    fill(1, buffer)
    assert buffer.sample(1).rewards.dtype == torch.float64
    buffer.close()


def test_a_lone_environments_step_needs_no_batch_axis(ours):
    pair = ours(5, BOX, CHOICE), buffers.ReplayBuffer(5, BOX, CHOICE, "cpu")
    for buffer in pair:
        buffer.add(np.ones(3), np.zeros(3), np.array(2), 0.5, True, [{}])
    assert_alike(*pair)


def test_stacked_frames_are_stored_once(ours):
    space, frames = spaces.Box(0, 255, (4, 16, 16), np.uint8), np.arange(54, dtype=np.uint8)
    frames = np.broadcast_to(frames[:, None, None], (54, 16, 16))
    shared, plain = ours(500, space, CHOICE, frame_stack=4), ours(500, space, CHOICE)
    for step in range(50):
        for buffer in shared, plain:
            buffer.add(frames[step : step + 4], frames[step + 1 : step + 5], 0, 1, False, [{}])
    assert_alike(shared, plain)
    assert shared.table.info()["bytes"] < plain.table.info()["bytes"] / 4


@pytest.mark.parametrize(
    ("algorithm", "env_id", "steps"), [(DQN, "CartPole-v1", 200), (SAC, "Pendulum-v1", 420)]
)
def test_models_train_save_and_resume_on_a_private_server(algorithm, env_id, steps, tmp_path):
    def train(buffer_class, learning_starts):
        env = VecNormalize(make_vec_env(env_id, 2))
        keywords = {"replay_buffer_class": buffer_class, "learning_starts": learning_starts, **SMALL}
        return algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **keywords).learn(steps)

    model, reference = train(ReplayBuffer, steps + 1), train(None, steps + 1)
    stored, own = model.replay_buffer.table.scan(), reference.replay_buffer
    for name, want in {
        "obs": own.observations,
        "next_obs": own.next_observations,
        "action": own.actions,
        "reward": own.rewards,
        "truncated": own.timeouts,
        "terminated": own.dones - own.timeouts,
    }.items():
        np.testing.assert_array_equal(stored[name], np.concatenate(want[: steps // 2]))
    assert stored["truncated" if algorithm is SAC else "terminated"].any()

    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "rows")
    model.replay_buffer.close()
    resumed = algorithm.load(tmp_path / "model", model.env, learning_starts=0)
    resumed.load_replay_buffer(tmp_path / "rows")
    before = resumed.policy.parameters_to_vector()
    resumed.learn(24, reset_num_timesteps=False)
    after = resumed.policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()
    assert resumed.replay_buffer.size() == (steps + 24) // 2
    np.testing.assert_array_equal(resumed.replay_buffer.table.scan(n=steps)["obs"], stored["obs"])
    resumed.replay_buffer.close()


def test_a_seed_repeats_a_run(client, server):
    keywords = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"url": server.url}, **SMALL}
    first, second = (DQN("MlpPolicy", "CartPole-v1", **keywords).learn(200) for _ in range(2))
    assert first._n_updates == 25
    np.testing.assert_array_equal(first.policy.parameters_to_vector(), second.policy.parameters_to_vector())


def test_a_saved_buffer_keeps_its_episodes_and_holds_no_token(start_server, monkeypatch):
    monkeypatch.setenv("REPLAYRING_TOKEN", "a-secret-of-some-length")
    buffer = ReplayBuffer(30, NESTED, BOX, "cpu", 2, n_steps=3, gamma=0.5, url=start_server().url)
    fill(20, buffer)
    saved = pickle.dumps(buffer)
    assert b"a-secret" not in saved
    loaded = pickle.loads(pickle.dumps(pickle.loads(saved)))
    assert_alike(loaded, buffer)
    assert loaded.table.name != buffer.table.name
    for each in loaded, buffer:
        each.close()


def test_saving_and_loading_fit_a_small_max_body(ours, start_server):
    wide = spaces.Box(-1, 1, (512,))
    buffer = ours(50, wide, BOX, url=start_server("--max-body", "64KiB").url)
    for _ in range(5):
        fill(10, buffer)
        buffer.size()
    pages = pickle.loads(pickle.dumps(buffer))._loaded
    whole = {name: np.concatenate([page[name] for page in pages]) for name in pages[0]}
    assert len(whole["obs"]) == 50
    buffer.reset()
    write_pages([whole], replayring.connect(buffer.url), buffer.table.name)
    np.testing.assert_array_equal(buffer.table.scan(99, 1)["obs"], whole["obs"][-1:])


def test_a_named_table_is_shared_kept_and_never_loaded_over(ours, client):
    actor, trainer = (ours(50, BOX, BOX, table="shared") for _ in range(2))
    fill(10, actor)
    saved = pickle.dumps(actor)
    actor.close()
    assert len(transitions(trainer)[1]["rewards", ""]) == 10
    loaded = pickle.loads(saved)
    with pytest.raises(replayring.ConflictError, match="already holds 10 rows"):
        loaded.size()
    trainer.reset()
    assert client.table("shared").size() == 0
    assert loaded.size() == 10
    loaded.close()
    with pytest.raises(replayring.Error, match="closed"):
        loaded.sample(1)


def test_clearing_the_table_that_is_in_the_way_loads_the_saved_rows(ours, caplog):
    buffer = ours(50, BOX, BOX, table="run")
    fill(5, buffer)
    loaded = pickle.loads(pickle.dumps(buffer))
    fill(3, buffer)
    buffer.close()
    loaded.table.clear()
    assert "already holds 8 rows" in caplog.text
    assert loaded.size() == 5
    loaded.close()


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("table", [None, "run"])
def test_a_deep_copy_has_rows_of_its_own(ours, table, steps):
    buffer = ours(50, BOX, BOX, table=table)
    fill(steps, buffer)
    twin = copy.deepcopy(buffer)
    fill(2, twin)
    assert (buffer.size(), twin.size()) == (steps, steps + 2)
    twin.close()


def test_a_full_buffer_on_shards_loads_whole_and_is_refused_by_one_server(ours, server, start_server):
    buffer = ours(10, BOX, BOX, n_envs=10, url=[server.url, start_server().url])
    while buffer.table.size() < 20:
        fill(1, buffer)
        buffer.table.append(buffer.table.scan(n=1).fields)  # to a random shard
    loaded, narrow = (pickle.loads(pickle.dumps(buffer)) for _ in range(2))
    np.testing.assert_array_equal(loaded.table.scan()["obs"], buffer.table.scan()["obs"])
    narrow.url = server.url
    with pytest.raises(replayring.InvalidError, match=r"20 rows were saved.*only 10"):
        narrow.size()
    for each in loaded, buffer:
        each.close()


def test_a_dropped_buffer_removes_its_table_or_stops_its_server(client, server):
    remote, private = ReplayBuffer(9, BOX, BOX, url=server.url), ReplayBuffer(9, BOX, BOX)
    assert client.tables() == [], "a model that is loaded only to act needs no server"
    fill(1, remote, private)
    pid = private._connection.home.client.pid
    assert len(client.tables()) == 1
    del remote, private
    assert client.tables() == []
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_buffer_may_be_collected_on_the_thread_that_holds_its_writers_lock(client, server):
    held = [ReplayBuffer(9, BOX, BOX, url=server.url)]
    fill(1, *held)
    lock, others = held[0]._connection.writer._lock, set(threading.enumerate())

    def drop():
        with lock:
            held.clear()
            gc.collect(0)

    dropper = threading.Thread(target=drop, daemon=True)
    dropper.start()
    dropper.join()
    for thread in set(threading.enumerate()) - others:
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
        ({"optimize_memory_usage": True}, "frame_stack"),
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
