"""Passes in which sides that draw from one server, in this process, take turns."""

from collections.abc import Callable, Mapping

from replayring import Batches

from . import wire
from .arena import Arena
from .results import Result, Timing
from .sides.ours import PREFETCHES_IN_A_PASS

ENDLESS = 2**31 - 1  # passes of a consumer that never runs out of rows


def take_turns(
    arena: Arena, result: Result, sides: Mapping[str, Callable[[], object]], prefetch: int, server: int
) -> None:
    """Adds the passes to each side's timing. The order of the sides is reversed at each turn."""
    stride = PREFETCHES_IN_A_PASS * prefetch
    for turn in range(arena.size.passes):
        for name in list(sides)[:: 1 if turn % 2 else -1]:
            for _ in range(stride):  # uses up what was drawn ahead
                sides[name]()
            result.timings[name].time(sides[name], stride, arena.size.seconds, [server])


def race_calls(arena: Arena, sides: Mapping[str, Callable[[], object]], way: str, server: int) -> Result:
    """Times calls that prefetch nothing over shared memory, in turns."""
    result = Result(timings={name: Timing(way, transport=wire.SHARED) for name in sides})
    take_turns(arena, result, sides, 1, server)
    return result


def race_iterators(arena: Arena, sides: Mapping[str, Batches], n: int, server: int) -> Result:
    """Times iterators of batches of n rows over shared memory, in turns."""
    result = Result()
    for name, batches in sides.items():
        result.timings[name] = Timing(f"batches({n}), prefetch={batches.prefetch}", transport=wire.SHARED)
    calls = {name: batches.__next__ for name, batches in sides.items()}
    take_turns(arena, result, calls, max(batches.prefetch for batches in sides.values()), server)
    return result
