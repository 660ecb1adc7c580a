"""Several cameras, in colour and on either axis."""

import numpy as np
import pytest
from test_frames import NEVER, assert_holds, part

import replayring
from replayring._data.frames import whole_stacks
from replayring._data.packing import Packer

pytestmark = pytest.mark.device

CAMERAS = {  # the dtype and the shape of a frame, the stack and its axis
    "tiny": ("uint8", (2, 2, 1), 2, -1),  # which a writer sends whole
    "front": ("uint8", (3, 20, 20), 4, 0),
    "wrist": ("uint8", (20, 19, 3), 3, -1),
    "grey": ("uint8", (33, 33, 1), 4, -1),
    "depth": ("float32", (30, 10), 2, -1),
}
GROUPS = [
    {"fields": [name, f"next_{name}"], "stack": stack, "axis": axis}
    for name, (_, _, stack, axis) in CAMERAS.items()
]


def film(count, streams=1):
    """Returns the rows of some robots that take turns, and whose stacks slide."""
    random, n = np.random.default_rng(0), np.arange(count * streams)
    rows = {"n": n, "_stream": n % streams}
    for name, (dtype, shape, stack, axis) in CAMERAS.items():
        frames = random.integers(256, size=(len(n) + stack * streams, *shape)).astype(dtype)
        for field, first in (name, 0), (f"next_{name}", 1):
            stacked = [frames[n + k * streams] for k in range(first, first + stack)]
            rows[field] = np.concatenate(stacked, axis=1 if axis == 0 else -1)
    return rows


def create_cameras(client, capacity=400, frames=GROUPS):
    return client.create_table("t", capacity=capacity, like=part(film(1), 0), frames=frames)


@pytest.mark.parametrize("method", ["add", "extend"])
def test_a_writer_fills_a_table_of_cameras(any_client, method):
    table, rows = create_cameras(any_client), film(40, 3)
    for name, at in ("wrist", (0, 0, 0)), ("wrist", (-1, -1, 5)), ("grey", (-1, -1, 2)), ("depth", (3, 9)):
        rows[name][(30, *at)] += 1  # so that the stack has not slid, by one value
        rows[f"next_{name}"][(60, *at)] += 1
    with table.writer(batch_size=50, interval=NEVER) as writer:
        for which in range(120) if method == "add" else [slice(None)]:
            getattr(writer, method)(part(rows, which))
    assert_holds(table, rows)
    batch = table.sample(64)
    for name in table.fields:
        np.testing.assert_array_equal(batch[name], rows[name][batch["n"]], name)


def test_a_batch_has_each_frame_of_each_large_camera_once(client):
    spec, rows = create_cameras(client)._spec, film(10, 2)
    packer = Packer(spec.fields, spec, spec.stackings)
    packer.expect_batches(20)
    sent = packer.unpack(packer.pack_rows(rows, 20), 20, {})
    assert {name: frames.shape for name, frames in sent.items() if name.startswith("_frames")} == {
        "_frames.front": (28, 3, 20, 20),
        "_frames.next_wrist": (26, 20, 19, 3),
        "_frames.grey": (28, 33, 33),
        "_frames.depth": (24, 30, 10),
    }
    np.testing.assert_equal(whole_stacks(sent, spec.stackings), rows)


def test_a_writer_goes_on_when_the_table_has_other_groups(client):
    rows = film(10)
    with create_cameras(client).writer(interval=NEVER, batch_size=4) as writer:
        client.table("t").delete()
        table = create_cameras(client, frames=GROUPS[2])
        writer.extend(rows)
    assert_holds(table, rows)


def test_booleans_are_no_index(any_client):
    frames = [{"fields": [name], "stack": 2} for name in "ab"]
    table = any_client.create_table("t", capacity=8, fields=dict.fromkeys("ab", ("int8", 2)), frames=frames)
    for whole, suffix in ("b", ""), ("a", ".b"):
        with pytest.raises(replayring.InvalidError, match="holds booleans"):
            table.append({whole: [1, 2], f"_frames{suffix}": [3, 4], f"_frame_index{suffix}": [False, True]})
    table.append({"a": [1, 2], "_frames.b": [3, 4], "_frame_index.b": [1, 0]})
    assert table.scan()["b"].tolist() == [[4, 3]]


def test_early_evictions_are_counted_over_all_shards(cluster):
    frames = {"fields": ["x"], "stack": 1, "capacity": 4}
    table = cluster.create_table("t", capacity=100, fields={"x": "int32"}, frames=frames)
    table.append({"x": np.arange(120)}, stream=np.arange(120) % 12)
    info = table.info()
    assert info["evicted_early"] == 120 - info["size"] == 120 - 4 * len(info["shards"])


def test_a_nested_name_stands_for_its_fields_in_frames_and_defaults(client):
    cameras = {"left": ("uint8", [2, 3]), "right": ("uint8", [2, 3])}
    fields = {"obs": cameras, "next_obs": cameras, "o": {"p": "uint8", "q": "int8"}}
    frames = {"fields": ["obs", "next_obs"], "stack": 2}
    table = client.create_table("t", capacity=9, fields=fields, frames=frames, defaults={"o.q": 2, "o": 1})
    info = table.info()
    assert info["frames"]["fields"] == ["next_obs.left", "next_obs.right", "obs.left", "obs.right"]
    assert [info["fields"][name]["default"] for name in ("o.p", "o.q")] == [1, 2]

    copy = table.copy("u", frames=[{"fields": ["obs"], "stack": 2}])
    assert copy.info()["frames"]["fields"] == ["obs.left", "obs.right"]
    with pytest.raises(replayring.InvalidError, match=r'"obs\.left" is .* "obs\.q" is .* a group for each'):
        client.create_table(
            "v", capacity=9, fields={"obs": cameras | {"q": "int8"}}, frames=frames | {"fields": ["obs"]}
        )


def test_free_frames_run_out_just_before_a_row_is_evicted_early(client):
    frames = {"fields": ["obs"], "stack": 2, "capacity": 9}
    table = client.create_table("t", capacity=20, fields={"obs": ("uint8", [2, 3])}, frames=frames)
    seen = []
    for row in np.arange(30).reshape(5, 2, 3):
        table.append({"obs": row})
        seen.append((*table.info()["free_frames"], table.info()["evicted_early"]))
    assert seen == [(7, 0), (5, 0), (3, 0), (1, 0), (1, 1)]
