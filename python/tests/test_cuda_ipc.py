"""CUDA IPC between this process and a server, both on the simulated driver: `make test-python-cuda`."""

import fcntl
import gc
import json
import os
import pickle
import socket
import subprocess
import sys
import termios
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gpu.kit import sharing
from gpu.kit.sharing import gpu_batches, numbered_table, on_gpu, on_host, rows_of, seeded_ids
from test_batches import until
from test_frame_groups import create_cameras, film
from test_shared import usage

import replayring
from replayring._cuda import driver, slots
from replayring._transport import shared
from replayring._transport.call import Call, Refusal
from replayring._transport.verbs import APPEND

pytestmark = [pytest.mark.device, pytest.mark.cudasim, pytest.mark.usefixtures("torch")]

GRANULE = 2 << 20
KIT_CHECKS = [
    sharing.every_dtype_goes_in_and_comes_out,
    sharing.held_batches_never_change,
    sharing.a_cloned_batch_is_complete_on_any_stream,
    sharing.a_slot_waits_for_the_work_on_its_dropped_batch,
    sharing.an_append_waits_for_the_work_that_makes_its_rows,
    sharing.priorities_from_the_gpu_steer_as_from_the_host,
    sharing.priorities_do_not_stall_the_stream,
    sharing.a_bad_priority_raises_by_the_close,
    sharing.episodes_and_frames_work_as_from_the_host,
    sharing.the_gpu_draws_what_the_host_does,
    sharing.frames_from_the_gpu_are_stored_once,
]


def mappings():
    return Path("/proc/self/maps").read_text().count("cudasim shared")


def unread(socket):
    return int.from_bytes(fcntl.ioctl(socket, termios.FIONREAD, bytes(4)), sys.byteorder)


def is_sound(batch):
    return np.array_equal(on_host(batch["x"]), rows_of(on_host(batch.ids)))


@pytest.mark.parametrize("check", KIT_CHECKS)
def test_the_kits_check(check, client, torch, caplog):
    check(client, torch)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("check", "left_out"),
    [
        (sharing.a_slot_waits_for_the_work_on_its_dropped_batch, "replayring._cuda.driver.GpuMemory.fence"),
        (sharing.a_slot_waits_for_the_work_on_its_dropped_batch, "replayring._cuda.driver.GpuMemory.wait"),
        (sharing.held_batches_never_change, "simulated_cuda.Event.synchronize"),
        (sharing.an_append_waits_for_the_work_that_makes_its_rows, "simulated_cuda.Event.hold_up"),
        (sharing.an_append_waits_for_the_work_that_makes_its_rows, "replayring._cuda.driver.Event.wait"),
    ],
)
def test_a_missing_wait_fails_the_check(check, left_out, client, torch, monkeypatch):
    monkeypatch.setattr(left_out, lambda *_: None)
    monkeypatch.setattr(driver.GpuMemory, "retire", lambda memory: None)
    with pytest.raises(AssertionError, match="Mismatched elements"):
        check(client, torch)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_batches_on_the_gpu_stay_sound_through_alters(client, sampler):
    table, owner = numbered_table(client, "t", sampler=sampler), client.table("t")
    with gpu_batches(table, 64) as batches:
        for changes, added in [
            ({"add": {"a": 7}}, "a"),  # which fits the slots
            ({"add": {"b": np.full(9000, 7, "int32")}, "drop": "a"}, "b"),
            ({"device": "cpu"}, "b"),
            ({"device": "cuda", "add": {"c": 7}, "drop": "b"}, "c"),
        ]:
            owner.alter(**changes)
            for batch in islice(batches, 2 * batches.prefetch + 2):
                assert is_sound(batch)
            assert {name for name in batch if not name.startswith("_")} == {"x", added}
            assert (on_host(batch[added]) == 7).all()


def stacked_rows(count):
    frames = np.random.default_rng(0).integers(256, size=(count + 4, 1000), dtype=np.uint8)
    stacks = np.stack([frames[step : step + 4] for step in range(count + 1)])
    ends = {"terminated": np.arange(count) == count - 1, "truncated": np.zeros(count, bool)}
    return {"obs": stacks[:-1], "next_obs": stacks[1:], "reward": np.ones(count, np.float32), **ends}


