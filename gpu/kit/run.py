"""Test and measure replayring on this machine's first GPU, and write a report.

It needs the NVIDIA driver, NumPy 1.24.4 and PyTorch 2.3 or later, and 6 GB of free GPU memory.
"""

import argparse
import ctypes
import functools
import os
import platform
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from end_to_end import check_service, check_sharing
from sampling import measure_sampling

HERE = Path(__file__).resolve().parent
GATHER_TARGET = 0.8
NO_TORCH = (
    "Not run, since torch cannot use the simulated driver. `make test-python-cuda` runs its checks there."
)


def describe_driver() -> tuple[str, bool]:
    """Return the GPU's name with the driver's CUDA version, and whether the driver is the simulated one."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"There is no NVIDIA driver: {error}")
    device, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if status:
        sys.exit(f"The NVIDIA driver has no GPU to offer: CUDA error {status}")
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return f"{name.value.decode()}, CUDA {cuda}", hasattr(driver, "cudasim_fail")


def run_go_tests(*flags: str, seconds: int) -> str:
    """Run the compiled tests of package gpu, and return their output."""
    done = subprocess.run(
        [HERE / "gpu.test", f"-test.timeout={seconds}s", *flags],
        env={**os.environ, "REPLAYRING_TEST_LARGE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        lines = [line for line in done.stdout.splitlines() if not re.match(r"\s*(=== |--- PASS)", line)]
        raise RuntimeError("\n".join([f"gpu.test ended with status {done.returncode}", *lines[:200]]))
    return done.stdout


def test_device() -> str:
    """Run every test that needs no simulated driver."""
    names = ["TestConformance", "TestHostAndGPUGiveIdenticalBatches"]
    output = run_go_tests("-test.v", seconds=100)
    passed = re.findall(r"^--- PASS: (\w+)", output, re.MULTILINE)
    if missing := [name for name in names if name not in passed]:
        raise RuntimeError(f"{missing} did not run")
    skipped = re.findall(r"^--- SKIP: (\w+)", output, re.MULTILINE)
    return f"{len(passed)} tests passed, among them {' and '.join(names)}. {len(skipped)} were skipped" + (
        ", since they need the simulated driver." if skipped else "."
    )


def measure_gather(quick: bool) -> str:
    """Time the gather kernel against the driver's copy."""
    size = ["-test.short", "-test.benchtime=2x"] if quick else ["-test.benchtime=200x"]
    output = run_go_tests("-test.run=^$", "-test.bench=PixelsGather", *size, seconds=25)
    found = {unit: float(value) for value, unit in re.findall(r"([\d.]+) (\w+-us|ratio\S*)", output)}
    verdict = "met" if found["ratio"] >= GATHER_TARGET else "MISSED"
    return (
        "| gather, µs | device-to-device copy, µs | speed against the copy (quartiles) | target |\n"
        "| --- | --- | --- | --- |\n"
        f"| {found['gather-us']:.1f} | {found['copy-us']:.1f} "
        f"| {found['ratio']:.0%} ({found['ratio-q1']:.0%} to {found['ratio-q3']:.0%}) "
        f"| {GATHER_TARGET:.0%}: {verdict} |"
    )


def untimed(benchmark: Callable[[], str]) -> Callable[[], str]:
    """Run a benchmark only to see that it works."""

    def run() -> str:
        benchmark()
        return "It ran, and its rows were right. There are no timings from a quick or a simulated run."

    return run


def main() -> None:
    """Run every step, also after one has failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use tiny benchmarks, and report no timings")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    options = parser.parse_args()
    gpu, simulated = describe_driver()
    quick = options.quick or simulated
    server = HERE / "bin" / "replayring"
    benchmarks: dict[str, Callable[[], str]] = {
        "Gather of 1,024 pixel rows": functools.partial(measure_gather, quick),
        "Sampling": functools.partial(measure_sampling, server, "cpu" if simulated else "cuda", quick),
    }
    steps = {
        "Device tests": test_device,
        "The service, through the Python client": functools.partial(check_service, server),
        "CUDA IPC": (lambda: NO_TORCH) if simulated else functools.partial(check_sharing, server),
        **{title: untimed(step) if quick else step for title, step in benchmarks.items()},
    }
    failed = False
    with options.report.open("w", encoding="utf-8") as report:

        def write(text: str) -> None:
            for file in (report, sys.stdout):
                print(text, end="\n\n", file=file, flush=True)

        write("# SIMULATED: no GPU was used, and this says nothing of one" if simulated else "# GPU report")
        write(f"{gpu}; {platform.platform()}; {os.cpu_count()} CPUs; {time.strftime('%Y-%m-%d')}")
        for title, step in steps.items():
            write(f"## {title}")
            try:
                write(step())
            except Exception:
                failed = True
                write(f"FAILED\n\n```\n{traceback.format_exc()}```")
        write(f"## Result: {'FAILED' if failed else 'passed'}{' on the simulated driver' * simulated}")
    print(f"The report is in {options.report}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
