"""The TorchRL buffers behave as the library's own do."""

import copy
import io
import multiprocessing
import pickle
import threading
import weakref
from contextlib import closing
from functools import partial
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import numpy as np
import pytest
import torch
from tensordict import TensorDict, UnbatchedTensor, assert_close, lazy_stack
from torchrl import data as theirs
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import CatFrames, GymEnv, MultiStepTransform, ObservationNorm, RewardScaling
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

import replayring
from replayring import torchrl as ours
from replayring._data.keys import escape, unescape

PRIORITIZED = {"alpha": 0.7, "beta": 0.5, "eps": 1e-3}


@pytest.fixture
def make(client, server):
    """Makes one of our buffers, or with module=theirs the library's."""
    made = []

    def make(capacity=20, module=ours, **keywords):
        name = "TensorDictPrioritizedReplayBuffer" if "alpha" in keywords else "TensorDictReplayBuffer"
        keywords.setdefault("storage", theirs.LazyTensorStorage(capacity))
        if module is theirs:
            return getattr(theirs, name)(**keywords)
        made.append(getattr(ours, name)(url=server.url, **keywords))
        return made[-1]

    yield make
    for buffer in made:
        buffer.close()


def rows(*batch_size):
    torch.manual_seed(0)
    agents = TensorDict({"obs": torch.randn(*batch_size, 2, 3)}, [*batch_size, 2])
    return TensorDict(
        {
            "pixels": torch.randint(256, (*batch_size, 2, 2), dtype=torch.uint8),
            "_hidden state.0": torch.randn(*batch_size, 2).bfloat16(),
            "next": {"reward": torch.randn(*batch_size, 1), "done": torch.rand(*batch_size, 1) < 0.5},
            "agents": agents,
            "7": torch.randint(2**62, batch_size),
        },
        batch_size,
    )


def assert_same(got, want):
    got, want = got.exclude("_id"), want.exclude("_id")
    assert (got.batch_size, got.names) == (want.batch_size, want.names)
    assert set(got.keys(True)) == set(want.keys(True))
    for key, value in want.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(got[key], value)
        else:
            assert (got[key].batch_size, got[key].names) == (value.batch_size, value.names)


def assert_samples_alike(buffer, reference):
    """Compares a sample of each row, which includes its index and its weight."""

    def each_row(source):
        sample = source.sample(3000)
        index, first = np.unique(sample["index"].reshape(3000, -1)[:, 0], return_index=True)
        assert len(index) == len(source)
        return sample[torch.from_numpy(first)]

    torch.manual_seed(0), np.random.seed(0)  # noqa: NPY002
    assert_same(each_row(buffer).exclude("td_error"), each_row(reference).exclude("td_error"))


@pytest.mark.parametrize("batch_size", [(6,), (6, 4)])
@pytest.mark.parametrize("keywords", [{}, PRIORITIZED])
def test_samples_equal_the_librarys(make, batch_size, keywords):
    pair = make(**keywords), make(module=theirs, **keywords)
    for buffer in pair:
        data = rows(*batch_size)
        assert buffer.extend(data[:3]).tolist() == [0, 1, 2]
        assert buffer.add(data[3]) == 3
        buffer.extend(lazy_stack([data[4], data[5]]))
        assert (len(buffer), buffer.write_count) == (6, 6)
    assert_samples_alike(*pair)
    for index in 2, slice(1, None, 2), torch.tensor([4, 0, 4]):
        assert_same(pair[0][index], pair[1][index])
    assert_close(pair[0]["next"], pair[1]["next"])


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "median", "sum"])
def test_priorities_give_the_librarys_weights(make, reduction):
    pair = [make(module=module, reduction=reduction, **PRIORITIZED) for module in (ours, theirs)]
    for buffer in pair:
        data = rows(6, 4)
        buffer.extend(data)
        errors = {"td_error": 0.5 + torch.rand(6, 4, 1), "index": torch.arange(6)[:, None].expand(6, 4)}
        buffer.update_tensordict_priority(TensorDict(errors, [6, 4]))
        buffer.update_priority(torch.tensor([0, 1]), torch.tensor([9.0, 0.4]))
        buffer.update_priority(2, 3.0)
        buffer.extend(data[:1])  # with the largest priority so far
        LinearScheduler(buffer.sampler, "beta", 1.0, 2).step()
    assert_samples_alike(*pair)


