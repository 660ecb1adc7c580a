"""Tables on one server."""

import pickle
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose, assert_array_equal

import replayring
from replayring import Field

pytestmark = pytest.mark.device

PRIORITIZED = {"kind": "prioritized", "alpha": 1, "epsilon": 0}
STEP = {"obs": "int32", "next_obs": "int32", "reward": "float32", "terminated": "bool", "truncated": "bool"}


def numbers(client, capacity=8, **options):
    return client.create_table("t", capacity=capacity, fields={"x": "float32"}, **options)


def steps(obs, reward=0.0, terminated=False):
    obs = np.array(obs)
    reward, terminated = np.broadcast_to(reward, obs.shape), np.broadcast_to(terminated, obs.shape)
    flags = {"terminated": terminated, "truncated": np.zeros(obs.shape, bool)}
    return {"obs": obs, "next_obs": obs + 1, "reward": reward, **flags}


def test_rows_and_batches_come_back_in_order(client):
    table = client.create_table("t", capacity=3, fields={"x": ("int16", [2])})
    assert table.append({"x": [1, 2]}).tolist() == [0]
    assert table.append({"x": [[3, 4], [5, 6], [7, 8]]}).tolist() == [1, 2, 3]
    assert table.append({"x": []}).tolist() == []
    assert_array_equal(table.scan()["x"], np.int16([[3, 4], [5, 6], [7, 8]]), strict=True)
    assert table.scan(2, 1).ids.tolist() == [2]
    rows = table.get([3, 0])
    assert (rows["x"].tolist(), rows.found.tolist()) == ([[7, 8], [0, 0]], [True, False])


def test_fields_may_be_described_in_any_usual_way(client):
    fields = {
        "a": np.uint8,
        "b": (torch.bfloat16, torch.Size([2])),
        "c": {"dtype": "int32", "shape": [1, 2]},
        "d": {"e": bool, "f": Field("float16", (3,))},
        "g": (np.dtype(">f8"), np.int64(5)),
    }
    assert client.create_table("t", capacity=np.int64(2), fields=fields).fields == {
        "a": ("uint8", ()),
        "b": ("bfloat16", (2,)),
        "c": ("int32", (1, 2)),
        "d.e": ("bool", ()),
        "d.f": ("float16", (3,)),
        "g": ("float64", (5,)),
    }


def test_like_takes_python_floats_as_float32(client):
    row = {"a": 0.5, "b": [[1.0, 2]], "c": np.float64(1), "d": 3, "e": torch.zeros(2, dtype=torch.bfloat16)}
    assert client.create_table("t", capacity=2, like={**row, "_stream": 1}).fields == {
        "a": ("float32", ()),
        "b": ("float32", (1, 2)),
        "c": ("float64", ()),
        "d": ("int64", ()),
        "e": ("bfloat16", (2,)),
    }


def test_nested_rows_keep_their_dtypes_and_come_back_nested(client):
    row = {"obs": {"image": np.uint8([[1, 255]]), "ok": True}, "reward": 1.0}
    table = client.create_table("t", capacity=4, like=row)
    table.append(row)
    batch = table.sample(1)
    assert batch["obs"]["image"] is batch["obs.image"]
    assert_array_equal(batch["obs"]["image"], np.uint8([[[1, 255]]]), strict=True)
    assert_array_equal(batch["obs"]["ok"], np.array([True]), strict=True)
    assert set(table.sample(1, fields="obs").fields) == {"obs.image", "obs.ok"}
    assert set(table.sample(1, fields=[])) == {"_id", "_probability", "_weight"}
    assert table.append(batch.fields).tolist() == [1]
    with pytest.raises(KeyError, match=r"obs\.image"):
        batch["ob"]


def test_the_reference_package_reads_the_servers_replies(client, server):
    names = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
    names += ["float16", "bfloat16", "float32", "float64"]
    rows = {name: torch.tensor([[0, 1, 1], [1, 0, 100]]).to(getattr(torch, name)) for name in names}
    table = client.create_table("t", capacity=2, like={name: column[0] for name, column in rows.items()})
    table.append(rows)
    request = urllib.request.Request(
        f"{server.url}/v1/tables/t/scan", b"", {"Accept": replayring.CONTENT_TYPE}
    )
    with urllib.request.urlopen(request) as reply:
        theirs = safetensors.torch.load(reply.read())
    ours = table.scan()
    for name, column in rows.items():
        assert theirs[name].dtype == column.dtype
        assert ours[name].dtype == ("float32" if name == "bfloat16" else name)
        assert theirs[name].tolist() == ours[name].tolist() == column.tolist()


