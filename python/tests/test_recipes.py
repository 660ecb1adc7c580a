"""Runs the recipes of docs/guide/graphs.md, and checks what they build against NumPy."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.device

PAGE = Path(__file__).parents[2] / "docs/guide/graphs.md"


@pytest.fixture
def page(client, server):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL))
    names = {}
    exec(code.replace("http://127.0.0.1:7420", server.url), names)
    return SimpleNamespace(**names)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_write_back_priorities_and_sample(page, rng):
    page.replay.append({"obs": rng.normal(size=(50, 4)), "reward": np.arange(50)})
    priorities, batch = np.ones(50), page.step([], [])
    for _ in range(3):
        error = rng.normal(size=50).astype(np.float32)[batch.ids]
        priorities[batch.ids] = np.abs(error)
        batch = page.step(batch.ids, error)
        q = (priorities + 1e-6) ** 0.6
        assert_array_equal(batch["reward"], batch.ids)
        assert_allclose(batch.probabilities, q[batch.ids] / q.sum(), rtol=1e-5)
        assert_allclose(batch.weights, (q[batch.ids] / q[batch.ids].min()) ** -0.4, rtol=1e-5)


def test_normalise_observations(page, rng):
    batches = [
        rng.normal([0, 100, -5, 1], [1, 10, 0.1, 0], (n, 4)).astype(np.float32) for n in (0, 1, 40, 0, 7)
    ]
    with ThreadPoolExecutor(3) as pool:
        ids = np.concatenate(list(pool.map(lambda obs: page.observe(obs=obs, reward=obs[:, 0]), batches)))
    seen = np.concatenate(batches).astype(np.float64)[np.argsort(ids)]
    assert_allclose(page.mean.read(), seen.mean(axis=0), rtol=1e-12)
    assert_allclose(page.squares.read() / page.count.read(), seen.var(axis=0), rtol=1e-10, atol=1e-20)
    batch = page.sample_normalised(32)
    want = (seen[batch["_id"]] - seen.mean(axis=0)) / np.sqrt(seen.var(axis=0) + 1e-8)
    assert_allclose(batch["obs"], want, atol=1e-4)
    assert_array_equal(batch["reward"], seen[batch["_id"], 0])


def test_blend_old_and_new_priorities(page, rng):
    priorities, error = rng.random(10), rng.normal(size=3)
    page.smoothed.append({"x": np.zeros(10)}, priority=priorities)
    assert page.blend([7, 2, 99], error).tolist() == [True, True, False]
    priorities[[7, 2]] = 0.9 * priorities[[7, 2]] + 0.1 * np.abs(error[:2])
    assert_allclose(page.smoothed.scan().priorities, priorities, rtol=1e-6)


def test_rewrite_stored_targets(page, rng):
    reward, old, value = rng.normal(size=(3, 6))
    terminated = np.arange(6) % 2 == 0
    page.targets.append({"reward": reward, "terminated": terminated, "target": old})
    moved = page.retarget([0, 1, 2, 3, 99], value[:5])
    want = np.where(np.arange(6) < 4, reward + 0.99 * value * ~terminated, old)
    assert_allclose(page.targets.scan()["target"], want, atol=1e-6)
    assert_allclose(moved, (want - old)[:5], atol=1e-6)


def test_change_several_variables_at_once(page):
    def act():
        version = 0
        while version < 30:
            page.policy["bias"].get(after=version, timeout=60)
            newer, tensors = page.fetch()
            assert newer > version
            assert_array_equal(tensors["weights"], np.full((4, 2), newer))
            assert_array_equal(tensors["bias"], np.full(2, -newer))
            version = newer

    with ThreadPoolExecutor(2) as pool:
        actors = [pool.submit(act) for _ in range(2)]
        for k in range(1, 31):
            assert page.publish(weights=np.full((4, 2), k), bias=np.full(2, -k)) == k
        for actor in actors:
            actor.result()


def test_drop_stale_rows_and_keep_successes(page, rng):
    rows = {
        "obs": rng.random((40, 4), np.float32),
        "success": rng.random(40) < 0.5,
        "policy": np.arange(40) % 8,
    }
    page.current.assign(7)
    fresh = rows["policy"] >= 5
    good = fresh & rows["success"]
    assert page.admit(**rows) == {"kept": fresh.sum(), "copied": good.sum()}
    page.current.assign(100)
    assert page.admit(**rows) == {"kept": 0, "copied": 0}
    for name, column in rows.items():
        assert_array_equal(page.recent.scan()[name], column[fresh])
        assert_array_equal(page.successes.scan()[name], column[good])
