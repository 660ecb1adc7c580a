"""Times the append of one step of 4,096 environments, from arrays on the GPU."""

from functools import partial
from typing import Any

import numpy as np
from baselines import Ring
from numpy.testing import assert_equal
from setting import Setting
from timing import Call, Side
from workload import Rows, control_rows, served_workload

import replayring

TARGET = 0.5


def checked_append(table: replayring.Table, arrays: Rows, want: Rows, **options: Any) -> Call:
    """Returns a call that appends the arrays, once they have been found to arrive."""
    append = partial(table.append, arrays, **options)
    assert_equal(table.get(append()).fields, want)
    return append


def time_appends(setting: Setting, episodes: bool) -> None:
    with served_workload(setting) as (server, work):
        rows = control_rows(work.envs, seed=1)
        tensors, stream = work.to_device(rows), np.arange(work.envs) if episodes else None
        tables = [work.table(server, "episodes" if episodes else "uniform", place) for place in (None, "cpu")]
        on_gpu, on_host = (checked_append(table, tensors, rows, stream=stream) for table in tables)
        sides = [
            Side("torch slices", partial(Ring(work.tensors).append, tensors)),
            Side("table on the GPU", on_gpu, server.pid, TARGET),
            Side("table on the host", on_host, server.pid),
        ]
        work.timer.compare(f"append of 4,096 rows{', with episodes' * episodes}", sides)
