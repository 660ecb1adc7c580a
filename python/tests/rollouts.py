"""Ragged rows that follow from their numbers, and a table for them."""

import numpy as np

from replayring import Field

FIELDS = {
    "x": "int64",
    "turn": {"ids": Field("int32", ragged="tokens"), "logp": Field("float32", (2,), ragged="tokens")},
    "text": "string",
}


def create(client, name="t", more=None, capacity=64, **keys):
    keys.setdefault("ragged", {"tokens": {"capacity": 1 << 16, "max": 1 << 12}})
    return client.create_table(name, capacity=capacity, fields=FIELDS | (more or {}), **keys)


def ids_of(x):
    """Numbers from 1000 make long rows. A negative one stands for a row that is not there."""
    return list(range(x, x + (x if x >= 1000 else x % 5))) if x >= 0 else []


def text_of(x):
    return "é\0" * (x % 3) + str(x) * (x % 2) if x >= 0 else ""


def row(x):
    ids = np.array(ids_of(x), np.int32)
    return {"x": x, "turn.ids": ids, "turn.logp": np.stack([ids, -ids], 1) / 2, "text": text_of(x)}


def rows(numbers):
    each = [row(int(x)) for x in numbers]
    return {name: [one[name] for one in each] for name in row(0)}


def check(batch, present=None):
    """Checks every row against its number, and returns the numbers."""
    numbers = np.array(batch["x"].tolist())
    numbers = numbers if present is None else np.where(present, numbers, -1)

    def each(make, part):
        return [each(make, x) for x in part] if np.ndim(part) else make(int(part))

    assert batch["turn"]["ids"].tolist() == each(ids_of, numbers)
    assert batch["turn.logp"].tolist() == each(lambda x: row(x)["turn.logp"].tolist(), numbers)
    assert batch["text"] == each(text_of, numbers)
    return numbers.tolist()
