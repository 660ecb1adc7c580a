"""Parquet files in and out."""

import io
import json
import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import result
from PIL import Image

import replayring
from replayring import Ragged, offline
from replayring._offline import parquet_export
from replayring._offline.convert import format_of

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64".split()  # noqa: SIM905
POOL = pa.proxy_memory_pool(pa.default_memory_pool())  # it must outlive all that it gives out


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def lists(table):
    rows = table.scan(n=max(table.size(), 1))
    return {
        name: [row.tolist() for row in x]
        if isinstance(x, Ragged)
        else x
        if isinstance(x, list)
        else x.tolist()
        for name, x in rows.items()
        if name in table.fields
    }


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def test_each_kind_of_column_becomes_its_field(client, tmp_path):
    cube = np.arange(72, dtype=np.int16).reshape(3, 2, 3, 4)
    pictures = np.arange(54, dtype=np.uint8).reshape(3, 2, 3, 3)
    turned = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=[1, 2, 0])
    want = {
        "fixed": [[1, 2], [3, 4], [5, 6]],
        "even": [[[1.0], [2.0]], [[3.0], [4.0]], [[5.0], [6.0]]],
        "tokens": [[1], [], [2, 3]],
        "points": [[[1, 2]], [[3, 4], [5, 6]], []],
        "text": ["é", "", "NaN"],
        "kind": ["a", "b", "a"],
        "flag": [True, False, True],
    }
    columns = want | {
        "fixed": pa.array(want["fixed"], pa.list_(pa.uint8(), 2)),
        "tokens": pa.array(want["tokens"], pa.large_list(pa.int32())),
        "kind": pa.array(want["kind"]).dictionary_encode(),
        "cube": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
        "turned": pa.ExtensionArray.from_storage(turned, pa.FixedSizeListArray.from_arrays(cube.ravel(), 24)),
        "obs": [{"arm": {"joint 0": i}, "image": png(pictures[i])} for i in range(3)],
        "boxes": [[{"x": 1}], [], [{"x": 2}, {"x": 3}]],
        "clip": [[], [png(pictures[0])], []],
        "blob": [b"\xff", b"", b"ab"],
        "_id": ["x", "y", "z"],
    }
    table = offline.import_parquet(client, "t", save(tmp_path / "a.parquet", columns, row_group_size=2))
    assert lists(table) == want | {
        "cube": cube.tolist(),
        "turned": cube.transpose(0, 2, 3, 1).tolist(),
        "obs.arm.joint--20--0": [0, 1, 2],
        "obs.image": pictures.tolist(),
        "boxes.x": [[1], [], [2, 3]],
        "clip": [[], [pictures[0].tolist()], []],
        "blob": [[255], [], [97, 98]],
        "key--x_id": ["x", "y", "z"],
    }
    assert {name for name, field in table.fields.items() if field.ragged} == {
        "tokens",
        "points",
        "boxes.x",
        "clip",
        "blob",
    }
    assert (table.fields["fixed"], table.fields["tokens"].dtype) == (("uint8", (2,)), "int32")


@pytest.mark.parametrize(
    ("column", "reason"),
    [
        ([1, 2, None], "null in row 2"),
        ([[1], [2, 3], [4, None]], "null in row 2"),
        ([[1], None, [2]], "null in row 1"),
        ([[1.0], None, [2.0]], "null in row 1"),
        ([{"a": 1.0}, {"a": 2.0}, None], "null in row 2"),
        ([{"a": 1}, {"a": 2}, None], "null in row 2"),
        (pa.array(["a", None, "a"]).dictionary_encode(), "null in row 1"),
        (pa.array([1, 2, 3], pa.timestamp("ms")), "timestamp"),
        ([[b"a"], [b"b"], [b"c"]], "lists of binary"),
        ([[[1]], [[2]], [[3, 4]]], "1 to 2 values"),
        ([png(np.zeros((1, n), np.uint8)) for n in (1, 2, 2)], "shapes"),
        ([{"bytes": b"RIFF", "path": "a.wav"}] * 3, "no picture"),
    ],
)
def test_a_column_that_no_table_can_hold_is_named(client, tmp_path, column, reason):
    path = save(tmp_path / "a.parquet", {"good": [1, 2, 3], "odd": column}, row_group_size=2)
    with pytest.raises(replayring.InvalidError, match=f"a.parquet: the column 'odd.*{reason}.*fields"):
        offline.import_parquet(client, "t", path)
    assert client.tables() == []
    assert lists(offline.import_parquet(client, "t", path, fields="good")) == {"good": [1, 2, 3]}


