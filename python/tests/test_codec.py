"""The safetensors codec against the reference package, and the arrays that users hand to it."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import replayring
from replayring._data import safetensors as _safetensors

DTYPES = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
DTYPES += ["float16", "float32", "float64"]


def every_kind_of_tensor():
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (3,), (2, 0, 2), (3, 1, 5)]
    return {
        f"{d}.{i}": np.array(rng.uniform(0, 100, s)).astype(d) for d in DTYPES for i, s in enumerate(shapes)
    }


def decode(file):
    return _safetensors.decode(np.frombuffer(file, np.uint8))


def assert_same(got, want):
    assert set(got) == set(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], strict=True, err_msg=name)


def test_the_reference_reads_what_we_write():
    tensors = every_kind_of_tensor()
    assert_same(safetensors.numpy.load(replayring.encode(tensors)), tensors)


def test_we_read_what_the_reference_writes():
    tensors = every_kind_of_tensor()
    assert_same(decode(safetensors.numpy.save(tensors, metadata={"a": "b"})), tensors)


def test_bfloat16_is_read_as_float32():
    values = torch.tensor([[1.5, -3e38], [float("inf"), 2.0**-130]], dtype=torch.bfloat16)
    got = decode(safetensors.torch.save({"x": values, "scalar": values[0, 0].clone()}))
    assert_same(got, {"x": values.float().numpy(), "scalar": np.array(1.5, np.float32)})


def test_every_tensor_that_we_write_is_aligned():
    file = replayring.encode(every_kind_of_tensor())
    start = 8 + int.from_bytes(file[:8], "little")
    for name, entry in json.loads(file[8:start]).items():
        assert (start + entry["data_offsets"][0]) % np.dtype(name.split(".")[0]).itemsize == 0


def test_neither_direction_copies_a_large_array():
    pixels = np.zeros((32, 4, 84, 84), np.uint8)
    header, view = _safetensors.encode({"pixels": pixels})
    assert np.shares_memory(np.asarray(view), pixels)
    file = np.frombuffer(header + view, np.uint8)
    assert np.shares_memory(_safetensors.decode(file)["pixels"], file)


@pytest.mark.parametrize("cut", [3, 20, -1])
def test_a_short_file_is_malformed(cut):
    with pytest.raises(replayring.MalformedError):
        decode(replayring.encode({"x": np.arange(4)})[:cut])


GRID = np.arange(24, dtype=np.int32).reshape(4, 6)


@pytest.mark.parametrize(
    ("value", "want"),
    [
        (GRID.astype(">i4"), GRID),
        (GRID.T, np.ascontiguousarray(GRID.T)),
        (GRID.astype(">i4")[::-2, 1::2], GRID[::-2, 1::2].copy()),
        (np.broadcast_to(np.int32(7), (2, 3)), np.full((2, 3), 7, np.int32)),
        (torch.arange(6.0, requires_grad=True).reshape(2, 3).T, np.float32([[0, 3], [1, 4], [2, 5]])),
        (torch.tensor([1.5, -2], dtype=torch.bfloat16), np.float32([1.5, -2])),
        ([torch.tensor(1.0, requires_grad=True), torch.tensor(2.0)], np.float32([1, 2])),
        (True, np.array(True)),
        (0.1, np.array(0.1)),
        (2**64 - 1, np.array(2**64 - 1, np.uint64)),
        ([[2**63 + 1], [1]], np.array([[2**63 + 1], [1]], np.uint64)),
        ([2**53 + 1, -1.0], np.array([2**53 + 1, -1], np.int64)),
        ((np.uint64(2**63 + 1), 1), np.array([2**63 + 1, 1], np.uint64)),
        ([1e300, float("inf"), 1], np.array([1e300, np.inf, 1])),
        (np.array([1, 2], object), np.array([1, 2])),
    ],
)
def test_values_keep_their_numbers(value, want):
    assert_same(safetensors.numpy.load(replayring.encode({"x": value})), {"x": want})


@pytest.mark.parametrize(
    "value", [[[1, 2], [3, 4, 5]], None, [1, None], "1", 1j, 2**64, [1, -(2**63) - 1], {3}]
)
def test_what_is_not_a_tensor_is_refused_by_name(value):
    with pytest.raises(replayring.InvalidError, match=r"obs\.x"):
        replayring.encode({"obs": {"x": value}})


def test_a_name_given_flat_and_nested_is_refused():
    with pytest.raises(replayring.InvalidError, match=r"'obs\.x' is given twice"):
        replayring.encode({"obs.x": 1, "obs": {"x": 2}})


def test_a_record_takes_a_stream_for_each_row():
    assert decode(replayring.encode({"x": [1, 2]}, stream=[7, 8]))["_stream"].tolist() == [7, 8]
    assert decode(replayring.encode({"x": [1, 2], "done": False}, stream=7))["_stream"].tolist() == 7
    with pytest.raises(replayring.InvalidError, match="one for each row"):
        replayring.encode({"x": [1, 2]}, stream=7)
