"""Runs the compiled tests and benchmarks of the Go package gpu."""

import os
import re
import subprocess
from pathlib import Path

from setting import HERE, Mode, Setting
from step import Skip
from timing import NO_TIMINGS, verdict

GATHER_TARGET, DRAW_TARGET = 0.8, 1.0

_MOVES, _ARITHMETIC = "Moves|Gathers|Match", "Map|Cast|Convert|Discount|Reduce|Sums|MatMul"
_TWINS = "TestHostAndGPUGiveIdenticalBatches"

# The -test.run and -test.skip of each group. Every test is in exactly one, also a test that is added later.
GROUPS = {
    "moves": (f"^TestConformance$/^({_MOVES})", "^TestConformance$/Past4GiB"),
    "past-4gib": ("^TestConformance$/Past4GiB", ""),
    "draws": ("^TestConformance$/^Draw", ""),
    "arithmetic": (f"^TestConformance$/^({_ARITHMETIC})", ""),
    "streams": ("^TestConformance$", f"^TestConformance$/^({_MOVES}|Draw|{_ARITHMETIC})"),
    "same-as-host": (f"^{_TWINS}$", ""),
    "other": ("", f"^(TestConformance|{_TWINS})$"),
}


def _run(setting: Setting, *flags: str) -> str:
    if setting.mode is Mode.REHEARSAL:
        raise Skip("The Go tests need a driver, real or simulated.")
    log = Path("gpu.test.log")
    with log.open("w") as file:
        command = [*setting.wrapper, str(HERE / "gpu.test"), *flags]
        environment = {**os.environ, "REPLAYRING_TEST_LARGE": "1"}
        status = subprocess.run(command, env=environment, stdout=file, stderr=file, check=False).returncode
    output = log.read_text(errors="replace")
    if status:
        lines = [line for line in output.splitlines() if not re.match(r"\s*(=== |--- (PASS|SKIP))", line)]
        raise RuntimeError("\n".join([f"gpu.test ended with status {status}", *lines[:200]]))
    return output


def run_group(setting: Setting, group: str) -> None:
    run, skip = GROUPS[group]
    output = _run(setting, "-test.v", f"-test.run={run}", f"-test.skip={skip}")
    passed, skipped = (re.findall(rf"--- {word}: (\S+)", output) for word in ("PASS", "SKIP"))
    passed = [name for name in passed if name != "TestConformance"]  # it passes even with no subtest
    if not passed:
        raise RuntimeError("no test ran")
    print(f"Tests passed: {len(passed)}. Skipped, as those for the simulated driver are: {len(skipped)}.")


def time_gather(setting: Setting) -> None:
    """Times the gather of 1,024 pixel rows against the driver's copy of as many bytes."""
    _time(setting, "PixelsGather", "gather of 1,024 pixel rows", "device-to-device copy", GATHER_TARGET)


def time_draw(setting: Setting) -> None:
    """Times a draw of 32,768 control rows on the GPU against a gather of rows that the host has drawn."""
    _time(setting, "ControlDraw", "draw of 32,768 control rows", "the same, drawn on the host", DRAW_TARGET)


def _time(setting: Setting, benchmark: str, ours: str, baseline: str, target: float) -> None:
    size = setting.size(["-test.benchtime=200x"], ["-test.short", "-test.benchtime=2x"])
    output = _run(setting, "-test.run=^$", f"-test.bench={benchmark}", *size)
    found = {unit: float(value) for value, unit in re.findall(r"([\d.]+) (\w+-us|ratio\S*)", output)}
    table = (
        f"| {ours}, µs | {baseline}, µs | speed (quartiles) | target |\n"
        "| --- | --- | --- | --- |\n"
        f"| {found['our-us']:.1f} | {found['baseline-us']:.1f} "
        f"| {found['ratio']:.2f}x ({found['ratio-q1']:.2f} to {found['ratio-q3']:.2f}) "
        f"| {verdict(found['ratio'], target)} |"
    )
    print(table if setting.is_real else f"- {ours}: {NO_TIMINGS}")