@pytest.mark.parametrize(
    "settings",
    [{}, {"episodes": {}}, {"episodes": {}, "frames": {"fields": ["obs", "next_obs"], "stack": 4}}],
    ids=["plain", "episodes", "frames"],
)
def test_rows_cross_neither_the_bus_nor_the_socket(counted_server, settings, torch, bytes_read, monkeypatch):
    """A row has 8,000 bytes, and its smallest part that matters, a frame, has 1,000."""
    n, steps, values = 50, 10, stacked_rows(50)
    like = {name: column[0] for name, column in values.items()}
    client = replayring.connect(counted_server.url)
    table = client.create_table("t", capacity=200, like=like, sampler="prioritized", **settings)
    rows = {name: on_gpu(torch, column) for name, column in values.items()}
    append = partial(table.append, rows, stream=1 if settings else None)
    priorities, sent, send = on_gpu(torch, np.ones(n, np.float32)), [], socket.socket.send
    append()
    with gpu_batches(table, n, prefetch=0) as batches:
        monkeypatch.setattr(
            socket.socket,
            "send",
            lambda s, data, *rest: sent.append(len(data)) or send(s, data, *rest),
        )
        torch.moved.up = 0
        bytes_read(), counted_server.count()
        for batch in islice(batches, steps):
            assert batch["obs"].is_view_of_a_slot()
            batch.update_priorities(priorities)
            append()
        server = counted_server.count()
        assert server.downloaded_bytes <= steps * n * 40  # the ends of episodes, and a word for each frame
        assert server.uploaded_bytes <= steps * n * 400  # ids, weights, and where rows and frames lie
        assert (torch.moved.up, bytes_read()) == (0, steps * n * 4)  # only the priorities
        assert len(sent) == 2 * steps
        assert max(sent) < 1200  # the places of the fields, and the streams
        assert np.array_equal(on_host(batch["obs"]), values["obs"][on_host(batch.ids) % n])


def test_steps_and_their_masks_are_gathered_into_the_slot(client, torch):
    values = stacked_rows(20)
    like = {name: column[0] for name, column in values.items()}
    table = client.create_table("t", capacity=20, like=like, episodes={})
    table.append(values, stream=0)
    with gpu_batches(table, 16, steps={"obs": range(-1, 3)}, pad="edge") as batches:
        for batch in islice(batches, 3):
            wanted = on_host(batch.ids)[:, None] + np.arange(-1, 3)
            assert batch["obs"].is_view_of_a_slot()
            assert np.array_equal(on_host(batch["obs"]), values["obs"][wanted.clip(0, 19)])
            assert np.array_equal(on_host(batch.masks["obs"]), wanted == wanted.clip(0, 19))


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_batch_costs_one_upload_one_launch_and_at_most_one_wait(counted_server, sampler, prefetch, torch):
    table = numbered_table(replayring.connect(counted_server.url), "t", sampler=sampler)
    priorities = on_gpu(torch, np.ones(64, np.float32))

    def count_when_idle(batches):
        """The server is idle when the reply to each call ahead has come."""
        link = batches._stream.pipeline
        until(lambda: len(link._inbox) + unread(link.wire.socket) == 16 * prefetch)
        return counted_server.count()

    with gpu_batches(table, 64, prefetch=prefetch) as batches:
        for _ in ("cold", "warm"):
            for batch in islice(batches, 20):
                if sampler == "prioritized":
                    batch.update_priorities(priorities)
                    torch.cuda.synchronize()
            counted = count_when_idle(batches)
    assert (counted.uploads, counted.launches, counted.downloads) == (20, 20, 0)
    assert counted.waits <= 20


@pytest.mark.parametrize(("n_step", "launches"), [(None, 1), (3, 2)])
def test_what_a_uniform_batch_sends_over_the_bus_does_not_grow_with_it(counted_server, n_step, launches):
    rows = {name: np.ones(50, np.float32) for name in ("reward", "next_obs", "terminated", "truncated")}
    like = {name: column[0] for name, column in rows.items()}
    table = replayring.connect(counted_server.url).create_table("t", capacity=50, like=like, episodes={})
    table.append(rows, stream=1)

    def count(n):
        with gpu_batches(table, n, prefetch=0, n_step=n_step) as batches:
            next(batches), counted_server.count()
            assert next(batches)["reward"].is_view_of_a_slot()
            counted = counted_server.count()
        return counted.launches, counted.waits, counted.downloaded_bytes, counted.uploaded_bytes

    small = count(16)
    assert small[:3] == (launches, 1, 0)
    assert count(4096) == small


