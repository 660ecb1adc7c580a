"""Export and import of safetensors and .npz, against NumPy and the reference safetensors package."""

import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from commands import result, run
from conftest import BINARY

import replayring
from replayring import offline
from replayring._data.keys import field_name

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64".split()  # noqa: SIM905
LOAD = {"safetensors": safetensors.numpy.load_file, "npz": lambda path: dict(np.load(path))}
SAVE = {"safetensors": safetensors.numpy.save_file, "npz": lambda arrays, path: np.savez(path, **arrays)}
FIGURES = {"name", "epoch", "timeline", "appended", "sampled", "mass"}

each_format = pytest.mark.parametrize("suffix", ["safetensors", "npz"])


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], err_msg=name, strict=True)


def contents(table):
    return {name: column for name, column in table.scan(n=table.size()).items() if name != "_id"}


def definition(table):
    return {key: value for key, value in table.info().items() if key not in FIGURES}


def steps(rewards, **more):
    never = np.zeros(len(rewards), bool)
    return {
        "reward": np.float32(rewards),
        "next_x": np.int64(rewards),
        "terminated": never,
        "truncated": never,
        **more,
    }


def returns(table):
    batch = table.sample(table.size(), replace=False, n_step=2, gamma=0.5)
    return batch["reward"][np.argsort(batch.ids)].tolist()


@each_format
def test_a_wrapped_table_comes_back_whole(client, tmp_path, suffix):
    random, path = np.random.default_rng(0), tmp_path / f"-a b é.{suffix}"
    fields = {f"obs.{dtype}": (dtype, [2, 3]) for dtype in DTYPES} | {"half/brain": "bfloat16"}
    table = client.create_table(
        "-a", capacity=7, fields=fields, sampler={"kind": "prioritized", "alpha": 0.5}
    )
    rows = {
        f"obs.{d}": np.frombuffer(random.bytes(60 * np.dtype(d).itemsize), d).reshape(10, 2, 3)
        for d in DTYPES
    }
    rows |= {"obs.bool": rows["obs.uint8"] > 99, "half/brain": np.arange(10) / 3}
    table.append(rows, priority=np.arange(10))
    assert offline.export_table(client, "-a", path) == 7
    assert table.info()["sampled"] == 0
    copy = offline.import_file(client, "copy", path)
    assert_same(contents(copy), contents(table))
    assert definition(copy) == definition(table)
    if suffix == "npz":  # NumPy reads no bfloat16 from safetensors
        assert_same({k: v for k, v in LOAD[suffix](path).items() if k != "_definition"}, dict(table.scan()))
    else:
        with safetensors.safe_open(path, "numpy") as file:
            assert_same(
                {name: file.get_tensor(name) for name in rows if name != "half/brain"},
                table.scan(fields="obs").fields,
            )
    assert os.listdir(tmp_path) == [path.name]


@each_format
def test_a_small_request_limit_only_makes_more_requests(start_server, tmp_path, suffix):
    client, rows = (
        replayring.connect(start_server("--max-body=1MiB").url),
        np.arange(1_300_000, dtype=np.int32),
    )
    SAVE[suffix]({"x": rows.reshape(-1, 13)}, tmp_path / f"in.{suffix}")
    offline.import_file(client, "t", tmp_path / f"in.{suffix}")
    offline.export_table(client, "t", tmp_path / f"out.{suffix}")
    assert np.array_equal(LOAD[suffix](tmp_path / f"out.{suffix}")["x"].ravel(), rows)


def test_every_way_that_numpy_saves_gives_the_same_rows(client, tmp_path):
    x = np.arange(120_000 * 6, dtype=np.float64).reshape(-1, 2, 3)  # more than one chunk
    np.savez_compressed(
        tmp_path / "a.npz", c=x[:, 0, 0], fortran=np.asfortranarray(x), big=x[:, 0].astype(">i4")
    )
    got = contents(offline.import_file(client, "t", tmp_path / "a.npz"))
    assert_same(got, {"c": x[:, 0, 0], "fortran": x, "big": x[:, 0].astype(np.int32)})


