"""replayring.mix, on one server, on two, and on shards."""

import pickle
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from faulty_link import FaultyLink
from test_batch_updates import latents, make, written
from test_batches import until

import replayring

STEP = {"obs": "int16", "next_obs": "int16", "reward": "float32", "terminated": "bool"}


@pytest.fixture(scope="module")
def other_server(tmp_path_factory):
    from conftest import ServerProcess

    started = ServerProcess([], tmp_path_factory.mktemp("server") / "log").start()
    yield started
    started.kill()


@pytest.fixture(params=["shared", "http", "two servers", "shards"])
def homes(request, client, server, other_server):
    """The clients of two tables."""
    other = replayring.connect(other_server.url)
    if request.param == "two servers":
        yield client, other
    elif request.param == "shards":
        yield (replayring.connect([server.url, other_server.url]),) * 2
    else:
        yield (replayring.connect(server.url, transport=request.param),) * 2
    for name in other.tables():
        other.table(name).delete()


def agents(homes):
    """Returns demonstrations with no episodes, and an online table. The last row of each is terminated."""
    demos = homes[0].create_table("demos", capacity=8, fields={**STEP, "expert": "int8"})
    online = homes[1].create_table("online", capacity=8, fields=STEP, episodes={"truncated": ""})
    demos.append(
        {"obs": [0, 1], "next_obs": [1, 2], "reward": [1, 1], "terminated": [0, 1], "expert": [7, 7]}
    )
    steps = {"obs": [10, 11, 12], "next_obs": [11, 12, 13], "reward": [1, 2, 4], "terminated": [0, 0, 1]}
    online.append(steps, stream=0)
    return demos, online


def test_a_batch_has_each_tables_rows_and_a_discount_for_all(homes):
    demos, online = agents(homes)
    both = replayring.mix({demos: 30, online: {"n": 50, "n_step": 2, "gamma": 0.5}})
    with both.batches() as batches:
        drawn = [both.sample(), *islice(batches, 3)]
    want = {0: (1, 0.5), 1: (1, 0), 10: (2, 0.25), 11: (4, 0), 12: (4, 0)}
    for batch in drawn:
        assert set(batch) == {*STEP, "_id", "_probability", "_weight", "_discount", "_table"}
        assert batch.tables.tolist() == [0] * 30 + [1] * 50 == (batch["obs"] >= 10).tolist()
        assert list(zip(batch["reward"], batch.discounts, strict=True)) == [want[obs] for obs in batch["obs"]]
        assert (batch.weights == 1).all()
    some = both.sample(fields="obs", gamma=0.25)
    assert set(some.fields) == {"obs"}
    assert some.discounts[:30].tolist() == [[0.25, 0][obs] for obs in some["obs"][:30]]


@pytest.mark.parametrize("fields", [None, "obs"])
@pytest.mark.parametrize("drop", [(), "terminated"])
def test_discounts_follow_an_alter_of_the_flag(homes, fields, drop):
    demos, online = agents(homes)
    both = replayring.mix({demos: 30, online: {"n": 5, "n_step": 2, "gamma": 0.5}})
    with both.batches(fields=fields) as batches:
        both.sample(fields=fields), next(batches)
        for home, name in zip(homes, ("demos", "online"), strict=True):
            changes = {"episodes": {"terminated": "done", "truncated": ""}} if name == "online" else {}
            home.table(name).alter(add={"done": True}, drop=drop, **changes)
        *_, drawn = islice(batches, 2 * batches.prefetch + 2)
        for batch in drawn, both.sample(fields=fields):
            assert not batch.discounts.any()


def test_steps_of_one_table_go_with_chunks_that_another_stores(homes):
    chunks = homes[0].create_table("chunks", capacity=1, fields={"obs": ("int16", [2])})
    chunks.append({"obs": [7, 8]})
    batch = replayring.mix({chunks: 1, agents(homes)[1]: {"n": 40, "steps": {"obs": range(2)}}}).sample()
    rows = {
        (*obs, *mask) for obs, mask in zip(batch["obs"].tolist(), batch.masks["obs"].tolist(), strict=True)
    }
    assert {(7, 8, True, True)} < rows <= {(7, 8, 1, 1), (10, 11, 1, 1), (11, 12, 1, 1), (12, 0, 1, 0)}


