"""Variables, and graphs written in the builder."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replayring
from replayring import check, cond, constant, while_loop

pytestmark = pytest.mark.device

PRIORITIZED = {"kind": "prioritized", "alpha": 1, "epsilon": 0}
VECTOR = ("float32", [-1])


def numbers(client, name="t", capacity=8, dtype="float32", **options):
    return client.create_table(name, capacity=capacity, fields={"x": dtype}, **options)


def test_a_variable_is_made_once_and_opened_by_name(client):
    made = client.variable("v", [1.5, float("inf")])
    assert_array_equal(made.read(), np.float32([1.5, np.inf]), strict=True)
    made.assign([2, 3])
    assert client.variable("v", [0.0, 0.0]).read().tolist() == [2, 3]
    assert client.variable("big", 2**64 - 1).read() == 2**64 - 1
    assert client.variable("half", dtype="bfloat16", shape=2).read().tolist() == [0, 0]
    opened = pickle.loads(pickle.dumps(client.variable("half")))
    assert (opened.dtype, opened.shape) == ("bfloat16", (2,))
    assert client.variables() == ["big", "half", "v"]
    with pytest.raises(replayring.NotFoundError, match="missing"):
        client.variable("missing")


def test_compare_and_swap_wakes_a_waiter_and_refuses_a_latecomer(client):
    level = client.variable("level", np.int32(40))
    with pytest.raises(replayring.NotReadyError):
        level.get(after=0, timeout=0)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(level.get, after=0)
        assert level.assign(41, if_version=0) == (40, 41, 1)
        assert waiter.result() == (41, 1)
    with pytest.raises(replayring.AbortedError):
        level.assign(42, if_version=0)
    swap = client.graph(
        "swap", lambda seen: level.assign(50, if_version=seen).version, inputs={"seen": "int64"}
    )
    assert swap(1) == 2
    with pytest.raises(replayring.AbortedError, match="level"):
        swap(1)


def test_a_version_from_a_variables_earlier_life_touches_nothing(client):
    stale = client.variable("v", 1)
    stale.delete()
    client.variable("v", 2)
    with pytest.raises(replayring.ConflictError):
        stale.assign(3, if_version=0)
    assert stale.get() == (2, 0)


def test_a_read_is_a_snapshot(client):
    total = client.variable("total", 1)

    @client.graph("triple", inputs={})
    def triple():
        before = total.read()
        change = total.assign(before * 3)
        return before, change.old, change.new, total.read()

    assert [triple(), triple()] == [(1, 1, 3, 3), (3, 3, 9, 9)]


def test_each_run_reads_the_current_value(client):
    offset = client.variable("offset", np.zeros(2, np.float32))
    offset.assign([9, 9])
    shift = client.graph("shift", lambda x: x + offset.read(), inputs={"x": ("float32", [2])})
    for value in (5, 6):
        offset.assign([value, -value])
        assert shift([1, 2]).tolist() == [1 + value, 2 - value]


def test_a_loop_is_traced_once_and_its_effects_are_seen_after_it(client):
    total, traces = client.variable("total", dtype="float64"), []

    def body(i):
        traces.append(i)
        total.assign_add(i.astype("float64"))
        return i + 1

    count = client.graph(
        "count", lambda n: (while_loop(lambda i: i < n, body, 0), total.read()), inputs={"n": int}
    )
    assert [count(5), count(0), count(3)] == [(5, 10), (0, 10), (3, 13)]
    assert len(traces) == 1


def test_a_decoder_feeds_on_its_own_output(client):
    matrix, start = np.float32([[1, 2], [0, 3]]), np.float32([[2, 1]])
    weights = client.variable("weights", matrix)

    @client.graph("decode", inputs={"x": ("float32", [1, 2])})
    def decode(x):
        def step(state):
            y = cond(state["t"] == 0, lambda: x, lambda: state["last"]) @ weights.read()
            return {"last": y, "t": state["t"] + 1}, y.max()

        first = {"t": 0, "last": np.zeros((1, 2), np.float32)}
        state, peaks = while_loop(lambda state: state["t"] < 4, step, first, collect=True)
        return {"last": state["last"], "peaks": peaks}

    outputs = [start @ np.linalg.matrix_power(matrix, k) for k in (1, 2, 3, 4)]
    got = decode(start)
    assert_array_equal(got["last"], outputs[-1], strict=True)
    assert got["peaks"].tolist() == [output.max() for output in outputs]


def test_only_the_branch_taken_has_effects(client):
    gains, losses = numbers(client, "gains"), numbers(client, "losses")

    @client.graph("sort", inputs={"x": "float32"})
    def sort(x):
        return cond(x >= 0, lambda: gains.append({"x": x}), lambda: losses.append({"x": x}))

    assert [sort(x).tolist() for x in (4, -5, 6)] == [[0], [0], [1]]
    assert (gains.scan()["x"].tolist(), losses.scan()["x"].tolist()) == ([4, 6], [-5])


def test_constants_take_the_dtype_that_they_meet(client):
    @client.graph("g", inputs={"x": "float64"})
    def g(x):
        fallback = cond(x > 0, lambda: 0.1, lambda: x)
        return (
            fallback,
            np.float32([1, 2]) * x + 0.1,
            np.where(x > 0, 1, 0.5),
            constant(np.zeros((0, 3), "int8")),
        )

    want = np.array(0.1), np.array([1.1, 2.1]), np.array(1, np.float32), np.zeros((0, 3), "int8")
    for got, expected in zip(g(1), want, strict=True):
        assert_array_equal(got, expected, strict=True)


def test_a_failed_check_undoes_everything(client):
    table, runs = numbers(client, capacity=2, sampler=PRIORITIZED), client.variable("runs", 7)
    table.append({"x": [1, 2]}, priority=[2, 4])

    @client.graph("risky", inputs={"fine": bool})
    def risky(fine):
        table.append({"x": [5, 6, 7]}, priority=[90, 90, 90])
        table.sample(3)
        runs.assign_add(1)
        check(fine, "not today")

    with pytest.raises(replayring.AbortedError, match="not today"):
        risky(False)
    assert (runs.get(), table.info()["sampled"], table.scan()["x"].tolist()) == ((7, 0), 0, [1, 2])
    assert table.append({"x": 3}).tolist() == [2]
    assert table.scan().priorities.tolist() == [4, 4]
    assert risky(True) is None


def test_concurrent_increments_are_all_kept(client):
    table = numbers(client, capacity=1, dtype="int64")
    ids = table.append({"x": 0})
    increment = client.graph("increment", lambda: table.update(ids, {"x": table.get(ids)["x"] + 1})["x"][0])
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(lambda _: int(increment()), range(240))) == list(range(240))


def test_a_sample_sees_the_update_before_it(client):
    table = numbers(client, sampler=PRIORITIZED)
    ids = table.append({"x": [30, 40]})

    @client.graph("step", inputs={"ids": ("int64", [-1]), "error": VECTOR})
    def step(ids, error):
        return table.update(ids, priority=abs(error)).priorities, table.sample(4)

    old, batch = step(ids, error=[-3, 0])
    assert (old.tolist(), batch["x"].tolist(), batch.weights.tolist()) == ([1, 1], [30] * 4, [1] * 4)


def test_an_endless_loop_is_stopped_and_undone(client):
    spins = client.variable("spins", 0)
    spin = client.graph("spin", lambda: while_loop(lambda _: True, lambda _: spins.assign_add(1).new, 0))
    with pytest.raises((replayring.AbortedError, replayring.TooLargeError)):
        spin()
    assert spins.get() == (0, 0)


@pytest.mark.parametrize("other", [("float32", [3]), ("int64", [2])])
def test_a_mistake_is_refused_at_once_with_its_line(client, other):
    def mistaken(a, b):
        fine = -a
        return np.sqrt(fine + b)

    with pytest.raises(replayring.InvalidError, match=r"test_graphs\.py.*return np\.sqrt\(fine \+ b\)"):
        client.graph("g", mistaken, inputs={"a": ("float32", [2]), "b": other})
    assert client.graphs() == []


def test_a_failure_in_a_run_gives_its_line(client):
    pick = client.graph("pick", lambda x, i: x[i], inputs={"x": VECTOR, "i": "int64"})
    with pytest.raises(replayring.InvalidError, match=r"test_graphs\.py.*x\[i\]"):
        pick([1, 2], 2)


def leak_from_a_branch(x):
    leaked = []
    cond(x.any(), lambda: leaked.append(-x))
    return leaked[0]


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, r"replayring\.cond"),
        (lambda x: x.any() and x.all(), "&"),
        (lambda x: sum(x), "while_loop"),
        (lambda x: len(x), r"shape\[0\]"),
        (lambda x: float(x[0]), "astype"),
        (lambda x: x + [x[0], x[1]], r"np\.stack"),  # noqa: RUF005
        (lambda x: np.tanh(x), r"no np\.tanh.*sqrt"),
        (lambda x: x[None][[0], [0]], "one value from each row"),
        (lambda x: cond(x.any(), lambda: (x, x), lambda: x), "otherwise gives"),
        (lambda x: while_loop(lambda s: True, lambda s: None, x), "body gives nothing"),
        (leak_from_a_branch, "Return it"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(client, function, advice):
    with pytest.raises((TypeError, replayring.InvalidError), match=advice):
        client.graph("g", function, inputs={"x": VECTOR})


def test_calls_that_are_not_nodes_do_not_run_while_tracing(client, start_server):
    table, variable = numbers(client), client.variable("v", 1.0)
    elsewhere = numbers(replayring.connect(start_server().url))
    table.append({"x": 1})
    with pytest.raises(TypeError, match="outside"):
        client.graph("g", table.clear)
    with pytest.raises(TypeError, match=r"variable\.read\(\)"):
        client.graph("g", lambda: table.size() + variable)
    with pytest.raises(replayring.InvalidError, match="one server"):
        client.graph("g", elsewhere.size)
    with pytest.raises(TypeError, match="only inside"):
        variable.assign_add(1)
    assert table.size() == 1


def test_a_graph_is_made_once_opened_by_name_and_pickled(client):
    def norm(point, scale):
        return {"length": np.sqrt(point["x"] ** 2 + point["y"] ** 2) * scale}

    inputs = {"scale": "float32", "point": {"x": "float32", "y": "float32"}}
    client.graph("norm", norm, inputs=inputs)
    again = pickle.loads(pickle.dumps(client.graph("norm", norm, inputs=inputs)))
    assert again({"x": 3, "y": 4}, 2) == {"length": 10}
    assert client.graph("norm")(point={"x": 6, "y": 8}, scale=1)["length"] == 10
    assert again.info()["results"] == {"length": {"dtype": "float32", "shape": []}}
    with pytest.raises(replayring.ConflictError):
        client.graph("norm", lambda point, scale: scale, inputs=inputs)


def test_a_run_waits_for_its_tables(client):
    table = numbers(client)
    draw = client.graph("draw", lambda: table.sample(1)["x"])
    with pytest.raises(replayring.NotReadyError):
        draw.run(timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(draw)
        table.append({"x": 2})
        assert waiting.result().tolist() == [2]


EPISODES = {"episodes": {}, "sampler": PRIORITIZED}
WINDOWS = {"episodes": {}, "sequence": {"length": 2}, "sampler": PRIORITIZED}


@pytest.mark.parametrize(
    ("options", "call"),
    [
        ({}, lambda t: t.sample(3, seed=1, replace=False, newest=3)),
        ({}, lambda t: t.scan(1, 2, fields="obs")),
        ({}, lambda t: t.get([1, 9])),
        ({"frames": {"fields": ["next_obs"], "stack": 1}}, lambda t: t.scan()),
        ({"sampler": "fifo"}, lambda t: t.sample(2)),
        (EPISODES, lambda t: t.sample(3, seed=2**64 - 1, n_step=2, gamma=0.5, beta=1, normalize="none")),
        (EPISODES, lambda t: t.sample(3, seed=1, future="obs", fields=[], update=([0], [5]))),
        (EPISODES, lambda t: t.scan()),
        (EPISODES, lambda t: t.get(2)),
        (EPISODES, lambda t: t.update([1], {"obs": {"a": [[7, 8]]}}, priority=[3])),
        (WINDOWS, lambda t: t.sample(3, seed=1)),
        (WINDOWS, lambda t: t.update([[1, 2]], {"reward": [[7, 8]]}, priority=[3])),
    ],
)
def test_a_table_answers_the_same_inside_a_graph(client, options, call):
    rows = {"obs": {"a": np.arange(8).reshape(4, 2)}, "next_obs": np.ones((4, 2)), "reward": np.arange(4.0)}
    rows |= {"terminated": np.zeros(4, bool), "truncated": np.zeros(4, bool)}
    fields = {"obs.a": ("int8", [2]), "next_obs": ("int8", [2]), "reward": "float32"}
    fields |= {"terminated": "bool", "truncated": "bool"}
    outside, inside = (client.create_table(name, capacity=8, fields=fields, **options) for name in "ab")
    outside.append(rows, stream=3)
    client.graph("fill", lambda: inside.append(rows, stream=3))()
    traced = {}

    def remember():
        traced.update(call(inside))
        return traced

    want, got = call(outside), client.graph("g", remember)()
    assert set(got) == set(want)
    for name, array in want.items():
        assert_array_equal(got[name], array, strict=True)
        assert (traced[name].dtype, traced[name].ndim) == (array.dtype, array.ndim)


def test_a_sum_of_narrow_integers_does_not_wrap(client):
    add_up = client.graph("sum", lambda x: x.sum(), inputs={"x": ("uint8", [-1])})
    assert add_up(np.array([200, 100], np.uint8)) == 300
