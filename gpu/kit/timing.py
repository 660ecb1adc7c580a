"""Times several ways to do one job, taking turns in one process, and prints them against the first."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from processes import cpu_seconds
from setting import Setting

NO_TIMINGS = "it ran. Only a GPU gives timings."

_PASS_SECONDS = 0.1
_WARM_CALLS = 8  # use up what was prefetched, and let the last side's server go idle

Call = Callable[[], object]


@dataclass(frozen=True)
class Side:
    name: str
    call: Call
    server: int | None = None  # the process whose CPU time is reported
    target: float | None = None  # for its speed over the baseline's
    during: Callable[[], AbstractContextManager[object]] = nullcontext  # held for each of its passes


class _Pass(NamedTuple):
    """Microseconds for each call."""

    wall: float
    server_cpu: float


def verdict(speed: float, target: float | None) -> str:
    return "" if target is None else f"{target:g}x: {'met' if speed >= target else 'MISSED'}"


class Timer:
    def __init__(self, setting: Setting, finish: Call) -> None:
        """`finish` waits for the GPU work that the calls have queued."""
        self._setting, self._finish = setting, finish

    def fastest(self, ways: Mapping[str, Call]) -> Side:
        """Returns the quickest of several ways to write a baseline."""
        sides = [Side(name, call) for name, call in ways.items()]
        calls = self._setting.size(100, 1)
        return min(sides, key=lambda side: min(self._time(side, calls).wall for _ in range(3)))

    def compare(self, title: str, sides: list[Side]) -> None:
        """The first side is the baseline. A speed is the median of the passes' ratios."""
        counts = [self._count_calls(side) for side in sides]
        rounds = [list(map(self._time, sides, counts)) for _ in range(self._setting.size(7, 1))]
        walls, server_cpus = np.array(rounds).T
        lines = [f"| {title} | µs | speed (quartiles) | server's CPU, µs | target |", "| --- " * 5 + "|"]
        for side, wall, server_cpu in zip(sides, walls, server_cpus, strict=True):
            low, speed, high = np.quantile(walls[0] / wall, [0.25, 0.5, 0.75])
            cells = [
                side.name,
                f"{np.median(wall):.1f}",
                "baseline" if side is sides[0] else f"{speed:.3f}x ({low:.3f} to {high:.3f})",
                f"{server_cpu.mean():.0f}" if side.server else "",
                verdict(speed, side.target),
            ]
            lines.append(f"| {' | '.join(cells)} |")
        print("\n".join(["", *lines, ""]) if self._setting.is_real else f"- {title}: {NO_TIMINGS}")

    def _count_calls(self, side: Side) -> int:
        """A pass has at least 64 calls, so that the three batches drawn ahead of it count for little."""
        calls = math.ceil(_PASS_SECONDS * 1e6 / self._time(side, self._setting.size(16, 1)).wall)
        return self._setting.size(max(64, calls), 2)

    def _time(self, side: Side, calls: int) -> _Pass:
        def repeat(times: int) -> np.ndarray:
            for _ in range(times):
                side.call()
            self._finish()
            return np.array([time.perf_counter(), cpu_seconds(side.server) if side.server else 0.0])

        with side.during():
            before = repeat(_WARM_CALLS)
            return _Pass(*(repeat(calls) - before) * 1e6 / calls)