def test_rows_may_bring_priorities_and_a_sample_may_be_added_again(make):
    buffer = make(**PRIORITIZED)
    buffer.extend(rows(2).set("td_error", torch.tensor([2.0, 5.0])))
    buffer.extend(buffer.sample(1).set("td_error", torch.tensor([3.0])))
    buffer.extend(rows(1).set("td_error", torch.tensor([3.0])), update_priority=False)
    buffer.add(rows())
    assert buffer.table.scan().priorities.tolist() == [2, 5, 3, 5, 5]
    without = make(**PRIORITIZED)
    without.extend(rows(1))
    without.extend(without.sample(1).set("td_error", torch.tensor([3.0])))
    assert (without.table.scan().priorities.tolist(), "td_error" in without.table.fields) == ([1, 3], False)


def test_empty_entries_and_the_names_of_axes_come_back(make):
    data = rows(3, 4).refine_names("env", "the time")
    data["agents"].names = ["env", "the time", "agent"]
    data["info"], data["next", "info"] = {}, {"deeper": {}}
    data["priority_weight"] = torch.rand(3, 4)
    pair = make(), make(module=theirs)
    for buffer in pair:
        buffer.extend(data[:2].clone())
        buffer.add(data[2].clone().rename(None))
    assert pair[0].sample(1)["agents"].names == [None, "the time", "agent"]
    assert_samples_alike(*pair)


def test_a_transform_finds_the_axis_of_time(make):
    steps = {"obs": torch.arange(6.0).reshape(1, 3, 2, 1), "next": {"done": torch.zeros(1, 3, 2, 1).bool()}}
    pair = [
        make(module=module, transform=CatFrames(N=2, dim=-1, in_keys=["obs"], out_keys=["stack"]))
        for module in (ours, theirs)
    ]
    for buffer in pair:
        buffer.extend(TensorDict(steps, [1, 3, 2], names=[None, "time", None]))
    assert_close(pair[0].sample(1), pair[1].sample(1))


def test_the_first_rows_fix_the_names_of_axes(make):
    named, unnamed = make(), make()
    named.extend(rows(1, 2, 2).refine_names(None, "env", "time"))
    with pytest.raises(replayring.InvalidError, match=r"an axis is named '\w+', want"):
        named.extend(rows(1, 2, 2).refine_names(None, "time", "env"))
    unnamed.extend(rows(1, 2))
    unnamed.extend(rows(1, 2).refine_names(None, "time"))
    assert (len(named), len(unnamed), unnamed[:].names) == (1, 2, [None, None])


def agents(*members, axis=1):
    return lazy_stack([TensorDict(member, [3]) for member in members], axis)


def test_agents_keep_their_own_keys_and_shapes(make):
    one, wide = torch.arange(3.0), torch.rand(3, 2)
    data = TensorDict({"team": agents({"x": one}, {"x": wide, "in": {"y": -one}})}, [3])
    buffer = make()
    buffer.extend(data.clone())
    buffer.add(data[1].clone())
    buffer.extend(lazy_stack([data[2].clone(), data[0].clone()]))
    sample = buffer.sample(20)
    source = torch.tensor([0, 1, 2, 1, 2, 0])[sample["index"]]
    for agent in range(2):
        assert_same(sample["team"][:, agent], data["team"][:, agent][source])


def test_entries_that_a_table_would_lose_are_refused(make):
    one, buffer = torch.ones(3), make()
    for data, message in [
        (agents({"x": one}, {"x": one, "y": one}, axis=0), r"lazy stack.* of y$"),
        (agents({"in": {"x": one}}, {"in": {"y": one}}, axis=0), r"in\.x, in\.y"),
        (TensorDict({"team": UnbatchedTensor(one)}, [3]), "'team' is a ragged or unbatched"),
        (TensorDict({}, [3]).set_non_tensor("thing", object()), "'thing' holds"),
        (TensorDict({}, [3]).set_non_tensor("pair", (1, 2)), "'pair' holds"),
    ]:
        with pytest.raises(replayring.InvalidError, match=message):
            buffer.extend(data)
    assert len(buffer) == 0


