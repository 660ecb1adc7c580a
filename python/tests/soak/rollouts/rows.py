"""The table, and its rows. A row's bytes follow from its key, so anyone can check them."""

import zlib
from typing import NamedTuple

import numpy as np

SIZE, MIN = 4, 3  # of a group
LEASE_SECONDS = 0.3
FOR_EVER = 2**40  # a version that never expires

_LEASED = {"lease": LEASE_SECONDS, "attempts": 100}  # so no row runs out of attempts
TABLE = {
    "capacity": 256,  # both rings wrap many times, and hold appends
    "fields": {
        "key": "int64",
        "ids": "int32",
        "logp": "float32",
        "answer": "string",
        "ref": "float32",
        "reward": "int64",  # a number that only one ack has
        "trained": "int64",  # likewise
    },
    "defaults": {"trained": 0},
    "ragged": {"tokens": {"capacity": 6000, "max": 50, "fields": ["ids", "logp", "ref"]}},
    "late": ["reward", "ref"],
    "consumers": {"score": {"needs": [], **_LEASED}, "train": {"by": "group", **_LEASED}},
    "groups": {"size": SIZE, "min": MIN, "timeout": 0.5, "max_open": 48},
}


class Seen(NamedTuple):
    """A row, as a reply had it. A reward of 0 is none."""

    key: int
    group: int
    checksum: int
    reward: int
    trained: int


def make_row(key):
    random = np.random.default_rng(key)
    length, letters = random.integers(51), random.choice(list("ab \n\0é→😀"), random.integers(12))
    ids, logp = random.integers(1 << 31, size=length, dtype=np.int32), random.random(length, np.float32)
    return {"key": key, "ids": ids, "logp": logp, "answer": "".join(letters)}


def make_ref(key, reward):
    """Returns the late ragged value that goes with a reward, and zeros for none."""
    return make_row(key)["logp"] * np.float32(reward % 1000 + 1) * np.float32(bool(reward))


def checksum(ids, logp, ref, answer):
    return zlib.crc32(b"|".join([ids.tobytes(), logp.tobytes(), ref.tobytes(), answer.encode()]))


def right_checksum(key, reward):
    row = make_row(key)
    return checksum(row["ids"], row["logp"], make_ref(key, reward), row["answer"])


def see(batch):
    sums = map(checksum, batch["ids"], batch["logp"], batch["ref"], batch["answer"])
    keys, groups, rewards, marks = (batch[name].tolist() for name in ("key", "_group", "reward", "trained"))
    return list(map(Seen, keys, groups, sums, rewards, marks))
