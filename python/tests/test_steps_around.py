"""`steps` on `sample`, `batches` and `get`, and `Table.episode`."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replayring
from replayring import hindsight

LENGTH = 6
STEPS = {"action": range(4), "obs": range(-2, 1), "state": -3}
FIELDS = {
    "obs": {"time": "int32", "image": ("uint8", [2])},
    "action": "int32",
    "state": "int32",
    "next_obs": {"time": "int32"},
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
}


def make(client, streams=4, **settings):
    """Returns a table with an episode for each stream, and their ids. A row holds 10 * stream + step."""
    table = client.create_table("t", capacity=100, fields=FIELDS, episodes={}, **settings)
    ids = []
    for step in range(LENGTH):
        time, ends = 10 * np.arange(streams) + step, np.full(streams, step == LENGTH - 1)
        obs = {"time": time, "image": np.stack([time, time], 1)}
        rows = {"obs": obs, "action": time, "state": time, "next_obs": {"time": time + 1}, "reward": time}
        ids.append(table.append({**rows, "terminated": ends, "truncated": ends}, stream=np.arange(streams)))
    return table, np.stack(ids, 1)


def check(batch, time, pad):
    """`time` is that of each draw's own row."""
    for name, offsets in ("action", np.arange(4)), ("obs.time", np.arange(-2, 1)), ("state", -3):
        first, wanted = np.add.outer(time - time % 10, 0 * offsets), np.add.outer(time, offsets)
        nearest = wanted.clip(first, first + LENGTH - 1)
        assert_array_equal(batch.masks[name], wanted == nearest, strict=True)
        assert_array_equal(batch[name], nearest if pad == "edge" else wanted * (wanted == nearest))
    assert_array_equal(batch["obs"]["image"][..., 1], batch["obs"]["time"])
    assert_array_equal(batch.masks["obs"]["image"], batch["_mask.obs.time"])


def test_every_transport_gives_steps_and_episodes(any_client):
    table, ids = make(any_client)
    for pad in None, "edge":
        with table.batches(16, steps=STEPS, pad=pad) as batches:
            drawn = list(islice(batches, 6))
        for batch in (
            *drawn,
            table.sample(16, steps=STEPS, pad=pad),
            table.get(ids.ravel(), steps=STEPS, pad=pad),
        ):
            check(batch, batch["reward"].astype(int), pad)
    returns = table.get([ids[1, 0], -1], n_step=2, gamma=0.5, steps={"action": 1})
    assert (returns["reward"].tolist(), returns.discounts.tolist()) == ([15.5, 0], [0.25, 0])
    assert (returns["action"].tolist(), returns["next_obs.time"].tolist()) == ([11, 0], [12, 0])

    for stream, own in enumerate(ids):
        episode = table.episode(own[3])
        assert_array_equal(episode.ids, own)
        assert_array_equal(table.episode(own[3:4], 2, start=own[1] + 1).ids, own[2:4])
        assert_array_equal(episode["obs"]["time"], 10 * stream + np.arange(LENGTH))
    table.remove(table.episode(ids[2, 5], 2, fields=[]).ids[1:])
    assert [len(table.episode(one).ids) for one in (*ids[2, :3], -1, 1 << 62)] == [1, 0, 4, 0, 0]


def test_the_steps_of_a_window_count_from_its_first_row(client):
    table, _ = make(client, sequence={"length": 3})
    batch = table.sample(32, steps=STEPS)
    check(batch, batch["reward"][:, 0].astype(int), None)
    assert batch.mask.shape == batch["reward"].shape == (32, 3)


def test_a_queue_has_no_steps_behind_the_rows_that_it_holds(client):
    queue, _ = make(client, streams=1, sampler="fifo")
    with queue.batches(2, steps={"action": range(-1, 2)}) as batches:
        assert [next(batches)["action"].tolist() for _ in "ab"] == [
            [[0, 0, 1], [0, 1, 2]],
            [[0, 2, 3], [2, 3, 4]],
        ]


def test_a_graph_takes_steps_and_episodes(client):
    table, ids = make(client)

    def function(member):
        return table.sample(8, steps=STEPS, pad="edge"), table.episode(member)["action"]

    batch, actions = client.graph("g", function, inputs={"member": "int64"})(ids[1, 2])
    check(batch, batch["reward"].astype(int), "edge")
    assert actions.tolist() == [10, 11, 12, 13, 14, 15]


def test_the_leaves_of_a_nested_field_may_have_their_own_offsets(client):
    table, ids = make(client)
    rows = table.get(ids[1, 1], steps={"obs": {"time": range(-1, 1), "image": np.int64(1)}})
    assert (rows["obs.time"].tolist(), rows["obs.image"].tolist()) == ([[10, 11]], [[12, 12]])
    assert list(table.get(ids[1, 1], steps={}).masks) == []


def test_hindsight_passes_steps_on(client):
    table, _ = make(client)
    goals = {"achieved": "next_obs.time", "desired": "state", "probability": 1}
    batch = hindsight.sample(
        table, 8, lambda achieved, goal: goal - achieved, steps={"action": range(2)}, **goals
    )
    assert_array_equal(batch["action"][:, 0], batch["obs.time"])
    assert batch["_relabelled"].all()


def test_an_id_from_a_table_that_was_made_again_is_refused(client):
    table, ids = make(client)
    table.delete()
    make(client)
    with pytest.raises(replayring.ConflictError):
        table.episode(ids[0, 0])


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("action:0:8", "want a mapping"),
        ({"action": (0, 8)}, "a whole number or a range"),
        ({"action": 0.5}, "a whole number or a range"),
        ({"action": range(0, 8, 2)}, "a step of 1"),
        ({"action": range(0)}, "not empty"),
        ({"obs": 0, "obs.time": 1}, "twice"),
        ({"nothing": 0}, "no field"),
    ],
)
def test_bad_steps_are_refused(client, steps, words):
    table, ids = make(client)
    with pytest.raises(replayring.InvalidError, match=words):
        table.sample(1, steps=steps)
    with pytest.raises(replayring.InvalidError, match="a single one"):
        table.episode(ids[0])