def test_text_of_any_length_is_kept_and_rewritten(make):
    buffer, texts = make(4), ["", "é\0😀", "x" * 62, "long " * 200]
    for text in texts:
        buffer.add(TensorDict({"x": torch.ones(2), "next": {"task": text}}))
    assert buffer["next", "task"] == texts
    buffer[3] = buffer[1]
    buffer[0] = TensorDict({"next": {"task": "y" * 3000}})
    assert buffer[:]["next", "task"] == ["y" * 3000, texts[1], texts[2], texts[1]]
    sample = buffer.sample(9)
    assert sample["next", "task"] == [buffer[i]["next", "task"] for i in sample["index"]]

    steps = make()
    steps.extend(lazy_stack([lazy_stack([TensorDict(say=f"{i}{t}") for t in "ab"]) for i in range(2)]))
    assert steps["say"] == [["0a", "0b"], ["1a", "1b"]]


def test_a_new_key_is_zero_in_the_other_rows(make):
    buffer = make()
    for data in {"x": [1]}, {"x": [2], "value": [0.5]}, {"x": [3]}:
        buffer.extend(TensorDict(data, [1]))
    assert (buffer["x"].tolist(), buffer["value"].tolist()) == ([1, 2, 3], [0, 0.5, 0])
    resumed = make()
    resumed.load_state_dict(saved_and_loaded(buffer.state_dict()))
    resumed.add(TensorDict(x=4))
    assert resumed["value"].tolist() == [0, 0.5, 0, 0]


def test_a_table_of_version_0_1_0_keeps_its_spelling_of_keys(client, make):
    client.create_table("old", capacity=20, fields={"obs.key--x0": "int64"}).append({"obs.key--x0": [7]})
    buffer = make(table="old")
    buffer.add(TensorDict({"obs": {"0": 8}}))
    assert (buffer["obs", "0"].tolist(), list(buffer.table.fields)) == ([7, 8], ["obs.key--x0"])


def test_the_entry_that_gives_priorities_is_stored(make):
    buffer, data = make(priority_key=("next", "gain"), **PRIORITIZED), rows(2)
    buffer.extend(data.clone().set(("next", "gain"), torch.tensor([2.0, 5.0])))
    buffer.add(data[0])
    torch.testing.assert_close(buffer["next", "gain"], torch.tensor([2, 5, torch.nan]), equal_nan=True)
    assert buffer.table.scan().priorities.tolist() == [2, 5, 5]


def numbered(start, *shape):
    return TensorDict({"x": torch.arange(start, start + np.prod(shape)).reshape(shape)}, shape)


T = torch.tensor
INDEXES = [0, -1, slice(None), slice(1, None, 2), [2, 0, 2], T([[0, 1], [2, 2]]), T([True, False, True])]
INDEXES += [(1, 1), (T([2, 1]), T([0, 1])), (slice(None), 0), (..., 1), (slice(1, 3), T([1, 0]))]


@pytest.mark.parametrize("ndim", [1, 2])
def test_reads_and_writes_by_index_equal_the_librarys(make, ndim):
    pair = [make(module=m, storage=theirs.LazyTensorStorage(3**ndim, ndim=ndim)) for m in (ours, theirs)]
    for buffer in pair:
        buffer.extend(numbered(0, 2, 3) if ndim == 1 else numbered(0, 3, 2))
        buffer.extend(numbered(9, 3, 3))
    for step, index in enumerate(INDEXES[2 * (ndim - 1) :]):  # with ndim=2, TorchRL takes no integer
        assert pair[0][index]["x"].tolist() == pair[1][index]["x"].tolist(), index
        value = pair[1][index].select("x") + 100 * step
        for buffer in pair:
            buffer[index] = value.clone()
        assert pair[0]["x"].tolist() == pair[1]["x"].tolist(), index
    for change in [
        lambda buffer: buffer.set_("x", numbered(50, 3, 3)["x"]),
        lambda buffer: buffer.set_at_("x", T([7, 8, 9]), 1),
        lambda buffer: buffer.set_at_("x", T([[1, 2, 3]]), T([2])),
        lambda buffer: buffer.update_({"x": numbered(70, 3, 3)["x"]}),
    ]:
        change(pair[0]), change(pair[1])
        assert pair[0]["x"].tolist() == pair[1]["x"].tolist()
    pair[0]["x"] = numbered(0, 3, 3)["x"]
    assert pair[0]["x"].ravel().tolist() == [*range(9)]
    for wrong in 3, -4, [0, 5]:
        with pytest.raises(IndexError):
            pair[0][wrong]


