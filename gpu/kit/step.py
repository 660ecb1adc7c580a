"""Runs one step in a process group of its own, under a time limit."""

import faulthandler
import gc
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NoReturn

import processes

_SKIPPED_STATUS = 77
_DUMP_SECONDS = 1.0  # for Python and Go to print their stacks
_FINDINGS, _ERRORS = "findings", "stderr"


class Skip(Exception):
    """Raised by a step that cannot run on this machine. The message says why."""


class Outcome(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"
    UNFINISHED = "UNFINISHED"
    NOT_REACHED = "NOT REACHED"

    @property
    def is_good(self) -> bool:
        return self in (Outcome.PASSED, Outcome.SKIPPED)


@dataclass(frozen=True)
class Step:
    """`run` is called in an empty folder. What it prints goes into the report.

    Its standard error, and any *.log that it leaves in the folder, go there too if it fails.
    """

    name: str
    run: Callable[[], None]
    seconds: float
    # It is called in the runner, so later steps inherit its effect.
    after_passing: Callable[[], object] | None = None


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    seconds: float = 0.0
    findings: str = ""
    logs: dict[str, str] = field(default_factory=dict)


def run_step(step: Step, seconds: float) -> Result:
    """Returns when the step and everything that it started have ended. They also end if this process does.

    The step is a fork, so this process must not have used CUDA, and it must have no other children.
    """
    processes.adopt_orphans()
    folder, began = Path(tempfile.mkdtemp(prefix="gpu-kit-")), time.monotonic()
    lifeline, held_end = os.pipe()
    sys.stdout.flush()
    gc.freeze()  # or the child would spend most of a second at exit on the objects that it inherits
    pid = os.fork()
    if pid == 0:  # outside the `try`, because the child leaves by SystemExit
        os.close(held_end)
        _be_step(step, folder, lifeline)
    try:
        status = _wait(pid, began + seconds)
        took = time.monotonic() - began
        if status is None:
            processes.signal_descendants(signal.SIGQUIT)
            time.sleep(_DUMP_SECONDS)
    finally:
        processes.end_descendants()
        os.close(lifeline)
        os.close(held_end)
        files = [*folder.glob(_FINDINGS), *folder.glob(_ERRORS), *sorted(folder.glob("*.log"))]
        logs = {file.name: file.read_text("utf-8", "replace") for file in files}
        shutil.rmtree(folder, ignore_errors=True)
    outcome, ending = _judge(status, seconds)
    findings = "\n\n".join(filter(None, [logs.pop(_FINDINGS, "").strip(), ending]))
    return Result(outcome, took, findings, {name: text for name, text in logs.items() if text})


def _be_step(step: Step, folder: Path, lifeline: int) -> NoReturn:
    """Exits as any script does, so that a crash or a hang at exit fails the step too."""
    os.setsid()
    os.chdir(folder)
    for descriptor, name in enumerate([os.devnull, _FINDINGS, _ERRORS]):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND), descriptor)
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
    processes.end_group_with(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core of a CUDA process takes minutes to write
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT, chain=True)
    try:
        step.run()
    except Skip as reason:
        print(reason)
        sys.exit(_SKIPPED_STATUS)
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    sys.exit(0)


def _wait(pid: int, deadline: float) -> int | None:
    """Returns the exit status, which is negative for a signal, or None at the deadline."""
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.01)
    return None


def _judge(status: int | None, seconds: float) -> tuple[Outcome, str]:
    if status is None:
        return Outcome.TIMED_OUT, f"It was stopped after {seconds:.0f} s."
    if status < 0:
        return Outcome.FAILED, f"It died of signal {-status}: {signal.strsignal(-status)}."
    return {0: Outcome.PASSED, _SKIPPED_STATUS: Outcome.SKIPPED}.get(status, Outcome.FAILED), ""
