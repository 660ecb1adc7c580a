"""Weights: a model's whole state, published and fetched."""

import pickle
import re
import urllib.request
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from faulty_link import FaultyLink
from on_cudasim import bfloat16, late

import replayring
from replayring._data import trees

Layer = namedtuple("Layer", "kernel bias")


def filled(value, size=8):
    return {"a": np.full(size, value, np.float32), "b": np.full(3, value, np.int64)}


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        got, want = list(got.values()), list(want.values())
    if isinstance(want, list | tuple):
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item)
    elif want is not None:
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


def test_an_actor_fetches_what_a_learner_publishes(any_client):
    policy = any_client.weights("policy", filled(7))
    actor = pickle.loads(pickle.dumps(any_client.weights("policy")))
    version, first = actor.fetch()
    assert version == policy.version() == 0
    with pytest.raises(replayring.NotReadyError, match="at version 0"):
        actor.fetch(after=0, timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(actor.fetch, after=0)
        assert policy.publish(filled(8)) == 1
        assert_same(waiter.result().state, filled(8))
    assert_same(first, filled(7))
    with pytest.raises(replayring.AbortedError, match="at version 1, not 0"):
        policy.publish(filled(9), if_version=0)
    policy.delete()
    with pytest.raises(replayring.NotFoundError):
        any_client.weights("policy")


def test_any_names_dtypes_and_strides_come_back_in_order(client):
    tied = np.arange(12, dtype=np.float16).reshape(3, 4)
    state = {
        "z.0.weight": tied,
        'é 層 😀 "/\\\n<b>': np.array([True, False, True]),
        "": np.array(2**62 + 1),
        "__metadata__": np.arange(3, dtype=np.uint8),
        "_version": np.zeros((0, 5), np.float32),
        "tied": tied,
        "transposed": tied.T,
        "reversed": np.arange(9.0)[::-2],
        "broadcast": np.broadcast_to(np.int16(3), (2, 2)),
    }
    client.weights("w", state)
    assert_same(client.weights("w").fetch().state, state)


def test_nested_state_keeps_its_structure(client):
    layers = [Layer(np.ones((2, 2), np.float32), None), Layer(np.ones(1), np.zeros(1))]
    state = {"params": {"mlp/~/linear": layers, "none": {}}, 3: (np.arange(2), [])}
    policy = client.weights("w", state)
    assert_same(policy.fetch().state, state)
    state["params"]["mlp/~/linear"] = [tuple(layer) for layer in layers]
    assert_same(client.weights("w").fetch().state, state)
    assert_same(client.weights("vector", np.arange(3)).fetch().state, np.arange(3))
    assert client.weights("numbers", {"step": 5, "betas": [0.5, 1.0]}).fetch().state["betas"] == [0.5, 1.0]


def test_weights_are_not_bounded_by_the_limits_on_a_request(start_server):
    client = replayring.connect(start_server("--max-body", "256KiB", "--max-fields", "4").url)
    state = {f"encoder.layers.{i}.attention.weight": np.full(1000, i, np.float32) for i in range(1000)}
    policy = client.weights("policy", state)
    policy.publish({name: array + 1 for name, array in reversed(state.items())})
    version, fetched = client.weights("policy").fetch()
    assert (version, list(fetched)) == (1, list(state))
    assert all((array == i + 1).all() for i, array in enumerate(fetched.values()))


def test_opening_again_overwrites_nothing(client):
    client.weights("policy", filled(1))
    assert_same(client.weights("policy", filled(2)).fetch().state, filled(1))
    client.weights("policy").publish(filled(3))
    version, state = client.weights("policy", dict(reversed(filled(4).items()))).fetch()
    assert (version, list(state), state["a"][0]) == (1, ["b", "a"], 3)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (filled(0, 5_000_000), r'"a" is float32 \[8\], not float32 \[5000000\]'),
        ({**filled(0), "b": np.zeros(3)}, r'"b" is int64 \[3\], not float64 \[3\]'),
        ({"a": filled(0)["a"]}, r'"b", of int64 \[3\], is not among those given'),
        ({**filled(0), "c": 1}, 'do not include "c"'),
    ],
)
def test_another_layout_is_refused_with_the_tensor_that_differs(client, state, words):
    policy = client.weights("policy", filled(1))
    with pytest.raises(replayring.ConflictError, match=words):
        client.weights("policy", state)
    with pytest.raises(replayring.InvalidError, match=words):
        policy.publish(state)
    assert policy.fetch().version == 0


