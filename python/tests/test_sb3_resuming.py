"""The Stable-Baselines3 buffer saves, loads, and continues tables that exist."""

import copy
import pickle
import threading
import tracemalloc
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from test_sb3 import (
    BOX,
    CHOICE,
    IMAGE,
    NESTED,
    SMALL,
    Counter,
    assert_alike,
    count_up,
    counting_model,
    distinct,
    fill,
    returns,
    stack,
    transitions,
)
from test_sb3 import ours as ours

import replayring
from replayring.sb3 import ReplayBuffer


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


def test_saving_and_loading_hold_little_memory_and_fit_a_small_max_body(ours, start_server, tmp_path):
    wide, path = spaces.Box(-1, 1, (4096,)), tmp_path / "rows"
    buffer = ours(500, wide, BOX, url=start_server("--max-body", "1MiB").url)
    fill(5, buffer)
    buffer.full = True
    tracemalloc.start()
    try:
        with path.open("wb") as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
        with path.open("rb") as file, closing(pickle.load(file)) as loaded:
            assert (loaded.size(), loaded.pos) == (500, 5)
            np.testing.assert_array_equal(loaded.observations[:6], buffer.observations[:6])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2


@pytest.mark.parametrize("table", [None, "run"])
def test_a_run_resumes_with_another_number_of_environments(client, server, table, tmp_path):
    first = counting_model(server, Counter(), table=table).learn(4)
    first.save(tmp_path / "model")
    first.save_replay_buffer(tmp_path / "rows")
    first.replay_buffer.close()
    model = DQN.load(tmp_path / "model", DummyVecEnv([lambda i=i: Counter(1000 * i) for i in (1, 2, 3)]))
    if table is None:
        model.load_replay_buffer(tmp_path / "rows")
    with closing(model.learn(6, reset_num_timesteps=False).replay_buffer) as buffer:
        later = {start + step: start + 2 for start in (1000, 2000, 3000) for step in (0, 1)}
        assert returns(buffer) == {0: 3, 1: 4, 2: 4, 3: 4} | later
        assert buffer.observations[: buffer.pos, :, 0].tolist() == [
            [1, 2, 3],
            [1000, 2000, 3000],
            [1001, 2001, 3001],
        ]


def recorded_table(client, obs, action, **changes):
    fields = {"obs": obs, "next_obs": obs, "action": action, "reward": "float32"}
    definition = {
        "capacity": 1000,
        "fields": fields | {"terminated": "bool", "truncated": "bool"},
        "episodes": {},
    }
    return client.create_table("demos", **definition | changes)


def test_a_model_scales_the_actions_of_an_imported_table(client, server):
    table = recorded_table(client, ("float64", [3]), ("float32", [1]))
    row = {"obs": [9, 9, 9], "next_obs": [9, 9, 9], "reward": 1, "terminated": True, "truncated": True}
    table.append(row | {"action": [1.5]}, stream=0)
    keywords = {"replay_buffer_kwargs": {"url": server.url, "table": "demos"}, **SMALL}
    model = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=ReplayBuffer, **keywords).learn(3)
    with closing(model.replay_buffer) as buffer:
        sample = buffer.sample(99)
        imported = sample.observations[:, 0] == 9
        assert distinct(sample.actions[imported], sample.dones[imported]) == {(0.75, 1)}
        assert (sample.observations.dtype, buffer.pos, buffer.timeouts[0, 0]) == (torch.float32, 4, 0)
        np.testing.assert_allclose(table.scan()["action"], 2 * buffer.actions[:4, 0])


