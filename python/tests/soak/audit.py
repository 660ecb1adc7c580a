"""Compares what the servers hold with the workers' ledgers."""

from collections import Counter

import numpy as np


def check_rows(name, found, accepted, in_doubt):
    """Each is a list of (life, step)."""
    repeated = [row for row, count in Counter(found).items() if count > 1]
    assert not repeated, f"{len(repeated)} rows of {name} were repeated, such as {repeated[:5]}"
    lost = set(accepted) - set(found)
    assert not lost, f"{len(lost)} rows of {name} were lost, such as {sorted(lost)[:5]}"
    refused = set(found) - set(accepted) - set(in_doubt)
    assert not refused, f"{len(refused)} refused rows are in {name}, such as {sorted(refused)[:5]}"


def check_order(rows):
    last = {}
    for life, step in rows:
        assert step == last.get(life, -1) + 1, f"life {life} has step {step} after {last.get(life)}"
        last[life] = step


def check_windows(lives, steps, rows, may_have_gaps):
    """Takes every window of the table. A stream that moves between shards has fewer than its rows allow."""
    is_whole = (lives == lives[:, :1]).all(axis=1) & (np.diff(steps) == 1).all(axis=1)
    assert is_whole.all(), f"windows join the wrong rows, such as the steps {steps[~is_whole][:5].tolist()}"
    want = sum(max(0, count - steps.shape[1] + 1) for count in Counter(life for life, _ in rows).values())
    assert len(steps) == want or (may_have_gaps and 0 < len(steps) < want), (
        f"{len(steps)} windows, want {want}"
    )


def rows_of(table):
    rows = table.scan(n=table.info()["capacity"])
    return list(zip(rows["life"].tolist(), rows["step"].tolist(), strict=True))


def audit(client, ledgers):
    """Takes the ledgers by table. Returns counts of what it checked."""
    is_sharded = len(client.shards) > 1

    def entries(table, kind):
        return [row for ledger in ledgers[table] for row in ledger[kind]]

    table = client.table("steps")
    steps, queued = rows_of(table), entries("queue", "delivered") + rows_of(client.table("queue"))
    for name, rows in ("steps", steps), ("queue", queued):
        check_rows(name, rows, entries(name, "accepted"), entries(name, "in doubt"))
        if not is_sharded:
            check_order(rows)
    windows = table.sample(table.info()["ready"], replace=False, timeout=0)
    check_windows(windows["life"], windows["step"], steps, is_sharded)
    return Counter({"rows": len(steps), "queued rows": len(queued), "windows": len(windows.ids)})
