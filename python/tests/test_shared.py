"""Shared memory: when it is used, what it holds, and what happens when either side dies."""

import itertools
import json
import os
import subprocess
import sys
import urllib.request
import weakref

import numpy as np
import pytest
from test_batches import LIMITED, is_sound, make, rows, until

import replayring

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def usage(server):
    with urllib.request.urlopen(f"{server.url}/v1/local") as response:
        return json.load(response)


def is_in_shared_memory(array):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:replayring" in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in ranges)


def test_it_is_found_by_itself_and_can_be_forbidden(server, start_server):
    assert replayring.connect(server.url).transport == "shared"
    assert replayring.connect(server.url, transport="http").transport == "http"
    plain = start_server("--no-shared-memory")
    assert replayring.connect([server.url, plain.url]).transport == "mixed"
    assert all(map(is_sound, itertools.islice(make(replayring.connect(plain.url)).batches(4), 8)))
    with pytest.raises(replayring.ConflictError, match=r"cannot share memory.*--no-shared-memory"):
        replayring.connect(plain.url, transport="shared").table("t").sample(1)
    with pytest.raises(replayring.InvalidError, match="transport is 'shm'"):
        replayring.connect(server.url, transport="shm")


def test_it_needs_the_token(start_server):
    server = start_server("--token", "secret")
    assert replayring.connect(server.url, token="secret").transport == "shared"
    with pytest.raises(replayring.UnauthorizedError):
        _ = replayring.connect(server.url, token="wrong").transport


def test_a_training_loop_copies_nothing(client):
    table = make(client)
    assert all(is_in_shared_memory(batch["x"]) for batch in itertools.islice(table.batches(32), 1, 20))
    table.sample(32)
    assert all(is_in_shared_memory(table.sample(32)["x"]) for _ in range(10))


@pytest.mark.parametrize(
    "part",
    [
        lambda batch: batch["x"][3:5, ::2].T,
        lambda batch: batch.ids[1:],
        lambda batch: memoryview(batch["x"]),
        lambda batch: np.from_dlpack(batch["x"]),
    ],
)
@pytest.mark.parametrize("draw", [lambda t: t.batches(32).__next__, lambda t: lambda: t.sample(32)])
def test_any_part_of_a_batch_keeps_its_memory(client, draw, part):
    take = draw(make(client))
    take()
    held = part(take())
    copy = np.array(held)
    assert is_in_shared_memory(np.asarray(held))
    assert all(is_sound(take()) for _ in range(20))
    assert np.array_equal(held, copy)


@pytest.mark.device
def test_every_kind_of_result_equals_that_over_http(client, server):
    fields = {"reward": "float32", "next_x": ("bfloat16", 3), "terminated": "bool", "truncated": "bool"}
    table = client.create_table("t", capacity=50_000, fields=fields, episodes={}, sampler="prioritized")
    rng = np.random.default_rng(0)
    for count in (5000, 5000, 9000, 20_000, 20_000, 3):
        flags = {"terminated": rng.random(count) < 0.1, "truncated": np.zeros(count, bool)}
        sent = {"reward": rng.random(count, np.float32), "next_x": rng.random((count, 3)), **flags}
        ids = table.append(sent, stream=1)
        assert np.array_equal(table.get(ids)["reward"], sent["reward"])
    remote = replayring.connect(server.url, transport="http").table("t")
    for n, settings in itertools.product(
        (7, 300, 0), ({}, {"n_step": 3}, {"future": "next_x"}, {"fields": []})
    ):
        want = remote.sample(n, seed=5, **settings)
        for got in [table.sample(n, seed=5, **settings) for _ in range(2)]:
            assert got.keys() == want.keys()
            assert all(got[k].dtype == want[k].dtype and np.array_equal(got[k], want[k]) for k in want)


def test_past_the_limit_batches_still_come(start_server, caplog):
    server = start_server("--max-shared", "64KiB")
    table = make(replayring.connect(server.url))
    with table.batches(32) as batches:
        assert all(map(is_sound, list(itertools.islice(batches, 10))))
        assert not batches.is_shared
        assert usage(server)["bytes"] <= 64 << 10
    assert "--max-shared" in caplog.text


def test_a_single_large_sample_maps_nothing(start_server):
    server = start_server()
    table = make(replayring.connect(server.url))
    assert all(is_sound(table.sample(n)) for n in (1000, 1, 1, 1))
    assert 0 < usage(server)["bytes"] < 1000 * 1200


def test_holding_batches_takes_no_more_slots_or_files(start_server):
    server = start_server()
    batches = make(replayring.connect(server.url)).batches(4)
    next(batches)
    before = usage(server)["slots"], len(os.listdir("/proc/self/fd"))
    held = list(itertools.islice(batches, 500))
    assert usage(server)["slots"] == before[0]
    assert len(os.listdir("/proc/self/fd")) <= before[1]
    assert all(map(is_sound, held))


def test_an_iterator_keeps_one_descriptor_open(client):
    table = make(client)
    before, iterators = len(os.listdir("/proc/self/fd")), [table.batches(4) for _ in range(20)]
    assert all(next(batches) and batches.is_shared for batches in iterators)
    assert len(os.listdir("/proc/self/fd")) <= before + 20


def test_a_closed_iterator_is_freed_without_the_garbage_collector(client):
    with make(client, sampler="prioritized").batches(4) as batches:
        for _ in range(8):
            next(batches).update_priorities(2)
    stream = weakref.ref(batches._stream)
    del batches
    assert stream() is None


def test_a_killed_client_frees_its_slots_and_takes_nothing(start_server):
    server = start_server()
    table = make(replayring.connect(server.url, transport="http"), 1, **LIMITED)
    script = (
        "import replayring, sys; batches = replayring.connect(sys.argv[1]).table('t').batches(6);"
        "next(batches); next(batches); print(flush=True); next(batches)"
    )
    with subprocess.Popen([sys.executable, "-c", script, server.url], stdout=subprocess.PIPE) as trainer:
        try:
            trainer.stdout.readline()
            assert usage(server)["bytes"] > 0
        finally:
            trainer.kill()
    table.append(rows(1, 20))
    until(lambda: usage(server)["sessions"] == 0)
    assert (usage(server)["bytes"], table.info()["sampled"]) == (0, 12)


def test_an_append_whose_reply_is_lost_in_a_restart_applies_once(start_server, tmp_path, monkeypatch):
    server = start_server("--data-dir", tmp_path)
    table = make(replayring.connect(server.url, transport="shared"), 5)
    receive = replayring._transport.shared.SharedSession.receive

    def lose_the_reply(link):
        receive(link)
        monkeypatch.undo()
        server.restart()
        raise ConnectionResetError

    monkeypatch.setattr(replayring._transport.shared.SharedSession, "receive", lose_the_reply)
    assert table.append(rows(5, 8)).tolist() == [5, 6, 7]
    assert table.size() == 8
