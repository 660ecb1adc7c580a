"""Every iterator goes on through a restore and an alter."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from gpu.kit.sharing import on_host
from test_batches import until

import replayring

ROWS = 40


def make(client, name="t", x=1, **settings):
    fields = {"x": "int8", "y": "float32"}
    table = client.create_table(name, capacity=100, fields=fields, **{"sampler": "prioritized", **settings})
    table.append({"x": np.full(ROWS, x), "y": np.zeros(ROWS)}, stream=np.arange(ROWS))
    return table


def is_shared_memory(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def mark(batch, value):
    batch.update_priorities(value)
    batch.update({"y": np.full(len(batch.ids), value)})


def marks(table):
    rows = table.scan()
    assert np.array_equal(rows.priorities, np.maximum(rows["y"], 1))
    return set(rows["y"].tolist()) - {0}


@pytest.mark.parametrize("is_mixed", [False, True])
def test_after_a_restore_it_draws_the_restored_rows_and_drops_stale_updates(
    any_client, tmp_path, caplog, is_mixed
):
    table, other = make(any_client), make(any_client, "other", x=3)
    any_client.checkpoint(tmp_path / "saved", tables=[table])
    table.update(table.scan().ids, {"x": np.full(ROWS, 2)})
    with replayring.mix({table: 4, other: 4}).batches() if is_mixed else table.batches(4) as batches:
        old = list(islice(batches, 6))
        mark(old[0], 5)
        any_client.restore(tmp_path / "saved", replace=True)
        drawn = [*old[1:], *islice(batches, 8)]
        for batch in drawn:
            mark(batch, np.where(batch["x"] == 1, 9, 7))
        list(islice(batches, 8))
        mark(old[0], 6)
    assert all((batch["x"][:4] == 1).all() for batch in drawn[5 + batches.prefetch :])
    assert marks(table) == {9}
    assert not is_mixed or marks(other) - {5} == {6, 7}
    assert "rows that are gone" in caplog.text
    assert table.get(table.scan().ids.tolist()).found.all()


def test_ids_in_a_list_get_the_epoch_of_the_iterators_batches(client, tmp_path):
    table = make(client)
    client.checkpoint(tmp_path / "saved")
    with table.batches(4, prefetch=0) as batches:
        old = next(batches).ids.tolist()
        client.restore(tmp_path / "saved", replace=True)
        assert table.get(next(batches).ids.tolist()).found.all()
    with pytest.raises(replayring.ConflictError):
        table.get(old)


@pytest.mark.parametrize("kind", ["table", "queue", "mix", "graph"])
def test_one_that_waits_gets_the_restored_rows(client, tmp_path, kind):
    table, other = make(client, sampler="fifo" if kind == "queue" else "uniform"), make(client, "other")
    client.checkpoint(tmp_path / "saved", tables=[table])
    table.clear()
    opened = {"mix": replayring.mix({other: 2, table: 2}).batches} if kind == "mix" else {}
    opened["graph"] = client.graph("g", lambda: table.sample(4)).batches
    with ThreadPoolExecutor(1) as pool, opened.get(kind, lambda: table.batches(4))() as batches:
        batch = pool.submit(next, batches)
        until(lambda: table.info()["waiting"])
        client.restore(tmp_path / "saved", replace=True)
        assert batch.result()["x"].tolist() == [1] * 4
        assert batch.result().ids.epoch.endswith(table.info()["timeline"])


@pytest.mark.parametrize("lose", [lambda ids: ids, list], ids=["kept", "list"])
def test_a_graph_runs_on_the_restored_table_and_its_stale_ids_match_nothing(
    client, tmp_path, remote, lose, caplog
):
    client = replayring.connect(client._servers[0].url, transport=remote)
    table = make(client)

    @client.graph("g", inputs={"ids": ("int64", [-1]), "y": "float32"})
    def step(ids, y):
        return table.update(ids, {"y": y + 0 * ids.astype("float32")}).found.any(), table.sample(4)

    client.checkpoint(tmp_path / "saved")
    table.update(table.scan().ids, {"x": np.full(ROWS, 2)})
    with step.batches(ids=lose(table.sample(4).ids), y=5) as results:
        assert all(found for found, _ in islice(results, 3))
        client.restore(tmp_path / "saved", replace=True)
        found, batch = list(islice(results, 5))[-1]
        assert (found, batch["x"].tolist()) == (False, [1] * 4)
        results.set_inputs(y=6)
        assert not any(found for found, _ in islice(results, 5))
        assert not table.scan()["y"].any()
        results.set_inputs(ids=batch.ids)
        assert list(islice(results, 5))[-1][0]
    assert "rows that are gone" in caplog.text


@pytest.mark.parametrize("is_mixed", [False, True])
def test_it_goes_on_when_another_client_alters_its_table(any_client, is_mixed):
    table, other = make(any_client), make(any_client, "other")
    with replayring.mix({table: 4, other: 4}).batches() if is_mixed else table.batches(4) as batches:
        old = list(islice(batches, 4))
        mark(old[0], 5)
        for name in ("t", "other"):
            any_client.table(name).alter(capacity=200, add={"wide": np.zeros(2000, np.int16)}, drop=["x"])
        mark(old[1], 6)
        old = [batch.ids[:4].copy() for batch in old]  # which frees their buffers
        for step, new in enumerate(islice(batches, 12)):
            assert step < batches.prefetch or set(new.fields) == {"wide", "y"}
        assert is_shared_memory(new["wide"]) == batches.is_shared
        new.update({"wide": np.ones_like(new["wide"])})
    assert table.get(new.ids[:4])["wide"].all()
    assert table.get(old[1])["y"].tolist() == [6] * 4
    assert marks(table) <= {5, 6}


def test_an_update_of_a_field_that_an_alter_has_dropped_is_reported(any_client):
    table = make(any_client)
    with table.batches(4) as batches:
        next(batches).update({"x": [7] * 4})
        any_client.table("t").alter(drop=["x"])
        with pytest.raises(replayring.InvalidError, match=r'not applied.*no field "x"'):
            list(islice(batches, 5))
        assert set(next(batches).fields) == {"y"}


def become(client, how, tmp_path, sampler):
    """Changes the sampler of the table "t" as another process would."""
    client.table("t").alter(sampler=sampler)
    if how == "restore":
        client.checkpoint(tmp_path / "saved", tables=["t"])
        client.restore(tmp_path / "saved", replace=True)


@pytest.mark.parametrize("how", ["alter", "restore"])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_table_may_gain_priorities_under_it(any_client, tmp_path, is_mixed, how):
    table, other = make(any_client, sampler="uniform"), make(any_client, "other")
    with replayring.mix({table: 999, other: 1}).batches() if is_mixed else table.batches(999) as batches:
        batch = next(batches)
        if is_mixed:
            batch.update_priorities(1)
        become(any_client, how, tmp_path, {"kind": "prioritized", "alpha": 1})
        batch = list(islice(batches, 6))[-1]
        # They add up to the number of rows, as a uniform table's masses do.
        high, low = batch.ids[:999].min(), batch.ids[:999].max()
        batch.update_priorities(np.select([batch.ids == high, batch.ids == low], [1.5, 0.5], 1))
        batches.beta = 1
        drawn = [list(islice(batches, 6))[-1], table.sample(999, beta=1, normalize="table")]
    for later in drawn:
        priorities = np.select([later.ids == high, later.ids == low], [1.5, 0.5], 1)[:999]
        np.testing.assert_allclose(later.probabilities[:999], priorities / ROWS, 1e-4)
        np.testing.assert_allclose(later.weights[:999], 0.5 / priorities, 1e-4)


@pytest.mark.parametrize("beside", [None, "prioritized", "uniform"])
def test_a_table_may_lose_its_priorities_under_it(any_client, beside):
    table, other = make(any_client), make(any_client, "other", sampler=beside or "uniform")
    with replayring.mix({table: 99, other: 99}).batches() if beside else table.batches(99) as batches:
        old = list(islice(batches, 3))
        old[0].update_priorities(old[0].ids % 7 + 1)
        any_client.table("t").alter(sampler="uniform")
        for batch in old:
            batch.update_priorities(5)
            next(batches)
        new = list(islice(batches, 6))[-1]
        assert (new.weights[:99] == 1).all()
        np.testing.assert_allclose(new.probabilities[:99], 1 / ROWS, 1e-4)
        if beside != "prioritized":
            with pytest.raises(replayring.InvalidError, match="only a prioritized"):
                new.update_priorities(9)
            return
        new.update_priorities(9)
    assert set(other.get(new.ids[99:]).priorities) == {9}


def test_shards_that_differ_in_their_sampler_give_the_true_probabilities(cluster):
    table = make(cluster, sampler="uniform")
    first = cluster.shards[0].table("t")
    first.alter(sampler={"kind": "prioritized", "alpha": 1})
    first.update(first.scan().ids, {"x": np.full(first.size(), 4)}, priority=4)
    batch = table.sample(999, beta=1)
    np.testing.assert_allclose(batch.probabilities, batch["x"] / (ROWS + 3 * first.size()), 1e-4)
    np.testing.assert_allclose(batch.weights, 1 / batch["x"], 1e-4)


def test_a_handle_learns_of_an_alter_from_a_reply(any_client):
    table = make(any_client)
    any_client.table("t").alter(add={"z": 0})
    table.sample(1)
    assert set(table.fields) == {"x", "y", "z"}
    assert table.get(table.append({"x": 1, "y": 2, "z": 3}))["z"].tolist() == [3]


@pytest.mark.parametrize(("was", "wanted"), [("uniform", "fifo"), ("fifo", "prioritized")])
def test_no_table_becomes_a_queue_or_ceases_to_be_one_in_place(client, tmp_path, was, wanted):
    saved = make(client, sampler=wanted)
    client.checkpoint(tmp_path / "saved")
    saved.delete()
    table = make(client, sampler=was)
    before = table.info()
    with pytest.raises(replayring.ConflictError, match="could lose rows"):
        table.alter(sampler=wanted)
    with pytest.raises(replayring.ConflictError, match="could lose rows"):
        client.restore(tmp_path / "saved", replace=True)
    assert table.info() == before
    assert table.copy("other", sampler=wanted).size() == ROWS


def test_a_graph_goes_on_through_an_alter(client):
    table, count = make(client), client.variable("count", dtype="int64")
    with client.graph("g", lambda: (count.assign_add(1).new, table.sample(4)["x"])).batches() as results:
        got = list(islice(results, 3))
        table.alter(capacity=7, drop=["y"])
        got += islice(results, 9)
    assert [(step, x.tolist()) for step, x in got] == [(step, [1] * 4) for step in range(1, 13)]


@pytest.mark.device
@pytest.mark.cudasim
def test_batches_that_outgrow_their_buffers_on_a_gpu_get_larger_ones(client, torch):
    table = make(client)
    with table.batches(4, device="cuda") as batches:
        list(islice(batches, 3))
        table.alter(add={"wide": np.zeros(1 << 20, np.int8)})
        batch = list(islice(batches, 12))[-1]
        assert batches.is_on_gpu
        assert batches._stream.pipeline._slot_size > 4 << 20
        assert on_host(batch["x"]).tolist() == [1] * 4
