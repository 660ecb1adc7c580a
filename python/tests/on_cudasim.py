"""Fixtures and helpers of the tests that run on the simulated driver."""

import ctypes
import importlib
import sys
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

from replayring._cuda import driver

Counters = namedtuple(
    "Counters", "calls allocations launches waits uploads uploaded_bytes downloads downloaded_bytes"
)


def stand_in(name, monkeypatch):
    """Puts a stand-in in a framework's place, and returns it."""
    simulated = importlib.import_module(f"simulated_{name}")
    # Unmapping an earlier test's slots waits for their stream, which would run this test's queued work.
    unmapped = threading.Event()
    driver._start_unmapper().put(SimpleNamespace(_unmap=unmapped.set))
    unmapped.wait()
    monkeypatch.setitem(sys.modules, name, simulated)
    return simulated


@pytest.fixture
def torch(monkeypatch):
    simulated = stand_in("torch", monkeypatch)
    yield simulated
    simulated.cuda.synchronize()  # raises if queued work has touched memory that is no longer mapped


@pytest.fixture(params=["torch", "jax", "cupy"])
def kind(request, monkeypatch):
    """The class of a framework's arrays, in a process that has no other framework."""
    monkeypatch.setitem(sys.modules, "torch", None)
    simulated = stand_in(request.param, monkeypatch)
    return getattr(simulated, {"torch": "Tensor", "jax": "Array", "cupy": "ndarray"}[request.param])


def late(kind, values, dtype=None):
    """Returns an array that has those values only when its framework's queued work has run."""
    values = np.asarray(values)
    return kind.upload(np.zeros_like(values), dtype).queue_copy(kind.upload(values, dtype))


def bfloat16(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


@pytest.fixture
def bytes_read(monkeypatch):
    """Gives a function that counts the bytes that this process has read from a GPU since its last call."""
    moved, call = importlib.import_module("simulated_cuda").moved, driver._call

    def counting(name, *arguments):
        if name.startswith("cuMemcpyDtoH"):
            moved.down += arguments[2]
        call(name, *arguments)

    def take():
        count, moved.down = moved.down, 0
        return count

    monkeypatch.setattr(driver, "_call", counting)
    take()
    return take


@pytest.fixture
def counted_server(start_server, tmp_path, monkeypatch):
    """A server, whose `count()` gives what its driver has done since the last call."""
    file = tmp_path / "counters"
    with monkeypatch.context() as patch:
        patch.setenv("CUDASIM_COUNTERS", str(file))
        server = start_server()
    last = np.zeros(len(Counters._fields), ctypes.c_long)

    def count():
        change = np.fromfile(file, last.dtype, len(last)) - last
        last[:] += change
        return Counters(*change.tolist())

    server.count = count
    return server
