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
from collections.abc import Callable
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from . import report
from .arena import SIZES, Arena
from .kafka import kafka
from .memory import atari, snapshot_memory
from .mixed import mixed
from .races import against_libraries, against_services, data_dir, growth
from .results import Result
from .shards import shards
from .system import BUILD, ROOT

# Rows that share buffers are neighbours, and samples come before appends.
ROWS: dict[str, Callable[[Arena], Result]] = {
    "tcp/control-sample": lambda a: against_services(a, "control", "sample", 256),
    "batches/control": lambda a: against_libraries(a, "control", "uniform", "batches", 256, 4),
    "growth/sample": lambda a: growth(a, "uniform", "sample", 256),
    "growth/batches": lambda a: growth(a, "uniform", "batches", 256),
    "growth/append": lambda a: growth(a, "uniform", "append", 256),
    "tcp/control-append": lambda a: against_services(a, "control", "append", 256),
    "writer/add": lambda a: against_libraries(a, "control", "uniform", "add", 1, 1),
    "data-dir/control": lambda a: data_dir(a, "control", 256),
    "tcp/prioritized": lambda a: against_libraries(a, "control", "prioritized", "sample", 256, 1),
    "batches/prioritized": lambda a: against_libraries(a, "control", "prioritized", "batches", 256, 3),
    "growth/prioritized": lambda a: growth(a, "prioritized", "batches", 256),
    "batches/sequence": lambda a: against_libraries(a, "control", "sequence", "batches", 16, 2),
    "growth/sequence": lambda a: growth(a, "sequence", "batches", 16),
    "tcp/pixels-sample-32": lambda a: against_services(a, "pixels", "sample", 32),
    "tcp/pixels-sample-256": lambda a: against_services(a, "pixels", "sample", 256),
    "batches/pixels-32": lambda a: against_libraries(a, "pixels", "uniform", "batches", 32, 1),
    "batches/pixels-256": lambda a: against_libraries(a, "pixels", "uniform", "batches", 256, 1.2),
    "tcp/pixels-append": lambda a: against_services(a, "pixels", "append", 32),
    "data-dir/pixels": lambda a: data_dir(a, "pixels", 32),
    "memory/snapshot": snapshot_memory,
    "memory/atari": atari,
    "mixed": mixed,
    "shards": shards,
    "kafka": kafka,
}


def _matching(pattern: str) -> list[str]:
    if names := [name for name in ROWS if fnmatch(name, pattern) or name.startswith(f"{pattern}/")]:
        return names
    raise argparse.ArgumentTypeError(f"no row is called {pattern!r}; there are {', '.join(ROWS)}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", None, __doc__, epilog=f"rows: {', '.join(ROWS)}")
    parser.add_argument("rows", nargs="*", type=_matching, help="names, groups (tcp) or patterns (*pixels*)")
    parser.add_argument("--size", choices=SIZES, default="full", help="only full judges the targets")
    parser.add_argument("--no-peers", action="store_true", help="run only our side, the floor and the disk")
    parser.add_argument("--out", type=Path, default=BUILD, help="for results, logs and temporary files")
    return parser.parse_args()


def _setting(size: str) -> dict[str, str]:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(" \t:")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    git = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return {
        "size": size if size == "full" else f"{size}, which is too small to judge the targets by",
        "machine": f"{len(os.sched_getaffinity(0))} cores of {cpu or platform.machine()}, {memory:.0f} GiB",
        "software": f"Linux {platform.release()}, Python {platform.python_version()}",
        "commit": git.stdout.strip() or "unknown",
        "load average at the start": f"{os.getloadavg()[0]:.2f}",
    }


def _measure(arena: Arena, name: str) -> Result:
    began = time.monotonic()
    try:
        result = ROWS[name](arena)
    except Exception as error:
        result = Result(error=f"{type(error).__name__}: {error}")
    print(f"{name}, in {time.monotonic() - began:.0f} s")
    print(*report.timing_lines(name, result), *result.notes, *report.verdict_lines(name, result), sep="\n")
    print(flush=True)
    return result


def main() -> None:
    options, began = _parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    names = [name for name in ROWS if not options.rows or any(name in chosen for chosen in options.rows)]
    out, setting = options.out.resolve(), _setting(options.size)
    (out / "logs").mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="scratch-", dir=out) as scratch,
        Arena(SIZES[options.size], Path(scratch), out / "logs", not options.no_peers) as arena,
    ):
        results = {name: _measure(arena, name) for name in names}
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
