"""Finds, measures and ends the processes that descend from this one. Linux only."""

import ctypes
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

_SET_CHILD_SUBREAPER = 36
_ENDING_SECONDS = 10.0  # a process that is stuck in the driver may never end


def adopt_orphans() -> None:
    """Keeps a descendant in `descendants` after its parent has died."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _status(pid: int) -> list[str]:
    """Returns the fields of /proc/PID/stat that follow the command's name."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, IndexError):  # it has just gone
            children.setdefault(int(_status(pid)[1]), []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def cpu_seconds(pid: int) -> float:
    """Returns the user and system time of all of a process's threads."""
    return sum(map(int, _status(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def signal_descendants(number: int) -> None:
    for pid in descendants(os.getpid()):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def end_descendants() -> None:
    """Kills them and waits until they are gone, so that their GPU memory is free."""
    deadline = time.monotonic() + _ENDING_SECONDS
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                signal_descendants(signal.SIGKILL)
                time.sleep(0.005)


def end_group_with(lifeline: int) -> None:
    """Starts a process that kills this process group when the other end of the pipe is closed."""
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGQUIT, signal.SIG_IGN)
            os.read(lifeline, 1)
        finally:
            os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
