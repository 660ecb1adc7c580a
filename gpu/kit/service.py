"""Checks the server's answers against NumPy."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_equal, assert_raises

import replayring


def rows_come_back_unchanged(client: replayring.Client) -> None:
    random = np.random.default_rng(1)
    rows = {
        "obs": random.integers(256, size=(150, 4, 84, 84), dtype=np.uint8),
        "action": random.standard_normal((150, 3)).astype(np.float16),
        "done": random.random(150) < 0.5,
    }
    table = client.create_table("rows", capacity=100, like={k: v[0] for k, v in rows.items()})
    for start in range(0, 150, 50):
        table.append({name: column[start : start + 50] for name, column in rows.items()})
    batch = table.sample(256, seed=1)
    assert_array_equal(batch.ids >= 50, True)
    for name, column in rows.items():
        assert_array_equal(batch[name], column[batch.ids])


def priorities_steer_the_draws(client: replayring.Client) -> None:
    sampler = {"kind": "prioritized", "alpha": 1, "epsilon": 0}
    table = client.create_table("priorities", capacity=4, fields={"x": "int64"}, sampler=sampler)
    ids = table.append({"x": np.arange(4)})
    old = table.update(ids, {"x": np.arange(4) * 10}, priority=np.array([0, 0, 5, 0], np.float32))
    assert_array_equal(old["x"], np.arange(4))
    assert_array_equal(table.sample(64)["x"], np.full(64, 20))


def graphs_compute_as_numpy_does(client: replayring.Client) -> None:
    random = np.random.default_rng(2)
    weights, x = random.random((17, 5), np.float32), random.random((1000, 17), np.float32)
    variable = client.variable("weights", weights)

    def compute(w: Any, x: Any) -> Any:
        y = np.exp(-(x @ w)) + np.sqrt(w[0])
        return np.where(y > 0, y, -y).mean(axis=0), (w * 3 + w).max(axis=1)

    graph = client.graph("g", lambda x: compute(variable.read(), x), inputs={"x": ("float32", (-1, 17))})
    (means, maxima), (want_means, want_maxima) = graph(x), compute(weights, x)
    assert_allclose(means, want_means, rtol=1e-4)
    assert_array_equal(maxima, want_maxima)


def concurrent_clients_see_whole_rows(client: replayring.Client) -> None:
    table = client.create_table("torn", capacity=64, fields={"a": ("int32", 999), "b": "int32"})

    def work(worker: int) -> None:
        for step in range(25):
            value = worker * 100 + step
            table.append({"a": np.full((16, 999), value, np.int32), "b": np.full(16, value, np.int32)})
            batch = table.sample(32)
            assert_array_equal(batch["a"] - batch["b"][:, None], 0)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def a_table_larger_than_the_card_is_refused(client: replayring.Client) -> None:
    table = client.create_table("small", capacity=4, fields={"x": "int64"})
    table.append({"x": 7})
    with assert_raises(replayring.OutOfSpaceError):
        client.create_table("huge", capacity=1 << 20, fields={"x": ("uint8", 1 << 20)})
    assert_equal(table.sample(3)["x"].tolist(), [7, 7, 7])