@each_format
def test_empty_tables_queues_limits_and_frames(client, tmp_path, suffix):
    stacks = np.lib.stride_tricks.sliding_window_view(np.arange(8, dtype=np.uint8), 4)
    for name, rows, keys in [
        ("empty", 0, {}),
        ("queue", 5, {"sampler": "fifo"}),
        ("limited", 5, {"rate_limit": {"samples_per_insert": 4, "tolerance": 1}, "min_size": 2}),
        ("frames", 5, {"frames": {"fields": ["obs"], "stack": 4}}),
    ]:
        table = client.create_table(name, capacity=20, like={"obs": stacks[0]}, **keys)
        table.append({"obs": stacks[:rows]})
        assert offline.export_table(client, name, tmp_path / f"{name}.{suffix}") == rows == table.size()
        copy = offline.import_file(client, f"{name}2", tmp_path / f"{name}.{suffix}")
        assert_same(contents(copy), contents(table))
        assert definition(copy).keys() == definition(table).keys()
    assert offline.import_file(client, "limited", tmp_path / f"limited.{suffix}").size() == 10
    assert [client.table(name).info()["balance"] for name in ("limited", "limited2")] == [12, 0]


def test_streams_stay_apart_also_from_an_earlier_import(client, tmp_path):
    np.savez(tmp_path / "a.npz", **steps([1, 10, 2, 20], _stream=[0, 1, 0, 1]))
    offline.import_file(client, "t", tmp_path / "a.npz", capacity=12)
    table = offline.import_file(client, "t", tmp_path / "a.npz")
    assert returns(table) == [2, 20, 2, 20] * 2
    np.savez(tmp_path / "b.npz", **steps([4, 8]))
    with pytest.raises(replayring.InvalidError, match="no _stream"):
        offline.import_file(client, "t", tmp_path / "b.npz")
    for _ in range(2):
        offline.import_file(client, "t", tmp_path / "b.npz", one_stream=True)
    assert returns(table)[8:] == [8, 8, 8, 8]


def test_end_flags_that_fields_leaves_out_still_keep_episodes_apart(client, tmp_path):
    np.savez(tmp_path / "a.npz", x=[1, 2, 3, 4, 5], terminated=[0, 1, 0, 0, 0], truncated=np.eye(5)[:, [3]])
    roles = {"terminated": "", "truncated": ""}
    table = client.create_table("t", capacity=5, fields={"x": "int8"}, episodes=roles)
    offline.import_file(client, "t", tmp_path / "a.npz", fields="x", one_stream=True)
    assert table.get(range(5), steps={"x": 1})["x"].tolist() == [2, 0, 4, 0, 0]


@each_format
def test_fields_picks_arrays_and_the_error_names_those_that_are_not_rows(client, tmp_path, suffix):
    rows = {
        "obs.a": np.arange(3),
        "obs.b, c": np.ones(3),
        "observer": np.ones(3),
        "_priority": np.float32([1, 2, 3]),
    }
    SAVE[suffix]({"returns": np.ones(2), "gamma": np.array(0.9), **rows}, path := tmp_path / f"a.{suffix}")
    with pytest.raises(replayring.InvalidError, match=r'"gamma" is a single.*"returns" has 2 rows.*fields'):
        offline.import_file(client, "t", path)
    for fields, words in (
        (["obs", "ob"], 'names "ob", but it has only'),
        ([], "one or more"),
        ("gamma", "single"),
    ):
        with pytest.raises(replayring.InvalidError, match=words):
            offline.import_file(client, "t", path, fields=fields)
    assert client.tables() == []
    want = {"obs.a": rows["obs.a"], "obs.b--2c----20--c": rows["obs.b, c"], "_priority": rows["_priority"]}
    assert_same(contents(offline.import_file(client, "t", path, fields="obs", capacity=6)), want)
    assert offline.import_file(client, "t", path, fields=["obs.a", "obs.b, c"]).size() == 6