def test_slots_follow_the_librarys_through_any_history(make):
    rng, pair = np.random.default_rng(0), (make(7), make(7, module=theirs))
    for step in range(60):
        data, action = numbered(100 * step, rng.integers(1, 7)), rng.random()
        if action < 0.15:
            [buffer.empty(empty_write_count=action < 0.1) for buffer in pair]
        elif action < 0.3 and len(pair[0]):  # from either kind of buffer, into a new one
            state, pair = copy.deepcopy(pair[step % 2].state_dict()), (make(7), pair[1])
            pair[0].load_state_dict(state)
        else:
            assert pair[0].extend(data.clone()).tolist() == pair[1].extend(data).tolist()
            sample = pair[0].sample(4)
            assert_close(sample, pair[1][sample["index"]])
        assert len({(len(each), each.write_count, each.writer._cursor) for each in pair}) == 1


def test_slots_restart_when_somebody_else_empties_the_table(make):
    buffer, other = make(4, table="run"), make(4, table="run")
    buffer.extend(numbered(0, 3))
    other.empty()
    assert buffer.extend(numbered(10, 2)).tolist() == [0, 1]
    other.empty()
    other.extend(numbered(0, 3))
    sample = buffer.sample(9)
    assert sample["index"].tolist() == sample["x"].tolist()


@pytest.mark.parametrize("within", [False, True])
def test_a_late_priority_misses_the_row_that_took_its_place(make, within):
    buffer = make(4, sampler=theirs.PrioritizedSampler(4, 1, 1, 0, max_priority_within_buffer=within))
    added = buffer.extend(rows(4))
    late = buffer.sample(64).set("td_error", torch.full((64,), 0.25))
    new = buffer.extend(rows(2))
    buffer.sample(64)
    for update in [
        lambda: buffer.update_tensordict_priority(late[torch.randperm(64)[:50]].clone()),
        lambda: buffer.update_priority(late["index"][:50], 0.25),
        lambda: buffer.update_priority(late["index"].clone(), 0.25),
        lambda: buffer.update_priority(added, 0.25),
    ]:
        buffer.update_priority(torch.arange(4).flip(0), 1.0)
        update()
        assert buffer.sampler._sum_tree[torch.arange(4)].tolist() == [1, 1, 0.25, 0.25]
    buffer.update_priority(new, 0.5)
    assert buffer.sampler._sum_tree[torch.arange(4)].tolist() == [0.5, 0.5, 0.25, 0.25]
    assert buffer.ids([0, 2]).tolist() == [4, 2]
    buffer.empty()
    buffer.extend(rows(4))
    buffer.update_tensordict_priority(late)
    assert buffer.sampler._sum_tree[torch.arange(4)].tolist() == [1] * 4


def test_an_index_is_known_for_as_long_as_it_lives(make):
    buffer = make(4, **PRIORITIZED)
    added = buffer.extend(numbered(0, 4))
    late = buffer.sample(9)["index"]
    for step in range(260):
        buffer.add(TensorDict(x=step))
    for index in added, late, late[:3], late.clone():
        buffer.update_priority(index, 0.25)
    assert buffer.table.scan().priorities.tolist() == [1] * 4
    held = weakref.ref(added.untyped_storage())
    del added
    assert held() is None


