"""A short round of the client's soak, and proof that its audit can fail."""

import sys

import numpy as np
import pytest
from soak import audit, signals, workers
from soak.supervisor import SETUPS, run_round


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and shared memory")
@pytest.mark.parametrize("setup", SETUPS)
def test_the_soak_accounts_for_every_row_priority_and_window(setup, tmp_path):
    counts = run_round(setup, "0", 8, tmp_path)
    assert all(counts[name] for name in [*signals.KINDS, "rows", "queued rows", "priorities", "windows"])
    assert bool(counts["lost by the relay"]) == (setup != "shared")


ROWS = [(7, 0), (7, 1), (7, 2)]
LIVES = np.full((2, 2), 7)


@pytest.mark.parametrize(
    ("check", "arguments", "complaint"),
    [
        (audit.check_rows, ("t", ROWS[:2], ROWS, []), "lost"),
        (audit.check_rows, ("t", [*ROWS, ROWS[0]], ROWS, []), "repeated"),
        (audit.check_rows, ("t", ROWS, ROWS[:1], ROWS[1:2]), "refused"),
        (audit.check_order, (ROWS[::-1],), "step 2"),
        (audit.check_windows, (LIVES, np.array([[0, 1], [0, 2]]), ROWS, True), "join"),
        (audit.check_windows, (LIVES[:1], np.array([[0, 1]]), ROWS, False), "1 windows, want 2"),
        (workers.check_priorities, ({0: 5}, {0: {9}}), "undone"),
    ],
)
def test_the_audit_finds_each_kind_of_fault(check, arguments, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(*arguments)
