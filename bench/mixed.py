"""Many writers and two trainers at once, from `replayring bench`, with and without snapshots."""

import json
import threading
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from subprocess import PIPE
from typing import Any

from .arena import Arena
from .data import require
from .results import Result, Timing, at_most, ratio, spread
from .system import REPLAYRING, Server, child, cpu_seconds, serve

WRITERS, TRAINERS = 64, 2
ACTOR_STEPS_PER_SECOND = 1000  # a simulator and a small policy on one core
APPEND_ROWS = 100  # what the Python writer gathers from it in its 0.1 s
STEADY, SNAPSHOT = "no snapshot", "during snapshots"


def snapshot(server: Server) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server.url}/v1/snapshot", b"") as reply:
        return json.load(reply)


@contextmanager
def _snapshotting(server: Server) -> Iterator[None]:
    done = threading.Event()

    def back_to_back() -> None:
        while not done.is_set():
            snapshot(server)

    with ThreadPoolExecutor(1) as pool:
        taking = pool.submit(back_to_back)
        try:
            yield
        finally:
            done.set()
        taking.result()


def _one_pass(arena: Arena, snapshots: bool, timing: Timing) -> Any:
    command = [REPLAYRING, "bench", "--json", "--sampler=prioritized", f"--capacity={arena.size.control}"]
    command += [f"--writers={WRITERS}", f"--writer-rate={ACTOR_STEPS_PER_SECOND}", f"--trainers={TRAINERS}"]
    command += [f"--append-batch={APPEND_ROWS}", f"--duration={arena.size.long_seconds}s"]
    with (
        serve(str(arena.scratch), durable=True) as server,
        child([*command, f"--url={server.url}"], stdout=PIPE, stderr=PIPE) as load,
    ):
        assert load.stdout
        assert load.stderr
        while not (line := load.stderr.readline()).endswith(" 100%\n"):
            require(line.startswith("filling"), f"replayring bench failed: {line}")
        before = cpu_seconds(load.pid), cpu_seconds(server.pid)
        with _snapshotting(server) if snapshots else nullcontext():
            text = load.stdout.readline()
            used = cpu_seconds(load.pid) - before[0], cpu_seconds(server.pid) - before[1]
        require(load.wait() == 0, f"replayring bench failed: {load.stderr.read()}")
    report = json.loads(text)
    calls = report["sample"]["calls"]
    require(calls and report["append"]["calls"], "the trainers or the writers made no call")
    timing.note(report["sample"]["p50_us"], 1e6 * used[0] / calls, 1e6 * used[1] / calls)
    return report


def mixed(arena: Arena) -> Result:
    arena.empty()
    way = "a prioritized sample of 256: its median, and all the CPU time for each"
    result = Result(timings={STEADY: Timing(way), SNAPSHOT: Timing(way)})
    reports: dict[str, list[Any]] = {STEADY: [], SNAPSHOT: []}
    for _ in range(arena.size.long_passes):
        for name, timing in result.timings.items():
            reports[name].append(_one_pass(arena, name == SNAPSHOT, timing))
    p99 = {name: [report["sample"]["p99_us"] for report in passes] for name, passes in reports.items()}
    result.verdicts = [
        at_most("a sample's p99 against its median", ratio(p99[STEADY], result.timings[STEADY].wall), 5),
        at_most("its p99 during snapshots against that p99", ratio(p99[SNAPSHOT], p99[STEADY]), 3),
    ]
    for name, passes in reports.items():
        rates = [spread([r[verb]["rows_per_second"] for r in passes]).median for verb in ("append", "sample")]
        result.notes.append(
            f"{name.capitalize()}: p99 {spread(p99[name]).median:,.0f} µs; {rates[0]:,.0f} rows/s appended "
            f"of {WRITERS} x {ACTOR_STEPS_PER_SECOND:,} asked; {rates[1]:,.0f} rows/s sampled."
        )
    return result