def test_nan_comes_back_from_pandas(client, tmp_path):
    want = {
        "x": np.float32([1, np.nan]),
        "half": np.float16([np.nan, 2]),
        "v": np.array([[np.nan, 1], [2, 3]]),
    }
    pd.DataFrame(want | {"v": list(want["v"])}).to_parquet(tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["x"].null_count == 1
    rows = offline.import_parquet(client, "t", tmp_path / "a.parquet").scan()
    for name, values in want.items():
        np.testing.assert_array_equal(rows[name], values, strict=True)
    with pytest.raises(replayring.InvalidError, match="'x' tells episodes apart, and has a null"):
        offline.import_parquet(client, "u", tmp_path / "a.parquet", stream="x")
    with pytest.raises(replayring.InvalidError, match="'terminated' tells episodes apart, and has a null"):
        offline.import_parquet(client, "u", save(tmp_path / "b.parquet", {"terminated": [1.0, None]}))


def test_lists_of_text_become_json(client, tmp_path):
    asked, answered = ({"role": role, "content": x, "name": None} for role, x in [("u", '"é"'), ("a", None)])
    want = {"chat": [[asked, answered], [], [asked]], "words": [[["a"], []], [["b", "c"]], []]}
    boxes = [[{"x": 1, "label": "cup"}], [], [{"x": 2, "label": "a"}, {"x": 3, "label": "b"}]]
    path = save(tmp_path / "a.parquet", want | {"boxes": boxes}, row_group_size=2)
    offline.import_parquet(client, "t", path, capacity=6)
    rows = lists(offline.import_parquet(client, "t", path))
    assert rows.pop("boxes.x") == [[1], [], [2, 3]] * 2
    want["boxes.label"] = [["cup"], [], ["a", "b"]]
    assert {name: [*map(json.loads, x)] for name, x in rows.items()} == {k: x * 2 for k, x in want.items()}


def test_text_that_the_table_lacks_is_refused_by_its_name(client, tmp_path):
    client.create_table("t", capacity=2, fields={"x": "int64"})
    with pytest.raises(replayring.InvalidError, match=r'no field "note".*with fields'):
        offline.import_parquet(client, "t", save(tmp_path / "a.parquet", {"x": [1], "note": ["a"]}))


def test_an_existing_table_decides_what_is_ragged(client, tmp_path):
    on_tokens = {"ragged": "tokens", "dtype": "float32"}
    table = client.create_table(
        "t", capacity=9, fields={"a": on_tokens, "b": on_tokens}, ragged={"tokens": 99}
    )
    offline.import_file(client, "t", save(tmp_path / "even", {"a": [[1, 2]], "b": [[3, 4]]}))
    offline.import_parquet(client, "t", save(tmp_path / "short", {"a": [[5]], "b": [[6]]}))
    with pytest.raises(replayring.InvalidError, match="axis 'tokens' differ"):
        offline.import_parquet(client, "t", save(tmp_path / "odd", {"a": [[1], [2, 3]], "b": [[1, 2], [3]]}))
    assert lists(table) == {"a": [[1, 2], [5]], "b": [[3, 4], [6]]}


def test_a_folder_is_read_in_order_with_its_partitions(client, tmp_path):
    save(tmp_path / "job=a%20b/seed=1/part-10.parquet", {"x": [2**40], "v": [[1, 2]]})
    save(tmp_path / "job=a%20b/seed=1/part-2.parquet", {"v": [[3]], "x": np.int32([1])})
    save(tmp_path / "job=c/seed=2/part-0.parquet", {"x": [3], "v": [[4]]})
    save(tmp_path / "_temporary/part-0.parquet", {"x": [9]})
    want = {"x": [1, 2**40, 3], "v": [[3], [1, 2], [4]], "job": ["a b", "a b", "c"], "seed": [1, 1, 2]}
    assert lists(offline.import_parquet(client, "t", tmp_path)) == want
    assert format_of(str(tmp_path)) == "parquet"
    for columns, reason in ({"x": [1]}, "not in this file"), ({"x": [1], "v": [4]}, "another shape"):
        save(tmp_path / "job=c/seed=2/part-1.parquet", columns)
        with pytest.raises(replayring.InvalidError, match=f"part-1.parquet: the column 'v' .*{reason}"):
            offline.import_parquet(client, "other", tmp_path)


def test_splits_are_not_mixed_unasked(client, tmp_path):
    paths = [
        save(tmp_path / f"{split}-00000-of-00001.parquet", {"x": [split]}) for split in ("train", "test")
    ]
    with pytest.raises(replayring.InvalidError, match="splits test, train"):
        offline.import_parquet(client, "t", tmp_path)
    assert lists(offline.import_parquet(client, "t", paths)) == {"x": ["train", "test"]}


def test_pandas_rows_are_joined_by_their_episode(client, tmp_path):
    frame = pd.DataFrame({"run": pd.Categorical(list("abab")), "reward": [1.0, 2, 4, 8]}, index=[7, 3, 5, 0])
    frame.to_parquet(tmp_path / "a.parquet")
    table = offline.import_parquet(client, "t", tmp_path / "a.parquet", stream="run")
    assert list(table.fields) == ["reward", "run"]
    assert table.get(range(4), steps={"reward": 1})["reward"].tolist() == [4, 8, 0, 0]


def test_end_flags_that_are_left_out_still_keep_episodes_apart(client, tmp_path):
    columns = {"env": [0, 1] * 3, "x": [1, 2, 3, 4, 5, 6], "terminated": np.arange(6) == 2}
    path = save(tmp_path / "a.parquet", columns | {"truncated": [0, 1, 0, 0, 0, 0]}, row_group_size=3)
    client.create_table("old", capacity=6, fields={"x": "int8"}, episodes={"terminated": "", "truncated": ""})
    for name, fields in ("old", ["x"]), ("new", ["terminated", "truncated", "x"]):
        table = offline.import_parquet(client, name, path, stream="env", fields=iter(["x"]))
        assert list(table.fields) == fields
        assert table.get(range(6), steps={"x": 1})["x"].tolist() == [3, 0, 0, 6, 0, 0]
    assert list(offline.import_parquet(client, "plain", path, fields="x").fields) == ["x"]


def test_stream_may_name_the_column_of_that_name(client, tmp_path):
    path = save(tmp_path / "a.parquet", {"_stream": [7, 7, 3], "x": [1, 2, 3]})
    table = offline.import_parquet(client, "t", path, stream="_stream")
    assert table.get(range(3), steps={"x": 1})["x"].tolist() == [2, 0, 0]


def test_one_stream_with_end_flags_makes_a_table_with_episodes(client, tmp_path):
    columns = {"x": [1, 2, 3, 4], "terminated": np.arange(4) == 1, "truncated": [False] * 4}
    table = offline.import_parquet(client, "t", save(tmp_path / "a.parquet", columns), one_stream=True)
    assert table.get(range(4), steps={"x": 1})["x"].tolist() == [2, 0, 4, 0]


def test_a_misspelt_keyword_is_refused_before_the_file_is_read(client):
    with pytest.raises(TypeError, match="capacty"):
        offline.import_parquet(client, "t", "absent.parquet", capacty=3)


@pytest.mark.parametrize(
    "damage", [lambda whole: whole[:-9], lambda whole: whole.replace(b"abcd", b"abce", 1)]
)
def test_a_damaged_file_makes_no_table(client, tmp_path, damage):
    path = save(tmp_path / "a", {"x": ["abcd"]}, compression=None, write_page_checksum=True)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(replayring.MalformedError, match="as Parquet"):
        offline.import_parquet(client, "t", path)
    assert client.tables() == []


def test_one_large_row_group_is_not_read_whole(client, tmp_path):
    values = np.random.default_rng(0).random(6 << 20)
    path = save(tmp_path / "a", {"x": pa.FixedSizeListArray.from_arrays(values, 1024)}, use_dictionary=False)
    before = pa.default_memory_pool()
    pa.set_memory_pool(POOL)
    tracemalloc.start()
    try:
        assert offline.import_parquet(client, "t", path).size() == 6 << 10
        assert 0 < POOL.max_memory() + tracemalloc.get_traced_memory()[1] < values.nbytes * 0.7
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)


