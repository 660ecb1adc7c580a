"""Seeded random graphs over every op and dtype, against NumPy.

Each step is one Python expression, applied to traced values in the graph and to arrays here. It is checked
on the operands that the server itself computed, so rounding cannot add up along a chain.
REPLAYRING_GRAPH_SEEDS sets the number of graphs.
"""

import collections
import operator
import os

import numpy as np
import pytest
import torch

from replayring import cond, while_loop

pytestmark = pytest.mark.device

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
NUMBERS = FLOATS + INTEGERS
DTYPES = ["bool", *NUMBERS]
SHAPES = [(), (4,), (3, 1), (3, 4), (4, 3), (2, 3, 4), (0, 4), (300, 4)]
EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
STEPS = 150

Known = collections.namedtuple("Known", "dtype array")  # a bfloat16 array is held as float32
Op = collections.namedtuple("Op", "dtypes arity function exact", defaults=[True])


def twice(x):
    if isinstance(x, np.ndarray):
        return -np.negative(x)
    return while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, -s[1]), (0, x))[1]


def either(x, y):
    branch = (lambda flag, a, b: a() if flag else b()) if isinstance(x, np.ndarray) else cond
    return branch((x == y).any(), lambda: x.reshape(-1), lambda: y.reshape(-1))


OPS = {
    "add": Op(NUMBERS, 2, operator.add),
    "sub": Op(NUMBERS, 2, operator.sub),
    "mul": Op(NUMBERS, 2, operator.mul),
    "div": Op(FLOATS, 2, operator.truediv),
    "pow": Op(FLOATS, 2, operator.pow, exact=False),
    "min": Op(NUMBERS, 2, np.minimum),
    "max": Op(NUMBERS, 2, np.maximum),
    "neg": Op(NUMBERS, 1, operator.neg),
    "abs": Op(NUMBERS, 1, abs),
    "sqrt": Op(FLOATS, 1, np.sqrt),
    "exp": Op(FLOATS, 1, np.exp, exact=False),
    "log": Op(FLOATS, 1, np.log, exact=False),
    "eq": Op(DTYPES, 2, operator.eq),
    "ne": Op(DTYPES, 2, operator.ne),
    **{name: Op(NUMBERS, 2, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "and": Op(["bool"], 2, operator.and_),
    "or": Op(["bool"], 2, operator.or_),
    "not": Op(["bool"], 1, operator.invert),
    "literal": Op(NUMBERS, 1, lambda x: 3 - x),
    "where": Op(DTYPES, 3, lambda x, y, z: np.where(x != y, y, z)),
    "clip": Op(NUMBERS, 3, np.clip),
    "reshape": Op(DTYPES, 1, lambda x: x.reshape(2, x.shape[0], -1)),
    "new axis": Op(DTYPES, 1, lambda x: x[:, None]),
    "shape": Op(DTYPES, 1, lambda x: np.stack(x.shape)),
    "concat": Op(DTYPES, 3, lambda *xs: np.concatenate(xs)),
    "concat last": Op(DTYPES, 2, lambda *xs: np.concatenate(xs, axis=-1)),
    "stack": Op(DTYPES, 2, lambda *xs: np.stack(xs, axis=1)),
    "take": Op(DTYPES, 1, lambda x: x[np.int8([[2, -1], [0, 2]])]),
    "take one": Op(DTYPES, 1, lambda x: x[x.shape[0] - 1]),
    "filter": Op(DTYPES, 2, lambda x, y: x[(x == y).reshape(x.shape[0], -1).sum(axis=1) < 2]),
    "reduce_min": Op(NUMBERS, 1, lambda x: x.min(axis=(-1,), keepdims=True)),
    "reduce_max": Op(NUMBERS, 1, np.max),
    "all": Op(DTYPES, 1, lambda x: x.all(axis=(0, -1))),
    "cond": Op(DTYPES, 2, either),
    "while": Op(NUMBERS, 1, twice),
}
SUMS = {
    "reduce_sum": Op(DTYPES, 1, np.sum),
    "reduce_sum first": Op(DTYPES, 1, lambda x: x.sum(axis=(0,))),
    "reduce_mean": Op(NUMBERS, 1, lambda x: x.mean(axis=-1)),
    "matmul": Op(NUMBERS, 2, np.matmul),
}


def cast(array, dtype):
    """NumPy's astype, except that floats saturate as integers."""
    array = np.asarray(array)
    if dtype == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16().float().numpy()
    if dtype in INTEGERS and array.dtype.kind == "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        whole = [0 if x != x else int(max(low, min(high, x))) for x in array.ravel().tolist()]
        return np.array(whole, dtype).reshape(array.shape)
    return array.astype(dtype)


def random_array(rng, dtype, shape):
    if dtype == "bool":
        return np.array(rng.random(shape) < 0.5)
    if dtype in FLOATS:
        odd = rng.choice([0, -0.0, 1, np.inf, -np.inf, np.nan, 6e4], shape)
        return cast(np.where(rng.random(shape) < 0.03, odd, rng.normal(0, 3, shape)), dtype)
    wide = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.5, wide, rng.integers(0, 4, shape, dtype))


def expect(name, operands):
    """Returns a step's result, and how far from it the server may be."""
    dtype, arrays = operands[0].dtype, [operand.array for operand in operands]
    if name in DTYPES:
        return Known(name, cast(arrays[0], name)), 0
    if name in SUMS:
        return expect_sum(name, dtype, arrays)
    result = np.asarray(OPS[name].function(*arrays))
    if dtype == "bfloat16" and result.dtype == np.float32:
        known = Known(dtype, cast(result, dtype))
    else:
        known = Known(result.dtype.name, result)
    if OPS[name].exact:
        return known, 0
    size, roundings = np.abs(result.astype(np.float64)), 4
    if (name, dtype) == ("pow", "float64"):
        # It may also be off by as much as rounding each operand once would make it.
        roundings += np.abs(arrays[1]) + np.abs(np.log(size))
    return known, np.nan_to_num(roundings * EPSILON[dtype] * size, posinf=0)


def expect_sum(name, dtype, arrays):
    """The order of a sum is free, so floats get the textbook bound for the number of terms."""
    function = SUMS[name].function
    if dtype not in FLOATS and name != "reduce_mean":
        widens = name.startswith("reduce_sum") and np.dtype(dtype).itemsize < 4
        result_dtype = "int64" if widens or dtype == "bool" else dtype
        return Known(result_dtype, cast(function(*arrays), result_dtype)), 0
    result_dtype = dtype if dtype in FLOATS else "float64"
    wide = [array.astype(np.float64) for array in arrays]
    terms, magnitude = max(array.size for array in arrays), function(*map(np.abs, wide))
    accumulator = min(EPSILON[result_dtype], EPSILON["float32"])
    slack = magnitude * (EPSILON[result_dtype] + terms * accumulator)
    return Known(result_dtype, cast(function(*wide), result_dtype)), slack


def plan(rng, values):
    """Picks steps that NumPy accepts. Each is a name, or a dtype to cast to, and its operands' places."""
    values, steps, ops = list(values), [], OPS | SUMS | dict.fromkeys(DTYPES, Op(DTYPES, 1, None))
    names = list(ops) * (STEPS // len(ops) + 1)
    for name in rng.permutation(names).tolist():
        for _ in range(100):
            dtype = rng.choice(ops[name].dtypes)
            candidates = [place for place, value in enumerate(values) if value.dtype == dtype]
            places = rng.choice(candidates, ops[name].arity).tolist()
            try:
                result, _ = expect(name, [values[place] for place in places])
            except (ValueError, IndexError):
                continue
            if result.array.size <= 5000 and result.array.ndim <= 5:
                # What follows a step whose shape depends on rounding could not be planned here.
                values.append(Known(None, None) if name in ("filter", "cond") else result)
                steps.append((name, places))
                break
    return steps


def put_on_device(client, leaves):
    """Stores leaves of three rows in a table and the others in variables. Returns their reader."""
    rows = {f"f{i}": leaf for i, leaf in enumerate(leaves) if leaf.array.shape[:1] == (3,)}
    fields = {name: (leaf.dtype, leaf.array.shape[1:]) for name, leaf in rows.items()}
    table = client.create_table("t", capacity=3, fields=fields)
    table.append({name: leaf.array for name, leaf in rows.items()})
    variables = {}
    for i, leaf in enumerate(leaves):
        if f"f{i}" not in rows and leaf.array.size:
            variables[i] = client.variable(f"v{i}", dtype=leaf.dtype, shape=leaf.array.shape)
            variables[i].assign(leaf.array)

    def read(inputs):
        stored = {**table.scan(), **inputs}
        return [variables[i].read() if i in variables else stored[f"f{i}"] for i in range(len(leaves))]

    return read


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("REPLAYRING_GRAPH_SEEDS", "10"))))
def test_a_random_graph_agrees_with_numpy(client, seed):
    rng = np.random.default_rng(seed)
    leaves = [Known(dtype, random_array(rng, dtype, shape)) for dtype in DTYPES for shape in SHAPES]
    steps, read = plan(rng, leaves), put_on_device(client, leaves)
    assert {name for name, _ in steps} == {*OPS, *SUMS, *DTYPES}
    sent = {f"f{i}": leaf for i, leaf in enumerate(leaves) if not leaf.array.size}
    traced = []

    def program(**inputs):
        traced.extend(read(inputs))
        for name, places in steps:
            operands = [traced[place] for place in places]
            traced.append(
                operands[0].astype(name) if name in DTYPES else (OPS | SUMS)[name].function(*operands)
            )
        return tuple(traced[len(leaves) :])

    graph = client.graph("g", program, inputs={name: (leaf.dtype, [-1, 4]) for name, leaf in sent.items()})
    values = list(leaves)
    for (name, places), got in zip(steps, graph(**{n: leaf.array for n, leaf in sent.items()}), strict=True):
        operands = [values[place] for place in places]
        want, slack = expect(name, operands)
        story = f"seed {seed}: {name} of {[(x.dtype, x.array.shape) for x in operands]}"
        assert (got.dtype, got.shape) == (want.array.dtype, want.array.shape), story
        assert (traced[len(values)].dtype, traced[len(values)].ndim) == (want.dtype, got.ndim), story
        same = (got == want.array) | ((got != got) & (want.array != want.array))
        if np.any(slack):
            tiny = np.finfo(got.dtype).smallest_normal
            same |= np.isfinite(want.array) & (np.abs(got.astype(np.float64) - want.array) <= slack + tiny)
        assert same.all(), f"{story} gave {got[~same].tolist()}, want {want.array[~same].tolist()}"
        values.append(Known(want.dtype, got))
