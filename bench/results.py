"""What a row of the benchmark yields."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .system import cpu_seconds


class Spread(NamedTuple):
    low: float
    median: float
    high: float


def spread(values: Sequence[float]) -> Spread:
    """The quartiles."""
    return Spread(*map(float, np.quantile(values, [0.25, 0.5, 0.75])))


@dataclass
class Timing:
    """One side's microseconds a call in each pass: on the wall, and of the client's and the server's CPU."""

    way: str
    wall: list[float] = field(default_factory=list)
    client: list[float] = field(default_factory=list)
    server: list[float] = field(default_factory=list)
    transport: str = ""  # as observed; none for a library
    tcp_bytes: float = 0.0  # of a call, both ways

    @property
    def median(self) -> float:
        return spread(self.wall).median

    def note(self, wall: float, client: float, server: float) -> None:
        self.wall.append(wall)
        self.client.append(client)
        self.server.append(server)

    def time(self, call: Callable[[], object], stride: int, seconds: float, servers: Sequence[int]) -> None:
        """Makes a pass in this process, of whole strides of calls. `servers` are process ids."""

        def clocks() -> tuple[float, float, float]:
            return time.perf_counter(), time.process_time(), sum(map(cpu_seconds, servers))

        before, calls = clocks(), 0
        while not calls or time.perf_counter() - before[0] < seconds:
            for _ in range(stride):
                call()
            calls += stride
        self.note(*(1e6 * (end - start) / calls for end, start in zip(clocks(), before, strict=True)))


@dataclass
class Verdict:
    """A figure against its target. `met` is None where there is no figure, or no target."""

    measure: str
    target: str
    value: Spread | None = None
    met: bool | None = None
    unit: str = "x"


def ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    """Divides pass by pass, so that the machine's drift cancels."""
    return spread([a / b for a, b in zip(above, below, strict=True)])


def at_least(measure: str, value: Spread, bound: float) -> Verdict:
    return Verdict(measure, f"at least {bound:g}x", value, value.median >= bound)


def at_most(measure: str, value: Spread, bound: float, unit: str = "x") -> Verdict:
    return Verdict(measure, f"at most {bound:.4g}{unit}", value, value.median <= bound, unit)


@dataclass
class Result:
    verdicts: list[Verdict] = field(default_factory=list)
    timings: dict[str, Timing] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str = ""