def fill_steps(client):
    random = np.random.default_rng(0)
    fields = {f"obs.{dtype}": (dtype, [2, 3]) for dtype in DTYPES} | {"half/brain": "bfloat16"}
    rows = {
        f"obs.{d}": np.frombuffer(random.bytes(60 * np.dtype(d).itemsize), d).reshape(10, 2, 3)
        for d in DTYPES
    }
    rows |= {"obs.bool": rows["obs.uint8"] > 99, "half/brain": np.arange(10) / 3, "end": np.arange(10) == 6}
    table = client.create_table(
        "t",
        capacity=8,
        fields=fields | {"end": "bool"},
        sampler={"kind": "prioritized", "alpha": 0.5},
        episodes={"terminated": "end", "truncated": ""},
    )
    table.append(rows, priority=np.arange(10), stream=np.arange(10) % 2)
    table.remove([5])


def fill_rollouts(client):
    fields = {
        "ids": {"dtype": "int32", "ragged": "tokens"},
        "logp": {"dtype": "bfloat16", "shape": [2], "ragged": "tokens"},
        "answer": "string",
        "reward": {"dtype": "float32", "late": True},
    }
    table = client.create_table("t", capacity=8, fields=fields, ragged={"tokens": 64}, groups={"size": 2})
    for version, ids in enumerate([[[1, 2], []], [[3], [4, 5, 6]]]):
        logp = [np.full((len(row), 2), 0.25) for row in ids]
        table.append({"ids": ids, "logp": logp, "answer": ["é", ""]}, group=table.open(version=version))
    table.update([1], {"reward": [0.5]})


