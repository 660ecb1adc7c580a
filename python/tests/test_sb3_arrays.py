"""The Stable-Baselines3 buffer's arrays read and write its table, as the library's own arrays would."""

import copy
import pickle
from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import buffers
from test_sb3 import BOX, CHOICE, IMAGE, NESTED, assert_alike, fill, ours  # noqa: F401 (a fixture)

import replayring

NAMES = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
KEYS = [
    3,
    -1,
    (2, 1),
    (2, 1, 0, 2, 1),
    np.s_[:],
    np.s_[1:5:2, ::-1],
    np.s_[:0],
    np.s_[..., 1],
    np.s_[None, 2],
    np.s_[:, 1, None, 1],
    [4, 0, 4],
    np.s_[[5, 1], [0, 1], :],
    np.s_[[5, 1], :, 1],
    np.s_[:, [1, 1], :, 0],
    np.s_[[[1], [2]], [0, 1], ..., 1:],
    np.arange(6) % 2 == 0,
    np.arange(12).reshape(6, 2) % 5 == 0,
]


@pytest.fixture
def make_pair(ours):  # noqa: F811
    def make(obs, steps, **options):
        own = buffers.DictReplayBuffer if obs is NESTED else buffers.ReplayBuffer
        pair = ours(12, obs, BOX, n_envs=2, **options), own(12, obs, BOX, "cpu", 2)
        fill(steps, *pair)
        return pair

    return make


def assert_same_arrays(buffer, own):
    assert (buffer.pos, buffer.full) == (own.pos, own.full)
    for name in NAMES:
        got, want = getattr(buffer, name), getattr(own, name)
        for key in want if isinstance(want, dict) else ():
            np.testing.assert_array_equal(np.asarray(got[key]), want[key], strict=True)
        if not isinstance(want, dict):
            np.testing.assert_array_equal(np.asarray(got), want, strict=True)


@pytest.mark.parametrize("steps", [0, 4, 15])
def test_the_arrays_equal_the_librarys_also_when_loaded(make_pair, steps):
    buffer, own = make_pair(NESTED, steps)
    assert_same_arrays(buffer, own)
    with closing(pickle.loads(pickle.dumps(buffer))) as loaded:
        fill(3, loaded, own)
        assert_same_arrays(loaded, own)


@pytest.mark.parametrize("steps", [4, 15])
def test_every_kind_of_key_reads_and_writes_as_in_numpy(make_pair, steps):
    (buffer, own), rng = make_pair(IMAGE, steps), np.random.default_rng(0)
    for key in KEYS:
        want = own.observations[key]
        np.testing.assert_array_equal(np.asarray(buffer.observations[key]), want, str(key), strict=True)
        own.observations[key] = buffer.observations[key] = rng.integers(256, size=np.shape(want))
        np.testing.assert_array_equal(buffer.observations, own.observations, str(key))
    with pytest.raises(IndexError):
        buffer.observations[6]


@pytest.mark.parametrize(
    "change",
    [
        "b.rewards *= 2",
        "b.rewards[1:3] += 1",
        "b.rewards[2][1] = 7",
        "part = b.rewards[:4]; b.rewards[0] = 5; part[1] = 6; part -= 1",
        "b.rewards = np.clip(b.rewards, -1, 1)",
        "np.negative(b.rewards, out=b.rewards)",
        "np.add.at(b.rewards, [1, 1], 3)",
        "b.rewards[b.rewards > 0] = b.rewards.mean()",
        "b.rewards.fill(3)",
        "b.dones[b.timeouts[:] == 0] = 1",
        "b.timeouts[:] = 0",
        "b.observations['a.b'] *= 2",
        "b.next_observations = {k: v[::-1].copy() for k, v in b.observations.items()}",
    ],
)
def test_a_write_reaches_the_table_and_the_next_sample(make_pair, change):
    pair = make_pair(NESTED, 15)
    for buffer in pair:
        buffer.sample(2000)
        exec(change, {"b": buffer, "np": np})
    assert_same_arrays(*pair)
    assert_alike(*pair)


@pytest.mark.parametrize(
    "change",
    [
        "np.asarray(b.rewards)[0] = 1",
        "b.rewards.reshape(-1)[0] = 1",
        "b.rewards[:3].fill(1)",
        "b.rewards[:3][0][0] = 1",
        "b.rewards[:3].T[0] += 1",
        "b.rewards.sort()",
        "np.copyto(b.rewards[:], 1)",
        "np.copyto(b.rewards, 1)",
        "b.rewards = np.ones(3)",
        "b.dones[0] = 0.5",
        "b.dones[0] = 1 - b.dones[0]",  # the table has episodes
        "b.observations[0] = 7",  # and shared frames
        "b.pos = 1",
    ],
)
def test_a_write_that_cannot_reach_the_table_raises(make_pair, change):
    buffer, own = make_pair(IMAGE, 4, n_steps=2, gamma=1, frame_stack=2)
    with pytest.raises((ValueError, TypeError)):
        exec(change, {"b": buffer, "np": np})
    assert_same_arrays(buffer, own)


def test_a_write_to_a_removed_row_raises(make_pair):
    buffer, _ = make_pair(BOX, 4)
    buffer.table.remove([0])
    with pytest.raises(replayring.NotFoundError, match="no row"):
        buffer.rewards[0, 0] = 1


@pytest.mark.parametrize(("count", "pos"), [(4, 4), (6, 0), (6, 2)])
def test_filling_the_arrays_and_then_setting_pos_stores_the_rows(make_pair, count, pos):
    pair, (_, source) = make_pair(IMAGE, 1, frame_stack=2), make_pair(IMAGE, 15)
    for buffer in pair:
        for name in NAMES:
            getattr(buffer, name)[1:count] = getattr(source, name)[1:count]
    pair = copy.deepcopy(pair[0]), pair[1]
    for buffer in pair:
        buffer.full, buffer.pos = count == 6, pos
    fill(1, *pair)
    assert_same_arrays(*pair)
    assert pair[0].table.size() == 2 * pair[1].size()
    pair[0].close()


def test_a_subclass_may_add_by_writing_the_arrays(client, server):
    class ByHand(replayring.sb3.ReplayBuffer):
        add = buffers.ReplayBuffer.add

    with closing(ByHand(6, BOX, CHOICE, "cpu", 2, url=server.url)) as buffer:
        fill(8, buffer, own := buffers.ReplayBuffer(6, BOX, CHOICE, "cpu", 2))
        assert_same_arrays(buffer, own)
        assert_alike(buffer, own)


def test_the_arrays_show_what_others_added_or_cleared(ours):  # noqa: F811
    actor, trainer = (ours(5, spaces.Discrete(9), CHOICE, table="shared") for _ in range(2))
    for step in range(7):
        (trainer if step == 2 else actor).add(step, 0, 0, 0, False, [{}])
        actor.size(), trainer.size()
    assert (trainer.observations[:, 0, 0].tolist(), trainer.pos) == ([5, 6, 2, 3, 4], 2)
    actor.reset()
    assert (trainer.observations.any(), trainer.pos, trainer.full) == (False, 0, False)