def test_fields_leaves_out_text_objects_and_records_of_an_npz(client, tmp_path):
    odd = {"text": ["a"], "infos": np.array([{}]), "record": np.zeros(1, "i4,f4"), "none": np.zeros((1, 0))}
    np.savez(path := tmp_path / "a.npz", x=[7], **odd)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("meta.json", "{}")
    with pytest.raises(replayring.InvalidError, match=".*".join([*odd, "meta.json", "fields"])):
        offline.import_file(client, "t", path)
    assert offline.import_file(client, "t", path, fields=["x"]).scan()["x"].tolist() == [7]


def test_fields_narrows_an_exported_definition(client, tmp_path):
    rows = steps([1, 2], text=["a", "bc"], other=["d", ""], screen=np.eye(2), later=[1, 2])
    like = {name: column[0] for name, column in rows.items()}
    frames = {"fields": ["screen"], "stack": 2}
    table = client.create_table("t", capacity=9, like=like, episodes={}, frames=frames, late="later")
    table.append(rows | {"terminated": [True, False]}, stream=0)
    offline.export_table(client, "t", path := tmp_path / "a.npz")
    copy = offline.import_file(client, "copy", path, fields=["next_x", "reward", "text"])
    assert (list(copy.fields), copy.info()["capacity"]) == (["next_x", "reward", "text"], 9)
    assert (copy.scan()["text"], returns(copy)) == (["a", "bc"], [1, 2])


@each_format
def test_odd_keys_are_spelled_as_python_spells_them(client, tmp_path, suffix):
    keys = ["joint pos", "höhe", "obs.cam:0", "0", "ä", "a- b", "x--- y", "🙂.é", "a/b c", "-", "arm.pos"]
    SAVE[suffix]({key: np.array([i]) for i, key in enumerate(keys)}, path := tmp_path / f"a.{suffix}")
    rows = offline.import_file(client, "t", path).scan()
    assert [rows[field_name(key)][0] for key in keys] == list(range(len(keys)))
    assert rows["h--f6--he"] == 1
    offline.export_table(client, "t", again := tmp_path / f"b.{suffix}")
    assert offline.import_file(client, "t", again, overwrite=True).info()["appended"] == 2
    client.create_table("recorded", capacity=1, fields={field_name("obs", "a--b"): "int64"})
    SAVE[suffix]({"obs.a--b": np.array([1])}, path)
    assert offline.import_file(client, "recorded", path).size() == 1


def test_a_file_that_does_not_fit_changes_nothing(client, tmp_path):
    table = client.create_table("t", capacity=600_000, fields={"x": "uint8"}, sampler="prioritized")
    table.append({"x": [7]})
    late = np.zeros(599_999, np.int64)
    late[-1] = 256  # in the second chunk
    for words, arrays in {
        "256": {"x": late},
        "room for 599999": {"x": np.zeros(600_000, np.uint8)},
        'no field "y"': {"x": [1], "y": [1]},
        'lacks "x"': {"_priority": [1]},
        r"shape \[2\], want \[\]": {"x": [[1, 2]]},
        "row 1 has the _priority NaN": {"x": [1, 2], "_priority": [1, np.nan]},
        "has 1 rows and .* has 2": {"x": [1, 2], "_priority": [1]},
        "single value": {"x": 1},
        "want booleans, integers or floats": {"x": np.array([{}], object)},
        "no arrays": {},
    }.items():
        np.savez(tmp_path / "a.npz", **arrays)
        with pytest.raises(replayring.Error, match=words):
            offline.import_file(client, "t", tmp_path / "a.npz")
    assert table.info()["appended"] == 1