def fill_nothing(client):
    fields = {"x": ("float32", [2]), "v": {"dtype": "int8", "shape": [2], "ragged": "n"}, "text": "string"}
    client.create_table("t", capacity=8, fields=fields, ragged={"n": 9})


@pytest.mark.parametrize("fill", [fill_steps, fill_rollouts, fill_nothing])
def test_a_table_comes_back_as_it_does_from_npz(client, tmp_path, fill, monkeypatch):
    def through(path):
        offline.export_table(client, offline.import_parquet(client, "b", path).name, tmp_path / "b.npz")
        return np.load(tmp_path / "b.npz")

    fill(client)
    offline.export_table(client, "t", tmp_path / "t.npz")
    offline.export_table(
        client, offline.import_file(client, "a", tmp_path / "t.npz").name, tmp_path / "a.npz"
    )
    offline.export_table(client, "t", tmp_path / "t.safetensors")
    monkeypatch.setattr(parquet_export, "_GROUP_VALUES", 10)
    parquet_export.write(tmp_path / "t.safetensors", tmp_path / "t.parquet", progress=False)
    assert len(pd.read_parquet(tmp_path / "t.parquet")) == client.table("t").size()
    with np.load(tmp_path / "a.npz") as want, through(tmp_path / "t.parquet") as got:
        assert sorted(got) == sorted(want)
        for name in want:
            np.testing.assert_array_equal(got[name], want[name], err_msg=name, strict=True)


def test_the_exports_of_several_tables_stay_apart(client, tmp_path):
    def twice(table):
        offline.export_table(client, table, tmp_path / "a.safetensors", overwrite=True)
        for name in "ab":
            parquet_export.write(tmp_path / "a.safetensors", tmp_path / f"{name}.parquet", progress=False)
        return [tmp_path / "a.parquet", tmp_path / "b.parquet"]

    roles = {"terminated": "", "truncated": ""}
    client.create_table("s", capacity=2, fields={"x": "int8"}, episodes=roles).append({"x": [1, 2]}, stream=0)
    both = offline.import_parquet(client, "both", twice("s"))
    assert both.get(range(4), steps={"x": 1})["x"].tolist() == [2, 0, 2, 0]
    grouped = client.create_table("g", capacity=8, fields={"x": "int8"}, groups={"size": 4})
    grouped.append({"x": [1, 2]}, group=grouped.open())
    with pytest.raises(replayring.InvalidError, match="numbers its own groups"):
        offline.import_parquet(client, "merged", twice("g"))
    with pytest.raises(replayring.InvalidError, match=r"a\.parquet is given twice"):
        offline.import_parquet(client, "merged", [tmp_path, tmp_path / "a.parquet"])


def test_a_failed_export_leaves_the_old_file(client, server, tmp_path):
    fill_rollouts(client)
    path = tmp_path / "a.parquet"
    path.write_text("old")
    with pytest.raises(replayring.ConflictError):
        offline.export_parquet(client, "t", path)
    with pytest.raises(replayring.InvalidError, match=r"ends in \.parquet"):
        offline.export_parquet(client, "t", tmp_path / "a.npz")
    words = "export", "t", path, "--overwrite", "--url", server.url, "--python", tmp_path / "absent"
    assert "Python package" in str(result(*words, status=1))
    assert (os.listdir(tmp_path), path.read_text()) == (["a.parquet"], "old")


def test_the_pages_examples_run(client, server, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guide/parquet.md").read_text(encoding="utf-8")
    code, names = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    monkeypatch.chdir(tmp_path)
    exec(code.replace("http://127.0.0.1:7420", server.url), names)
    assert [row.tolist() for row in names["frame"]["tokens"]] == [[7], [8, 9], []]
    assert lists(names["copy"]) == lists(names["table"])
    assert sorted(os.listdir()) == ["copy.parquet", "logs.parquet"]


def test_long_text_evicts_no_row(client, tmp_path):
    path = save(tmp_path / "a.parquet", {"text": ["é" * 5000] * 3})
    assert offline.import_parquet(client, "t", path, capacity=6).size() == 3
    assert offline.import_parquet(client, "t", path).size() == 6
    small = client.create_table("small", capacity=6, fields={"text": "string"}, ragged={"text": 20_000})
    with pytest.raises(replayring.ConflictError, match=r"raise ragged\.text\.capacity to 30000"):
        offline.import_parquet(client, "small", path)
    assert small.size() == 0
