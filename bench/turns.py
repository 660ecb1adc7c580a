"""Passes in which sides that draw from one server, in this process, take turns."""

from collections.abc import Callable, Mapping

from .arena import Arena
from .results import Result
from .sides.ours import PREFETCHES_IN_A_PASS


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
