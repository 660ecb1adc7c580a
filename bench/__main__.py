"""Measures replayring against its targets, and writes results.md and results.json."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path

from . import report
from .arena import SIZES, Arena, Size
from .cases import CASES, HEADLINE
from .races import PEERS, Case, run_together
from .results import Result
from .system import BUILD, ROOT


def _matching(pattern: str) -> list[str]:
    if pattern == "headline":
        return [name for part in HEADLINE for name in _matching(part)]
    if names := [name for name in CASES if fnmatch(name, pattern) or name.startswith(f"{pattern}/")]:
        return names
    raise argparse.ArgumentTypeError(f"no row is called {pattern!r}; there are {', '.join(CASES)}")


def _peers(names: str) -> list[str]:
    if unknown := [name for name in names.split(",") if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"no peer is called {unknown[0]!r}; there are {', '.join(PEERS)}")
    return names.split(",")


def _passes(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"got {text!r}, want a whole number of at least 1")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", None, __doc__, epilog=f"rows: {', '.join(CASES)}")
    rows = "names, groups (tcp), patterns (*pixels*) or headline"
    parser.add_argument("rows", nargs="*", type=_matching, help=rows)
    parser.add_argument("--size", choices=SIZES, default="full", help="only full judges the targets")
    parser.add_argument("--passes", type=_passes, help="how many, in place of the size's number")
    peers = parser.add_mutually_exclusive_group()
    peers.add_argument("--peers", type=_peers, default=PEERS, help=f"some of {','.join(PEERS)}")
    none = "run only our side, the floor and the disk"
    peers.add_argument("--no-peers", dest="peers", action="store_const", const=[], help=none)
    parser.add_argument("--out", type=Path, default=BUILD, help="for results, logs and temporary files")
    return parser.parse_args()


def _setting(name: str, size: Size) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(" \t:")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "size": name if name == "full" else f"{name}, which is too small to judge the targets by",
        "passes": f"{size.passes}, or {size.long_passes} long ones",
        "machine": f"{len(os.sched_getaffinity(0))} cores of {cpu or platform.machine()}, {memory:.0f} GiB",
        "software": f"Linux {platform.release()}, Python {platform.python_version()}",
        "commit": git.stdout.strip() or "unknown",
        "load average at the start": f"{os.getloadavg()[0]:.2f}",
    }


def _run(arena: Arena, names: list[str]) -> list[Result]:
    """Runs one case, or several that share a race. If that fails, each is run alone."""
    cases = [CASES[name] for name in names]
    try:
        if not isinstance(cases[0], Case):
            return [cases[0](arena)]
        return run_together(arena, [case for case in cases if isinstance(case, Case)])
    except Exception as error:
        if len(names) > 1:
            return [_run(arena, [name])[0] for name in names]
        return [Result(error=f"{type(error).__name__}: {error}")]


def _measure(arena: Arena, chosen: list[str]) -> Iterator[tuple[str, Result]]:
    for _, group in groupby(chosen, lambda name: getattr(CASES[name], "race", name)):
        names, began = list(group), time.monotonic()
        results = _run(arena, names)
        print(f"{', '.join(names)}, in {time.monotonic() - began:.0f} s")
        for name, result in zip(names, results, strict=True):
            print(*report.timing_lines(name, result), *result.notes, sep="\n")
            print(*report.verdict_lines(name, result), "", sep="\n", flush=True)
            yield name, result


def main() -> None:
    options, began = _parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    names = [name for name in CASES if not options.rows or any(name in chosen for chosen in options.rows)]
    size = SIZES[options.size]
    if options.passes:
        size = replace(size, passes=options.passes, long_passes=options.passes)
    out, setting = options.out.resolve(), _setting(options.size, size)
    (out / "logs").mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="scratch-", dir=out) as scratch,
        Arena(size, Path(scratch), out / "logs", options.peers) as arena,
    ):
        results = dict(_measure(arena, names))
    setting["peers"] = ", ".join(f"{name} {version}" for name, version in arena.versions.items()) or "none"
    setting["took"] = f"{time.monotonic() - began:.0f} s"
    everything = {"setting": setting, "results": {name: asdict(result) for name, result in results.items()}}
    (out / "results.json").write_text(json.dumps(everything, indent=1))
    (out / "results.md").write_text(report.markdown(setting, results), encoding="utf-8")
    print(f"Wrote {out / 'results.md'}")
    if failed := [name for name, result in results.items() if result.error]:
        sys.exit(f"These rows failed: {', '.join(failed)}. The sides' logs are in {out / 'logs'}")


if __name__ == "__main__":
    main()