@pytest.mark.parametrize("steps", [0, 3])
def test_a_buffer_that_is_assigned_to_a_model_starts_to_scale_the_actions(ours, client, steps):
    env = gymnasium.make("Pendulum-v1")  # whose actions reach 2
    row = {"obs": np.zeros(3, "f4"), "next_obs": np.zeros(3, "f4"), "action": np.full(1, 2, "f4")}
    row |= {"reward": np.float32(0), "terminated": False, "truncated": False}
    client.create_table("demos", capacity=1000, like=row, episodes={}).append(row, stream=0)
    buffer = ours(1000, env.observation_space, env.action_space, table="demos")
    assert buffer.sample(8).actions.unique().tolist() == [2]
    model = SAC("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, **SMALL)
    model.replay_buffer = buffer
    model.learn(steps)
    if not steps:
        model.train(1, 8)
    assert buffer.actions[0].item() == 1
    np.testing.assert_allclose(buffer.table.scan()["action"], 2 * buffer.actions[: 1 + steps, 0], atol=1e-6)


def test_a_table_of_images_with_channels_last_serves_a_model_that_has_them_first(ours, client):
    table, image = recorded_table(client, ("uint8", [3, 3, 2]), "int64"), stack(IMAGE, 1)
    buffer = ours(1000, IMAGE, CHOICE, table="demos")
    buffer.add(image, image, 2, 0, False, [{}])
    np.testing.assert_array_equal(buffer.sample(1).observations, image)
    np.testing.assert_array_equal(table.scan()["obs"], image.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("obs", "changes", "message"),
    [
        (("float32", [4]), {}, r"'obs' as float32\[4\].*need float32\[3\]"),
        (("float32", [3]), {"capacity": 7}, "buffer_size=7"),
        (("float32", [3]), {"sampler": "prioritized"}, "uniformly"),
        (("float32", [3]), {"episodes": None}, "no episodes"),
    ],
)
def test_a_table_that_cannot_serve_is_refused_with_the_cause(ours, client, obs, changes, message):
    recorded_table(client, obs, "int64", **changes)
    with pytest.raises(replayring.Error, match=message):
        ours(1000, BOX, CHOICE, table="demos", n_steps=2, gamma=1).size()


def test_an_n_step_table_of_the_first_release_gives_its_returns_and_actions(ours, client):
    obs, space = ("float32", [1]), spaces.Box(-2, 2, (1,))
    fields = {"obs": obs, "next_obs": obs, "action": obs, "reward": "float32", "terminated": "bool"}
    fields |= {"truncated": "bool", "reward_slots": ("float32", [3]), "slot": "int32"}
    table = client.create_table("run", capacity=1000, fields=fields, episodes={"reward": "reward_slots"})
    for i in range(3):
        row = {"obs": [i], "next_obs": [i + 1], "action": [1], "reward": 1, "terminated": 0, "truncated": 0}
        table.append(row | {"reward_slots": [1 - i % 2, i % 2, 1], "slot": i % 2}, stream=0)
    buffer = ours(1000, Counter.observation_space, space, table="run", n_steps=2, gamma=1)
    buffer._has_model = True
    assert returns(buffer) == {0: 2, 1: 3, 2: 3}
    assert buffer.actions[:3].ravel().tolist() == [1, 1, 1]
    for i in 50, 51, 52:
        buffer.add([i], [i + 1], [0.5], i, False, [{}])
    new = buffer.table.scan(3)  # the definition is unchanged, so the role `train` is enough
    assert new["reward_slots"].tolist() == [[50, 0, 1], [0, 51, 1], [52, 0, 1]]
    assert (new["slot"].tolist(), new["action"].ravel().tolist()) == ([0, 1, 0], [0.5] * 3)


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


def test_buffers_with_the_same_arguments_share_a_table_however_its_size_was_rounded(ours):
    actor, trainer = (ours(20, BOX, BOX, n_envs=7, table="shared") for _ in range(2))
    fill(1, actor)
    assert actor.size() == trainer.size() == 1


def test_one_thread_may_add_while_another_samples(ours):
    buffer = ours(3000, Counter.observation_space, CHOICE)
    count_up(buffer, 0)
    actor = threading.Thread(target=count_up, args=(buffer, *range(1, 3000)))
    actor.start()
    while actor.is_alive():
        buffer.sample(1)
    assert buffer.observations[:].ravel().tolist() == list(range(3000))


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
    with pytest.raises(replayring.InvalidError, match="several servers"):
        loaded.rewards[0]
    for each in loaded, buffer:
        each.close()


def test_a_trainers_token_loads_a_saved_buffer_into_an_empty_table(start_server, tmp_path, monkeypatch):
    roles = "{a: {secret: of-admin, role: admin}, t: {secret: of-trainer, role: train}}"
    (tmp_path / "server.yaml").write_text(f"tokens: {roles}")
    options = {"url": start_server("--config", tmp_path / "server.yaml").url, "table": "run"}
    monkeypatch.setenv("REPLAYRING_TOKEN", "of-admin")
    with closing(ReplayBuffer(30, NESTED, BOX, "cpu", 2, n_steps=3, gamma=0.5, **options)) as buffer:
        fill(20, buffer)
        want, saved = transitions(buffer), pickle.dumps(buffer)
        buffer.reset()
    monkeypatch.setenv("REPLAYRING_TOKEN", "of-trainer")
    with closing(pickle.loads(saved)) as loaded:
        torch.testing.assert_close(transitions(loaded)[1], want[1])
        assert (loaded.size(), loaded.pos, loaded.full) == (15, 5, True)


def test_frames_stay_shared_and_whole_when_loaded_onto_more_servers(ours, server, start_server):
    buffer = ours(100, spaces.Box(0, 255, (4, 16, 16), np.uint8), CHOICE, frame_stack=4)
    fill(100, buffer)  # which share far less than a new ring expects
    with closing(pickle.loads(pickle.dumps(buffer))) as loaded:
        loaded.url = [server.url, start_server().url]
        assert loaded.table.info()["frames"]["stack"] == 4
        np.testing.assert_array_equal(loaded.table.scan()["obs"], buffer.table.scan()["obs"])


def test_a_saved_buffer_loads_onto_more_servers(ours, server, start_server):
    buffer = ours(10, Counter.observation_space, CHOICE, n_steps=2, gamma=1)
    count_up(buffer, 0, 1, 50, 51)
    with closing(pickle.loads(pickle.dumps(buffer))) as loaded:
        loaded.url = [server.url, start_server().url]
        assert returns(loaded) == returns(buffer) == {0: 2, 1: 2, 50: 52, 51: 52}