def test_odd_layouts_and_wide_integers_keep_their_values(client):
    table = client.create_table("t", capacity=16, fields={"x": ("uint64", [3])})
    grid = np.arange(18).reshape(3, 6)
    batches = [grid.astype(">u8")[:, ::2], grid.T, [[2**64 - 1, 2**53 + 1, 0]]]
    for batch in batches:
        table.append({"x": batch})
    assert table.scan()["x"].tolist() == grid[:, ::2].tolist() + grid.T.tolist() + batches[2]


def test_a_large_batch_arrives_whole_and_belongs_to_the_caller(client):
    pixels = np.random.default_rng(0).integers(256, size=(200, 4, 84, 84), dtype=np.uint8)
    table = client.create_table("t", capacity=200, like={"obs": pixels[0]})
    table.append({"obs": pixels})
    first = table.scan()["obs"]
    table.scan()["obs"][:] = 0
    assert_array_equal(first, pixels)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pixel", [[1, 2], [3, 4, 5]]),
        ("pixel", [[1, 2], [3, 256]]),
        ("action", [0.1, 1e39]),
        ("bonus", [1, 2]),
    ],
)
def test_bad_rows_are_refused_whole_and_by_name(client, name, value):
    table = client.create_table("t", capacity=4, fields={"pixel": ("uint8", [2]), "action": "float32"})
    good = {"pixel": [[1, 2], [3, 4]], "action": np.float64([0.1, 1])}
    with pytest.raises(replayring.InvalidError, match=name):
        table.append({**good, name: value})
    assert table.append(good).tolist() == [0, 1]
    assert_array_equal(table.scan()["action"], np.float32([0.1, 1]))


def test_priorities_set_probabilities_and_weights(client):
    table = numbers(client, sampler=PRIORITIZED)
    ids = table.append({"x": [0, 1]}, priority=2)
    old = table.update(ids, priority=torch.tensor([1.0, 3.0], requires_grad=True))
    assert (old.priorities.tolist(), old.found.tolist()) == ([2, 2], [True, True])
    batch = table.sample(64, beta=np.float32(0.5), seed=2**64 - 1)
    assert_allclose(batch.probabilities, np.where(batch["x"], 0.75, 0.25))
    assert_allclose(batch.weights, np.where(batch["x"], 3**-0.5, 1), rtol=1e-6)
    assert_array_equal(table.sample(64, seed=2**64 - 1).ids, batch.ids)
    assert table.sample(20, update=(ids[1:], 0))["x"].tolist() == [0] * 20


def test_a_nan_priority_changes_nothing(client):
    table = numbers(client, sampler=PRIORITIZED)
    ids = table.append({"x": [0, 1]}, priority=[1, 2])
    with pytest.raises(replayring.InvalidError, match="priority"):
        table.update(ids, priority=[5, np.nan])
    assert table.scan().priorities.tolist() == [1, 2]


def test_a_late_update_misses_the_rows_replacement(client):
    table = numbers(client, 2)
    ids = table.append({"x": [10, 11, 12]})
    old = table.update(ids[:2], {"x": [0, 1]})
    assert (old.found.tolist(), old["x"].tolist()) == ([False, True], [0, 11])
    assert table.update(ids[2], {"x": 2})["x"].tolist() == [12]
    assert table.scan()["x"].tolist() == [1, 2]


def test_ids_from_a_tables_earlier_life_touch_nothing(client):
    table = numbers(client)
    table.append({"x": [1, 2]})
    stale = table.scan().ids
    table.delete()
    numbers(client).append({"x": [3, 4]})
    with pytest.raises(replayring.ConflictError):
        table.update(stale.tolist(), {"x": [0, 0]})
    fresh = table.scan().ids
    for ids in (stale, stale[stale >= 0], stale.copy(), pickle.loads(pickle.dumps(stale))):
        with pytest.raises(replayring.ConflictError):
            table.update(ids, {"x": [0, 0]})
    assert table.update(fresh.tolist(), {"x": [5, 6]})["x"].tolist() == [3, 4]
    assert type(fresh.max()) is np.int64


