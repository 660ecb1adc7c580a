"""Where the drop-in buffers keep their rows on a server whose default is a GPU, on the simulated driver."""

import copy
import importlib
import pickle
from contextlib import closing

import numpy as np
import pytest

from replayring._adapters.home import Home

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


def sb3_buffer(**keywords):
    from gymnasium.spaces import Discrete

    from replayring.sb3 import ReplayBuffer

    buffer, one = ReplayBuffer(9, Discrete(2), Discrete(2), "cpu", **keywords), np.ones(1, int)
    buffer.add(one, one, one, one, one, [{}])
    assert buffer.sample(2).rewards.tolist() == [[1], [1]]
    return buffer


def torchrl_buffer(**keywords):
    from tensordict import TensorDict

    from replayring.torchrl import TensorDictReplayBuffer

    buffer = TensorDictReplayBuffer(storage=9, **keywords)
    buffer.add(TensorDict({"reward": 1.0}))
    assert buffer.sample(2)["reward"].tolist() == [1, 1]
    return buffer


@pytest.mark.parametrize("make", [sb3_buffer, torchrl_buffer])
def test_a_buffer_makes_its_table_on_the_host(client, server, make, caplog):
    assert client.create_table("other", capacity=1, fields={"x": "bool"}).info()["device"] == "cuda:0"
    for url in (server.url, None):
        with closing(make(url=url)) as buffer, closing(pickle.loads(pickle.dumps(buffer))) as loaded:
            assert buffer.table.info()["device"] == loaded.table.info()["device"] == "cpu"
    assert caplog.messages == []


@pytest.mark.parametrize("make", [sb3_buffer, torchrl_buffer])
def test_a_table_that_the_user_put_on_a_gpu_stays_there_with_a_warning(client, server, make, caplog):
    with closing(make(url=server.url)) as buffer:
        table = client.create_table("mine", capacity=9, fields=buffer.table.fields, device="cuda:1")
    make(url=server.url, table="mine").close()
    assert (table.info()["device"], table.size()) == ("cuda:1", 1)
    assert ["it is on cuda:1" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("is_private", [False, True])
def test_a_home_keeps_its_table_on_the_trainers_gpu(client, server, torch, is_private, caplog):
    with closing(Home(None if is_private else server.url, None, None, "cuda")) as home:
        table = home.open_table(capacity=2, fields={"x": "int64"})
        assert (table.info()["device"], home.is_on_gpu, home.client.tables()) == ("cuda:0", True, [home.name])
    assert caplog.messages == []


def test_a_home_whose_gpu_is_out_of_reach_uses_the_host(client, server, start_server, torch, caplog):
    with closing(Home([server.url, start_server().url], None, None, "cuda")) as home:
        table = home.open_table(capacity=2, fields={"x": "int64"})
        assert (table._spec.device, home.is_on_gpu) == ("cpu", False)
    assert ["several servers" in message for message in caplog.messages] == [True]


def test_a_home_warns_of_a_table_on_another_gpu(client, server, torch, caplog):
    client.create_table("mine", capacity=2, fields={"x": "int64"}, device="cuda:1")
    with closing(Home(server.url, "mine", None, "cuda")) as home:
        home.open_table(capacity=2, fields={"x": "int64"})
        assert not home.is_on_gpu
    assert ["UUID" in message for message in caplog.messages] == [True]


@pytest.fixture
def sb3():
    """Imported before the stand-in takes torch's place."""
    return importlib.import_module("replayring.sb3")


def test_a_stable_baselines3_buffer_draws_on_the_gpu_also_when_loaded(client, server, sb3, torch, caplog):
    class Device(str):
        type = "cuda"

    with closing(sb3_buffer(url=server.url, on_gpu=True)) as saved:
        assert saved.table.info()["device"] == "cpu"  # as the model's is
        buffer = copy.copy(saved)  # through the state that a pickle holds
    buffer.device = Device("cuda")  # as load_replay_buffer sets it
    with closing(buffer):
        ring = buffer._connect()
        assert [ring.draw(2, True)["reward"].tolist() for _ in range(3)] == [[1, 1]] * 3
        assert (buffer.table.info()["device"], ring._batches[1].is_on_gpu) == ("cuda:0", True)
    assert caplog.messages == []


@pytest.fixture
def cuda_storage():
    """Made with the real torch, before the stand-in takes its place."""
    from torchrl.data import LazyTensorStorage

    from replayring.torchrl import TensorDictPrioritizedReplayBuffer

    return TensorDictPrioritizedReplayBuffer, LazyTensorStorage(8, device="cuda:0")


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_torchrl_cuda_storage_keeps_its_rows_on_the_gpu(
    cuda_storage, server, torch, bytes_read, prefetch, caplog
):
    """A TensorDict cannot hold the stand-in's tensors, so this starts at the columns that one becomes."""
    kind, storage = cuda_storage
    pixels = np.arange(10, dtype=np.uint8)[:, None].repeat(4096, 1)
    with closing(
        kind(alpha=1, beta=1, storage=storage, batch_size=4, prefetch=prefetch, url=server.url)
    ) as buffer:
        slots, _ = storage.rows.append({"pixels": torch.Tensor.upload(pixels)})
        drawn = [
            buffer._draws.draw(storage.rows, 4, 1, lambda: 0, is_usual=True, timeout=0) for _ in range(4)
        ]
        assert (buffer.table.info()["device"], slots.tolist()) == ("cuda:0", [*range(8), 0, 1])
        assert buffer._draws._batches[4].is_on_gpu
        assert bytes_read() < 4096
        for batch, ids in drawn:
            assert batch["pixels"].download().tolist() == pixels[ids].tolist()
    assert caplog.messages == []
