"""Every iterator goes on through a restore and an alter."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from test_batches import until

import replayring

ROWS = 40


def make(client, name="t", x=1, **settings):
    fields = {"x": "int8", "y": "float32"}
    table = client.create_table(name, capacity=100, fields=fields, **{"sampler": "prioritized", **settings})
    table.append({"x": np.full(ROWS, x), "y": np.zeros(ROWS)}, stream=np.arange(ROWS))
    return table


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
