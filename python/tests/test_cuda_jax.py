"""`to_jax` for a trainer that runs ahead of its GPU, on the simulated driver."""

import importlib.util
import weakref
from itertools import islice

import numpy as np
import pytest
from gpu.kit.sharing import gpu_batches, numbered_table, on_gpu, rows_of, seeded_ids
from on_cudasim import stand_in

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


@pytest.fixture
def jax(torch, monkeypatch):
    return stand_in("jax", monkeypatch)


@pytest.fixture
def to_jax(jax):
    """From a copy of the module, since other tests import it with the real JAX."""
    spec = importlib.util.find_spec("replayring.jax")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.to_jax


@pytest.mark.parametrize("steps", [12, 50])
def test_a_trainer_that_runs_ahead_gets_the_rows_that_were_drawn(client, to_jax, steps):
    table = numbered_table(client, "t")
    with gpu_batches(table, 8, seed=0) as batches:
        results = [to_jax(batch)["x"].donate().copy() for batch in islice(batches, steps)]
    assert not any(result.is_ready() for result in results[-12:])
    for result, ids in zip(results, seeded_ids(table, 8, steps), strict=True):
        assert np.array_equal(result, rows_of(ids))


def test_the_memory_that_is_held_is_bounded_and_given_back(torch, jax, to_jax, monkeypatch):
    sources, from_dlpack = weakref.WeakSet(), jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda x: (sources.add(x.block), from_dlpack(x))[1])
    batch = {"x": on_gpu(torch, rows_of(np.arange(2)))}
    for _ in range(100):
        last = to_jax(batch)["x"]
    assert len(sources) == 16
    last.block_until_ready()
    to_jax(batch)
    assert len(sources) == 1


def test_a_batch_need_not_be_on_torchs_current_gpu(torch, to_jax):
    x = on_gpu(torch, np.arange(4, dtype=np.int32))
    with torch.cuda.device(1):
        assert np.asarray(to_jax({"x": x})["x"]).tolist() == [0, 1, 2, 3]


def test_the_batch_may_be_written_to_at_once(torch, to_jax):
    x, zeros = on_gpu(torch, np.arange(4, dtype=np.int32)), on_gpu(torch, np.zeros(4, np.int32))
    arrays = to_jax({"x": x})
    assert x.copy_(zeros).tolist() == [0] * 4
    assert np.asarray(arrays["x"]).tolist() == [0, 1, 2, 3]


def test_64_bit_fields_are_narrowed_on_the_gpu(torch, to_jax, bytes_read):
    wide = {"i": np.arange(-500, 500), "u": np.arange(1000, dtype=np.uint64) << 22, "f": np.arange(1000) / 3}
    arrays = to_jax({name: on_gpu(torch, values) for name, values in wide.items()})
    assert bytes_read() == 2 * 16  # the range of each field of integers
    for name, values in wide.items():
        assert np.array_equal(arrays[name], values.astype(values.dtype.name.replace("64", "32")))
    with pytest.raises(replayring.InvalidError, match="'i' holds -2147483649"):
        to_jax({"i": on_gpu(torch, np.array([0, -(2**31) - 1]))})
