"""Test and measure replayring on this machine's first GPU, and write a report.

It needs the NVIDIA driver, NumPy 1.24.4 and PyTorch 2.3 or later, and 8 GB of free GPU memory.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from machine import is_simulated
from plan import plan
from runner import run_steps
from setting import Mode, Setting
from step import Step

DEADLINE = 460
PARTING_SECONDS = 15  # after the deadline, to end the last step; then the kit ends whatever it is doing
SANITIZER_SLOWDOWN = 4

# Several checks make the driver refuse a call on purpose.
_SANITIZER_FLAGS = ("--error-exitcode=86", "--report-api-errors=no")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help="run only these; a name, or a pattern such as 'jax-*'")
    add("--list", action="store_true", help="print the steps with their time limits, and run nothing")
    add("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    add("--deadline", type=int, default=DEADLINE, metavar="SECONDS", help="in all; default: %(default)s")
    add("--patience", type=float, metavar="FACTOR", help="multiplies each step's time limit")
    how = parser.add_mutually_exclusive_group().add_argument
    how("--rehearse", action="store_true", help="run on the CPU at a tiny size, with no driver or timings")
    how(
        "--sanitize",
        choices=["memcheck", "racecheck", "initcheck", "synccheck"],
        help="run the checks, with the server and the Go tests under this tool of compute-sanitizer",
    )
    return parser


def _setting(options: argparse.Namespace) -> Setting:
    if options.rehearse:
        return Setting(Mode.REHEARSAL)
    mode = Mode.SIMULATED if is_simulated() else Mode.GPU
    if not options.sanitize:
        return Setting(mode)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        raise ValueError("there is no compute-sanitizer on the PATH: it comes with the CUDA toolkit")
    return Setting(mode, (os.path.abspath(sanitizer), f"--tool={options.sanitize}", *_SANITIZER_FLAGS))


def _pick(steps: list[Step], options: argparse.Namespace) -> list[Step]:
    """The first step describes the machine, so it always runs."""
    if options.sanitize:
        steps = [step for step in steps if not step.name.startswith("time-")]
    names = {steps[0].name}
    for pattern in options.steps or ["*"]:
        if not (matches := {step.name for step in steps if fnmatchcase(step.name, pattern)}):
            raise ValueError(f"no step matches {pattern!r}: --list prints them")
        names |= matches
    patience = options.patience or (SANITIZER_SLOWDOWN if options.sanitize else 1)
    return [replace(step, seconds=step.seconds * patience) for step in steps if step.name in names]


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    try:
        setting = _setting(options)
        steps = _pick(plan(setting), options)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(f"{step.name:26}{step.seconds:4.0f} s" for step in steps))
        return
    signal.alarm(max(0, options.deadline) + PARTING_SECONDS)
    heading = f"# {setting.mode.value}\n\n{time.strftime('%Y-%m-%d %H:%M %Z')}"
    if setting.wrapper:
        heading += f", under `{' '.join(setting.wrapper)}`"
    options.report.parent.mkdir(parents=True, exist_ok=True)
    sys.exit(0 if run_steps(steps, heading, options.report, options.deadline) else 1)


if __name__ == "__main__":
    main()