@pytest.mark.device
def test_tables_may_keep_their_rows_in_any_way(start_server, tmp_path):
    client = replayring.connect(start_server("--scratch-dir", tmp_path).url)
    ways = [{"frames": {"fields": ["x"], "stack": 3, "axis": axis}} for axis in (0, -1)]
    ways += [{"device": "disk"}, {"evict": "lowest"}, {"device": "cpu"}]
    rows, shares = np.random.default_rng(0).integers(256, size=(len(ways), 4, 3, 5, 3)), {}
    for place, way in enumerate(ways):
        table = client.create_table(f"t{place}", capacity=9, fields={"x": ("uint8", [3, 5, 3])}, **way)
        table.append({"x": rows[place]})
        shares[table] = 1 + 2 * place
    with replayring.mix(shares).batches() as batches:
        for batch in islice(batches, 4):
            assert np.array_equal(batch["x"], rows[batch.tables, batch.ids])
        batch.update_priorities(5)
    assert client.table("t3").scan().priorities.max() == 5


@pytest.mark.parametrize("sequence", [None, {"length": 4, "ends": "pad"}])
def test_updates_find_each_rows_table(homes, sequence):
    uniform = make(homes[0], "a", sequence=sequence)
    ranked = make(homes[1], "b", first=100, sampler="prioritized", sequence=sequence)
    both, want, priorities = replayring.mix({uniform: 2, ranked: 3}), {}, {}
    with both.batches() as batches:
        for step in range(1, 10):
            batch = both.sample() if step == 1 else next(batches)
            batch.update_priorities(np.arange(5) * 0 + step)
            priorities |= dict.fromkeys(batch.ids.reshape(5, -1)[2:, 0].tolist(), step)
            if step % 3:
                batch.update({"state.latent": latents(batch["x"], step)})
                want |= dict.fromkeys(batch["x"][batch.ids >= 0].tolist(), step)
    assert written(uniform) | written(ranked) == want
    rows = ranked.scan()
    assert rows.priorities.tolist() == [priorities.get(one, 1) for one in rows.ids.tolist()]
    own = batch.tables == 1
    assert np.array_equal(ranked.get(batch.ids[own])["x"], batch["x"][own])


def test_each_table_has_its_own_weights_and_beta_reaches_all(homes):
    uniform, ranked = make(homes[0], "a"), make(homes[1], "b", 2, sampler={"kind": "prioritized", "alpha": 1})
    ranked.update(ranked.scan().ids, priority=[1, 4])
    with replayring.mix({uniform: 4, ranked: {"n": 99, "beta": 1}}).batches(prefetch=0, seed=0) as batches:
        for beta in (1, 0.5):
            assert batches.beta == beta
            batch = next(batches)
            np.testing.assert_allclose(
                batch.weights, np.where(batch.tables * batch["x"], 0.25**beta, 1), 1e-4
            )
            batches.beta = 0.5


def test_a_seed_repeats_and_gives_the_tables_unrelated_draws(homes):
    both = replayring.mix({make(homes[0], "a"): 32, make(homes[1], "b"): 32})

    def draws(**options):
        with both.batches(**options) as batches:
            return [tuple(half) for b in islice(batches, 3) for half in b["x"].reshape(2, 32).tolist()]

    assert draws(seed=1) == draws(seed=1)
    assert len({*draws(seed=1), *draws(seed=2), *draws(seed=1, rank=1)}) == 18
    x = both.sample(seed=3)["x"].tolist()
    assert x == pickle.loads(pickle.dumps(both)).sample(seed=3)["x"].tolist()
    assert x[:32] != x[32:]


def test_it_waits_for_every_table(homes):
    full, empty = make(homes[0], "a"), make(homes[1], "b", 0)
    with replayring.mix({full: 2, empty: 2}).batches(timeout=0, prefetch=0) as batches:
        for _ in range(3):
            with pytest.raises(replayring.NotReadyError):
                next(batches)
        assert full.info()["sampled"] == (0 if homes[0] is homes[1] and len(homes[0].shards) == 1 else 2)
        make(homes[1], "b", 1, first=100)
        assert next(batches)["x"][2:].tolist() == [100, 100]