@each_format
def test_a_damaged_file_makes_no_table(client, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    SAVE[suffix]({"x": np.arange(1000)}, path)
    whole = path.read_bytes()
    damaged = [whole[:length] for length in (0, 5, 20, 4000, len(whole) - 1)] + [b"x,y\n1,2\n3,4\n"]
    damaged.append(whole[:4000] + b"\xff" + whole[4001:] if suffix == "npz" else whole + b"\0")
    for text in damaged:
        path.write_bytes(text)
        with pytest.raises(replayring.MalformedError, match=path.name):
            offline.import_file(client, "t", path)
    assert client.tables() == []


def test_overwriting_is_asked_for(client, tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=[1, 2, 3], _stream=[0, 0, 0])
    with pytest.warns(UserWarning, match="left out _stream"):
        table = offline.import_file(client, "t", path, capacity=2, overwrite=True)
    with pytest.raises(replayring.ConflictError, match="exists"):
        offline.export_table(client, "t", path)
    assert np.load(path)["x"].tolist() == [1, 2, 3]
    offline.export_table(client, "t", path, overwrite=True)
    assert np.load(path)["x"].tolist() == table.scan()["x"].tolist() == [2, 3]
    for wrong, words in {
        "a.csv": r"\.safetensors, \.npz or \.parquet",
        "absent/a.npz": "cannot write",
    }.items():
        with pytest.raises(replayring.InvalidError, match=words):
            offline.export_table(client, "t", tmp_path / wrong)


def test_a_private_servers_token_is_used_and_shards_are_refused(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYRING_BIN", BINARY)
    np.savez(tmp_path / "a.npz", x=[1, 2, 3])
    with replayring.serve() as private:
        assert offline.import_file(private, "t", tmp_path / "a.npz").size() == 3
        with pytest.raises(replayring.InvalidError, match=r"shards\[i\]"):
            offline.export_table(replayring.connect([private.url, server.url]), "t", tmp_path / "b.npz")


def test_a_reader_may_export_and_an_appender_may_import(start_server, tmp_path):
    (tmp_path / "server.yaml").write_text(
        "tables: {t: {capacity: 9, fields: {x: {dtype: int64}}}}\n"
        "tokens: {a: {secret: appender, role: append, tables: [t]}, r: {secret: reader, role: read}}"
    )
    url = start_server("--config", tmp_path / "server.yaml").url
    appender, reader = (replayring.connect(url, token=token) for token in ("appender", "reader"))
    np.savez(tmp_path / "a.npz", x=[1, 2, 3])
    with pytest.raises(replayring.ForbiddenError):
        offline.import_file(reader, "t", tmp_path / "a.npz")
    offline.import_file(appender, "t", tmp_path / "a.npz")
    with pytest.raises(replayring.ForbiddenError):
        offline.export_table(appender, "t", tmp_path / "b.npz")
    assert offline.export_table(reader, "t", tmp_path / "b.npz") == 3


def test_the_commands_report_and_draw_bars(client, server, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    np.savez(tmp_path / "a.npz", x=np.arange(1500))
    done = run("import", "t", tmp_path / "a.npz", "--progress=always")
    assert done.stdout == "Made the table t.\nAppended 1,500 rows to t, which holds 1,500.\n"
    assert f"importing [{'#' * 30}] 100% of 1,500 rows" in done.stderr
    assert run("export", "t", tmp_path / "b.npz").stderr == ""
    exported = result("export", "t", tmp_path / "c.safetensors")
    assert exported == {"rows": 1500, "bytes": (tmp_path / "c.safetensors").stat().st_size, "newer": 0}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_file(client, server, tmp_path):
    size = 160 << 20
    np.savez(tmp_path / "a.npz", x=np.zeros((size >> 12, 1 << 12), np.uint8))
    # A child's peak starts at its parent's size, so a small process comes between.
    measure = (
        "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    )
    for verb, name in (("import", "a.npz"), ("export", "b.npz")):
        command = [
            sys.executable,
            "-S",
            "-c",
            measure,
            BINARY,
            verb,
            "t",
            tmp_path / name,
            "--url",
            server.url,
        ]
        assert int(subprocess.check_output(command).split()[-1]) << 10 < size / 2
    assert (tmp_path / "b.npz").stat().st_size > size
    for path in tmp_path.iterdir():
        path.unlink()


def test_an_address_without_a_scheme_works_as_in_connect(client, server, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(3))
    offline.import_file(replayring.connect(f"127.0.0.1:{server.port}"), "t", tmp_path / "a.npz")
    assert client.table("t").scan()["x"].tolist() == [0, 1, 2]
