"""Ragged values as CUDA arrays, on the simulated driver."""

import numpy as np
import pytest
from on_cudasim import late
from rollouts import create, ids_of, row, rows, text_of

from replayring import Field, Ragged

pytestmark = [pytest.mark.device, pytest.mark.cudasim]


def test_ragged_values_are_appended_and_updated_without_leaving_the_gpu(client, kind, bytes_read):
    table, values = create(client), np.array([1, 2, 3], np.int32)
    table.append(rows([1, 2]) | {"turn.ids": Ragged(late(kind, values), [1, 2])})  # maps and checks a slot
    bytes_read()
    ids = table.append(rows([2, 1]) | {"turn.ids": Ragged(late(kind, values), [2, 1])})
    old = table.update(ids, {"turn.ids": Ragged(late(kind, -values), [2, 1])})
    table.append(rows([1, 1, 1]) | {"turn.ids": late(kind, values[:, None])})
    table.append(row(3) | {"turn.ids": late(kind, values)})
    assert bytes_read() == 0
    assert old["turn.ids"].tolist() == [[1, 2], [3]]
    assert table.scan()["turn.ids"].tolist() == [[1], [2, 3], [-1, -2], [-3], [1], [2], [3], [1, 2, 3]]


def test_a_list_of_cuda_arrays_goes_in_by_an_append_or_a_writer(client, kind):
    table = create(client)
    given = rows([2, 0, 1]) | {"turn.ids": [late(kind, np.array(x, np.int32)) for x in ([7, 8], [], [9])]}
    table.append(given)
    with table.writer() as writer:
        writer.extend(given)
    assert table.scan()["turn.ids"].tolist() == [[7, 8], [], [9]] * 2


def test_a_consumer_gives_cuda_tensors_and_takes_them_in_an_ack(client, torch):
    more = {"ref": Field("float32", ragged="tokens", late=True)}
    consumers = {"score": {"needs": [], "lease": 60, "by": "group"}}
    table = create(client, more=more, consumers=consumers, groups={"size": 2})
    table.append(rows([1, 2, 3, 4]))
    with table.consumer("score").batches(1, device="cuda") as batches:
        for batch, numbers in zip(
            [table.consume("score", 1, device="cuda"), next(batches)], ([1, 2], [3, 4]), strict=True
        ):
            ids = batch["turn.ids"]
            assert all(x.is_cuda for x in (ids.values, ids.lengths, batch.ids, batch.has["ref"]))
            assert (ids.lengths.tolist(), batch["text"]) == (numbers, list(map(text_of, numbers)))
            assert [places.tolist() for places in batch.by_group().values()] == [[0, 1]]
            assert batch.ack({"ref": Ragged(ids.values, ids.lengths)}).all()
    assert table.scan()["ref"].tolist() == list(map(ids_of, [1, 2, 3, 4]))


def test_batches_stay_on_the_gpu_as_their_rows_grow(client, torch):
    table = create(client, capacity=1, ragged={"tokens": 4096, "text": 4096})
    with table.batches(64, device="cuda") as batches:
        for x in 1, 4000, 2:
            table.append(row(x))
            for _ in range(12):  # past those that were prefetched, and those that did not fit
                batch = next(batches)
            assert batches.is_on_gpu
            assert batch["turn.ids"].values.is_view_of_a_slot()
            assert (batch["turn.ids"].values.tolist(), batch["text"]) == (ids_of(x) * 64, [text_of(x)] * 64)
        batch.update({"turn.ids": Ragged(late(torch.Tensor, np.full(128, 9, np.int32)), [2] * 64)})
    assert table.scan()["turn.ids"].tolist() == [[9, 9]]
