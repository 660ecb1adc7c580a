"""Fields that an append may leave out."""

import numpy as np
import pytest

import replayring

BIG = 2**53 + 1
FIELDS = {"x": "int64", "info": {"value": ("float32", 2), "seen": "bool"}, "big": "int64", "half": "bfloat16"}
DEFAULTS = {"info": {"value": np.nan, "seen": True}, "big": np.int64(BIG), "half": 0.1}


def held(client, name):
    """Returns each field of every shard's rows, in the order of x."""
    scans = [shard.table(name).scan() for shard in client.shards]
    rows = {name: np.concatenate([scan[name] for scan in scans]) for name in client.table(name).fields}
    return {name: column[np.argsort(rows["x"])] for name, column in rows.items()}


def test_appends_and_writers_may_leave_out_fields_in_any_mix(any_client):
    table = any_client.create_table("t", capacity=100, fields=FIELDS, defaults=DEFAULTS)
    any_client.create_table("t", capacity=100, fields=table.fields, defaults=table.defaults)  # is the same
    table.append({"x": 0})
    table.append({"x": [1, 2], "info": {"seen": [False, True]}})
    with table.writer(interval=60) as writer:
        writer.add({"x": 3})
        writer.add({"x": 4, "big": 7, "info": {"value": [1, 2]}})
        writer.extend({"x": [5, 6]})
        writer.extend({"x": [7], "info.seen": [False], "half": [2]})
        with pytest.raises(replayring.InvalidError, match="'x' is missing"):
            writer.add({"big": 1})
    rows = held(any_client, "t")
    assert rows["x"].tolist() == list(range(8))
    assert rows["big"].tolist() == [BIG] * 4 + [7] + [BIG] * 3
    assert rows["info.seen"].tolist() == [True, False] + [True] * 5 + [False]
    assert rows["half"].tolist() == [0.10009765625] * 7 + [2]
    np.testing.assert_array_equal(rows["info.value"], [[np.nan] * 2] * 4 + [[1, 2]] + [[np.nan] * 2] * 3)
    table.delete()


def test_a_writer_fills_large_rows_beside_shared_frames(client):
    fields = {"x": "int64", "obs": ("uint8", (2, 32, 32)), "latent": ("float32", 20_000)}
    frames = {"fields": ["obs"], "stack": 2}
    table = client.create_table("t", capacity=20, fields=fields, defaults={"latent": -1}, frames=frames)
    obs = np.ones((2, 2, 32, 32), np.uint8)
    with table.writer(interval=60) as writer:
        writer.extend({"x": [0, 1], "obs": obs})
        writer.extend({"x": [2, 3], "obs": obs, "latent": np.ones((2, 20_000))})
        writer.flush()
        writer.add({"x": 4, "obs": obs[0]})
    assert table.scan()["latent"].mean(1).tolist() == [-1, -1, 1, 1, -1]


def test_a_description_declares_the_same_table(client):
    table = client.create_table("t", capacity=4, like={"x": 0, "v": 0.0}, defaults={"v": -np.inf})
    fields = table.info()["fields"]
    assert fields["v"] == {"dtype": "float32", "shape": [], "default": "-Infinity"}
    assert client.create_table("t", capacity=4, fields=fields).info()["epoch"] == table.info()["epoch"]
    with pytest.raises(replayring.ConflictError, match="default"):
        client.create_table("t", capacity=4, fields=table.fields)


@pytest.mark.parametrize(
    ("defaults", "reason"),
    [({"y": 1}, "the fields are x"), ({"x": [1]}, "one number"), ({"x": 0.5}, "integer")],
)
def test_a_wrong_default_is_refused(client, defaults, reason):
    with pytest.raises(replayring.InvalidError, match=reason):
        client.create_table("t", capacity=4, fields={"x": "int8"}, defaults=defaults)


def test_a_row_needs_some_field(client):
    table = client.create_table("t", capacity=4, fields={"x": {"dtype": "int8", "default": 1}})
    with table.writer() as writer:
        for add in (table.append, writer.add, writer.extend):
            with pytest.raises(replayring.InvalidError, match="every field"):
                add({})
    assert table.size() == 0


@pytest.mark.parametrize(
    ("field", "old", "new", "given"),
    [
        ({"dtype": "int8"}, 1, 2, 7),
        ({"dtype": "int8", "ragged": "steps"}, 1, 2, [7]),
        ({"dtype": "string"}, "old", "néw", ""),
    ],
    ids=["plain", "ragged", "string"],
)
def test_a_writer_gives_the_default_that_the_table_has_now(client, field, old, new, given):
    is_ragged = "ragged" in field
    fields = {"x": {**field, "dtype": "int8"}, "v": {**field, "default": old}}
    table = client.create_table(
        "t", capacity=16, fields=fields, **({"ragged": {"steps": {"capacity": 16}}} if is_ragged else {})
    )
    bare, filled = {"x": [0] if is_ragged else 0}, [new] if is_ragged else new
    with table.writer(interval=60) as writer:
        client.table("t").alter(defaults={"v": new})
        for rows in [bare], [bare, {**bare, "v": given}, bare]:
            for row in rows:
                writer.add(row)
            writer.flush()
    assert [np.asarray(v).tolist() for v in table.scan()["v"]] == [filled, filled, given, filled]


def test_a_writer_makes_up_no_default_that_the_table_has_lost(client):
    table = client.create_table("t", capacity=8, like={"x": 0, "v": 0}, defaults={"v": 1})
    writer = table.writer(interval=60)
    client.table("t").alter(defaults={"v": None})
    writer.add({"x": 0, "v": 7})
    writer.add({"x": 1})
    with pytest.raises(replayring.InvalidError, match='"v"'):
        writer.flush()
    table.alter(defaults={"v": 2})
    writer.close()
    assert table.scan()["v"].tolist() == [7, 2]
