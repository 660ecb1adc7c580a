"""What every side provides."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..data import ENVIRONMENTS, Columns, Rows

Ways = dict[str, Callable[[], Any]]

LARGEST_BATCH = 32_768


class Side:
    """A full buffer of one kind: uniform, prioritized, sequence, vector (of many environments) or frames.

    `sample`, `append`, `add` and `extend` return the documented ways to make one call, by name. The fastest
    is timed. A prioritized sample also gives the rows that it drew the first of `priorities`.
    """

    package = ""  # whose version is reported
    servers: Sequence[int] = ()  # their process ids
    transport = ""  # by which the chosen call must be seen to reach them
    holds_rows = True
    n_step: int | None = None
    most_prefetched = 0  # batches
    fewest_calls = 8  # in a pass
    starts_uncached = False  # whether its files leave the page cache for each pass, which then has no warm-up
    quiet_seconds = 0.005  # for how long it must be idle before another side's turn

    def __init__(self, rows: Rows, kind: str, cleanup: ExitStack, scratch: str, **settings: Any) -> None:
        self.rows, self.kind, self.cleanup, self.scratch = rows, kind, cleanup, scratch
        self.capacity = rows.capacity - (rows.capacity % ENVIRONMENTS if kind == "vector" else 0)
        self.prioritized = kind == "prioritized"
        self.priorities = random_priorities(LARGEST_BATCH)
        self.fill(**settings)

    def fill(self) -> None:
        raise NotImplementedError

    def size(self) -> int:
        raise NotImplementedError

    def sample(self, n: int) -> Ways:
        raise NotImplementedError

    def reader(self, n: int) -> Callable[[], Any]:
        """Returns a call that samples, with which to check what was written."""
        return next(iter(self.sample(n).values()))

    def append(self, batch: Columns) -> Ways:
        raise NotImplementedError

    def add(self, rows: Columns) -> Ways:
        """Each call adds the next of `actor_steps(rows)`, round and round."""
        raise NotImplementedError

    def extend(self, rows: Columns) -> Ways:
        """Each call adds the next of `vector_steps(rows)`, round and round."""
        raise NotImplementedError

    def columns(self, batch: Any) -> Columns:
        """Gives a sampled batch the workload's names."""
        return {name: batch[name] for name in self.rows.columns}

    def flush(self) -> None:
        """Ends each pass, on the clock."""

    def rest(self) -> None:
        """Follows each pass, off the clock."""


def random_priorities(n: int) -> Any:
    return np.random.default_rng(n).uniform(0.01, 1, n).astype(np.float32)
