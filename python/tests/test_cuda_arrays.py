"""Appends and updates from the CUDA arrays of torch, JAX and CuPy, on the simulated driver."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu.kit.sharing import DTYPES
from on_cudasim import bfloat16, late, stand_in

import replayring

pytestmark = [pytest.mark.device, pytest.mark.cudasim]

VALUES = np.arange(60, dtype=np.int32).reshape(5, 3, 4)


def make(client, name="t", **settings):
    return client.create_table(name, capacity=99, fields={"x": ("int32", (3, 4))}, **settings)


def test_rows_stay_on_the_gpu_and_are_read_after_the_work_that_makes_them(client, kind, bytes_read, caplog):
    table = make(client)
    table.append({"x": late(kind, VALUES[0])})  # maps the slot, and reads its pattern
    bytes_read()
    table.append({"x": late(kind, VALUES[1:])})
    old = table.update([1, 2], {"x": late(kind, -VALUES[:2])})
    assert bytes_read() == 0
    assert np.array_equal(old["x"], VALUES[1:3])
    assert np.array_equal(table.scan()["x"], [VALUES[0], *-VALUES[:2], *VALUES[3:]])
    assert caplog.messages == []


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "index",
    [
        lambda x: x[::2],
        lambda x: x[::-1, :, ::-1],
        lambda x: x[1:],
        lambda x: x.reshape(5, 4, 3).transpose(0, 2, 1),
        lambda x: np.lib.stride_tricks.as_strided(x, strides=(0, 16, 4)),
        lambda x: x[:0],
    ],
    ids=["step", "reversed", "offset", "transposed", "broadcast", "empty"],
)
def test_any_strides_will_do(client, kind, index, device, bytes_read, caplog):
    table = make(client, device=device)
    table.append({"x": late(kind, VALUES)})
    bytes_read()
    table.append({"x": late(kind, VALUES).viewed(index)})
    assert bytes_read() == (index(VALUES).nbytes if device == "cpu" else 0)
    assert np.array_equal(table.scan(5)["x"], index(VALUES))
    assert caplog.messages == []


def test_every_dtype_is_converted_on_the_gpu(client, kind, bytes_read, caplog):
    table = client.create_table("t", capacity=99, fields=dict.fromkeys(DTYPES, "int16") | {"y": "float16"})
    for _ in range(2):
        bytes_read()
        rows = {
            d: late(kind, bfloat16([0, 1]) if d == "bfloat16" else np.array([0, 1], d), d) for d in DTYPES
        }
        table.append(rows | {"y": late(kind, [0.1, 2.0])})
    assert bytes_read() == 0
    got = table.scan(2).fields
    assert got.pop("y").tolist() == np.float16([0.1, 2]).tolist()
    assert {name: column.tolist() for name, column in got.items()} == {dtype: [0, 1] for dtype in DTYPES}
    assert caplog.messages == []


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_value_or_a_dtype_that_does_not_fit_changes_nothing(client, kind, device, caplog):
    table = make(client, device=device)
    for wrong, why in [
        (VALUES + 0.5, r"x.*got float64 0\.5"),
        (VALUES * 1j, "want booleans, integers or floats"),
    ]:
        with pytest.raises(replayring.InvalidError, match=why):
            table.append({"x": late(kind, wrong)})
    assert table.info()["appended"] == 0
    assert caplog.messages == []


def test_an_array_is_finished_with_on_return(client, kind):
    table, x = make(client), late(kind, VALUES)
    table.append({"x": x})
    x = x.donate() if hasattr(x, "donate") else x
    assert not x.queue_copy(kind.upload(0 * VALUES)).peek().any()
    assert np.array_equal(table.scan()["x"], VALUES)


def test_what_lives_on_the_host_takes_cuda_arrays_without_a_warning(client, kind, caplog):
    table, steps = make(client, sampler="prioritized"), np.arange(5)
    table.append({"x": late(kind, VALUES)}, stream=late(kind, 7), priority=late(kind, steps + 1.0))
    table.update(late(kind, steps[:2]), priority=late(kind, np.float32(9)))
    assert np.array_equal(table.get(late(kind, steps[::-1]))["x"], VALUES[::-1])
    assert table.scan().priorities.tolist() == [9, 9, 3, 4, 5]
    variable = client.variable("v", late(kind, steps))
    variable.assign(late(kind, 2 * steps))
    assert variable.read().tolist() == (2 * steps).tolist()
    graph = client.graph("g", lambda x: {"y": x + 1}, inputs={"x": ("int64", 5)})
    assert graph.run({"x": late(kind, steps)})["y"].tolist() == (steps + 1).tolist()
    host = client.create_table("host", capacity=9, like={"x": late(kind, VALUES[0])}, device="cpu")
    with host.writer() as writer:
        writer.add({"x": late(kind, VALUES[0])})
        writer.extend({"x": [late(kind, row) for row in VALUES[1:]]})
    assert np.array_equal(host.scan()["x"], VALUES)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("way", "why"),
    [
        ("http", "shares no memory"),
        ("shards", "several servers"),
        ("another GPU", "UUID"),
        ("list", "not one array"),
        ("add", "a writer"),
        ("extend", "a writer"),
    ],
)
def test_a_detour_warns_once(client, server, start_server, kind, way, why, caplog):
    urls = [server.url, start_server().url] if way == "shards" else server.url
    connected = replayring.connect(urls, transport="http" if way == "http" else "auto")
    table = make(connected, device="cuda:1" if way == "another GPU" else "cuda:0")
    with table.writer() as writer:
        for row in VALUES:
            if way in ("add", "extend"):
                getattr(writer, way)({"x": late(kind, row)})
            else:
                table.append({"x": [late(kind, row)] if way == "list" else late(kind, row)})
    assert sorted(table.scan()["x"].tolist()) == VALUES.tolist()
    assert [why in message for message in caplog.messages] == [True]


def test_a_slot_is_not_used_for_a_table_on_another_gpu(start_server, torch, caplog):
    client = replayring.connect(start_server().url, retry=0)
    for table in (make(client, "near", device="cuda:0"), make(client, "far", device="cuda:1")):
        table.append({"x": late(torch.Tensor, VALUES)})
        assert np.array_equal(table.scan()["x"], VALUES)
    assert ["UUID" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("names", [("near", "far"), ("far", "near")])
def test_only_the_field_on_another_gpu_takes_the_detour(client, names, monkeypatch, bytes_read, caplog):
    upload = stand_in("cupy", monkeypatch).ndarray.upload
    table = client.create_table("t", capacity=99, like={"near": VALUES[0], "far": 0})
    rows = {"near": upload(VALUES), "far": upload(np.arange(5), gpu=1)}
    for _ in range(2):
        bytes_read()
        table.append({name: rows[name] for name in names})
    assert bytes_read() == rows["far"].nbytes
    np.testing.assert_equal(table.scan(5).fields, {"near": VALUES, "far": np.arange(5)})
    assert len(caplog.messages) == 1


def test_an_array_with_nothing_but_dlpack_will_do(client, monkeypatch, caplog):
    cupy = stand_in("cupy", monkeypatch)
    monkeypatch.delattr(cupy.ndarray, "copy")
    table = make(client, sampler="prioritized")
    table.append({"x": late(cupy.ndarray, VALUES)})
    assert caplog.messages == []
    table.append({"x": late(cupy.ndarray, VALUES).viewed(lambda x: x[::-2])})
    assert ["strided" in message for message in caplog.messages] == [True]
    assert np.array_equal(table.scan()["x"], [*VALUES, *VALUES[::-2]])
    with table.batches(1) as batches:
        (batch := next(batches)).update_priorities(late(cupy.ndarray, [5.0]))
    assert table.get(batch.ids).priorities.tolist() == [5]


def test_torch_is_never_imported(client, server):
    table = make(client)
    script = f"""
import sys, numpy, replayring, simulated_cupy
x = simulated_cupy.ndarray.upload(numpy.ones((3, 4), "int32"))
replayring.connect({server.url!r}).table("t").append({{"x": x}})
assert "torch" not in sys.modules"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert table.scan()["x"].sum() == 12
