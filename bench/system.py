"""What Linux knows about a process, and a server to ask it about."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "bench"
REPLAYRING = os.environ.get("BENCH_BINARY", str(ROOT / "bin" / "replayring"))
PLAIN_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYRING_")}


def cpu_seconds(pid: int) -> float:
    """Reads the clock that clock_getcpuclockid(3) names, which is far finer than the ticks in /proc."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_bytes(pid: int, figure: str = "VmRSS") -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{figure}:")[1].split()[0])


def is_shared_memory(array: Any) -> bool:
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        low, high = (int(bound, 16) for bound in span.split("-"))
        if low <= array.ctypes.data < high:
            return permissions.endswith("s")
    return False


@contextmanager
def child(command: list[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Runs a process for the length of a block."""
    options.setdefault("env", PLAIN_ENVIRONMENT)
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Server(NamedTuple):
    url: str
    pid: int


@contextmanager
def serve(scratch: str, durable: bool = False, scratch_dir: str = "") -> Iterator[Server]:
    """Runs a replayring server on loopback, with its default settings."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        command = [REPLAYRING, "serve", "--attached", "--listen=127.0.0.1:0", "--log-level=warn"]
        command += [f"--data-dir={directory}/data"] if durable else []
        command += [f"--scratch-dir={scratch_dir}"] if scratch_dir else []
        with child(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            if not (url := process.stdout and process.stdout.readline().strip()):
                raise RuntimeError(f"the server did not start: status {process.wait()}")
            yield Server(url, process.pid)
