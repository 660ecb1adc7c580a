"""Tables on disk, in real servers."""

import json
import os
import resource
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from conftest import BINARY

import replayring

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests find nameless files in /proc")

MIB = 1 << 20
PIXELS = {"x": "int64", "obs": ("uint8", (4, 64, 64))}


def files(pid, folder):
    """Returns the nameless files that a process has open in a folder."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            target = os.readlink(link)
        except FileNotFoundError:
            continue
        if target.startswith(f"{folder}/") and target.endswith("(deleted)"):
            found.append(link)
    return found


def pixels(start, stop):
    """Returns rows whose stacks slide, so that any byte can be worked out from x."""
    return rows_of(np.arange(start, stop))


def rows_of(x):
    frames = (x[:, None] + np.arange(4)).astype(np.uint32)
    words = frames[:, :, None] * np.uint32(1024) + np.arange(1024, dtype=np.uint32)
    return {"x": x, "obs": words.view(np.uint8).reshape(-1, 4, 64, 64)}


def check(batch):
    np.testing.assert_array_equal(batch["x"], batch.ids)
    assert np.array_equal(batch["obs"], rows_of(batch["x"])["obs"])


def test_a_table_of_three_times_the_memory_limit_survives_a_kill_that_leaves_no_file(start_server, tmp_path):
    if subprocess.check_output(["stat", "-fc%T", tmp_path], text=True).strip() == "tmpfs":
        pytest.skip("files in the temporary folder count as memory")
    server = start_server("--memory-limit", "8MiB", "--data-dir", tmp_path, "--fsync", "always")
    client = replayring.connect(server.url)
    with pytest.raises(replayring.OutOfSpaceError, match="host memory"):
        client.create_table("t", capacity=1536, fields=PIXELS, device="cpu")
    table = client.create_table("t", capacity=1536, fields=PIXELS, sampler="prioritized", device="disk")
    for start in range(0, 2000, 250):
        table.append(pixels(start, start + 250))
        if start == 1000:
            urllib.request.urlopen(f"{server.url}/v1/snapshot", b"").close()
    info = table.info()
    assert (info["device"], info["size"]) == ("disk", 1536)
    assert 0 < info["bytes"] < 64_000
    (file,) = files(server.process.pid, tmp_path)
    assert file.stat().st_blocks * 512 >= file.stat().st_size == info["disk_bytes"] >= 24 * MIB
    before = table.sample(512, seed=1)
    check(before)

    server.kill()
    assert all(name.endswith(".rr") for name in os.listdir(tmp_path))
    server.start()
    assert table.info()["device"] == "disk"
    np.testing.assert_array_equal(table.sample(512, seed=1).ids, before.ids)
    check(table.scan(n=1536))
    table.delete()
    assert not files(server.process.pid, tmp_path)


@pytest.mark.parametrize("frames", [None, {"fields": ["obs"], "stack": 4}])
def test_a_seed_gives_the_same_batch_as_in_memory(start_server, tmp_path, frames):
    server = start_server("--scratch-dir", tmp_path)
    batches = []
    for name, device in ("here", None), ("there", "disk"):
        client = replayring.connect(server.url)
        table = client.create_table(name, capacity=200, fields=PIXELS, frames=frames, device=device)
        with table.writer() as writer:
            writer.extend(pixels(0, 300))
        with table.batches(64, seed=5) as drawn:
            check(batch := next(drawn))
            batches.append(batch.ids.tolist())
    assert batches[0] == batches[1]
    assert len(files(server.process.pid, tmp_path)) == 1
    assert not os.listdir(tmp_path)


def test_a_restore_brings_a_table_back_to_disk_and_frees_the_old_file(start_server, tmp_path):
    server = start_server("--scratch-dir", tmp_path)
    client = replayring.connect(server.url)
    table = client.create_table("t", capacity=100, fields=PIXELS, device="disk")
    table.append(pixels(0, 150))
    client.checkpoint(tmp_path / "saved.rr")
    table.append(pixels(150, 200))
    client.restore(tmp_path / "saved.rr", replace=True)
    table = client.table("t")
    check(restored := table.scan())
    assert (restored.ids.tolist(), table.info()["device"]) == (list(range(50, 150)), "disk")
    assert len(files(server.process.pid, tmp_path)) == 1


def test_the_cache_folder_is_the_last_resort(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for flags, folder in ({"scratch_dir": tmp_path / "own"}, "own"), ({}, "replayring"):
        with replayring.serve(**flags) as client:
            assert not (tmp_path / "replayring").exists()
            client.create_table("t", capacity=4, fields=PIXELS, device="disk")
            assert len(files(client.pid, tmp_path / folder)) == 1
            assert (tmp_path / folder).stat().st_mode & 0o777 == 0o700


def test_a_lack_of_room_is_an_error_at_creation(start_server, tmp_path):
    server = start_server("--scratch-dir", tmp_path, "--scratch-limit", "4MiB")
    client = replayring.connect(server.url)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))  # stands for a quota
    for capacity, reason in (300, "scratch-limit"), (200, "cannot reserve"), (2**31 - 1, "free"):
        with pytest.raises(replayring.OutOfSpaceError, match=reason):
            client.create_table("t", capacity=capacity, fields=PIXELS, device="disk")
    with pytest.raises(replayring.InvalidError, match="only a table"):
        client.variable("v", 0, device="disk")
    assert not files(server.process.pid, tmp_path)
    table = client.create_table("t", capacity=150, fields=PIXELS, device="disk")
    with urllib.request.urlopen(f"{server.url}/metrics") as reply:
        metrics = dict(line.rsplit(" ", 1) for line in reply.read().decode().splitlines())
    assert float(metrics["replayring_reserved_bytes"]) == table.info()["bytes"] == 0
    for name in "replayring_reserved_disk_bytes", 'replayring_table_disk_bytes{table="t"}':
        assert float(metrics[name]) == table.info()["disk_bytes"]


@pytest.mark.parametrize("verb", ["sample", "append"])
@pytest.mark.parametrize("transport", ["shared", "http"])
def test_a_failed_file_stops_the_server_with_the_reason(start_server, tmp_path, verb, transport):
    server = start_server("--scratch-dir", tmp_path)
    client = replayring.connect(server.url, retry=0, transport=transport)
    table = client.create_table("t", capacity=100, fields=PIXELS, device="disk")
    table.append(pixels(0, 50))
    os.truncate(*files(server.process.pid, tmp_path), 0)  # which the system reports as it does an I/O error
    for _ in range(2):
        with pytest.raises(replayring.UnavailableError, match="could not read or write a page"):
            table.sample(8) if verb == "sample" else table.append(pixels(50, 60))
    assert server.process.poll() is None


def test_check_counts_the_disk_apart_and_makes_no_file(tmp_path):
    config = tmp_path / "server.yaml"
    config.write_text("tables: {t: {capacity: 8_000_000, device: disk, fields: {x: {dtype: int64}}}}")
    command = [BINARY, "check", config, "--memory-limit", "1MiB", "--json"]
    checked = json.loads(subprocess.check_output(command, env={"XDG_CACHE_HOME": tmp_path}))
    assert (checked["memory"], checked["disk_bytes"]) == ({"cpu": 0}, 64_000_000)
    assert os.listdir(tmp_path) == ["server.yaml"]
    refused = subprocess.run([*command, "--scratch-limit", "1MiB"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "--scratch-limit" in refused.stdout + refused.stderr
