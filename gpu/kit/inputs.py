"""Checks of appends from a framework's arrays. `put` moves a NumPy array to that framework's GPU memory.

Start the server with SERVER_FLAGS. Every append here is larger than its `--max-body`, so one that went
through host memory would be refused, even if the client did not warn of it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal, assert_equal, assert_raises_regex

import replayring

SERVER_FLAGS = ["--max-body=128KiB", "--max-working-memory=1GiB", "--max-shared=1GiB"]
ROWS, WIDTH = 256, 600
_PAGE = 16  # rows that fit in one reply

Put = Callable[[np.ndarray], Any]

_SAME = ["bool", "uint8", "int16", "int32", "float16", "float32"]
_CASTS = [
    ("float64", "float32"),
    ("float32", "float64"),
    ("float32", "float16"),
    ("float32", "bfloat16"),
    ("float32", "int32"),
    ("int64", "uint8"),
    ("int32", "int64"),
    ("int32", "bool"),
    ("uint8", "float32"),
    ("bool", "float32"),
]


def values(dtype: str = "int32", below: int = 100) -> np.ndarray:
    return np.random.default_rng(3).integers(below, size=(ROWS, WIDTH)).astype(dtype)


def new_table(client: replayring.Client, dtype: str, device: str | None = None) -> replayring.Table:
    name = f"table{len(client.tables())}"
    return client.create_table(name, capacity=ROWS, fields={"x": (dtype, WIDTH)}, device=device)


def stored(table: replayring.Table) -> np.ndarray:
    end = table.info()["appended"]
    return np.concatenate([table.scan(start, _PAGE)["x"] for start in range(end - ROWS, end, _PAGE)])


def dtypes_are_kept(client: replayring.Client, put: Put) -> None:
    for dtype in _SAME:
        table, want = new_table(client, dtype), values(dtype, 2 if dtype == "bool" else 100)
        table.append({"x": put(want)})
        assert_array_equal(stored(table), want, dtype)


def casts_match_the_hosts(client: replayring.Client, put: Put) -> None:
    for given, kept in _CASTS:
        x = values(given, 2 if "bool" in (given, kept) else 100)
        if "float" in given and "float" in kept:
            x = (x.astype(np.float32) / 7).astype(given)  # so that narrowing has to round
        table, on_host = new_table(client, kept), new_table(client, kept, "cpu")
        table.append({"x": put(x)})
        for part in np.split(x, ROWS // _PAGE):
            on_host.append({"x": part})
        assert_array_equal(stored(table), stored(on_host), f"{given} to {kept}")


def strides_are_followed(client: replayring.Client, put: Put) -> None:
    x = values()
    doubled = x.repeat(2, axis=1) + np.arange(2 * WIDTH, dtype=np.int32)
    views: dict[str, tuple[np.ndarray, Callable[[Any], Any]]] = {
        "transposed": (x.T, lambda array: array.T),
        "every other column": (doubled, lambda array: array[:, 1::2]),
        "inside a larger array": (np.pad(x, 3), lambda array: array[3:-3, 3:-3]),
    }
    for kept in ("int32", "float32"):
        for name, (whole, view) in views.items():
            table = new_table(client, kept)
            table.append({"x": view(put(np.ascontiguousarray(whole)))})
            assert_array_equal(stored(table), view(whole), f"{name}, as {kept}")


def a_value_that_does_not_fit_is_refused(client: replayring.Client, put: Put) -> None:
    for given, kept, wrong in [
        ("int32", "uint8", 300),
        ("int32", "uint16", -1),
        ("float32", "int32", 0.5),
        ("float32", "int64", np.nan),
    ]:
        table, good = new_table(client, kept), values(given)
        bad = good + 1
        bad[-1, -1] = wrong
        table.append({"x": put(good)})
        with assert_raises_regex(replayring.InvalidError, "['\"]x['\"]"):
            table.append({"x": put(bad)})
        assert_equal(table.info()["appended"], ROWS)
        assert_array_equal(stored(table), good)


def late_rows_are_waited_for(client: replayring.Client, put: Put, delayed: Callable[[Any], Any]) -> None:
    """`delayed` returns an equal array, which the GPU will write only after some slow work."""
    table = new_table(client, "int32")
    for turn in range(5):
        want = values() + turn
        table.append({"x": delayed(put(want))})
        assert_array_equal(stored(table), want)


CHECKS = {
    "dtypes": dtypes_are_kept,
    "casts": casts_match_the_hosts,
    "strides": strides_are_followed,
    "refusal": a_value_that_does_not_fit_is_refused,
}
