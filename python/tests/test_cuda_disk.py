"""Tables on disk beside a GPU, on the simulated driver."""

import numpy as np
import pytest
from on_cudasim import late

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


def test_a_server_on_a_gpu_serves_a_cuda_trainer_from_disk(start_server, tmp_path, torch):
    client = replayring.connect(start_server("--device", "cuda", "--scratch-dir", tmp_path).url)
    rows = {"x": np.arange(64), "next_x": np.arange(64) + 1, "reward": np.ones(64, np.float32)}
    fields = {"x": "int64", "next_x": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}
    drawn = {}
    for device in "cuda", "disk":
        table = client.create_table(
            device,
            capacity=64,
            fields=fields,
            defaults={"terminated": False, "truncated": False},
            episodes={},
            device=device,
        )
        table.append({name: late(torch.Tensor, column) for name, column in rows.items()}, stream=0)
        with table.batches(32, seed=1, n_step=3, device="cuda") as batches:
            batch = next(batches)
            torch.cuda.synchronize()
            drawn[device] = {name: batch[name].peek().tolist() for name in rows}
    assert drawn["disk"] == drawn["cuda"]
    assert drawn["disk"]["next_x"] == [min(x + 3, 64) for x in drawn["disk"]["x"]]