def test_mistakes_are_named(client):
    for state, words in [
        ({"x": np.zeros(2, np.complex64)}, "'x' has the dtype complex64"),
        ({"x": "text"}, "'x' has the type str"),
        ({"x": object()}, "'x' has the type object"),
        ({("x",): 1}, "neither a string nor an int"),
        ({"a": {"b": 1}, "a.b": 2}, "'a.b' is given twice"),
    ]:
        with pytest.raises(replayring.InvalidError, match=words):
            client.weights("w", state)
    with pytest.raises(replayring.InvalidError, match="framework is 'tf'"):
        client.weights("w", filled(0), framework="tf")
    assert client.variables() == []
    client.variable("plain", 1)
    client.weights("w", filled(0))
    with pytest.raises(replayring.InvalidError, match="holds one tensor, not weights"):
        client.weights("plain")
    with pytest.raises(replayring.ConflictError, match="one tensor, not weights"):
        client.weights("plain", filled(0))
    for use in (client.variable("w").read, lambda: client.variable("w").assign(1)):
        with pytest.raises(replayring.InvalidError, match="holds weights"):
            use()


def test_a_torch_state_dict_goes_straight_into_another_model(client, monkeypatch):
    import torch

    def model():
        net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3), torch.nn.Linear(3, 3))
        net.append(torch.nn.Linear(3, 3, dtype=torch.bfloat16)).append(torch.nn.Linear(3, 3))
        net[4].weight = net[2].weight
        net.register_buffer("mask", torch.rand(4) > 0.5)
        return net.to(memory_format=torch.channels_last)

    learner, actor = model(), model()
    policy = client.weights("policy", actor.state_dict())
    learner[1](torch.rand(2, 3, 2, 2))
    policy.publish(learner.state_dict(keep_vars=True))
    actor.load_state_dict(state := client.weights("policy").fetch().state)
    assert_same(state, learner.state_dict())
    assert_same(actor.state_dict(), state)

    widened = learner[3].weight.detach().float().numpy()
    assert_same(client.weights("policy", framework="numpy").fetch().state["3.weight"], widened)
    monkeypatch.setattr(trees, "find_spec", lambda _: None)  # an actor without torch
    assert_same(client.weights("policy").fetch().state["3.weight"], widened)


def test_an_optimizer_and_versioned_modules_load_as_from_their_own_state(client):
    import torch
    from torch.ao.quantization import MinMaxObserver

    def trained(net, optimizer):
        optimizer.zero_grad()
        net(torch.ones(2)).square().sum().backward()
        optimizer.step()
        return net.bias.tolist()

    net = torch.nn.Linear(2, 2)
    adam = torch.optim.Adam(net.parameters(), lr=0.1)
    for _ in range(3):
        trained(net, adam)
    state = {
        "net": net.state_dict(),
        "adam": adam.state_dict(),
        "observer": MinMaxObserver(eps=0.5).state_dict(),
    }
    fetched = [opened.fetch().state for opened in (client.weights("w", state), client.weights("w"))]
    want = trained(net, adam)
    for state in fetched:
        other, observer = torch.nn.Linear(2, 2), MinMaxObserver()
        other_adam = torch.optim.Adam(other.parameters())
        for name, part in ("net", other), ("adam", other_adam), ("observer", observer):
            part.load_state_dict(state[name])
        assert (trained(other, other_adam), observer.eps.item()) == (want, 0.5)
    with pytest.raises(replayring.InvalidError, match=r"the state has the type Linear, want its state_dict"):
        client.weights("module", net)


def test_jax_parameters_come_back_as_they_were(client):
    import jax.numpy as jnp

    half = jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3) / 7
    state = {"params": {"dense": {"kernel": half, "bias": jnp.ones(3)}}, "step": np.array(2**40)}
    client.weights("policy", state)
    assert_same(client.weights("policy").fetch().state, state)
    on_host = {"kernel": np.asarray(half).T}
    assert_same(client.weights("numpy", on_host).fetch().state, on_host)


def test_a_graph_reads_the_version(client):
    policy = client.weights("policy", filled(0))
    lag = client.graph("lag", lambda used: policy.version() - used, inputs={"used": "int64"})
    policy.publish(filled(1))
    assert lag(0) == 1
    with pytest.raises(TypeError, match="cannot be part of a graph"):
        client.graph("fetch", policy.fetch)


def test_lost_requests_and_replies_apply_once(client, server):
    with FaultyLink(server) as link:
        policy = replayring.connect(link.url).weights("policy", filled(0))
        link.faults.extend(["request", "reply", "half"])
        assert policy.publish(filled(1)) == 1
        link.faults.extend(["half", "reply"])
        version, state = policy.fetch()
    assert (version, link.lost) == (1, 5)
    assert_same(state, filled(1))