def test_a_cloned_batch_is_complete_for_any_stream_and_waits_for_no_step(client, torch):
    table = numbered_table(client, "t")
    with gpu_batches(table, 4, seed=0) as batches:
        held = list(islice(batches, 2))
        step = torch.cuda.current_stream(0).record_event()
        clone = next(batches)
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch, ids in zip([*held, clone], seeded_ids(table, 4, 3), strict=True):
                assert np.array_equal(on_host(batch["x"]), rows_of(ids))
        assert not clone["x"].is_view_of_a_slot()
        assert not step.query()


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_dropped_copy_is_not_reused_under_the_work_on_it(client, torch, device):
    table = numbered_table(client, "t", device=device)
    with torch.cuda.stream(torch.cuda.Stream()), table.batches(4, seed=0, device="cuda") as batches:
        held = list(islice(batches, 3))  # so that the rest are cloned, if they are not uploaded
        results = [batch["x"].clone() for batch in islice(batches, 10)]
        for x, ids in zip(results, seeded_ids(table, 4, 12)[2:], strict=True):
            assert np.array_equal(on_host(x), rows_of(ids))
        assert all(map(is_sound, held))


def test_a_slot_keeps_the_stream_that_it_must_wait_for(client, torch):
    with gpu_batches(numbered_table(client, "t"), 4) as batches:
        with torch.cuda.stream(torch.cuda.Stream()):
            batch = next(batches)
        del batch
        assert all(map(is_sound, islice(batches, 8)))


def test_no_wait_of_the_client_spins(client, torch, monkeypatch):
    """cuda.h: a wait for an event busy-waits unless the event has CU_EVENT_BLOCKING_SYNC."""
    call, flags = driver._call, []

    def spy(name, *arguments):
        flags.extend(arguments[1:] if name == "cuEventCreate" else ())
        call(name, *arguments)

    monkeypatch.setattr(driver, "_call", spy)
    gpu_batches(numbered_table(client, "t"), 4).close()
    assert {flag & 1 for flag in flags} == {1}


def test_the_trainer_may_run_ahead_of_its_gpu(client, torch):
    """Drawing waits only for older steps: the copy that the last step queued has not run."""
    with gpu_batches(numbered_table(client, "t"), 4) as batches:
        for batch in islice(batches, 12):
            copy = on_gpu(torch, np.zeros((4, 999), np.int32)).copy_(batch["x"])
        next(batches)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert not on_host(copy).any()
        assert on_host(copy).any()


def test_memory_is_unmapped_after_the_last_batch_and_its_work(client, torch):
    gc.collect()
    before = mappings()
    with torch.cuda.stream(torch.cuda.Stream()):
        with gpu_batches(numbered_table(client, "t"), 4) as batches:
            batch = next(batches)
        until(lambda: mappings() <= before + 1)
        ids, held = on_host(batch.ids), mappings()
        copy = batch["x"].clone()
        del batch
        until(lambda: mappings() < held)
        assert np.array_equal(on_host(copy), rows_of(ids))