@pytest.mark.parametrize("sampler", [theirs.RandomSampler, theirs.SamplerWithoutReplacement])
def test_ids_are_those_of_the_rows_that_were_sampled(make, sampler):
    buffer = make(4, sampler=sampler())
    buffer.extend(numbered(0, 4))
    samples = buffer.sample(2), buffer.sample(2)
    buffer.extend(numbered(4, 4))
    for sample in samples:
        assert buffer.ids(sample["index"]).tolist() == sample["x"].tolist()


def test_a_sample_gives_priorities_to_its_rows_however_the_slots_are_numbered(make):
    first, other = make(5, table="run", **PRIORITIZED), make(5, table="run", **PRIORITIZED)
    first.extend(numbered(0, 2))
    first.empty()
    first.extend(numbered(2, 7))
    sample = first.sample(60)
    other.update_tensordict_priority(sample.set("td_error", sample["x"].float()))
    assert first.table.scan().priorities.tolist() == [4, 5, 6, 7, 8]
    first.table.remove([4])
    assert len(first) == 4
    first.update_tensordict_priority(sample[1:].clone().set("td_error", sample["x"][1:] + 10.0))
    assert first.table.scan().priorities.tolist() == [15, 16, 17, 18]
    replaced = first.sample(2).set("index", T([3, 0])).set("_id", T([5, 8])).set("td_error", T([1.0, 2]))
    first.update_tensordict_priority(replaced)
    assert first.table.scan().priorities.tolist() == [2, 16, 17, 1]


def test_an_extend_is_one_request_until_others_can_reach_the_table(make, monkeypatch):
    buffer = make(4)
    buffer.extend(numbered(0, 3))
    with monkeypatch.context() as patch:
        patch.delattr(replayring.Table, "scan"), patch.delattr(replayring.Table, "info")
        assert buffer.extend(numbered(0, 3)).tolist() == [3, 0, 1]
    buffer.table.clear()
    assert buffer.extend(numbered(0, 3)).tolist() == [0, 1, 2]


def test_each_role_does_its_own_work(start_server, tmp_path, monkeypatch):
    tokens = ", ".join(f"{role}: {{role: {role}, secret: as-{role}}}" for role in ("append", "train"))
    table = "{capacity: 4, fields: {x: {dtype: int64}}}"
    (tmp_path / "server.yaml").write_text(f"tables: {{run: {table}}}\ntokens: {{{tokens}}}")
    url = start_server("--config", tmp_path / "server.yaml").url

    def buffer_of(role):
        monkeypatch.setenv("REPLAYRING_TOKEN", f"as-{role}")
        return closing(ours.TensorDictReplayBuffer(storage=4, url=url, table="run"))

    saved = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(4))
    saved.extend(numbered(0, 1))
    with buffer_of("append") as actor, buffer_of("train") as trainer:
        trainer.empty()
        trainer.load_state_dict(saved.state_dict())
        assert [actor.extend(numbered(start, 2)).tolist() for start in (1, 3)] == [[1, 2], [3, 0]]
        assert trainer["x"].tolist() == [4, 1, 2, 3]


def test_transforms_apply_on_the_way_in_and_out(make):
    torch.manual_seed(0)
    steps = GymEnv("Pendulum-v1").rollout(12)
    pair = [make(module=module, transform=MultiStepTransform(3, 0.9)) for module in (ours, theirs)]
    for buffer in pair:
        buffer.append_transform(RewardScaling(1, 2, in_keys=[("next", "reward")]))
        for part in steps[:2], steps[2:]:
            buffer.extend(part.clone())
    assert len(pair[0]) == 9
    assert_samples_alike(*pair)


def test_a_collector_and_a_loss_train_through_it(make):
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    policy = QValueActor(torch.nn.Linear(4, 2), in_keys=["observation"], spec=env.action_spec)
    loss = DQNLoss(policy, action_space=env.action_spec)
    HardUpdate(loss, value_network_update_interval=1)
    buffer = make(100, batch_size=8, prefetch=2, **PRIORITIZED)
    collector = Collector(env, policy, frames_per_batch=10, total_frames=30, replay_buffer=buffer)
    for _, sample in zip(collector, buffer, strict=False):
        loss(sample)["loss"].backward()
        buffer.update_tensordict_priority(sample)
    collector.shutdown()
    assert len(buffer) == 30
    stored = buffer.table.get(sample["index"]).priorities
    np.testing.assert_allclose(stored, sample["td_error"].reshape(-1), rtol=1e-5)


