"""The rows for a table on disk."""

from .arena import Entrant
from .races import OURS, Case, Race, _speed, _speed_against_best
from .results import Result, Verdict


def cached(workload: str, n: int) -> Case:
    """Against the same table in memory."""

    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        return [_speed(result, ours, OURS.name, 0.8)]

    on_disk = Entrant("replayring, on disk", "ours", settings={"disk": "cached"})
    return Case(Race([OURS], workload, "uniform", "batches", n), on_disk, judge)


def uncached(workload: str, n: int, scale: int) -> Case:
    """Each side's files leave the page cache before each pass. `scale` keeps a pass from reading them all."""
    peers = [
        Entrant(f"TorchRL, {kind}", "torchrl", "peers", {"disk": kind, "scale": scale})
        for kind in ("memmap", "memmap with MADV_RANDOM")
    ]

    def judge(result: Result, ours: Entrant) -> list[Verdict]:
        return [_speed_against_best(result, ours, peers, 1)]

    on_disk = Entrant("replayring, on disk", "ours", settings={"disk": "uncached", "scale": scale})
    return Case(Race(peers, workload, "uniform", "batches", n), on_disk, judge)
