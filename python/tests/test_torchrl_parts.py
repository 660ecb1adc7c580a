"""TorchRL's own samplers, writers, ensembles, checkpoints and trainers work on a table."""

import gc

import numpy as np
import pytest
import torch
from tensordict import TensorDict, assert_close, lazy_stack
from test_torchrl import PRIORITIZED, assert_samples_alike, make, numbered
from torchrl import data as theirs
from torchrl.collectors import Collector
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import GymEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate
from torchrl.trainers.algorithms import DQNTrainer

import replayring
from replayring import torchrl as ours

__all__ = ["make"]


def episodes(start, count, length=5):
    steps = torch.arange(start, start + count)
    done = (steps % length == length - 1)[:, None]
    return TensorDict({"x": steps, "episode": steps // length, "next": {"done": done}}, [count])


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: theirs.SliceSampler(slice_len=3, traj_key="episode"),
        lambda: theirs.SliceSampler(num_slices=2, end_key=("next", "done"), cache_values=True),
        lambda: theirs.SliceSamplerWithoutReplacement(slice_len=3, traj_key="episode"),
        lambda: theirs.PrioritizedSliceSampler(24, 0.7, 0.5, slice_len=3, traj_key="episode"),
        theirs.SamplerWithoutReplacement,
    ],
)
def test_the_librarys_samplers_draw_the_same_rows(make, sampler, ndim):
    runs = []
    for module in ours, theirs:
        storage, generator = theirs.LazyTensorStorage(24, ndim=ndim), torch.Generator().manual_seed(0)
        buffer = make(module=module, storage=storage, sampler=sampler(), generator=generator, batch_size=6)
        runs.append([])
        for start in 0, 10, 20:
            data = episodes(start, 10)
            buffer.extend(data if ndim == 1 else torch.stack([data, episodes(start + 100, 10)]))
            sample = buffer.sample()
            runs[-1].append((sample["x"].tolist(), sample["index"].tolist()))
    assert runs[0] == runs[1]


def test_slices_read_no_large_entry_of_other_rows_and_see_other_writers(make, monkeypatch):
    sampler = theirs.SliceSampler(slice_len=5, traj_key="episode", cache_values=True)
    buffer, writer = make(10, table="run", sampler=sampler), make(10, table="run")
    writer.extend(episodes(0, 10))
    buffer.sample(5)
    writer.extend(episodes(10, 7))
    reads, get = [], replayring.Table.get
    monkeypatch.setattr(
        replayring.Table,
        "get",
        lambda self, ids, fields: reads.append((len(ids), fields)) or get(self, ids, fields=fields),
    )
    assert buffer.sample(5)["x"].tolist() == [10, 11, 12, 13, 14]
    assert max(count for count, fields in reads if fields is None or "x" in fields) == 5
    writer["episode"] = torch.tensor([7, 8, 9, 9, 9, 9, 9, 0, 1, 2])
    assert buffer.sample(5)["x"].tolist() == [12, 13, 14, 15, 16]


def test_a_slice_that_is_overwritten_while_it_is_read_is_drawn_again(make):
    class Raced(theirs.SliceSampler):
        def sample(self, storage, batch_size):
            drawn = super().sample(storage, batch_size)
            if writer.write_count == 10:
                writer.extend(episodes(10, 7))
            return drawn

    writer = make(10, table="run")
    writer.extend(episodes(0, 10))
    buffer = make(10, table="run", sampler=Raced(slice_len=5, traj_key="episode"))
    assert buffer.sample(50)["x"].tolist() == [10, 11, 12, 13, 14] * 10


def test_a_custom_samplers_index_may_be_a_grid(make):
    class Grid(theirs.RandomSampler):
        def sample(self, storage, batch_size):
            return (torch.tensor([[0], [2]]), torch.tensor([[0, 1]])), {}

    buffer = make(storage=theirs.LazyTensorStorage(6, ndim=2), sampler=Grid())
    buffer.extend(numbered(0, 2, 3))
    assert buffer._sample(4)[0]["x"].tolist() == [[0, 3], [2, 5]]


