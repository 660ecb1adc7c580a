"""Runs steps in turn until a deadline, and reports each as it ends."""

import time
from collections.abc import Callable
from pathlib import Path

from report import Report
from step import Outcome, Step, run_step


def run_steps(
    steps: list[Step], heading: str, path: Path, seconds: float, clock: Callable[[], float] = time.monotonic
) -> bool:
    """Returns whether every step passed or was skipped. No step runs past the deadline."""
    deadline = clock() + seconds
    report = Report(path, heading, [step.name for step in steps])
    for step in steps:
        left = deadline - clock()
        if left <= 0:
            break
        report.begin(step.name)
        result = run_step(step, min(step.seconds, left))
        report.end(step.name, result)
        if step.after_passing and result.outcome is Outcome.PASSED:
            step.after_passing()
    print(f"{report.summary()}\n\nThe report is in {path}", flush=True)
    return report.is_good
