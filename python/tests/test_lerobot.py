"""LeRobot datasets in and out. `make` writes them as LeRobot does, with none of our code."""

import io
import json
import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import result
from PIL import Image

import replayring
from replayring import offline
from replayring._offline import lerobot_export, video

FPS, LENGTHS, TASKS = 30, (5, 70, 3), ("pick «it»", "place")
STARTS = np.cumsum([0, *LENGTHS])
FRONT, WRIST = "observation.images.front", "observation.images.wrist"
PICTURES = np.random.default_rng(0).integers(0, 256, (STARTS[-1], 6, 8, 3), np.uint8)


def encode(path, pictures, encoder="libx264rgb", pixels="rgb24", options=(("qp", "0"), ("g", "12"))):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(encoder, FPS, dict(options))
        stream.height, stream.width, stream.pix_fmt = *pictures.shape[1:3], pixels
        for picture in pictures:
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24" if picture.ndim == 3 else pixels))
            )
        file.mux(stream.encode())


def png(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": "frame.png"}


def steps_of(episode):
    steps = np.arange(LENGTHS[episode])
    index = STARTS[episode] + steps
    return pa.table(
        {
            WRIST: [png(255 - PICTURES[i]) for i in index],
            "observation.state": [[i, -i] for i in index.astype(np.float64)],
            "action": pa.FixedSizeListArray.from_arrays(np.float32(index).repeat(2), 2),
            "next.reward": np.ones(len(steps), np.float32),
            "next.done": (steps >= len(steps) - 2) & (episode == 0),
            "timestamp": np.float32(steps / FPS),
            "frame_index": steps,
            "episode_index": np.full_like(steps, episode),
            "index": index,
            "task_index": np.full_like(steps, episode % 2),
        }
    )


def make(root, version="v3.0"):
    def save(name, table):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)

    (root / "meta").mkdir(parents=True)
    features = {column.name: {"dtype": str(column.type), "shape": [1]} for column in steps_of(0).schema}
    features |= {key: {"dtype": "float32", "shape": [1]} for key in ("next.reward", "timestamp")}
    features |= {key: {"dtype": "float32", "shape": [2]} for key in ("observation.state", "action")}
    features |= {FRONT: {"dtype": "video", "shape": [6, 8, 3]}, WRIST: {"dtype": "image", "shape": [6, 8, 3]}}
    info = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": 3,
        "chunks_size": 2.0,
        "features": features,
    }
    episodes = [{"episode_index": i, "length": length} for i, length in enumerate(LENGTHS)]
    if version == "v3.0":
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        save("data/chunk-000/file-000.parquet", pa.concat_tables([steps_of(0), steps_of(1)]))
        save("data/chunk-000/file-001.parquet", steps_of(2))
        encode(root / f"videos/{FRONT}/chunk-000/file-000.mp4", PICTURES)
        for i, episode in enumerate(episodes):
            video = {"chunk_index": 0, "file_index": 0, "from_timestamp": STARTS[i] / FPS}
            episode |= {
                f"videos/{FRONT}/{k}": x for k, x in {**video, "to_timestamp": STARTS[i + 1] / FPS}.items()
            }
            episode |= {"data/chunk_index": 0, "data/file_index": i // 2}
        save("meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
        pd.DataFrame({"task_index": [0, 1]}, index=TASKS).to_parquet(root / "meta/tasks.parquet")
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for i in range(3):
            save(f"data/chunk-00{i // 2}/episode_00000{i}.parquet", steps_of(i))
            encode(
                root / f"videos/chunk-00{i // 2}/{FRONT}/episode_00000{i}.mp4",
                PICTURES[STARTS[i] : STARTS[i + 1]],
            )
        tasks = [{"task_index": i, "task": task} for i, task in enumerate(TASKS)]
        for name, lines in ("episodes", episodes), ("tasks", tasks):
            text = "".join(json.dumps(line, ensure_ascii=False) + "\r\n" for line in lines)
            (root / f"meta/{name}.jsonl").write_bytes(text.encode("utf-8-sig"))
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make(tmp_path_factory.mktemp("lerobot") / "so101_pick")


@pytest.fixture
def dataset(original, tmp_path):
    return shutil.copytree(original, tmp_path / original.name)


def set_info(root, **changes):
    (root / "meta/info.json").write_text(json.dumps(read_json(root / "meta/info.json") | changes))


def read_json(path):
    return json.loads(path.read_text())


def change(path, column, function):
    table = pq.read_table(path)
    values = pa.array(function(table[column].to_numpy()), table[column].type)
    pq.write_table(table.set_column(table.column_names.index(column), column, values), path)


def rows_of(table):
    return table.scan(n=table.size())


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_row_gets_its_own_pictures_and_task(client, tmp_path, version):
    table = offline.import_lerobot(client, "t", make(tmp_path, version))
    rows = rows_of(table)
    np.testing.assert_array_equal(rows[FRONT], PICTURES, strict=True)
    np.testing.assert_array_equal(rows[WRIST], 255 - PICTURES, strict=True)
    assert table.fields["observation.state"] == ("float32", (2,))
    assert rows["task"] == [TASKS[0]] * 5 + [TASKS[1]] * 70 + [TASKS[0]] * 3
    assert [np.flatnonzero(rows[flag]).tolist() for flag in ("terminated", "truncated")] == [[4], [74, 77]]
    chunk = table.get([3], steps={"action": range(3)}, pad="edge")
    assert (chunk["action"][0, :, 0].tolist(), chunk.masks["action"].tolist()) == ([3, 4, 4], [[1, 1, 0]])


def test_cameras_and_episodes_are_picked(client, server, dataset):
    words = "--fields", f"{FRONT},next.reward", "--episodes", "2,0", "--url", server.url
    assert result("import", "t", dataset, *words)["rows"] == 8
    table = client.table("t")
    assert list(table.fields) == ["next.reward", FRONT, "terminated", "truncated"]
    np.testing.assert_array_equal(rows_of(table)[FRONT], PICTURES[[0, 1, 2, 3, 4, 75, 76, 77]])
    returns = table.get([3, 6], n_step=3, gamma=0.5)
    assert (returns["next.reward"].tolist(), returns.discounts.tolist()) == ([1.5, 1.5], [0, 0.25])
    shutil.rmtree(dataset / "videos")
    (dataset / "data/chunk-000/file-000.parquet").unlink()
    assert offline.import_lerobot(client, "u", dataset, fields=WRIST, episodes=np.array([2])).size() == 3
    with pytest.raises(replayring.InvalidError, match="episodes names 3"):
        offline.import_lerobot(client, "v", dataset, episodes=range(10**12))


def test_a_table_without_end_flags_takes_the_fields_that_it_has(client, dataset):
    roles = {"terminated": "", "truncated": ""}
    table = client.create_table("t", capacity=99, fields={"action": ("float32", [2])}, episodes=roles)
    with pytest.raises(replayring.InvalidError, match='no field "terminated"'):
        offline.import_lerobot(client, "t", dataset, fields=["action", "terminated"])
    offline.import_lerobot(client, "t", dataset, fields="action")
    assert table.get([3], steps={"action": range(3)}).masks["action"].tolist() == [[True, True, False]]


def test_rows_that_were_cut_out_leave_a_gap_and_skip_their_frames(client, dataset):
    episodes = dataset / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(steps_of(2).take([0, 2]), dataset / "data/chunk-000/file-001.parquet")
    change(episodes, "length", lambda _: [5, 70, 2])
    table = offline.import_lerobot(client, "t", dataset, episodes=[2])
    np.testing.assert_array_equal(rows_of(table)[FRONT], PICTURES[[75, 77]])
    assert table.get([0], steps={"action": range(2)}).masks["action"].tolist() == [[True, False]]


def test_depth_comes_in_millimetres(client, dataset):
    codes = np.tile(np.uint16([0, 2048, 4095, 0]), (STARTS[-1], 16, 4))
    options = {"x265-params": "lossless=1:log-level=none", "preset": "ultrafast"}
    encode(dataset / f"videos/{FRONT}/chunk-000/file-000.mp4", codes[:5], "libx265", "gray12le", options)
    features = read_json(dataset / "meta/info.json")["features"]
    limits = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    features[FRONT]["info"] = {f"video.{key}": value for key, value in limits.items()}
    set_info(dataset, features=features)
    depth = rows_of(offline.import_lerobot(client, "t", dataset, fields=FRONT, episodes=[0]))[FRONT]
    assert (depth.shape, depth[4, 0, :3, 0].tolist()) == ((5, 16, 16, 1), [10, 3385, 10000])


VIDEO, DATA = f"videos/{FRONT}/chunk-000/file-000.mp4", "data/chunk-000/file-000.parquet"
FAULTS = {
    "ends before": lambda root: encode(root / VIDEO, PICTURES[:-1]),
    "has no frame at 0.0150": lambda root: change(root / DATA, "timestamp", lambda times: times + 0.015),
    "its video .* lasts": lambda root: change(root / DATA, "timestamp", lambda times: times + 1 / FPS),
    "as MP4": lambda root: (root / VIDEO).write_text("ffconcat version 1.0\nfile other.mp4\n"),
    "Git LFS": lambda root: (root / VIDEO).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "no file .*mp4": lambda root: (root / VIDEO).unlink(),
    "episode 1 has 0 rows": lambda root: pq.write_table(steps_of(0), root / DATA),
    "episode 0 has more rows": lambda root: change(root / DATA, "episode_index", lambda x: x * 0),
    "task_index 5": lambda root: change(root / DATA, "task_index", lambda x: x + 5),
    "info.json is not JSON": lambda root: (root / "meta/info.json").write_text(""),
    "has the fps '30'": lambda root: set_info(root, fps="30"),
    "'action' lacks dtype": lambda root: set_info(root, features={"action": {}}),
    "total_episodes 4": lambda root: set_info(root, total_episodes=4),
    "codebase_version 'v1.6'": lambda root: set_info(root, codebase_version="v1.6"),
    "'../.*outside": lambda root: set_info(root, data_path=f"../{root.name}/{DATA}"),
    "'/.*outside": lambda root: set_info(root, video_path=str(root / VIDEO)),
    "'videos/../../.*outside": lambda root: set_info(root, video_path="videos/../../{video_key}.mp4"),
    "no file .*__class__": lambda root: set_info(root, video_path="{video_key.__class__}"),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_dataset_makes_no_table(client, dataset, reason):
    FAULTS[reason](dataset)
    with pytest.raises(replayring.Error, match=reason):
        offline.import_lerobot(client, "t", dataset)
    assert client.tables() == []


def test_a_dataset_that_cannot_fit_the_scratch_disk_is_refused_at_once(client, dataset):
    change(dataset / "meta/episodes/chunk-000/file-000.parquet", "length", lambda x: x * 10**13)
    with pytest.raises(replayring.OutOfSpaceError, match="TMPDIR"):
        offline.import_lerobot(client, "t", dataset)


@pytest.fixture
def robot(client):
    """Two robots take turns. The first ends an episode at row 4, and the second loses row 5."""
    cameras = {"front": ("uint8", [6, 8, 3]), "top": ("uint8", [3, 6, 8])}
    fields = {"obs": cameras | {"arm/joints": ("bfloat16", [2])}, "next_obs": {"front": cameras["front"]}}
    fields |= {"action": ("int64", [1]), "reward": "float32", "terminated": "bool", "truncated": "bool"}
    table = client.create_table("robot", capacity=10, fields=fields | {"task": "string"}, episodes={})
    n = np.arange(10)
    obs = {
        "front": PICTURES[:10],
        "top": PICTURES[10:20].transpose(0, 3, 1, 2),
        "arm/joints": n.repeat(2).reshape(10, 2),
    }
    rows = {"obs": obs, "next_obs.front": PICTURES[2:12], "action": n[:, None], "reward": n}
    table.append(rows | {"terminated": n == 4, "truncated": n < 0, "task": list(TASKS * 5)}, stream=n % 2)
    table.remove([5])
    return table


ORDER = [0, 2, 4, 1, 3, 6, 8, 7, 9]


@pytest.mark.parametrize("video", ["h264-rgb", None])
def test_an_export_has_the_tables_episodes_and_pixels(client, robot, tmp_path, video, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_FILE_EPISODES", 3)
    monkeypatch.setattr(lerobot_export, "CHUNK_BYTES", 900)
    with pytest.warns(UserWarning, match=r"left out next_obs\.front"):
        assert offline.export_lerobot(client, "robot", tmp_path / "out", fps=10, video=video) == 9
    assert os.listdir(tmp_path) == ["out"]
    rows = rows_of(offline.import_lerobot(client, "copy", tmp_path / "out"))
    np.testing.assert_array_equal(rows[FRONT], PICTURES[ORDER])
    np.testing.assert_array_equal(rows["observation.images.top"], PICTURES[10:][ORDER])
    assert rows["action"].tolist() == rows["next.reward"].tolist() == ORDER
    assert rows["episode_index"].tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3]
    assert (rows["terminated"].nonzero()[0].tolist(), rows["task"]) == ([2], [TASKS[i % 2] for i in ORDER])

    meta = tmp_path / "out/meta"
    assert list(pd.read_parquet(meta / "tasks.parquet").index) == list(TASKS)
    episodes = pd.read_parquet(meta / "episodes")
    assert episodes["dataset_to_index"].tolist() == [3, 5, 7, 9]
    assert [mean[0] for mean in episodes["stats/action/mean"]] == [2, 2, 7, 8]
    stats = read_json(meta / "stats.json")
    joints, front = stats["observation.arm.joints"], PICTURES[ORDER] / 255
    assert (joints["min"], joints["q50"], joints["count"]) == ([0, 0], [4, 4], [9])
    assert joints["std"] == pytest.approx([np.std(ORDER)] * 2)
    assert np.array(stats[FRONT]["mean"]) == pytest.approx(front.mean(axis=(0, 1, 2))[:, None, None])


def test_av1_is_close_and_a_tables_own_clock_is_not_lost_in_silence(client, tmp_path):
    fields = {"obs": ("uint8", [64, 64, 3]), "timestamp": "float64"}
    table = client.create_table("t", capacity=4, fields=fields, episodes={"terminated": "", "truncated": ""})
    shades = np.broadcast_to(np.uint8([20, 90, 160, 230])[:, None, None, None], (4, 64, 64, 3))
    table.append({"obs": shades, "timestamp": np.arange(4) + 1e9}, stream=0)
    with pytest.warns(UserWarning, match="timestamp afresh"):
        offline.export_lerobot(client, "t", tmp_path, fps=5, task="wait", video=None)
    options = {"video": "av1", "rename": {"timestamp": "clock"}, "overwrite": True}
    offline.export_lerobot(client, "t", tmp_path, fps=5, task="wait", **options)
    rows = rows_of(offline.import_lerobot(client, "copy", tmp_path))
    np.testing.assert_allclose(rows["observation.image"], np.int64(shades), atol=4)
    assert (rows["clock"][3], rows["task"][3], "next.done" in rows) == (1e9 + 3, "wait", False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads from /proc")
def test_encoding_makes_no_thread_real_time(tmp_path):
    def policies():
        return {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

    before = policies()
    with closing(video.Encoder(tmp_path / "a.mp4", video.ENCODINGS["av1"], 5, 64, 64)) as encoder:
        encoder.add(np.zeros((2, 64, 64, 3), np.uint8))
        during = policies()
        encoder.finish()
    assert during == before == {os.SCHED_OTHER}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fps": 29.97}, "fps is 29.97"),
        ({"video": "gif"}, "video is 'gif'"),
        ({"video": "av1"}, "too small"),
        ({"rename": {"action": "../up"}}, "cannot be the feature"),
        ({"rename": {"action": FRONT}}, "cannot be the feature"),
        ({"rename": {"absent": "x"}}, "rename names 'absent'"),
        ({"names": {"action": ["a", "b"]}}, "one for each value"),
        ({"overwrite": False}, "exists"),
    ],
)
def test_a_refused_export_leaves_the_old_dataset(client, robot, dataset, options, reason):
    with pytest.raises(replayring.Error, match=reason):
        offline.export_lerobot(
            client, "robot", dataset, **{"fps": 10, "fields": ["obs", "action"], "overwrite": True} | options
        )
    assert (os.listdir(dataset.parent), read_json(dataset / "meta/info.json")["fps"]) == ([dataset.name], FPS)


@pytest.mark.parametrize("failing", ["write", "rename"])
def test_a_failed_export_leaves_the_old_dataset(client, robot, dataset, failing, monkeypatch):
    def fail(self, *arguments, **_):
        if failing == "rename" and self.name != "new":
            return os.rename(self, *arguments)
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text" if failing == "write" else "rename", fail)
    with pytest.raises(replayring.OutOfSpaceError):
        offline.export_lerobot(client, "robot", dataset, fps=10, fields="obs", overwrite=True)
    assert (os.listdir(dataset.parent), read_json(dataset / "meta/info.json")["fps"]) == ([dataset.name], FPS)


def test_overwrite_deletes_nothing_but_a_dataset(client, robot, tmp_path):
    for folder, reason in ("data", "no dataset"), ("notes", "holds notes"):
        (tmp_path / folder).mkdir()
        with pytest.raises(replayring.ConflictError, match=reason):
            offline.export_lerobot(client, "robot", tmp_path, fps=10, fields="obs", overwrite=True)


def test_what_lerobot_cannot_hold_is_refused(client, tmp_path):
    fields = {"v": {"dtype": "int8", "ragged": "n"}, "score": {"dtype": "float32", "late": True}}
    roles = {"terminated": "", "truncated": ""}
    client.create_table("t", capacity=2, fields=fields, ragged={"n": 9}, episodes=roles).append(
        {"v": [[1]]}, stream=0
    )
    client.create_table("plain", capacity=2, fields={"x": "int8"})
    for name, options, reason in [
        ("plain", {"task": "a"}, "no episodes"),
        ("t", {"task": "a"}, "'v' is ragged"),
        ("t", {"fields": "score"}, "needs a task"),
        ("t", {"fields": "score", "task": "a"}, "lack the late field 'score'"),
    ]:
        with pytest.raises(replayring.InvalidError, match=reason):
            offline.export_lerobot(client, name, tmp_path / "out", fps=10, **options)
    assert os.listdir(tmp_path) == []


def test_the_pages_examples_run(client, server, dataset, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/guide/lerobot.md").read_text(encoding="utf-8")
    code, names = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    monkeypatch.chdir(dataset.parent)
    exec(code.replace("http://127.0.0.1:7420", server.url), names)
    assert names["batch"][FRONT].shape == (64, 2, 6, 8, 3)
    after, counts = names["after"]["observation"]["state"][:, 0], names["counts"]
    going_on = counts & (names["chunks"].discounts > 0)
    assert going_on.any()
    assert (after == names["chunks"]["action"][:, 0, 0] + 8)[going_on].all()
    assert (names["table"].info()["device"], names["table"].size()) == ("disk", 78)
    features = read_json(Path("my_demos/meta/info.json"))["features"]
    assert (features["action"]["names"], features[FRONT]["dtype"]) == (["pan", "lift"], "image")