def test_a_writer_that_chooses_slots_rewrites_rows(make):
    buffer = make(3, writer=theirs.TensorDictMaxValueWriter(rank_key="x"))
    buffer.extend(TensorDict({"x": [5.0, 1]}, [2]))
    buffer.extend(TensorDict({"x": [7.0, 0, 6, 9]}, [4]))
    assert sorted(buffer.table.scan()["x"]) == [6, 7, 9]


def test_the_given_storage_is_the_table_and_may_be_shared(make):
    storage = theirs.TensorStorage(numbered(0, 4))
    first = make(storage=storage, **PRIORITIZED)
    second = make(storage=storage, sampler=theirs.SamplerWithoutReplacement(), batch_size=3)
    second.extend(numbered(4, 2))
    assert first.table.scan()["x"].tolist() == [2, 3, 4, 5]
    assert storage[:]["x"].tolist() == [4, 5, 2, 3]
    assert sorted(x for batch in second for x in batch["x"].tolist()) == [2, 3, 4, 5]


def test_an_ensemble_draws_from_each_table(make):
    members = make(**PRIORITIZED), make(**PRIORITIZED)
    members[0].extend(numbered(0, 5)), members[1].extend(numbered(100, 5))
    sample = theirs.ReplayBufferEnsemble(*members, sample_from_all=True).sample(12)
    assert (sample["x"] // 100).tolist() == [[0] * 6, [1] * 6]


def test_alpha_follows_a_scheduler_and_reaches_the_table_once_it_rests(make):
    samplers = [theirs.PrioritizedSampler(20, **PRIORITIZED) for _ in range(2)]
    pair = make(sampler=samplers[0]), make(module=theirs, sampler=samplers[1])
    for buffer, sampler in zip(pair, samplers, strict=True):
        buffer.extend(numbered(0, 5).set("td_error", torch.arange(1.0, 6)))
        LinearScheduler(sampler, "alpha", 1.3, 2).step()
    assert_samples_alike(*pair)
    shares = torch.bincount(pair[0].sample(4000)["x"]) / 4000
    np.testing.assert_allclose(shares, np.arange(1, 6) / 15, atol=0.03)
    assert pair[0].table.info()["sampler"]["alpha"] == 0.7
    for _ in range(100):
        pair[0].sample(1)
    assert pair[0].table.info()["sampler"]["alpha"] == 1
    assert_samples_alike(*pair)


@pytest.mark.parametrize(("saver", "loader"), [(ours, ours), (ours, theirs), (theirs, ours)])
def test_dumps_go_both_ways(make, tmp_path, saver, loader):
    saved, loaded = make(6, module=saver, **PRIORITIZED), make(6, module=loader, **PRIORITIZED)
    for start in 0, 4:
        saved.extend(numbered(start, 4).set("td_error", torch.arange(1.0, 5) + start))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    for buffer in saved, loaded:
        assert buffer.extend(numbered(8, 1).set("td_error", torch.ones(1))).tolist() == [2]
    assert loaded["x"].tolist() == [6, 7, 8, 3, 4, 5]
    assert_samples_alike(loaded, saved)


@pytest.mark.parametrize("count", [0, 3])
def test_dumps_hold_text_and_several_environments(make, tmp_path, count):
    saved, loaded = (make(storage=theirs.LazyTensorStorage(8, ndim=2), **PRIORITIZED) for _ in range(2))
    for step in range(count):
        saved.add(lazy_stack([TensorDict(say=f"{env}{step}", td_error=step + 1.0) for env in "ab"]))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert (len(loaded), loaded.write_count) == (2 * count, count)
    if count:
        assert loaded["say"] == [["a0", "a1", "a2"], ["b0", "b1", "b2"]]
        assert loaded.table.scan().priorities.tolist() == pytest.approx([1, 1, 2, 2, 3, 3])


def test_priorities_reach_each_environments_step(make):
    buffer = make(storage=theirs.LazyTensorStorage(7, ndim=2), **PRIORITIZED)
    buffer.extend(numbered(0, 2, 5))
    sample = buffer.sample(200)
    assert sample["x"].tolist() == buffer.storage[sample["index"].unbind(-1)]["x"].tolist()
    buffer.update_tensordict_priority(sample.set("td_error", sample["x"].float()))
    stored = buffer.table.scan()
    assert stored.priorities.tolist() == stored["x"].tolist() == [1, 6, 2, 7, 3, 8, 4, 9]


def test_a_sampler_that_keeps_its_own_priorities_loads_the_tables(make):
    saved = make(**PRIORITIZED)
    loaded = make(sampler=theirs.PrioritizedSampler(20, **PRIORITIZED, max_priority_within_buffer=True))
    saved.extend(numbered(0, 3).set("td_error", torch.arange(1.0, 4)))
    loaded.load_state_dict(saved.state_dict())
    assert_samples_alike(loaded, saved)


def test_a_state_with_text_loads_into_a_larger_buffer_oldest_first(make):
    small, large = make(3, **PRIORITIZED), make(5, **PRIORITIZED)
    for i in range(4):
        small.add(TensorDict({"say": "x" * 50 * i, "td_error": i + 1.0}))
    large.load_state_dict(small.state_dict())
    assert [len(text) for text in large["say"]] == [50, 100, 150]
    assert large.table.scan().priorities.tolist() == [2, 3, 4]


def test_rows_on_several_servers(start_server, server):
    urls = [server.url, start_server().url]
    buffer = ours.TensorDictPrioritizedReplayBuffer(storage=4, url=urls, **PRIORITIZED)
    while len(buffer) < 8:
        data = numbered(buffer.write_count, 3)
        assert_close(buffer[buffer.extend(data)], data)
    sample = buffer.sample(20)
    assert_close(buffer[sample["index"]], sample.select("x", "index"))
    buffer.update_tensordict_priority(sample.set("td_error", sample["x"] + 1.0))
    state = buffer.state_dict()
    buffer.load_state_dict(state)
    assert_close(TensorDict(buffer.state_dict()["_sampler"]), TensorDict(state["_sampler"]))
    assert (buffer.table.scan().priorities == buffer.table.scan()["x"] + 1).sum() >= len(sample["x"].unique())
    buffer.close()
    with pytest.raises(replayring.InvalidError, match="one server"):
        ours.TensorDictReplayBuffer(storage=4, url=urls, sampler=theirs.SamplerWithoutReplacement())


def test_removed_rows_are_left_out(make):
    buffer = make(4)
    index = buffer.extend(numbered(0, 4))
    buffer.table.remove(buffer.ids(index[2]))
    assert (buffer["x"].tolist(), buffer[3]["x"], buffer[-2]["x"]) == ([0, 1, 3], 3, 1)
    with pytest.raises(IndexError, match="index 2 has no row"):
        buffer[2]
    buffer.table.remove([0, 1])
    assert (buffer["x"].tolist(), buffer.write_count) == ([3], 4)


def test_dropping_a_buffer_deletes_its_table_at_once(client, server):
    buffer = ours.TensorDictPrioritizedReplayBuffer(storage=4, url=server.url, **PRIORITIZED)
    buffer.extend(numbered(0, 2))
    buffer.sample(1)
    gc.disable()
    try:
        del buffer
        assert client.tables() == []
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:DQNTrainer")
def test_the_librarys_dqn_trainer_trains(make):
    torch.manual_seed(0)
    env, buffer = GymEnv("CartPole-v1"), make(100, batch_size=8, prefetch=2, **PRIORITIZED)
    policy = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=env.action_spec)
    loss = DQNLoss(policy, action_space=env.action_spec)
    weights = next(loss.parameters())
    before = weights.clone()
    DQNTrainer(
        collector=Collector(env, policy, frames_per_batch=10, total_frames=30),
        total_frames=30,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        replay_buffer=buffer,
        target_net_updater=HardUpdate(loss, value_network_update_interval=1),
        progress_bar=False,
        enable_logging=False,
    ).train()
    assert not torch.equal(weights, before)
    assert len(buffer) == 30
    assert len(set(buffer.table.scan().priorities)) > 5
