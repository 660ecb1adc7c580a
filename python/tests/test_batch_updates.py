"""batch.update, which rewrites the fields of a batch's rows with the iterator's next request."""

from itertools import islice

import numpy as np
import pytest
from faulty_link import FaultyLink
from test_batches import until

import replayring

FIELDS = {"x": "int64", "state": {"latent": ("float32", [3])}, "terminated": "bool", "truncated": "bool"}


def make(client, name="t", count=24, first=0, **settings):
    """Returns a table whose episodes have 6 steps, and whose x is `first` plus the row's number."""
    table = client.create_table(name, capacity=100, fields=FIELDS, episodes={}, **settings)
    steps = np.arange(count)
    ends = {"terminated": steps % 6 == 5, "truncated": np.zeros(count, bool)}
    table.append({"x": first + steps, "state.latent": np.zeros((count, 3)), **ends}, stream=steps // 6)
    return table


def latents(x, step=1):
    return np.stack([x, -x, np.full_like(x, step)], axis=-1).astype(np.float32)


def written(table):
    """Returns, by x, the step at which each row's latent was last written."""
    rows = table.scan()
    x, latent = rows["x"], rows["state.latent"]
    is_written = latent[:, 2] > 0
    assert np.array_equal(latent[:, :2], latents(x)[:, :2] * is_written[:, None])
    return dict(zip(x[is_written].tolist(), latent[is_written, 2].tolist(), strict=True))


@pytest.mark.parametrize("prefetch", [0, 3, 8])
@pytest.mark.parametrize("sequence", [None, {"length": 4, "stride": 2, "ends": "pad"}])
def test_every_update_reaches_its_rows_in_order(any_client, prefetch, sequence):
    table, want, priorities = make(any_client, sampler="prioritized", sequence=sequence), {}, {}
    with table.batches(3, prefetch=prefetch) as batches:
        for step, batch in enumerate(islice(batches, 14), 1):
            latent = latents(batch["x"], step)
            if step % 2:
                batch.update_priorities(step)
            if step % 3:
                batch.update({"state": {"latent": latent}})
                want |= dict.fromkeys(batch["x"][batch.ids >= 0].tolist(), step)
            if not step % 2:
                batch.update_priorities(step)
            priorities |= dict.fromkeys(batch.ids.reshape(3, -1)[:, 0].tolist(), step)
            latent[:] = 99  # it was copied
    assert written(table) == want
    assert table.get(list(priorities)).priorities.tolist() == list(priorities.values())


def test_updates_of_several_batches_may_wait_for_one_request(any_client):
    table, want = make(any_client, sampler="prioritized"), {}
    with table.batches(3) as batches:
        for step, batch in enumerate(list(islice(batches, 6)), 1):
            batch.update({"state.latent": latents(batch["x"], step)})
            want |= dict.fromkeys(batch["x"].tolist(), step)
            if step > 4:
                batch.update_priorities(2)
        list(islice(batches, 8))
        until(lambda: written(table) == want)


def test_fields_and_priorities_take_no_request_of_their_own(client, server, remote):
    make(client, sampler="prioritized", sequence={"length": 2})
    with FaultyLink(server) as link:
        batches = replayring.connect(link.url, transport=remote).table("t").batches(4)
        for batch in islice(batches, 10):
            batch.update({"state.latent": latents(batch["x"])})
            batch.update_priorities(3)
        until(lambda: sum("keep=false" in line for line in link.requests) == 9)
        assert not [line for line in link.requests if "/update" in line]
        batches.close()


@pytest.mark.parametrize("fault", ["request", "reply", "half"])
def test_an_update_is_applied_once_whatever_is_lost(client, server, remote, fault):
    table = make(client, count=1)

    def overwrite():
        table.update([0], {"x": [7]})

    with FaultyLink(server) as link:
        far = replayring.connect(link.url, transport=remote).table("t")
        with far.batches(1, prefetch=0) as batches:
            next(batches).update({"x": [5]})
            link.faults.append(fault)
            batch = next(batches)
            assert (batch["x"].tolist(), link.lost) == ([5], 1)
            batch.update({"x": [6]})
            link.faults.append(overwrite)
            assert next(batches)["x"].tolist() == [7]


def test_a_bad_update_is_refused_at_once(any_client):
    table = make(any_client)
    with table.batches(2) as batches:
        batch = next(batches)
        for values, words in [
            ({"y": [1, 2]}, "no field 'y'"),
            ({"_priority": [1, 2]}, "update_priorities"),
            ({"x": [1, 2, 3]}, r"shape \[3\], want \[2\]"),
            ({"x": [1, 2], "state.latent": [1, 2]}, "state.latent"),
            ({"x": [0.5, 1]}, "does not fit"),
            ({"terminated": [True, True]}, "ends of episodes"),
            ({}, "no fields"),
        ]:
            with pytest.raises(replayring.InvalidError, match=words):
                batch.update(values)
    assert sorted(table.scan()["x"]) == list(range(24))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"sampler": "fifo"}, "is a queue"), ({"frames": {"fields": ["x"], "stack": 2}}, "frames")],
)
def test_rows_that_cannot_change_are_refused(client, settings, words):
    table = client.create_table("t", capacity=8, fields={"x": ("int8", [2])}, **settings)
    table.append({"x": [1, 2]})
    with pytest.raises(replayring.InvalidError, match=words):
        next(table.batches(1)).update({"x": [[3, 4]]})


@pytest.mark.parametrize("shards", [1, 2])
def test_an_update_that_the_server_refuses_is_reported_once(start_server, shards):
    client = replayring.connect([start_server("--max-body", "64KiB").url for _ in range(shards)])
    table = client.create_table("t", capacity=8, fields={"x": "int8", "wide": ("uint8", [30_000])})
    for _ in range(8):
        table.append({"x": 0, "wide": np.zeros(30_000, np.uint8)})
    with table.batches(32, fields="x", prefetch=2) as batches:
        next(batches).update({"wide": np.ones((32, 30_000), np.uint8)})
        with pytest.raises(replayring.TooLargeError, match="update of an earlier batch was not applied"):
            list(islice(batches, 4))
        (batch := next(batches)).update({"x": np.ones(32, np.int8)})
        list(islice(batches, 4))
    assert table.get(batch.ids, fields="x")["x"].all()
