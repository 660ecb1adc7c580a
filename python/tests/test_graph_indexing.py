"""Indexing in a graph's function, against NumPy's."""

import numpy as np
import pytest

import replayring

pytestmark = pytest.mark.device


def random_key(rng, shape):
    """Returns a key of NumPy's basic indexing, whose integers are in range."""

    def bound(length):
        return None if rng.random() < 0.3 else int(rng.integers(-length - 2, length + 3))

    def one(length):
        if length and rng.random() < 0.3:
            return int(rng.integers(-length, length))
        return slice(bound(length), bound(length), [None, 1, 2, 3, -1, -2, 2**70][rng.integers(7)])

    keys = [one(length) for length in shape]
    start, stop = sorted(rng.integers(0, len(keys) + 1, 2))
    keys = keys[:stop] if rng.random() < 0.5 else [*keys[:start], ..., *keys[stop:]]
    for _ in range(rng.integers(3)):
        keys.insert(rng.integers(len(keys) + 1), None)
    return tuple(keys)


def traced(key):
    """Returns the key with numbers that only the run knows."""
    if isinstance(key, tuple):
        return tuple(map(traced, key))
    if isinstance(key, slice):
        return slice(*traced((key.start, key.stop, key.step)))
    return replayring.constant(key, "int8") + 0 if isinstance(key, int) and key < 99 else key


@pytest.mark.parametrize(
    ("seed", "dtype", "shape"),
    [
        (0, "float32", (5,)),
        (1, "uint8", (4, 7, 3)),
        (2, "int16", (3, 1, 5, 2)),
        (3, "float64", (6, 2, 0)),
        (4, "bool", (9, 33)),
        (5, "int64", ()),
    ],
)
def test_basic_indexing_gives_what_numpy_does(client, seed, dtype, shape):
    rng = np.random.default_rng(seed)
    whole = rng.integers(0, 2 if dtype == "bool" else 250, [max(n, 1) for n in shape]).astype(dtype)
    part = tuple(map(slice, shape))  # a variable cannot be empty
    array, stored, keys = (
        whole[part],
        client.variable("v", whole),
        [random_key(rng, shape) for _ in range(40)],
    )

    def function(given):
        values = [stored.read()[part], given]  # on the device with a known shape, and on the host without
        return tuple(values[i % 2][traced(key) if i % 3 == 0 else key] for i, key in enumerate(keys))

    graph = client.graph("g", function, inputs={"given": (dtype, [-1] * len(shape))})
    declared = graph.info()["results"]
    for i, (key, got) in enumerate(zip(keys, graph(array), strict=True)):
        np.testing.assert_array_equal(got, array[key], f"{key}", strict=True)
        lengths = zip(declared[f"result.{i}"].get("shape", ()), got.shape, strict=True)
        assert all(known in (real, -1) for known, real in lengths), key


@pytest.mark.parametrize(
    "index",
    [
        lambda x: x[:, [2, 0, -1]],
        lambda x: x[1:, None, np.array([[0, 1], [2, 2]]), ::-1],
        lambda x: x[x[:, 0, 0] > 0, 1:],
        lambda x: x[..., []],
        lambda x: np.take(x, [1, 1], axis=-1),
        lambda x: x[: x.shape[0] - 1, np.int32(1)],
    ],
)
def test_one_axis_may_take_an_array(client, index):
    array = np.arange(24).reshape(2, 3, 4)
    stored = client.variable("v", array)
    np.testing.assert_array_equal(
        client.graph("g", lambda: index(stored.read()))(), index(array), strict=True
    )


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        ((0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "one ellipsis"),
        ((0, 3), replayring.InvalidError, "index 3 is out of range"),
        (slice(None, None, 0), replayring.InvalidError, '"step" is 0'),
        (slice(0.5, None), TypeError, "integer"),
        ((slice(None), [True, False, True]), TypeError, "first axis"),
        (True, TypeError, "mask"),
        (([0], 1), TypeError, "one value from each row"),
    ],
)
def test_a_bad_index_is_refused(client, key, error, words):
    with pytest.raises(error, match=words):
        client.graph("g", lambda: replayring.constant(np.zeros((2, 3)))[key])()


def test_the_recipes_in_the_errors_give_what_numpy_does(client):
    values, inputs = np.arange(4, dtype="f4") * 2, {"q": ("float32", [-1, 4]), "a": ("int32", [-1])}

    def pick(q, a):
        with pytest.raises(TypeError, match=r"replayring\.constant"):
            np.take(values, a)
        return np.where(a[:, None] == np.arange(4), q, 0).sum(axis=1), replayring.constant(values)[a]

    q, a = np.arange(12, dtype="f4").reshape(3, 4), np.array([3, 0, 2])
    picked, taken = client.graph("g", pick, inputs=inputs)(q, a)
    assert (picked.tolist(), taken.tolist()) == (q[np.arange(3), a].tolist(), values[a].tolist())


def test_sliced_ids_keep_their_epoch(client):
    table = client.create_table("t", capacity=8, fields={"x": "int8"})
    ids = table.append({"x": [1, 2, 3]})
    assert client.graph("g", lambda: table.scan().ids[::-2])().epoch == ids.epoch


def test_a_mask_picks_the_rows_of_a_nested_field(client):
    fields = {"obs.front": "float32", "obs.arm.joints": ("int32", [2]), "good": "bool"}
    table = client.create_table("t", capacity=8, fields=fields)

    @client.graph("admit", inputs=table.columns)
    def admit(**rows):
        table.append({name: column[rows["good"]] for name, column in rows.items()})
        return rows["obs"][~rows["good"]]

    left = admit(obs={"front": [1.0, 2], "arm": {"joints": [[1, 2], [3, 4]]}}, good=[False, True])
    kept = table.scan()
    assert (kept["obs.front"].tolist(), kept["obs.arm.joints"].tolist()) == ([2], [[3, 4]])
    assert (left["front"].tolist(), left["arm.joints"].tolist()) == ([1], [[1, 2]])
