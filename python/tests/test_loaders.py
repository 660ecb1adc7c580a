"""A table feeds torch's DataLoader, and JAX."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import rollouts

import replayring

ROWS = 1000


@pytest.fixture
def table(client):
    row = {"obs": {"number": 0, "pair": np.zeros(2, np.float32)}}
    made = client.create_table("numbers", capacity=ROWS, like=row, sampler="prioritized")
    made.append({"obs": {"number": np.arange(ROWS), "pair": np.arange(2 * ROWS).reshape(-1, 2)}})
    return made


def draws(loader):
    batches = list(loader)
    for batch in batches:
        assert batch["obs"]["number"].tolist() == batch["_id"].tolist()
        assert batch["obs"]["pair"][:, 0].tolist() == (2 * batch["_id"]).tolist()
    return [tuple(batch["_id"].tolist()) for batch in batches]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_every_worker_pass_and_rank_draws_its_own_batches_and_a_seed_repeats_them(table, workers, persistent):
    import torch
    from torch.utils.data import DataLoader

    from replayring.torch import Dataset

    def two_passes(rank):
        torch.manual_seed(0)
        dataset = pickle.loads(pickle.dumps(Dataset(table, 16, steps=15, rank=rank)))
        options = {"multiprocessing_context": "fork", "persistent_workers": persistent} if workers else {}
        loader = DataLoader(dataset, batch_size=None, num_workers=workers, **options)
        assert len(loader) == 15
        return draws(loader) + draws(loader)

    first = two_passes(0)
    assert len(set(first + two_passes(1))) == 60
    assert two_passes(0) == first


def test_a_dataset_passes_options_on_and_refuses_wrong_ones(table):
    from replayring.torch import Dataset

    batch = next(iter(Dataset(table, 4, fields="obs.number", beta=1.0)))
    assert list(batch["obs"]) == ["number"]
    table.update(batch["_id"], priority=batch["_weight"] * 7)
    assert table.get(batch["_id"]).priorities.tolist() == [7] * 4
    with pytest.raises(TypeError, match="endless"):
        len(Dataset(table, 4))
    with pytest.raises(TypeError, match="betta"):
        Dataset(table, 4, betta=1)
    with pytest.raises(replayring.InvalidError, match="manual_seed"):
        Dataset(table, 4, seed=1)


def test_a_dataset_takes_offsets_as_field_steps(client):
    from replayring.torch import Dataset

    table = client.create_table(
        "t", capacity=8, fields={"x": "int64"}, episodes={"terminated": "", "truncated": ""}
    )
    table.append({"x": [5]}, stream=0)
    (batch,) = Dataset(table, 1, steps=1, field_steps={"x": range(2)})
    assert (batch["x"].tolist(), batch["_mask"]["x"].tolist()) == ([[5, 0]], [[True, False]])
    with pytest.raises(replayring.InvalidError, match="field_steps"):
        Dataset(table, 1, steps={"x": range(2)})


def test_workers_take_no_rows_from_a_queue(client):
    from torch.utils.data import DataLoader

    from replayring.torch import Dataset

    queue = client.create_table("queue", capacity=8, fields={"x": "int64"}, sampler="fifo")
    queue.append({"x": np.arange(8)})
    dataset = Dataset(queue, 2, steps=4)
    with pytest.raises(replayring.InvalidError, match="num_workers=0"):
        next(iter(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")))
    assert next(iter(DataLoader(dataset, batch_size=None)))["x"].tolist() == [0, 1]
    assert queue.size() == 6


def check_jax(table, ragged):
    import jax

    from replayring.jax import to_jax

    with table.batches(64) as batches:
        held = []
        for _ in range(20):  # more than there are slots, so an array that shared one would change
            batch = next(batches)
            held.append((batch.ids.tolist(), to_jax(batch, jax.devices("cpu")[0])))
        error = jax.jit(lambda b: b["obs"]["pair"][:, 1] * b["_weight"])(to_jax(batch))
        batch.update_priorities(error)
    np.testing.assert_array_equal(table.get(batch.ids).priorities, 2 * batch.ids + 1)
    for ids, arrays in held:
        assert set(arrays) == {"obs", "_weight", "_probability"}
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))
        assert arrays["obs"]["number"].tolist() == ids
        assert np.asarray(arrays["obs"]["pair"])[:, 0].tolist() == [2 * each for each in ids]

    arrays = to_jax(ragged.sample(2))
    assert (arrays["turn"]["ids"].tolist(), arrays["_length"]["tokens"].tolist()) == ([3, 4, 5] * 2, [3, 3])
    assert not {"text", "_group"} & {*arrays}

    wide = {"count": np.array([1, 2**31])}
    with pytest.raises(replayring.InvalidError, match="'count' holds 2147483648"):
        to_jax(wide)
    jax.config.update("jax_enable_x64", True)
    assert to_jax(wide)["count"].tolist() == [1, 2**31]


def test_jax_arrays_stay_as_they_were_drawn_and_lose_no_integer(client, table):
    ragged = rollouts.create(client, groups={"size": 1})
    ragged.append(rollouts.rows([3]))
    # JAX starts threads that would make the forks of later tests unsafe.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_jax, table, ragged).result()


def check_jax_copies(table):
    import jax
    import torch

    from replayring.jax import _adopt, to_jax

    for device in (None, "cpu"):
        with table.batches(64, device=device) as batches:
            next(batches)
            batch = next(batches)  # in a slot, whose alignment lets JAX use it in place
            want, arrays = batch["obs.pair"].tolist(), to_jax(batch)
            batch["obs.pair"][:] = -1
            assert arrays["obs"]["pair"].tolist() == want

    for dtype, fits, wrong in [
        (torch.int64, [-(2**31), 2**31 - 1], [-(2**31) - 1, 2**31]),
        (torch.uint64, [0, 2**32 - 1], [2**32, 2**64 - 1]),
    ]:
        assert to_jax({"x": torch.tensor(fits, dtype=dtype)})["x"].tolist() == fits
        for value in wrong:
            with pytest.raises(replayring.InvalidError, match=f"'x' holds {value},"):
                to_jax({"x": torch.tensor([1, value], dtype=dtype)})
    others = {
        "half": torch.ones(2, 3).bfloat16().T,
        "wide": torch.ones(2).double(),
        "none": torch.ones(0).long(),
    }
    assert [x.dtype.name for _, x in sorted(to_jax(others).items())] == ["bfloat16", "int32", "float32"]

    # What a GPU's tensors go through, here with the real JAX on the CPU.
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(40):
        copy = _adopt({"x": (source := torch.ones(64))})["x"]
        assert copy.unsafe_buffer_pointer() != source.data_ptr()
        assert step(copy).sum() == 128


def test_jax_arrays_share_no_memory_with_their_batch(table):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_jax_copies, table).result()