def test_a_collectors_worker_process_writes_to_the_same_table(make, monkeypatch):
    # A fork spares the worker the import of torch. The next test covers what a spawned one is sent.
    monkeypatch.setattr("torchrl._utils._get_default_mp_start_method", lambda: "fork")
    buffer = make(100, **PRIORITIZED)
    workers = [partial(GymEnv, "CartPole-v1")]
    collector = MultiSyncCollector(workers, frames_per_batch=10, total_frames=20, replay_buffer=buffer)
    try:
        for _ in collector:
            pass
    finally:
        collector.shutdown()
    assert len(buffer) >= 20
    assert buffer.sample(5)["next", "observation"].shape == (5, 4)


def test_any_pickler_shares_the_table_while_a_process_is_spawned(make, monkeypatch):
    buffer = make(4, **PRIORITIZED)
    buffer.extend(numbered(0, 3))
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing.context._tls, "spawning_popen", object(), raising=False)
        sent = cloudpickle.dumps(buffer)
    pickle.loads(sent).empty()
    assert buffer.extend(numbered(0, 2)).tolist() == [0, 1]


def test_slots_restart_when_a_fork_empties_the_table(make):
    buffer = make(4)
    buffer.extend(numbered(0, 3))
    child = multiprocessing.get_context("fork").Process(target=buffer.empty)
    child.start(), child.join()
    assert buffer.extend(numbered(0, 2)).tolist() == [0, 1]


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_generator_repeats_the_draws_and_held_samples_stay(make, prefetch):
    runs = []
    for seed in 1, 1, 2:
        buffer = make(batch_size=16, prefetch=prefetch, generator=torch.Generator().manual_seed(seed))
        buffer.extend(data := rows(20))
        samples = [buffer.sample() for _ in range(9)]
        for sample in samples:
            assert_same(sample.exclude("index"), data[sample["index"]].exclude("index"))
        runs.append([sample["index"].tolist() for sample in samples])
    assert runs[0] == runs[1] != runs[2]


