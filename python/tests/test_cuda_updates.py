"""batch.update, mixes and graph.batches with CUDA arrays, on the simulated driver."""

from itertools import islice

import numpy as np
import pytest
from gpu.kit.sharing import on_host
from on_cudasim import late
from test_batch_updates import latents, make, written

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


@pytest.mark.parametrize("sequence", [None, {"length": 4, "ends": "pad"}])
def test_fields_are_read_in_the_background_as_they_were_given(client, kind, sequence):
    table = make(client, sampler="prioritized", sequence=sequence)
    with table.batches(5) as batches:
        batch = next(batches)
        others, priorities = kind.upload(latents(batch["x"], 99)), late(kind, np.full(5, 7.0))
        latent = late(kind, latents(batch["x"]))
        step = latent.stream.record_event()
        batch.update({"state.latent": latent})
        batch.update_priorities(priorities)
        (latent.donate() if hasattr(latent, "donate") else latent).queue_copy(others)
        list(islice(batches, batches.prefetch))
        assert not step.query()
    assert written(table) == dict.fromkeys(batch["x"][batch.ids >= 0].tolist(), 1)
    assert set(table.get(batch.ids).priorities) == {7}


def test_a_bad_value_raises_later_and_the_iterator_goes_on(client, kind):
    table = make(client)
    with table.batches(2) as batches:
        with pytest.raises(replayring.InvalidError, match="shape"):
            next(batches).update({"x": late(kind, np.ones(3))})
        next(batches).update({"x": late(kind, np.full(2, 0.5))})
        with pytest.raises(replayring.InvalidError, match="an update with a CUDA array was not applied"):
            list(islice(batches, 6))
        next(batches)
    assert table.scan()["x"].tolist() == list(range(24))


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cpu", "cuda"), ("cpu", "cpu")])
def test_a_mix_is_drawn_into_the_trainers_gpu_and_updated_from_it(client, torch, devices, sampler):
    a, b = (
        make(client, "a", device=devices[0]),
        make(client, "b", first=100, device=devices[1], sampler=sampler),
    )
    both, want = replayring.mix({a: 3, b: 5}), {}
    with both.batches(seed=0, steps={"x": range(2)}, prefetch=0) as batches:
        expected = list(islice(batches, 4))
    with both.batches(seed=0, steps={"x": range(2)}, device="cuda") as batches:
        for step, (batch, same) in enumerate(zip(batches, expected, strict=False), 1):
            assert set(batch) == set(same)
            assert all(np.array_equal(on_host(batch[name]), same[name]) for name in same)
            batch.update({"state.latent": late(torch.Tensor, latents(same["x"][:, 0], step))})
            want |= dict.fromkeys(same["x"][:, 0].tolist(), step)
            if sampler == "prioritized":
                batch.update_priorities(late(torch.Tensor, np.full(8, 3.0)))
            assert batches.is_on_gpu == ("cuda" in devices)
    assert written(a) | written(b) == want
    assert sampler == "uniform" or set(b.get(same.ids[3:]).priorities) == {3}


def test_a_mix_of_two_servers_divides_cuda_arrays(client, start_server, kind):
    a, b = (
        make(client, "a"),
        make(replayring.connect(start_server().url), "b", first=100, sampler="prioritized"),
    )
    with replayring.mix({a: 3, b: 5}).batches() as batches:
        batch = next(batches)
        batch.update({"state.latent": late(kind, latents(batch["x"]))})
        batch.update_priorities(late(kind, batch["x"].astype(np.float32)))
    assert written(a) | written(b) == dict.fromkeys(batch["x"].tolist(), 1)
    assert np.array_equal(b.get(batch.ids[3:]).priorities, batch["x"][3:])


def test_a_graphs_results_go_to_the_device(client, torch):
    table = make(client)
    with client.graph("g", lambda: table.sample(4)).batches(device="cuda") as results:
        batch = list(islice(results, 3))[-1]
    assert batch["x"].is_cuda
    assert np.array_equal(table.get(batch.ids)["x"], on_host(batch["x"]))
    assert batch.ids.epoch == table.info()["timeline"]