def test_a_killed_client_frees_its_slots(start_server):
    server = start_server()
    numbered_table(replayring.connect(server.url, transport="http"), "t")
    script = f"""
import sys, simulated_torch, replayring
sys.modules["torch"] = simulated_torch
batches = replayring.connect({server.url!r}).table("t").batches(4, device="cuda")
next(batches), next(batches)
print(batches.is_on_gpu, flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    maps = Path(f"/proc/{server.process.pid}/maps")
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parent, **pipes) as trainer:
        assert trainer.stdout.readline() == b"True\n"
        assert usage(server)["bytes"] >= 6 * GRANULE
        assert maps.read_text().count("cudasim shared") == 6
        trainer.kill()
    until(lambda: usage(server)["bytes"] == 0)
    assert "cudasim shared" not in maps.read_text()
    assert not any("cudasim shared" in os.path.realpath(file) for file in maps.with_name("fd").iterdir())


def test_a_killed_server_raises_and_a_restarted_one_goes_on(start_server, tmp_path, torch, caplog):
    server = start_server("--data-dir", tmp_path, "--fsync", "always")
    table = replayring.connect(server.url, retry=0).create_table(
        "t", capacity=99, fields={"x": ("int32", 999)}
    )
    table.append({"x": on_gpu(torch, rows_of(np.arange(50)))})
    batches = gpu_batches(table, 8)
    held = next(batches)
    server.kill()
    with pytest.raises(replayring.UnavailableError):
        list(islice(batches, 10))
    with pytest.raises(replayring.UnavailableError):
        table.append({"x": held["x"]})
    server.start()
    table.append({"x": on_gpu(torch, rows_of(np.arange(50, 99)))})
    assert np.array_equal(table.scan()["x"], rows_of(np.arange(99)))
    assert all(map(is_sound, [held, *islice(batches, 10)]))
    assert batches.is_on_gpu
    assert caplog.messages == []


def test_a_server_that_stops_leaks_no_slot(start_server, torch):
    server = start_server()
    table = numbered_table(replayring.connect(server.url), "t")
    with gpu_batches(table, 8) as batches:
        table.append({"x": next(batches)["x"]})
        server.process.terminate()
        assert server.process.wait() == 0  # a leak would end it with 70


def falls_back(table, torch, caplog, why):
    """The rows are right in both directions, and each direction says why once."""
    for _ in range(2):
        table.update(np.arange(5), {"x": on_gpu(torch, rows_of(np.arange(5)))})
    with table.batches(8, device="cuda") as batches:
        assert all(map(is_sound, islice(batches, 8)))
        assert not batches.is_on_gpu
    assert [message.split()[0] for message in caplog.messages] == ["CUDA", "batches"]
    assert all(why in message for message in caplog.messages)


def test_a_mapping_without_the_pattern_is_not_used(client, server, torch, caplog):
    torch.driver.cudasim_mismap(1)
    try:
        falls_back(numbered_table(client, "t"), torch, caplog, "does not hold the pattern")
    finally:
        torch.driver.cudasim_mismap(0)
    until(lambda: usage(server)["bytes"] < GRANULE)


def test_another_gpu_is_told_by_its_uuid(start_server, torch, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
        client = replayring.connect(start_server().url)
    gpu_batches(numbered_table(client, "same", device="cuda:1"), 4).close()
    falls_back(numbered_table(client, "other", device="cuda:0"), torch, caplog, "UUID")


def test_slots_count_against_max_shared(start_server, torch, caplog):
    client = replayring.connect(start_server("--max-shared", "1MiB").url)
    falls_back(numbered_table(client, "t"), torch, caplog, "--max-shared")


def test_http_falls_back(client, server, torch, caplog):
    remote = replayring.connect(server.url, transport="http")
    falls_back(numbered_table(remote, "t"), torch, caplog, "shares no memory")


def test_any_driver_call_of_a_mapping_may_fail(client, torch, caplog, monkeypatch):
    table, call = numbered_table(client, "t"), driver._call
    endings = "Handle", "Reserve", "Map", "Access", "EventCreate"
    for refused in sorted(name for name in driver._PARAMETERS if name.endswith(endings)):

        def refuse(name, *arguments, refused=refused):
            if name == refused:
                torch.driver.cudasim_fail(1, 801)
            call(name, *arguments)

        caplog.clear()
        monkeypatch.setattr(driver, "_call", refuse)
        before = mappings()
        falls_back(client.table(table.name), torch, caplog, f"{refused} gave CUDA_ERROR_NOT_SUPPORTED (801)")
        assert mappings() <= before


def test_what_cannot_stay_on_the_gpu_needs_no_warning(client, torch, caplog):
    host, queue = (
        numbered_table(client, "host", device="cpu"),
        numbered_table(client, "queue", sampler="fifo"),
    )
    host.update([0], {"x": on_gpu(torch, rows_of(np.arange(1)))})
    for table in (host, queue):
        with table.batches(8, device="cuda") as batches:
            assert all(map(is_sound, islice(batches, 3)))
    assert caplog.messages == []


def test_appends_mix_devices_dtypes_and_sizes(client, torch):
    fields = {"a": ("uint8", 3000), "nested": {"b": "int16", "c": "float32"}}
    table = pickle.loads(
        pickle.dumps(client.create_table("t", capacity=2000, fields=fields, sampler="prioritized"))
    )
    a = np.random.default_rng(0).integers(256, size=(1001, 3000), dtype=np.uint8)
    table.append({"a": on_gpu(torch, a[0]), "nested": {"b": on_gpu(torch, np.array(0, np.int16)), "c": 0}})
    steps = np.arange(1, 1001)
    ids = table.append(  # more than the first slot holds; b needs converting
        {"a": on_gpu(torch, a[1:]), "nested": {"b": on_gpu(torch, steps), "c": steps}},
        priority=on_gpu(torch, steps.astype(np.float32)),
    )
    got = table.scan(n=2000)
    assert ids.tolist() == steps.tolist() == got.priorities[1:].tolist()
    assert got["nested.b"].tolist() == got["nested.c"].tolist() == list(range(1001))
    assert np.array_equal(got["a"], a)


def test_bad_tensors_are_refused_and_change_nothing(client, torch):
    table = numbered_table(client, "t", sampler="prioritized")
    x = rows_of(np.arange(2))
    for rows, why in [
        ({"x": x[:, :5]}, "shape"),
        ({"x": x, "y": x}, "y"),
        ({"x": x + 0.5}, "0.5"),
        ({"x": x, "_priority": np.ones(3, np.float32)}, "rows"),
    ]:
        with pytest.raises(replayring.InvalidError, match=why):
            table.append({name: on_gpu(torch, array) for name, array in rows.items()})
    with pytest.raises(replayring.InvalidError, match="nan"), gpu_batches(table, 2) as batches:
        next(batches).update_priorities(on_gpu(torch, np.array([1, np.nan], np.float32)))
    assert table.info()["appended"] == sharing.ROWS


def test_ids_on_the_gpu_carry_their_epoch(client, torch):
    table = numbered_table(client, "t")
    with gpu_batches(table, 4, seed=0) as batches:
        ids = next(batches).ids
    assert np.array_equal(table.get(ids)["x"], rows_of(seeded_ids(table, 4, 1)[0]))
    table.delete()
    with pytest.raises(replayring.ConflictError, match="epoch"):
        numbered_table(client, "t").get(ids)


def test_nothing_in_a_slot_or_its_list_can_harm_the_server(client, torch):
    table = client.create_table("t", capacity=9, fields={"x": "int64", "flag": "bool"})
    link, route = table._target.dialer.open_session(60), "/v1/tables/t/append"
    x = {"name": "x", "dtype": "int64", "shape": [2], "offset": 3}
    flag = {"name": "flag", "dtype": "bool", "shape": [2], "offset": GRANULE - 2}

    def append(*places):
        listed = SimpleNamespace(encode=lambda _: ((), json.dumps(places)))
        link.send(Call("/v1/tables/t", APPEND, inputs=listed))
        answer = link.receive()
        return answer.status if isinstance(answer, Refusal) else 200

    assert append(x, flag) == 422  # there is no slot yet
    slots.map_on_gpu(link, shared.GPU_INPUTS_SLOT, 1, 0, route, lambda *_: None)
    for wrong in (
        *({"offset": offset} for offset in (-1, GRANULE - 15, 2**63 - 1, 2**64)),
        *({"shape": shape} for shape in ([-2], [-1, -2], [0], [2**61], [2**32, 2**32], [1] * 99)),
        *({"dtype": dtype} for dtype in ("text", None)),
        *({"name": name} for name in ("flag", "_id", "")),
    ):
        assert append(x | wrong, flag) in (400, 422), wrong
    assert append(x, flag) == 200  # x is misaligned, and the flags are letters of the mark
    link.close()
    assert table.scan()["flag"].view(np.uint8).tolist() == [1, 1]


def test_last_axis_stacks_go_in_and_come_out_on_the_gpu(client, torch):
    table, rows = create_cameras(client), film(8)
    table.append({name: on_gpu(torch, column) for name, column in rows.items()})
    for batch in islice(gpu_batches(table, 16), 2):
        for name in table.fields:
            np.testing.assert_array_equal(on_host(batch[name]), rows[name][on_host(batch["n"])], name)
