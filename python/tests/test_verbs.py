"""The client's table of verbs, held to what a real server has and does."""

import json
import re
import urllib.request

import numpy as np
import pytest
from faulty_link import FaultyLink

import replayring
from replayring._transport import verbs

ALL = [verb for verb in vars(verbs).values() if isinstance(verb, verbs.Verb)]
ROW_VERBS = {verb.name: verb for verb in reversed(ALL) if verb.spread and not verb.is_json}

FIELDS = {
    "obs": ("uint8", [2, 3]),
    "next_obs": ("uint8", [2, 3]),
    "nested": {"action": "int16"},
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
}
KINDS = {
    "uniform": {},
    "prioritized": {"sampler": "prioritized"},
    "queue": {"sampler": "fifo"},
    "episodes": {"episodes": {}},
    "frames": {"frames": {"fields": ["obs", "next_obs"], "stack": 2}},
    "windows": {"episodes": {}, "sequence": {"length": 3}},
    "groups": {"groups": {"size": 2}, "consumers": {"c": {"lease": "1h", "by": "group"}, "free": {}}},
    "leased windows": {"episodes": {}, "sequence": {"length": 3}, "consumers": {"c": {"lease": "1h"}}},
    "prioritized windows": {"episodes": {}, "sequence": {"length": 3}, "sampler": "prioritized"},
}


def rows(count):
    frames, never = np.ones((count, 2, 3), np.uint8), np.zeros(count, bool)
    steps = {"nested": {"action": np.arange(count, dtype=np.int16)}, "reward": np.ones(count, np.float32)}
    return {"obs": frames, "next_obs": frames, **steps, "terminated": never, "truncated": never}


def groups(opened):
    return np.array(opened) if isinstance(opened, list) else opened


def make(client, kind):
    table = client.create_table("t", capacity=100, fields=FIELDS, **KINDS[kind])
    table.append(rows(20), stream=1)
    return table


def uses(kind):
    """Returns, for each verb, calls that between them give every result that this kind of table has."""
    calls = {
        "append": [lambda t: {"_id": t.append(rows(2), stream=[1, 1], step=[0, 1])}],
        "sample": [lambda t: t.sample(4), lambda t: t.sample(4, fields=["nested"])],
        "update": [lambda t: t.update([1, 2], {"reward": [7.0, 8.0]})],
        "get": [lambda t: t.get([1, 99]), lambda t: t.get(1, fields="obs")],
        "scan": [lambda t: t.scan(n=2), lambda t: t.scan(newest=1, fields=[])],
        "remove": [lambda t: t.remove([1, 99])],
        "clear": [lambda t: t.clear()],
    }
    if "prioritized" in kind:
        calls["update"].append(lambda t: t.update([1, 2], priority=[3.0, 4.0]))
    if "windows" in kind:
        calls["get"].append(lambda t: t.get([[1, 2, 3]]))
        calls["remove"].append(lambda t: t.remove([[4, 5, 6]]))
        calls["update"].append(lambda t: t.update([[1, 2, 3]], {"reward": [[0.0, 1.0, 2.0]]}))
    if kind == "episodes":
        calls["sample"] += [lambda t: t.sample(4, n_step=2), lambda t: t.sample(4, future=["obs", "nested"])]
    if kind == "episodes" or "windows" in kind:
        steps = {"obs": range(-1, 2), "nested": -1}
        calls["sample"].append(lambda t: t.sample(4, steps=steps, pad="edge"))
        calls["get"].append(lambda t: t.get([[1, 2, 3]] if "windows" in kind else [1, 99], steps=steps))
        calls["scan"].append(lambda t: t.episode(-1))
    if kind == "episodes":
        calls["get"].append(lambda t: t.get([1, 99], n_step=2, gamma=0.5))
    if "consumers" in KINDS[kind]:
        ids = [[0, 1, 2]] * 2 if "windows" in kind else [0, 1]
        calls["consume"] = [lambda t: t.consume("c", 1), lambda t: t.consume("c", 1, fields="obs")]
        calls["ack"] = [lambda t: t.ack("c", ids, [1, 1])]
        calls["renew"] = [lambda t: t.renew("c", ids, [1, 1])]
        calls["release"] = [lambda t: t.release("c", ids, [1, 1], failed=True)]
    if kind == "groups":
        calls["append"].append(lambda t: {"_id": t.append(rows(2), group=[0, 0])})
        calls["consume"].append(lambda t: t.consume("free", 2))
        calls["remove"].append(lambda t: t.remove(group=[9, 99]))
        calls["open"] = [lambda t: {"_group": groups(t.open(2, version=1))}]
        calls["seal"] = [lambda t: t.seal([0, 99])]
        calls["expire"] = [lambda t: t.expire(-1)]
    return calls


