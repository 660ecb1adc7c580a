"""Compares the workers' ledgers with each other, and with the servers' rows and figures.

A worker that is killed or cancelled during a call leaves it in doubt: it may have been applied, once.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from .rows import FOR_EVER, MIN, SIZE, TABLE, Seen, right_checksum, see


class Figures(NamedTuple):
    """What the servers have counted, once no group is live."""

    opened: int
    dropped: int
    trained: int  # groups
    scored: int  # rows
    stale_rows: int
    expired_leases: int


def collect(client, entries):
    """Adds the rows that are left to the entries, and returns the figures."""
    table = client.table("rollouts")
    entries["left"] = see(table.scan(n=TABLE["capacity"] * len(client.shards)))
    info = table.info()
    score, train = info["consumers"]["score"], info["consumers"]["train"]
    opened = sum(
        shard.table("rollouts").open(version=FOR_EVER) for shard in client.shards
    )  # ids count from 0
    dropped, expired = info["groups"]["dropped"], score["expired"] + train["expired"]
    return Figures(opened, dropped, train["finished"], score["finished"], info["dropped"]["stale"], expired)


def audit(entries, figures):
    """Raises AssertionError at a fault, and otherwise returns counts of what it checked."""
    seen = {kind: [Seen(*row) for row in entries[kind]] for kind in ("to score", "to train", "left")}
    every = [row for rows in seen.values() for row in rows]
    check_rows(entries, every)
    none("rows came to be scored with a reward", [row for row in seen["to score"] if row.reward])
    none("rows came to be trained on with no reward", [row for row in seen["to train"] if not row.reward])
    none("rows came to be trained on again", [row for row in seen["to train"] if row.trained])
    rewards = Acks("rewards", entries["scoring"], entries["scored"])
    rewards.check([(row.key, row.reward) for row in every if row.reward], figures.scored)
    steps = Acks("groups' acks", [entry[:2] for entry in entries["training"]], entries["trained"])
    steps.check([(row.group, row.trained) for row in every if row.trained], figures.trained)
    check_groups(entries, steps, figures)
    return Counter(
        {
            "groups opened": figures.opened,
            "groups trained on": figures.trained,
            "groups dropped": figures.dropped,
            "rewards": figures.scored,
            "rows checked": len({row.key for row in every}),
            "rows refused": sum(not is_stored for _, is_stored in entries["appended"]),
            "stale rows": figures.stale_rows,
            "expired leases": figures.expired_leases,
            "cancelled calls": len(entries["cancelled"]),
            "rewards that came too late": len(rewards.missed),
            "rewards left in doubt": len(rewards.in_doubt),
            "groups left in doubt": len(steps.in_doubt),
        }
    )


def none(fault, examples):
    assert not examples, f"{len(examples)} {fault}, such as {list(examples)[:3]}"


def check_rows(entries, seen):
    sent_for = {key: group for group, *keys in entries["appending"] for key in keys}
    refused = {key for key, is_stored in entries["appended"] if not is_stored}
    none(
        "rows are damaged", [row for row in set(seen) if row.checksum != right_checksum(row.key, row.reward)]
    )
    none("rows are in the wrong group", [row for row in seen if sent_for.get(row.key) != row.group])
    none("refused rows were stored", refused & {row.key for row in seen})


class Acks:
    """Each is a row or a group, with the number that only this ack writes to it."""

    def __init__(self, what, sent, answered):
        self.what = what
        self.found = {(thing, number) for thing, number, is_found in answered if is_found}
        self.missed = {(thing, number) for thing, number, is_found in answered if not is_found}
        self.unanswered = set(sent) - self.found - self.missed
        self.written = self.in_doubt = set()

    def check(self, read_back, finished):
        """`finished` is how many the server has counted."""
        none(f"{self.what} were stored, though not found", set(read_back) - self.found - self.unanswered)
        writes = Counter(thing for thing, _ in self.found | set(read_back))
        none(f"{self.what} were written twice", [thing for thing, count in writes.items() if count > 1])
        self.written = set(writes)
        self.in_doubt = {thing for thing, _ in self.unanswered} - self.written
        least, most = len(self.written), len(self.written) + len(self.in_doubt)
        assert least <= finished <= most, f"the servers count {finished} {self.what}, want {least} to {most}"


def check_groups(entries, steps, figures):
    opened = Counter(group for group, _ in entries["opened"])
    none("groups were opened twice", [group for group, count in opened.items() if count > 1])
    assert figures.opened == figures.trained + figures.dropped, f"groups are not accounted for: {figures}"
    stored_keys, stored = {key for key, is_stored in entries["appended"] if is_stored}, defaultdict(set)
    for group, *keys in entries["appending"]:
        stored[group] |= stored_keys.intersection(keys)
    broken = [
        group
        for group, _, *keys in entries["training"]
        if not (MIN <= len(set(keys)) == len(keys) <= SIZE and stored[group] <= set(keys))
    ]
    none("groups were not given out whole", broken)
    sound = {
        group for group, version in entries["opened"] if version == FOR_EVER and len(stored[group]) >= MIN
    }
    none("groups were dropped for no reason", sound - steps.written - steps.in_doubt)
