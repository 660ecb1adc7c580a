"""The process of one side. It reads a call as JSON from each line of input, and answers in a line."""

import gc
import importlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata
from typing import Any

from . import checks, wire
from .data import EPISODE, Rows, require
from .sides.base import Side, Ways
from .system import cpu_seconds

WRITES = ("append", "add", "extend")
LONGEST_SETTLING = 20.0


class Worker:
    side: Side
    call: Callable[[], Any]

    def __init__(self, module: str, scratch: str) -> None:
        self._module, self._scratch = module, scratch
        self._cleanup = ExitStack()
        self._opened: object = None
        self._rows_a_call = 0

    def open(self, data: str, kind: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Makes a full buffer, unless the last one is what is asked for."""
        if self._opened != (data, kind, settings):
            self.close()
            buffer = importlib.import_module(f"bench.sides.{self._module}").Buffer
            self.side = buffer(Rows(data), kind, self._cleanup, self._scratch, **settings)
            self._opened = data, kind, settings
        side = self.side
        require(not side.holds_rows or side.size() == side.capacity, "the buffer is not full")
        return {"version": side.package and metadata.version(side.package), "capacity": side.capacity}

    def close(self) -> None:
        self._opened = None
        self._cleanup.close()
        for name in "side", "call":
            vars(self).pop(name, None)
        gc.collect()

    def choose(self, verb: str, n: int, seconds: float) -> str:
        """Checks each way to make a call, keeps the fastest, and returns its name."""
        ways = self._checked_writes(verb, n) if verb in WRITES else self._checked_samples(verb, n)
        trials: dict[str, list[float]] = {name: [] for name in ways}
        for name in 2 * list(ways) if len(ways) > 1 else []:
            self.call = ways[name]
            trials[name].append(self.time(seconds)["wall"])
        print(self._opened, verb, n, trials, flush=True)  # to the side's log
        best = min(trials, key=lambda name: sum(trials[name]))
        self.call = ways[best]
        self._settle()
        self._rows_a_call = n
        self.transport()
        return best

    def transport(self) -> tuple[str, float]:
        """Watches an untimed pass. Returns how its rows travelled, and the bytes of a call on the network."""
        side = self.side
        if not side.servers:
            return "", 0.0
        with wire.watch() as traffic:
            _, calls = self._repeat(0.01, max(side.fewest_calls, 2 * side.most_prefetched), 1)
            self._settle()
        # An eighth of a row is one frame of its stacks. Half of that allows for the ends of the pass.
        seen = traffic.transport(calls * self._rows_a_call * side.rows.row_bytes / 16)
        require(seen == side.transport, f"the rows travelled by {seen}, and not by {side.transport}")
        return seen, 0.0 if seen == wire.SHARED else traffic.tcp_bytes / calls

    def _checked_samples(self, verb: str, n: int) -> Ways:
        ways: Ways = getattr(self.side, verb)(n)
        for name, call in ways.items() if self.side.holds_rows else []:
            checks.check_sample(self.side, name, call, n)
        return ways

    def _checked_writes(self, verb: str, n: int) -> Ways:
        """Gives each way rows of its own, so that none passes on the work of another."""
        ways: Ways = {}
        while True:
            is_episode = verb == "extend" or self.side.kind == "frames"
            rows = self.side.rows.spare(n - 1 + EPISODE if is_episode else n)
            offered = getattr(self.side, verb)(rows)
            name = list(offered)[len(ways)]
            ways[name] = offered[name]
            if self.side.holds_rows:
                checks.check_write(self.side, ways[name], rows, n)
            if len(ways) == len(offered):
                return ways

    def time(self, seconds: float) -> dict[str, float]:
        """Runs one pass, and gives the microseconds of a call. The warm-up uses up what was prefetched."""
        stride = 1
        if not self.side.starts_uncached:
            each = self._repeat(min(seconds / 5, 0.05), self.side.most_prefetched + 1, 1)
            stride = max(1, int(0.001 / each[0]))
        client, server = self._cpu()
        wall, calls = self._repeat(seconds, self.side.fewest_calls, stride)
        client, server = (after - before for after, before in zip(self._cpu(), (client, server), strict=True))
        self.side.rest()
        self._settle()
        return {"wall": 1e6 * wall, "client": 1e6 * client / calls, "server": 1e6 * server / calls}

    def memory(self) -> Any:
        return self.side.memory()  # type: ignore[attr-defined]

    def _repeat(self, seconds: float, fewest: int, stride: int) -> tuple[float, int]:
        call, calls, began = self.call, 0, time.perf_counter()
        while calls < fewest or time.perf_counter() - began < seconds:
            for _ in range(stride):
                call()
            calls += stride
        self.side.flush()
        return (time.perf_counter() - began) / calls, calls

    def _cpu(self) -> tuple[float, float]:
        return time.process_time(), sum(map(cpu_seconds, self.side.servers))

    def _settle(self) -> None:
        """Waits for work in the background to end, so that the next side does not pay for it."""
        window, deadline = self.side.quiet_seconds, time.monotonic() + LONGEST_SETTLING
        while time.monotonic() < deadline:
            before = sum(self._cpu())
            time.sleep(window)
            if sum(self._cpu()) - before < window / 10:
                return


def main(module: str, scratch: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    worker = Worker(module, scratch)
    try:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            try:
                answer = {"value": getattr(worker, method)(*arguments)}
            except Exception as error:
                traceback.print_exc()
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers)
    finally:
        worker.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