def test_a_mix_that_cannot_work_says_why(homes):
    demos, online = agents(homes)
    wide = homes[0].create_table("wide", capacity=1, fields={"obs": ("int16", [2]), "reward": "float32"})
    wide.append({"obs": [1, 2], "reward": 0})
    apart = homes[1].create_table("apart", capacity=1, fields={"observation": "int16"})
    apart.append({"observation": 0})
    queue = homes[0].create_table("queue", capacity=1, fields=STEP, sampler="fifo")
    for tables, options, words in [
        ({}, {}, "want a mapping"),
        ({"demos": 1}, {}, "want a table"),
        ({demos: -1}, {}, "n=-1"),
        ({demos: {"beta": 1}}, {}, "n=None"),
        ({demos: {"n": 1, "nstep": 3}}, {}, "'nstep'"),
        ({demos: 1}, {"n": 3}, "'n'"),
        ({demos: 1, queue: 1}, {}, "is a queue"),
        (
            {wide: 1, apart: 1},
            {},
            "share no field: table .wide. has obs, reward; table .apart. has observation",
        ),
        ({demos: 1, online: 1}, {"fields": ["expert"]}, "expert"),
        ({demos: 1, online: 1}, {"gamma": 0.5}, "without n_step"),
        ({demos: 1, online: {"n": 1, "future": "obs"}}, {}, "nothing to go with it"),
        ({wide: 1, online: 1}, {}, "the same windows and steps"),
        ({wide: 1, online: {"n": 1, "n_step": 2}}, {"fields": "reward"}, "has no flag"),
    ]:
        with pytest.raises(replayring.InvalidError, match=words):
            replayring.mix(tables).sample(**options)
    batch = replayring.mix({demos: 1, online: 1}).sample()
    with pytest.raises(replayring.InvalidError, match="only a prioritized"):
        batch.update_priorities(1)
    with pytest.raises(replayring.InvalidError, match="'online' has no field 'expert'"):
        batch.update({"expert": [1, 1]})
    with pytest.raises(replayring.InvalidError, match="other tables than 'wide'"):
        wide.get(batch.ids)


def test_an_update_whose_reply_is_lost_is_not_applied_again_at_the_end(client, server, remote):
    a, b = make(client, "a", 1), make(client, "b", 1)
    with FaultyLink(server) as link:
        far = replayring.connect(link.url, transport=remote)
        with replayring.mix({far.table("a"): 1, far.table("b"): 1}).batches(prefetch=1) as batches:
            next(batches).update({"x": [5, 6]})
            next(batches)
            until(lambda: b.scan()["x"][0] == 6)
            a.update([0], {"x": [7]})
    assert (a.scan()["x"][0], b.scan()["x"][0]) == (7, 6)


def test_a_trainers_token_may_mix_and_leaves_nothing_behind(start_server, tmp_path):
    roles = "".join(
        f"  {role}: {{role: {role}, secret: secret-of-{role}}}\n" for role in ("admin", "train", "read")
    )
    (tmp_path / "server.yaml").write_text(f"tokens:\n{roles}")
    url = start_server("--config", tmp_path / "server.yaml").url
    admin, trainer, reader = (
        replayring.connect(url, token=f"secret-of-{r}") for r in ("admin", "train", "read")
    )
    tables = make(admin, "a"), make(admin, "b", 1, sampler="prioritized")
    watching, training = (
        replayring.mix({c.table("a"): 1, c.table("b"): 1}).batches() for c in (reader, trainer)
    )
    next(watching).update_priorities(9)
    with pytest.raises(replayring.ForbiddenError):
        list(islice(watching, 5))
    next(watching)
    next(training).update_priorities(5)
    next(training)
    until(lambda: tables[1].scan().priorities[0] == 5)
    for table in tables:
        table.delete()
    assert admin.graphs() == []


def test_the_example_in_the_guide_runs(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/mixing.md").read_text(encoding="utf-8")
    code, names = page.split("```python\n")[1].split("```")[0], {}
    exec(code.replace("http://127.0.0.1:7420", server.url).replace("1_000_000", "1000"), names)
    assert names["is_demo"].tolist() == [True] * 128 + [False] * 128
    assert client.table("online").scan().priorities.max() == pytest.approx(1 + 0.99 + 0.99**2)