def test_the_client_has_a_verb_and_a_method_for_each_route_of_rows(server):
    with urllib.request.urlopen(f"{server.url}/openapi.json") as reply:
        paths = json.load(reply)["paths"]
    routes = [re.fullmatch(r"/v1/tables/\{name\}/(\w+)", path) for path in paths if "post" in paths[path]]
    served = {route[1] for route in routes if route} - {"mix", "copy"}  # which are of several tables
    assert set(ROW_VERBS) == served
    assert served <= set(dir(replayring.Table))
    assert set(uses("groups")) == served, "each verb needs an example in `uses`"


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in uses(kind) if ROW_VERBS[name].results]
)
def test_a_traced_verb_has_the_names_dtypes_and_axes_of_the_real_reply(client, kind, name):
    table = make(client, kind)
    for number, use in enumerate(uses(kind)[name]):
        traced = {}

        def function(use=use, traced=traced):
            traced.update(use(table))
            return {f"out.{key}": value for key, value in traced.items()}

        graph, direct = client.graph(f"g{number}", function), use(table)
        want = {key: (array.dtype.name, array.shape) for key, array in direct.items()}
        assert {key: (value.dtype, value.ndim) for key, value in traced.items()} == {
            key: (dtype, len(shape)) for key, (dtype, shape) in want.items()
        }
        assert {key.removeprefix("out."): (x.dtype.name, x.shape) for key, x in graph().items()} == want


def test_of_the_verbs_without_results_only_expire_is_a_node(client):
    assert {name for name, verb in ROW_VERBS.items() if not verb.results} == {"clear", "expire"}
    table = make(client, "groups")
    with pytest.raises(TypeError, match="cannot be part of a graph"):
        client.graph("g", table.clear)
    expire = client.graph("g", lambda version: table.expire(version - 1), inputs={"version": "int64"})
    size = table.size()
    assert (expire(1), table.size()) == (None, size)
    assert (expire(9), table.size(), table.info()["groups"]["below"]) == (None, 0, 8)
    assert expire.batches(version=1)._stream._changes


@pytest.mark.parametrize("kind", ["uniform", "queue"])
@pytest.mark.parametrize("name", uses("uniform"))
def test_exactly_the_calls_that_change_rows_carry_a_seq(client, server, kind, name):
    watcher = make(client, kind)
    before = {key: column.tolist() for key, column in watcher.scan().items()}
    with FaultyLink(server) as link:
        uses(kind)[name][0](replayring.connect(link.url, transport="http").table("t"))
    has_changed = before != {key: column.tolist() for key, column in watcher.scan().items()}
    assert f"/{name}" in link.requests[-1]
    assert ("seq=" in link.requests[-1]) == has_changed


@pytest.mark.parametrize("kind", ["prioritized", "queue", "episodes", "windows", "groups", "leased windows"])
def test_each_verb_gives_the_same_results_over_shards(client, start_server, kind):
    def shapes(result):
        return {key: (array.dtype, array.shape) for key, array in (result or {}).items()}

    one, sharded = make(client, kind), make(replayring.connect([start_server().url for _ in "ab"]), kind)
    for name in sorted(uses(kind), key=lambda name: name == "clear"):
        for use in uses(kind)[name]:
            assert shapes(use(sharded)) == shapes(use(one)), name
