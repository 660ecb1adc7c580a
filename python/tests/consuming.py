"""Tables and checks that the tests of consumers share."""

import time

import numpy as np

LEASED = {"lease": "1h"}
FRAGILE = {"lease": "1h", "attempts": 1}  # a failed attempt removes the row, so every cost shows
TOKENS = {"x": "int64", "ids": {"dtype": "int32", "ragged": "tokens"}, "text": "string"}


def make(client, consumer, rows=0, capacity=64, fields=None, **definition):
    """Returns a table with the consumer "c", and rows whose x counts from 0."""
    fields = {"x": "int64", **(fields or {})}
    table = client.create_table(
        "t", capacity=capacity, fields=fields, consumers={"c": consumer}, **definition
    )
    if rows:
        table.append({"x": np.arange(rows)})
    return table


def make_ragged(client, consumer, **definition):
    return make(client, consumer, fields=TOKENS, ragged={"tokens": {"capacity": 1000}}, **definition)


def token_rows(xs, length=3):
    return {"x": list(xs), "ids": [[x] * length for x in xs], "text": [f"é{x}" for x in xs]}


def xs(batch):
    """Returns the rows' x, having checked that any ragged values are their own."""
    found = batch["x"].tolist()
    if "text" in batch:
        assert batch["text"] == [f"é{x}" for x in found]
        assert all(set(ids.tolist()) == {x} for x, ids in zip(found, batch["ids"], strict=True))
    return found


def figures(table):
    """Returns how many are available, leased, finished, and dropped for want of attempts."""
    info = table.info()
    consumer = info["consumers"]["c"]
    return consumer["available"], consumer["leased"], consumer["finished"], info["dropped"]["attempts"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