def test_weights_survive_a_restart(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    policy = replayring.connect(server.url).weights("policy", filled(1, 700_000))
    urllib.request.urlopen(f"{server.url}/v1/snapshot", b"").close()
    state = filled(1, 700_000)
    state["a"][300_000] = 2
    policy.publish(state)
    server.restart()
    version, fetched = replayring.connect(server.url).weights("policy", filled(9, 700_000)).fetch()
    assert version == 1
    assert np.array_equal(fetched["a"], state["a"])
    assert policy.publish(state) == 2


def test_an_actor_may_come_first_and_a_trainer_gives_the_first_value(start_server, tmp_path):
    (tmp_path / "c.yaml").write_text("""
variables:
  policy: {tensors: [{name: a, dtype: float32, shape: [8]}, {name: b, dtype: int64, shape: [3]}]}
tokens:
  actor: {secret: actor-secret, role: append, variables: [policy]}
  trainer: {secret: trainer-secret, role: train}
""")
    url = start_server("--config", tmp_path / "c.yaml").url
    actor = replayring.connect(url, token="actor-secret").weights("policy", filled(1))
    assert actor.version() == -1
    with pytest.raises(replayring.NotReadyError, match="no value yet"):
        actor.fetch(timeout=0)
    replayring.connect(url, token="trainer-secret").weights("policy", filled(2))
    assert_same(actor.fetch().state, filled(2))
    with pytest.raises(replayring.ForbiddenError):
        actor.publish(filled(3))


def test_a_wait_ends_with_the_value_of_a_variable_that_was_made_again(client):
    policy, level = client.weights("policy", filled(0)), client.variable("level", 1)
    assert (policy.publish(filled(1)), level.assign(2).version) == (1, 1)
    policy.delete()
    level.delete()
    client.weights("policy", {"other": np.arange(2)})
    client.variable("level", [0.5])
    for _ in range(2):  # as two threads that share the objects would
        version, state = policy.fetch(after=1)
        assert (version, list(state), level.get(after=1)) == (0, ["other"], ([0.5], 0))
    assert (level.dtype, level.shape) == ("float32", (1,))
    with pytest.raises(replayring.NotReadyError):
        policy.fetch(after=0, timeout=0)


@pytest.mark.device
@pytest.mark.cudasim
def test_cuda_arrays_are_published_after_the_work_that_makes_them(client, kind):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    state = {"x": late(kind, values), "half": late(kind, bfloat16(values), "bfloat16")}
    fetched = client.weights("policy", state, framework="numpy").fetch().state
    assert [array.astype(np.float32).tolist() for array in fetched.values()] == [values.tolist()] * 2


@pytest.mark.parametrize("flags", [[], ["--max-shared", "1MiB"]], ids=["ring", "no room for a ring"])
def test_large_weights_go_through_shared_memory_if_they_can(start_server, flags):
    server, rng = start_server(*flags), np.random.default_rng(0)
    state = {str(size): rng.integers(256, size=size, dtype=np.uint8) for size in (3, 17_000_001, 0, 70_000)}
    with FaultyLink(server) as link:
        client = replayring.connect(link.url)
        policy, actor = client.weights("policy", state), client.weights("policy")
        state["17000001"] = state["17000001"][::-1]
        assert policy.publish(state) == 1
        version, fetched = actor.fetch(after=0)
        with pytest.raises(replayring.NotReadyError):
            actor.fetch(after=1, timeout=0)
        with pytest.raises(replayring.InvalidError, match='do not include "more"'):
            policy.publish({**state, "more": 1})
    assert version == 1
    assert all(np.array_equal(fetched[name], array) for name, array in state.items())
    assert any("/publish" in line or "/fetch" in line for line in link.requests) == bool(flags)


def test_a_restore_takes_waiting_actors_back_to_the_checkpoint(any_client, tmp_path):
    policy = any_client.weights("policy", filled(0))
    policy.publish(filled(1))
    any_client.checkpoint(tmp_path / "saved", variables=["policy"])
    policy.publish(filled(2))
    waiting, busy = any_client.weights("policy"), any_client.weights("policy")
    assert waiting.fetch().version == busy.fetch().version == 2
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(waiting.fetch, after=2)
        any_client.restore(tmp_path / "saved", replace=True)
        for version, state in (waiter.result(), busy.fetch(after=2)):
            assert version == 1
            assert_same(state, filled(1))
    assert policy.publish(filled(3)) == 2


def test_the_guide_runs(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/weights.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("http://127.0.0.1:7420", server.url), names := {})
    assert names["version"] == 1
    assert_same(dict(names["actor_net"].state_dict()), dict(names["net"].state_dict()))