@pytest.mark.filterwarnings("error")
def test_opening_a_table_with_other_settings_keeps_its_own_and_warns(client):
    limit = {"samples_per_insert": 0.1, "tolerance": 4}
    table = numbers(client, min_size=2, rate_limit=limit)
    numbers(client, min_size=2, rate_limit=limit)
    numbers(client)
    with pytest.warns(RuntimeWarning, match="keeps its min_size of 2, not 3"):
        numbers(client, min_size=3)
    table.tune(rate_limit=None)
    with pytest.warns(RuntimeWarning, match="keeps its rate_limit of None"):
        numbers(client, rate_limit=limit)
    assert (table.info()["min_size"], table.info().get("rate_limit")) == (2, None)


def test_tables_are_listed_retuned_cleared_and_deleted(client):
    table = numbers(client, min_size=2)
    table.append({"x": [1, 2]})
    assert numbers(client).size() == client.table("t").size() == 2
    assert client.tables() == ["t"]
    with pytest.raises(replayring.ConflictError, match="capacity"):
        numbers(client, 9)
    table.tune(rate_limit={"samples_per_insert": 1, "tolerance": 1})
    table.tune(min_size=1)
    table.sample(5)
    with pytest.raises(replayring.NotReadyError):
        table.sample(1, timeout=0)
    table.tune(rate_limit=None)
    table.sample(1, timeout=0)
    table.clear()
    assert [table.info()[key] for key in ("size", "appended", "min_size")] == [0, 2, 1]
    table.delete()
    with pytest.raises(replayring.NotFoundError):
        client.table("t")


@pytest.mark.parametrize("name", ["", "t/scan", "t?x=1", "t\r\nHost: y", "../variables/t", "é"])
def test_a_name_stays_a_name(client, name):
    numbers(client)
    with pytest.raises((replayring.NotFoundError, replayring.InvalidError)):
        client.table(name)


def test_a_sample_waits_or_says_what_is_lacking(client):
    table = numbers(client, min_size=3)
    with pytest.raises(replayring.NotReadyError, match=r"0.*3"):
        table.sample(1, timeout=0.02)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(table.sample, 2)
        table.append({"x": [7, 7, 7]})
        assert waiting.result()["x"].tolist() == [7, 7]


def test_n_step_returns_follow_each_stream(client):
    table = client.create_table("t", capacity=8, fields=STEP, episodes={})
    table.append(steps([0, 50], [1, 10]), stream=[7, 8])
    table.append(steps(1, 2), stream=7)
    table.append(steps([51], [20], terminated=True), stream=8)
    batch = table.sample(100, n_step=2, gamma=0.5, seed=1)
    assert_array_equal(batch["reward"], np.float32([2, 20, 2, 20])[batch.ids])
    assert_array_equal(batch.discounts, np.float32([0.25, 0, 0.5, 0])[batch.ids])
    assert table.scan().streams.tolist() == [7, 8, 7, 8]


def test_future_rows_come_from_the_same_episode(client):
    table = client.create_table("t", capacity=8, fields=STEP, episodes={})
    table.append(steps([0, 1, 10], terminated=[False, True, False]), stream=1)
    batch = table.sample(200, future=["obs", "next_obs"], seed=1)
    assert set(zip(batch["obs"], batch["_future"]["obs"], strict=True)) == {(0, 0), (0, 1), (1, 1), (10, 10)}
    assert_array_equal(batch["_future.next_obs"], batch["_future.obs"] + 1)


def test_windows_are_padded_and_updated_by_their_ids(client):
    sequence = {"length": 2, "stride": 2, "ends": "pad"}
    table = client.create_table(
        "t", capacity=8, fields=STEP, episodes={}, sequence=sequence, sampler=PRIORITIZED
    )
    table.append(steps([5, 6, 7], terminated=[False, False, True]), stream=1)
    batch = table.sample(50, seed=1)
    assert {tuple(ids) for ids in batch.ids.tolist()} == {(0, 1), (2, -1)}
    assert_array_equal(batch.mask, batch.ids >= 0)
    table.update(batch.ids, {"reward": batch["obs"]}, priority=batch.ids[:, 0])
    assert table.scan()["reward"].tolist() == [5, 6, 7]
    assert table.sample(10).ids[:, 0].tolist() == [2] * 10


def test_distinct_and_newest_rows(client):
    table = numbers(client, 5)
    table.append({"x": np.arange(7)})
    assert sorted(table.sample(5, replace=False).ids) == [2, 3, 4, 5, 6]
    assert set(table.sample(100, newest=2, seed=1).ids) == {5, 6}


def test_a_table_above_the_memory_limit_is_refused(start_server):
    client = replayring.connect(start_server("--memory-limit", "1MiB").url)
    with pytest.raises(replayring.OutOfSpaceError):
        numbers(client, 10_000_000)
