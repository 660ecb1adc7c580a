"""The rows in which sides take turns at one call."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .arena import Arena, Entrant
from .results import Result, Spread, Verdict, at_least, at_most, ratio, spread

OURS = Entrant("replayring", "ours")
LARGE = Entrant("replayring, 10x the rows", "ours", settings={"scale": 10})
DURABLE = Entrant("replayring --data-dir", "ours", settings={"durable": True})
FLOOR, DISK = Entrant("HTTP floor", "floor"), Entrant("disk", "disk")
REVERB = Entrant("Reverb", "reverb", "reverb")
CPPRB, SB3 = Entrant("cpprb", "cpprb", "peers"), Entrant("Stable-Baselines3", "sb3", "peers")
TORCHRL, TIANSHOU = Entrant("TorchRL", "torchrl", "peers"), Entrant("Tianshou", "tianshou", "peers")
FLASHBAX = Entrant("Flashbax", "flashbax", "peers")
CPPRB_STACKS = Entrant("cpprb, shared frames", "cpprb", "peers", {"shares_frames": True})
PEERS = [peer.module for peer in (CPPRB, SB3, TORCHRL, TIANSHOU, FLASHBAX, REVERB)]
LIBRARIES = {
    "uniform": [CPPRB, SB3, TORCHRL, TIANSHOU, FLASHBAX],
    "prioritized": [CPPRB, TORCHRL, TIANSHOU, FLASHBAX],
    "sequence": [TORCHRL, FLASHBAX],
    "vector": [CPPRB, SB3, TORCHRL, TIANSHOU, FLASHBAX],
    "frames": [CPPRB, CPPRB_STACKS, SB3, TORCHRL, TIANSHOU, FLASHBAX],
}


class Race(NamedTuple):
    """The sides other than ours, and the call that all of them make."""

    others: list[Entrant]
    workload: str
    kind: str
    verb: str
    n: int


@dataclass(frozen=True)
class Case:
    """A row of the report: one side of ours in a race, and how its times are judged."""

    race: Race
    ours: Entrant
    judge: Callable[[Result, Entrant], list[Verdict]]


def run_together(arena: Arena, cases: list[Case]) -> list[Result]:
    """Runs cases that differ only in our side as one race, so that the others are timed once."""
    others, workload, kind, verb, n = cases[0].race
    everyone = arena.race([*(case.ours for case in cases), *others], workload, kind, verb, n)
    results = []
    for case in cases:
        names = [side.name for side in (case.ours, *others) if side.name in everyone.timings]
        result = Result(timings={name: everyone.timings[name] for name in names}, notes=[*everyone.notes])
        result.verdicts = case.judge(result, case.ours)
        results.append(result)
    return results


def _times_as_fast(result: Result, ours: Entrant, other: str) -> Spread:
    return ratio(result.timings[other].wall, result.timings[ours.name].wall)


def _speed(result: Result, ours: Entrant, other: str, bound: float | None, role: str = "") -> Verdict:
    """The verdict has no figure if the other side did not run, and no target if `bound` is None."""
    measure = f"speed against {other}{role}"
    if other not in result.timings:
        return Verdict(measure, f"at least {bound:g}x" if bound else "none")
    speed = _times_as_fast(result, ours, other)
    return at_least(measure, speed, bound) if bound else Verdict(measure, "none", speed)


def _fastest_first(result: Result, sides: list[Entrant]) -> list[str]:
    """Names those of the sides that ran."""
    ran = [side.name for side in sides if side.name in result.timings]
    return sorted(ran, key=lambda name: result.timings[name].median)


def _speed_against_best(result: Result, ours: Entrant, sides: list[Entrant], bound: float | None) -> Verdict:
    if not (ran := _fastest_first(result, sides)):
        return _speed(result, ours, "the best library", bound)
    role = f", the best of {len(ran)}" + ("" if len(ran) == len(sides) else " that ran")
    return _speed(result, ours, ran[0], bound, role)


def _lesser(result: Result, ours: Entrant, shares: dict[str, float]) -> Verdict:
    """Holds us to a share of one side's rate or of another's, whichever is less."""
    binding = min(shares, key=lambda name: shares[name] / result.timings[name].median)
    for name, share in shares.items():
        if name != binding:
            speed = _times_as_fast(result, ours, name).median
            result.notes.append(f"Speed against {name}: {speed:.3g}x. Its {share:g}x is the higher bar.")
    return _speed(result, ours, binding, shares[binding], ", the lower of two bars")


def _against_floor(result: Result, ours: Entrant) -> Spread:
    return ratio(result.timings[ours.name].wall, result.timings[FLOOR.name].wall)


def against_services(workload: str, verb: str, n: int) -> Case:
    """For batches so large that the network bounds every service, and so the floor is a bar too."""

    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        floor = at_most("time against the HTTP floor", _against_floor(result, ours), 1.5)
        if REVERB.name not in result.timings:
            return [floor, Verdict("speed against Reverb", "at least 10x, or 0.85x the floor")]
        return [floor, _lesser(result, ours, {REVERB.name: 10, FLOOR.name: 0.85})]

    return Case(Race([FLOOR, REVERB], workload, "uniform", verb, n), OURS, judge)


def against_reverb(workload: str, verb: str, n: int, bound: float | None, ours: Entrant = OURS) -> Case:
    """The time against the floor is only shown."""

    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        floor = Verdict("time against the HTTP floor", "none", _against_floor(result, ours))
        return [_speed(result, ours, REVERB.name, bound), floor]

    return Case(Race([FLOOR, REVERB], workload, "uniform", verb, n), ours, judge)


def against_libraries(workload: str, kind: str, verb: str, n: int, bound: float) -> Case:
    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        return [_speed_against_best(result, ours, LIBRARIES[kind], bound)]

    return Case(Race(LIBRARIES[kind], workload, kind, verb, n), OURS, judge)


def against_cpprb(workload: str, kind: str, verb: str, n: int, bound: float, ours: Entrant = OURS) -> Case:
    """The target is against cpprb at its fastest. The speed against the best library is only shown."""

    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        cpprb, *_ = _fastest_first(result, [CPPRB, CPPRB_STACKS]) or [CPPRB.name]
        return [_speed(result, ours, cpprb, bound), _speed_against_best(result, ours, LIBRARIES[kind], None)]

    return Case(Race(LIBRARIES[kind], workload, kind, verb, n), ours, judge)


def data_dir(arena: Arena, workload: str, n: int) -> Result:
    result = arena.race([DURABLE, OURS, DISK], workload, "uniform", "append", n, long=True)
    result.verdicts.append(_lesser(result, DURABLE, {OURS.name: 0.6, DISK.name: 0.8}))
    for side in DURABLE, DISK:  # their files must not be written back during a later row
        arena.processes[side.name].call("close")
    return result


def growth(arena: Arena, kind: str, verb: str, n: int) -> Result:
    result = arena.race([OURS, LARGE], "control", kind, verb, n)
    times = ratio(result.timings[LARGE.name].wall, result.timings[OURS.name].wall)
    measure = "time at 10x the rows"
    if verb == "append":  # between equals, a median is above 1 half of the time
        result.verdicts.append(Verdict(measure, "lower quartile at most 1x", times, times.low <= 1))
    else:
        result.verdicts.append(at_most(measure, times, 1.5))
    memory = arena.processes[LARGE.name].call("memory")
    result.verdicts.append(resident_verdict(memory["resident"], memory["reserved"]))
    return result


def resident_verdict(resident: int, reserved: int) -> Verdict:
    measure = f"resident memory, with {reserved / 1e6:,.0f} MB reserved"
    return at_most(measure, spread([resident / 1e6]), 1.1 * reserved / 1e6 + 100, " MB")
