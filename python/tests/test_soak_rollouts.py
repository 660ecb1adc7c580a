"""A short round of the soak of rollouts, and proof that its audit can fail."""

import copy
import sys

import pytest
from soak.rollouts.audit import audit
from soak.rollouts.rows import FOR_EVER, MIN
from soak.rollouts.supervisor import play_round

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    return play_round("rollouts-tcp", "0", 8, tmp_path_factory.mktemp("soak"))


def test_every_group_is_trained_on_once_or_counted_as_dropped(played):
    entries, figures, counts = played
    counts = counts + audit(entries, figures)
    assert [counts[f"{role}s killed"] for role in ("generator", "scorer", "trainer", "server")] == [2] * 4
    assert counts["groups trained on"] >= 30, counts
    assert counts["rewards"] >= 30 * MIN, counts
    assert all(counts[name] for name in ("groups dropped", "cancelled calls", "lost by the relay")), counts


def found(entries, kind):
    return next(thing for thing, _, is_found in entries[kind] if is_found)


def train_twice(entries):
    entries["trained"].append((found(entries, "trained"), 1, True))


def reward_twice(entries):
    entries["scored"].append((found(entries, "scored"), 1, True))


def store_a_late_reward(entries):
    key, _, _, reward, _ = entries["to train"][0]
    entries["scored"] = [(*ack[:2], ack[2] and ack[:2] != (key, reward)) for ack in entries["scored"]]
    entries["scored"].append((key, reward, False))


def damage_a_row(entries):
    key, group, checksum, *marks = entries["to train"][0]
    entries["to train"][0] = (key, group, checksum ^ 1, *marks)


def lose_a_row(entries):
    entries["appending"].append((entries["training"][0][0], 1))
    entries["appended"].append((1, True))


def lose_a_group(entries):
    entries["opened"].append((-5, FOR_EVER))
    entries["appending"].append((-5, *range(MIN)))
    entries["appended"] += [(key, True) for key in range(MIN)]


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (train_twice, "acks were written twice"),
        (reward_twice, "rewards were written twice"),
        (store_a_late_reward, "though not found"),
        (damage_a_row, "damaged"),
        (lose_a_row, "not given out whole"),
        (lose_a_group, "for no reason"),
    ],
)
def test_the_audit_finds_a_fault_that_is_planted_in_the_ledgers(played, plant, complaint):
    entries = copy.deepcopy(played[0])
    plant(entries)
    with pytest.raises(AssertionError, match=complaint):
        audit(entries, played[1])


def test_the_audit_finds_a_group_that_no_figure_counts(played):
    entries, figures, _ = played
    with pytest.raises(AssertionError, match="not accounted for"):
        audit(entries, figures._replace(dropped=figures.dropped - 1))
