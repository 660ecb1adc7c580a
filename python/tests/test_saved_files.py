"""Files that version 0.1.0 saved open whole. Those in fixtures/v1 are never made again."""

import io
import pickle
from contextlib import closing
from pathlib import Path

import pytest
import torch

from replayring.torchrl import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

FIXTURES = Path(__file__).parent / "fixtures" / "v1"

# Each Stable-Baselines3 buffer holds four steps. The third ends an episode, and the fourth hits a time limit.
STEPS = {
    "action": [[0], [1], [2], [0]],
    "reward": [1, 2, 3, 4],
    "terminated": [False, False, True, False],
    "truncated": [False, False, False, True],
}
OBS, NEXT_OBS = [[0, 0], [1, -1], [2, -2], [3, -3]], [[1, -1], [2, -2], [3, -3], [4, -4]]
SB3_ROWS = {
    "plain": {  # two environments
        "obs": [[0, 0], [10, -10], [1, -1], [11, -11], [2, -2], [12, -12], [3, -3], [13, -13]],
        "next_obs": [[1, -1], [11, -11], [2, -2], [12, -12], [3, -3], [13, -13], [4, -4], [14, -14]],
        "action": [[0], [1], [1], [2], [2], [0], [0], [1]],
        "reward": [1, 11, 2, 12, 3, 13, 4, 14],
        "terminated": [False, False, False, False, True, True, False, False],
        "truncated": [False, False, False, False, False, False, True, True],
    },
    "dict": {
        "obs.the--20--position": OBS,
        "next_obs.the--20--position": NEXT_OBS,
        "obs.a--2e--b": [[0], [2], [4], [6]],
        "next_obs.a--2e--b": [[2], [4], [6], [8]],
        **STEPS,
    },
    "n-step": {
        "obs": OBS,
        "next_obs": NEXT_OBS,
        **STEPS,
    },
    "frames": {
        "obs": [[[i] * 3, [i + 1] * 3] for i in (0, 1, 2, 3)],
        "next_obs": [[[i] * 3, [i + 1] * 3] for i in (1, 2, 3, 4)],
        **STEPS,
    },
}


def saved_sb3(name):
    return pickle.loads((FIXTURES / f"sb3-{name}.pkl").read_bytes())


def stored(buffer):
    return {name: column.tolist() for name, column in buffer.table.scan().fields.items()}


def distinct(*columns):
    return set(zip(*(column.flatten(1)[:, 0].tolist() for column in columns), strict=True))


@pytest.mark.parametrize("name", SB3_ROWS)
def test_a_stable_baselines3_buffer_keeps_its_rows_and_settings(name):
    with closing(saved_sb3(name)) as buffer:
        assert stored(buffer) == SB3_ROWS[name]
        assert (buffer.size(), buffer.pos, buffer.full) == (4, 4, False)
        info = buffer.table.info()
        assert info["capacity"] == 20
        assert info.get("frames", {}).get("stack") == (2 if name == "frames" else None)


def test_a_saved_n_step_buffer_gives_its_returns():
    with closing(saved_sb3("n-step")) as buffer:
        got = buffer.sample(500)
    assert distinct(got.observations, got.next_observations, got.rewards, got.discounts, got.dones) == {
        (0, 2, 2.0, 0.25, 0),
        (1, 3, 3.5, 0.25, 1),
        (2, 3, 3.0, 0.5, 1),
        (3, 4, 4.0, 0.5, 0),
    }


def test_a_saved_dict_buffer_gives_its_keys_back():
    with closing(saved_sb3("dict")) as buffer:
        obs = buffer.sample(500).observations
    assert distinct(obs["the position"], obs["a.b"]) == {(0, 0), (1, 2), (2, 4), (3, 6)}


@pytest.mark.parametrize("name", SB3_ROWS)
def test_a_new_save_names_no_private_class(name):
    named = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, attribute):
            named.add(f"{module}.{attribute}")
            return super().find_class(module, attribute)

    with closing(saved_sb3(name)) as old:
        definition = old.table.info()
        saved = pickle.dumps(old)
    with closing(Listing(io.BytesIO(saved)).load()) as buffer:
        assert stored(buffer) == SB3_ROWS[name]
        assert all(buffer.table.info().get(key) == definition.get(key) for key in ("episodes", "frames"))
    ours = {each for each in named if each.startswith("replayring")}
    assert ours == {"replayring.sb3.ReplayBuffer", "replayring.sb3.SavedRows"}


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_a_torchrl_state_dict_keeps_its_rows_and_priorities(sampler):
    if sampler == "uniform":
        buffer = TensorDictReplayBuffer(storage=8)
    else:
        buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=8)
    with closing(buffer):
        buffer.load_state_dict(torch.load(FIXTURES / f"torchrl-{sampler}.pt", weights_only=True))
        rows = buffer[:]
        assert rows["obs"].tolist() == [[0, 1], [2, 3], [4, 5]]
        assert rows["next", "the reward"].tolist() == [0.5, 1.5, 2.5]
        assert rows["next", "the reward"].dtype == torch.bfloat16
        assert rows["next", "done"].tolist() == [False, False, True]
        if sampler == "prioritized":
            assert buffer.table.scan().priorities.tolist() == [1, 2, 4]


def test_a_checkpoint_with_pickled_torchrl_buffers_opens_their_named_table(client, server):
    sampler = {"kind": "prioritized", "alpha": 0.7, "epsilon": 1e-3}
    client.create_table("run", capacity=8, fields={"x": "int64"}, sampler=sampler).append({"x": [4, 5]})
    text = (FIXTURES / "torchrl-handles.pkl").read_bytes()  # in protocol 0, which has no lengths
    with pytest.warns(UserWarning, match="this buffer is empty"):
        checkpoint = pickle.loads(text.replace(b"http://127.0.0.1:17493", server.url.encode()))
    with closing(checkpoint["named"]) as named, closing(checkpoint["temporary"]) as temporary:
        assert (checkpoint["step"], named["x"].tolist(), len(temporary)) == (7, [4, 5], 0)
        assert (named.sampler.beta, temporary.storage.max_size) == (0.5, 5)
        sample = named.sample()
        named.update_tensordict_priority(sample.set("gain", torch.full((3,), 9.0)))
        assert named.table.get(sample["_id"]).priorities.tolist() == [9] * 3


def test_a_pickled_batch_keeps_its_rows_and_epoch():
    batch = pickle.loads((FIXTURES / "batch.pkl").read_bytes())
    assert (batch["obs"]["x"].tolist(), batch.ids.tolist()) == ([7, 8], [0, 1])
    assert batch.ids.epoch == "7f49b3eac9fdf00c"
