"""A checkpoint and a restore against the disk by itself, and what they cost the server and a trainer."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import replayring

from .arena import Arena
from .data import Rows, require
from .results import Result, at_least, at_most, ratio, spread
from .system import resident_bytes, serve

PIECE = 1 << 20
ACTOR_ROWS = 4  # of pixels, appended between each hundred samples


def _write_plainly(path: Path, size: int) -> None:
    piece = os.urandom(PIECE)
    with path.open("wb", buffering=0) as file:
        for _ in range(size // PIECE):
            file.write(piece)
        os.fsync(file.fileno())


def _read_plainly(path: Path) -> None:
    piece = bytearray(PIECE)
    with path.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass


def _uncache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure(call: Callable[[], object], pids: list[int]) -> tuple[float, int]:
    """Returns the seconds that a call takes, and the memory that some processes add at their peaks."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before, began = sum(map(resident_bytes, pids)), time.perf_counter()
    call()
    return time.perf_counter() - began, sum(resident_bytes(pid, "VmHWM") for pid in pids) - before


def _p99(table: replayring.Table, rows: Rows, running: "Future[Any]") -> float:
    """Samples, and appends a little, until a call in another process has ended."""
    appended = {name: column[:ACTOR_ROWS] for name, column in next(iter(rows.chunks())).items()}
    times: list[float] = []
    while not times or not running.done():
        table.append(appended)
        for _ in range(100):
            began = time.perf_counter()
            table.sample(32)
            times.append(time.perf_counter() - began)
    running.result()
    return 1e6 * float(np.quantile(times, 0.99))


def checkpoint(arena: Arena) -> Result:
    arena.empty()
    rows, path, plain = Rows(arena.rows("pixels")), arena.scratch / "saved.rr", arena.scratch / "plain"
    seconds, added, p99 = (defaultdict[str, list[float]](list) for _ in range(3))
    with serve(str(arena.scratch)) as server, replayring.connect(server.url) as client:
        table = client.create_table("pixels", capacity=rows.capacity, like=rows.example)
        for chunk in rows.chunks():
            table.append(chunk)
        save, restore = partial(client.checkpoint, path), partial(client.restore, path, replace=True)

        def measure(name: str, call: Callable[[], object], reserves: int = 0) -> None:
            took, peak = _measure(call, [server.pid, os.getpid()])
            seconds[name].append(took)
            added[name].append(max(peak - reserves, 0) / 2**20)

        for _ in range(arena.size.long_passes):
            drawn = table.sample(4, seed=1)["obs"].copy()
            measure("checkpoint", save)
            size = path.stat().st_size
            measure("write", partial(_write_plainly, plain, size))
            _uncache(plain)
            measure("read", partial(_read_plainly, plain))
            _uncache(path)
            measure("restore", restore, table.info()["bytes"])
            require(np.array_equal(table.sample(4, seed=1)["obs"], drawn), "the rows came back changed")
            path.unlink()
            plain.unlink()

        with ProcessPoolExecutor(1) as other:
            for _ in range(arena.size.long_passes):
                p99["idle"].append(_p99(table, rows, other.submit(time.sleep, arena.size.long_seconds / 2)))
                p99["checkpoint"].append(_p99(table, rows, other.submit(save)))
                p99["restore"].append(_p99(table, rows, other.submit(restore)))
                path.unlink()

    result = Result()
    for name, disk in ("checkpoint", "write"), ("restore", "read"):
        result.verdicts += [
            at_least(f"a {name}'s rate against a plain {disk}", ratio(seconds[disk], seconds[name]), 0.7),
            at_most(f"memory that a {name} adds at its peak", spread(added[name]), 128, " MiB"),
            at_most(f"a sample's p99 during a {name} against that without", ratio(p99[name], p99["idle"]), 3),
        ]
    rates = ", ".join(f"{name} {size / 1e6 / spread(times).median:,.0f}" for name, times in seconds.items())
    result.notes = [
        f"{size / 2**20:,.0f} MiB, in MB/s: {rates}.",
        f"Without either, a sample's p99 is {spread(p99['idle']).median:,.0f} µs.",
    ]
    return result