def test_the_state_holds_rows_and_priorities(make):
    saved, loaded, file = make(**PRIORITIZED), make(**PRIORITIZED), io.BytesIO()
    saved.extend(rows(5).set("td_error", torch.arange(1.0, 6)))
    torch.save(saved.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_samples_alike(loaded, saved)

    other = make(**PRIORITIZED)
    other.extend(rows(3).select("pixels"))
    with pytest.raises(replayring.InvalidError, match="want both or none"):
        other.load_state_dict(make(module=theirs).state_dict())
    for data, message in (
        (rows(2).select("7"), "lack 'pixels'"),
        (TensorDict(pixels=[1], batch_size=1), "want uint8"),
    ):
        saved = make(**PRIORITIZED)
        saved.extend(data)
        with pytest.raises(replayring.InvalidError, match=message):
            other.load_state_dict(saved.state_dict())
    assert len(other) == 3
    other.empty()
    assert (len(other), other[:].batch_size) == (0, (0,))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@pytest.mark.parametrize("keywords", [{}, PRIORITIZED, {"prefetch": 2}])
def test_a_resumed_buffer_goes_on_as_the_saved_one_does(make, keywords):
    def new(seed, batch_size):
        norm = ObservationNorm(loc=float(seed), scale=2.0, in_keys=[("next", "reward")])
        generator = torch.Generator().manual_seed(seed)
        return make(batch_size=batch_size, generator=generator, transform=norm, **keywords)

    saved, resumed = new(1, 8), new(2, 5)
    saved.extend(rows(3).set("td_error", torch.ones(3)))
    saved.empty(empty_write_count=False)
    saved.extend(rows(15).set("td_error", torch.arange(1.0, 16)))
    saved.sampler.beta = 0.9
    saved.sample()
    resumed.load_state_dict(saved_and_loaded(saved.state_dict()))
    for _ in range(4):
        assert_same(resumed.sample(), saved.sample())
    assert resumed.write_count == saved.write_count == 18


def test_a_state_that_does_not_fit_is_refused(make):
    large, small = make(5), make(4)
    large.extend(rows(5))
    small.extend(rows(1))
    with pytest.raises(replayring.InvalidError, match=r"5 rows were saved.*only 4"):
        small.load_state_dict(large.state_dict())
    assert len(small) == 1


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("is_private", [False, True])
def test_a_deep_or_saved_copy_has_its_own_rows_and_outlives_the_original(make, is_private, duplicate, count):
    own_server = partial(ours.TensorDictPrioritizedReplayBuffer, storage=9)
    buffer = (own_server if is_private else make)(**PRIORITIZED)
    if count:
        buffer.extend(rows(count).set("td_error", torch.arange(1.0, 5)))
    twin = duplicate(buffer)
    twin.extend(rows(1).set("td_error", torch.tensor([7.0])))
    assert len(buffer) == count
    buffer.close()
    assert twin.table.scan().priorities.tolist() == [*range(1, count + 1), 7]
    assert twin.sample(2)["next", "reward"].shape == (2, 1)
    twin.close()


def test_a_buffer_whose_rows_are_gone_does_not_save_an_empty_state(make):
    buffer = make()
    shared = pickle.loads(ForkingPickler.dumps(buffer))
    shared.extend(rows(2))
    buffer.close()
    with pytest.raises(replayring.Error, match="closed"):
        buffer.state_dict()
    with pytest.raises(replayring.NotFoundError):
        shared.state_dict()


def test_a_named_table_is_copied_or_shared_only_when_that_is_plain(make):
    buffer = make(table="run")
    buffer.extend(rows(2))
    with pytest.raises(TypeError, match=r"'run' cannot be pickled.*state_dict"):
        pickle.dumps(buffer)
    deep = copy.deepcopy(buffer)
    for shared in copy.copy(buffer), pickle.loads(ForkingPickler.dumps(buffer)):
        shared.extend(rows(1))
    assert (len(buffer), len(deep)) == (4, 2)
    deep.close()


def test_a_copy_waits_for_the_first_rows_of_a_private_server():
    buffer = ours.TensorDictPrioritizedReplayBuffer(storage=9, batch_size=2, prefetch=1, **PRIORITIZED)
    shared = pickle.loads(ForkingPickler.dumps(buffer))
    with pytest.raises(replayring.NotReadyError):
        shared.sample()
    adder = threading.Timer(0.1, buffer.extend, [rows(1)])
    adder.start()
    assert shared.sample(wait=True)["index"].tolist() == [0, 0]
    adder.join()
    shared.close()
    assert len(buffer) == 1
    buffer.close()


def test_mistakes_are_refused_with_the_cause(make):
    buffer = make(**PRIORITIZED)
    buffer.extend(rows(2))
    for call, message in [
        (lambda: make(storage=theirs.ListStorage()), "a table reserves its room"),
        (lambda: make(reduction="mode", **PRIORITIZED), "reduction is 'mode'"),
        (lambda: buffer.extend([rows()]), "got a list"),
        (lambda: buffer.extend(rows()), "call add"),
        (lambda: buffer.extend(rows(2).exclude("pixels")), "pixels"),
        (lambda: buffer.update_priority([0, 1], [1, 2, 3]), "3 priorities for 2 rows"),
        (lambda: buffer.update_tensordict_priority(buffer.sample(1)), "no 'td_error'"),
        (lambda: buffer.update_priority(0, float("nan")), "(?i)nan"),
    ]:
        with pytest.raises(replayring.InvalidError, match=message):
            call()
    assert len(buffer) == 2


def test_any_key_comes_back_from_its_fields_name():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        key = "".join(rng.choice([*"- .é😀a2", "--", "20", "2d"], rng.integers(8)))
        assert unescape(escape(key)) == key
