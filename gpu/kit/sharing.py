"""Checks of CUDA IPC. Each takes a client and the torch module, since they also run on a simulated one."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal, assert_equal, assert_raises_regex

import replayring

DEVICE = "cuda"  # a run with no GPU sets it to "cpu"
ROWS = 500
DELAY_CYCLES = 20_000_000  # about 10 ms, in which the server could refill a slot many times
DTYPES = ["bool", "float16", "bfloat16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def on_gpu(torch: Any, array: np.ndarray) -> Any:
    return torch.from_numpy(array.copy()).to(DEVICE)


def on_host(tensor: Any) -> Any:
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy(force=True)


def rows_of(ids: np.ndarray) -> np.ndarray:
    """Rows that tell their id."""
    return (ids[:, None] * 1000 + np.arange(999)).astype(np.int32)


def numbered_table(client: replayring.Client, name: str, **settings: Any) -> replayring.Table:
    table = client.create_table(name, capacity=ROWS, fields={"x": ("int32", 999)}, **settings)
    table.append({"x": rows_of(np.arange(ROWS))})
    return table


def gpu_batches(table: replayring.Table, n: int, **options: Any) -> replayring.Batches:
    """Return an iterator that is past its first batch, which comes through the host."""
    batches = table.batches(n, device=DEVICE, **options)
    next(batches)
    assert_equal(batches.is_on_gpu, DEVICE == "cuda")
    return batches


def seeded_ids(table: replayring.Table, n: int, count: int) -> list[np.ndarray]:
    """Return the ids that gpu_batches must give with the seed 0."""
    with table.batches(n, seed=0) as batches:
        return [np.array(batch.ids) for batch in islice(batches, 1, count + 1)]


def every_dtype_goes_in_and_comes_out(client: replayring.Client, torch: Any) -> None:
    values = np.random.default_rng(0).integers(100, size=(50, 3, 5))
    rows = {dtype: values.astype(dtype.replace("bfloat16", "float32")) for dtype in DTYPES}
    rows["bool"] = values % 2 == 1
    table = client.create_table("dtypes", capacity=50, fields={dtype: (dtype, (3, 5)) for dtype in DTYPES})
    tensors = {dtype: on_gpu(torch, column) for dtype, column in rows.items()}
    table.append(tensors | {"bfloat16": torch.from_numpy(rows["bfloat16"]).bfloat16().to(DEVICE)})
    with gpu_batches(table, 7) as batches:
        batch = next(batches)
    assert_array_equal(on_host(batch.weights), np.ones(7))
    for dtype, column in rows.items():
        assert_equal(str(batch[dtype].dtype).removeprefix("torch."), dtype)
        assert_array_equal(on_host(batch[dtype]), column[on_host(batch.ids)])


def held_batches_never_change(client: replayring.Client, torch: Any) -> None:
    table = numbered_table(client, "held")
    with gpu_batches(table, 8, seed=0) as batches:
        held = [batch["x"] for batch in islice(batches, 100)]
    for x, ids in zip(held, seeded_ids(table, 8, 100), strict=True):
        assert_array_equal(on_host(x), rows_of(ids))


def a_slot_waits_for_the_work_on_its_dropped_batch(client: replayring.Client, torch: Any) -> None:
    table = numbered_table(client, "late")
    default, side = torch.cuda.current_stream(0), torch.cuda.Stream()
    want = [rows_of(ids) for ids in seeded_ids(table, 8, 20)]
    for draws, trains, prefetch in [(default, default, 3), (side, side, 0), (side, default, 1)]:
        copies = [on_gpu(torch, np.zeros_like(x)) for x in want]  # now, since allocating may wait
        torch.cuda.synchronize()
        with torch.cuda.stream(draws), gpu_batches(table, 8, seed=0, prefetch=prefetch) as batches:
            for copy, batch in zip(copies, batches, strict=False):
                with torch.cuda.stream(trains):
                    torch.cuda._sleep(DELAY_CYCLES)
                    copy.copy_(batch["x"])
        torch.cuda.synchronize()
        assert_array_equal([on_host(copy) for copy in copies], want)


def a_cloned_batch_is_complete_on_any_stream(client: replayring.Client, torch: Any) -> None:
    table, side, held = numbered_table(client, "cloned"), torch.cuda.Stream(), []
    with gpu_batches(table, 8, seed=0) as batches:
        for ids in seeded_ids(table, 8, 20):
            torch.cuda._sleep(DELAY_CYCLES)
            held.append(next(batches))  # from the third on, they are clones
            with torch.cuda.stream(side):
                assert_array_equal(on_host(held[-1]["x"]), rows_of(ids))


def an_append_waits_for_the_work_that_makes_its_rows(client: replayring.Client, torch: Any) -> None:
    table = client.create_table("made", capacity=40, fields={"x": ("int32", 999)})
    want = rows_of(np.arange(40))
    parts, x = [on_gpu(torch, part) for part in np.split(want, 4)], on_gpu(torch, np.zeros_like(want[:10]))
    for part, stream in zip(parts, [torch.cuda.current_stream(0), torch.cuda.Stream()] * 2, strict=True):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)
            table.append({"x": x.copy_(part)})
    assert_array_equal(table.scan()["x"], want)
    old = table.update(np.arange(10), {"x": parts[3]})
    assert_array_equal([old["x"], table.get(np.arange(10))["x"]], [want[:10], want[30:]])


def priorities_from_the_gpu_steer_as_from_the_host(client: replayring.Client, torch: Any) -> None:
    def train(device: str | None) -> tuple[Any, Any]:
        table, drawn = numbered_table(client, f"steered-{device}", sampler="prioritized"), []
        with table.batches(16, seed=0, device=device) as batches:
            for batch in islice(batches, 20):
                drawn.append(np.array(on_host(batch.ids) if device else batch.ids))
                priorities = (drawn[-1] % 7 * 100).astype(np.float32)
                batch.update_priorities(on_gpu(torch, priorities) if device else priorities)
            assert_equal(batches.is_on_gpu, device == "cuda")
        return drawn, table.scan().priorities

    assert_equal(train(DEVICE), train(None))


def priorities_do_not_stall_the_stream(client: replayring.Client, torch: Any) -> None:
    table, stream = numbered_table(client, "unstalled", sampler="prioritized"), torch.cuda.Stream()
    with torch.cuda.stream(stream), gpu_batches(table, 16, seed=0) as batches:
        for turn in range(10):  # the early ones allocate and load kernels, which may wait
            batch = next(batches)
            ids = np.array(on_host(batch.ids))
            want = (ids + 1000 * turn + 2).astype(np.float32)
            made, priorities = on_gpu(torch, want), on_gpu(torch, np.zeros_like(want))
            torch.cuda._sleep(50 * DELAY_CYCLES if turn == 9 else 0)
            priorities.copy_(made)
            copied = stream.record_event()
            batch.update_priorities(priorities)
        assert_equal(copied.query(), False, "whether update_priorities waited for the stream")
    assert_array_equal(table.scan().priorities[ids], want)


def a_bad_priority_raises_by_the_close(client: replayring.Client, torch: Any) -> None:
    table = numbered_table(client, "bad", sampler="prioritized")
    before = table.scan().priorities
    with assert_raises_regex(replayring.InvalidError, "nan"), gpu_batches(table, 2) as batches:
        next(batches).update_priorities(on_gpu(torch, np.array([7, np.nan], np.float32)))
    assert_array_equal(table.scan().priorities, before)


def episodes_and_frames_work_as_from_the_host(client: replayring.Client, torch: Any) -> None:
    frames = np.random.default_rng(1).integers(256, size=(44, 64), dtype=np.uint8)
    stacks = np.stack([frames[step : step + 4] for step in range(41)])
    rows = {"obs": stacks[:-1], "next_obs": stacks[1:], "reward": np.arange(40, dtype=np.float32)}
    rows |= {"terminated": np.arange(40) % 9 == 8, "truncated": np.zeros(40, bool)}
    settings: dict[str, Any] = {"episodes": {}, "frames": {"fields": ["obs", "next_obs"], "stack": 4}}
    like = {name: column[0] for name, column in rows.items()}
    host, gpu = (client.create_table(name, capacity=99, like=like, **settings) for name in ("fed", "shared"))
    host.append(rows, stream=1)
    gpu.append({name: on_gpu(torch, column) for name, column in rows.items()}, stream=1)
    with host.batches(9, seed=0, n_step=3) as wanted, gpu_batches(gpu, 9, seed=0, n_step=3) as batches:
        for want, batch in zip(islice(wanted, 1, 4), batches, strict=False):
            assert_equal({name: on_host(tensor) for name, tensor in batch.items()}, dict(want))


def the_gpu_draws_what_the_host_does(client: replayring.Client, torch: Any) -> None:
    """The second append goes round the ring. The third leaves a hole, which the fourth overwrites."""
    random = np.random.default_rng(3)
    rows = {name: random.random((4, 70), np.float32) for name in ("obs", "next_obs", "reward")}
    rows |= {name: random.random((4, 70)) < 0.1 for name in ("terminated", "truncated")}
    like = {name: column[0, 0] for name, column in rows.items()}
    host = client.create_table("host", capacity=99, like=like, episodes={}, device="cpu")
    gpu = client.create_table("gpu", capacity=99, like=like, episodes={})
    for turn in range(4):
        part, streams = {name: column[turn] for name, column in rows.items()}, random.integers(3, size=70)
        host.append(part, stream=streams)
        gpu.append({name: on_gpu(torch, column) for name, column in part.items()}, stream=streams)
        for table in (host, gpu) if turn == 2 else ():
            table.remove([150])
        for n_step in (None, 3):
            options: dict[str, Any] = {"seed": turn, "n_step": n_step}
            with host.batches(200, **options) as wanted, gpu_batches(gpu, 200, **options) as batches:
                for want, batch in zip(islice(wanted, 1, 3), batches, strict=False):
                    assert_equal({name: on_host(tensor) for name, tensor in batch.items()}, dict(want))


def frames_from_the_gpu_are_stored_once(client: replayring.Client, torch: Any) -> None:
    """The ring of frames holds all the rows only if they share. Any two frames differ in two bytes."""
    envs, steps = 3, 40
    frames = np.zeros((steps + 4, envs, 84 * 84), np.uint8)
    places = np.random.default_rng(2).permutation(84 * 84)[: (steps + 4) * envs]
    places[30:32] = 0, 84 * 84 - 1
    frames.reshape(-1, 84 * 84)[np.arange(len(places)), places] = 1
    stacks = np.stack([frames[step : step + 4].swapaxes(0, 1) for step in range(steps + 1)])
    want = {"obs": np.concatenate(stacks[:-1]), "next_obs": np.concatenate(stacks[1:])}
    settings = {"fields": list(want), "stack": 4, "capacity": 4 * envs * steps}
    like = {name: column[0] for name, column in want.items()}
    table = client.create_table("frames", capacity=envs * steps, like=like, frames=settings)
    for ids in np.split(np.arange(envs * steps), [3, 6, 7, 30, 33]):
        table.append({name: on_gpu(torch, column[ids]) for name, column in want.items()}, stream=ids % envs)
    assert_equal(table.scan().fields, want)
