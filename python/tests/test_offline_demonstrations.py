"""Import of d3rlpy's, robomimic's and imitation's files, in the layouts that those libraries write."""

import tracemalloc

import h5py
import numpy as np
import pytest
from commands import result
from datasets_on_disk import flags, story, write_hdf5

import replayring
from replayring import offline

pytestmark = pytest.mark.filterwarnings("ignore:left out")


def column(start, end):
    return np.arange(start, end, dtype=np.float32)[:, None]


def d3rlpy_flat(path, **arrays):
    plain = {
        "observations": column(0, 7),
        "actions": np.int32([1, 0, 2, 1, 0, 1, 1]),
        "rewards": np.arange(7.0),
    }
    ends = {"terminals": np.float32(flags("..x....")), "episode_terminals": np.float32(flags("..x..xx"))}
    return write_hdf5(path, **{**plain, **ends, "discrete_action": True, "version": "1.0", **arrays})


def d3rlpy_episodes(path, count, **arrays):
    """Episode i has the observations 3i to 3i + 2, and terminates if i is even."""
    plain = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": count}
    for i in range(count):
        rows = column(3 * i, 3 * i + 3)
        plain |= {f"{key}_{i}": rows for key in ("observations", "actions", "rewards")}
        plain[f"terminated_{i}"] = i % 2 == 0
    return write_hdf5(path, **{**plain, "version": "2.1", **arrays})


def test_d3rlpys_flat_layout(client, tmp_path):
    table = offline.import_d3rlpy(client, "t", d3rlpy_flat(tmp_path / "a.h5"))
    assert story(table) == ["0>1 1>2 2>2!", "3>4 4>5?"]
    assert table.fields["action"] == ("int64", ())
    want = ["0>1 1>2 2>2!", "3>4?"]
    path = d3rlpy_flat(tmp_path / "a.h5")
    assert story(offline.import_d4rl(client, "limited", path, episode_steps=2)) == ["0>1?", "2>2!", "3>4?"]
    path = d3rlpy_flat(tmp_path / "a.h5", timeouts=flags("....x.."))
    assert story(offline.import_d3rlpy(client, "marked", path)) == want


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_d3rlpy_before_1_1_has_each_outcome_in_the_next_row(client, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr("replayring._offline.rows.CHUNK_BYTES", chunk_bytes)
    path = d3rlpy_flat(tmp_path / "a.h5", version=None, rewards=[0, 0, 1, 0, 3, 4, 0])
    with pytest.warns(UserWarning, match="before 1.1"):
        table = offline.import_d3rlpy(client, "t", path)
    assert story(table) == ["0>1 1>2!", "3>4 4>5?"]
    assert table.scan()["action"].tolist() == [1, 0, 1, 0]


def test_d3rlpys_episodes(client, tmp_path):
    table = offline.import_d3rlpy(client, "t", d3rlpy_episodes(tmp_path / "a.h5", 12))
    assert story(table)[:2] + story(table)[10:] == [
        "0>1 1>2 2>2!",
        "3>4 4>5?",
        "30>31 31>32 32>32!",
        "33>34 34>35?",
    ]
    assert table.fields["action"] == ("int64", ())
    path = d3rlpy_episodes(tmp_path / "a.h5", 2, actions_1=np.float64([[0], [0.1], [1]]))
    assert offline.import_d3rlpy(client, "u", path).scan()["action"].tolist() == [[0], [1], [2], [0], [0.1]]


def test_d3rlpys_tuple_observations(client, tmp_path):
    parts = {f"observations_0_{j}": column(j, j + 3) for j in range(11)}
    path = d3rlpy_episodes(tmp_path / "a.h5", 1, observations_0=None, **parts)
    rows = offline.import_d3rlpy(client, "t", path).scan()
    assert (rows["obs.2"].tolist(), rows["next_obs.10"].tolist()) == ([[2], [3], [4]], [[11], [12], [12]])


def robomimic(path, dones, *, outcomes=True, **arrays):
    """Step i of demo n has the observation 10n + i."""
    plain = {}
    for n, marks in dones.items():
        rows, demo = column(10 * n, 10 * n + len(marks)), f"data/demo_{n}"
        plain |= {f"{demo}/{key}": rows for key in ("obs/eef pos", "actions", "states")}
        plain |= {f"{demo}/rewards": rows[:, 0], f"{demo}/dones": np.int64(flags(marks))}
        plain[f"{demo}/next_obs/eef pos"] = rows + 1 if outcomes else None
    return write_hdf5(path, **{**plain, **arrays})


OBS = "obs.eef--20--pos"
DONES = {10: "..", 2: ".xx", 0: ".x", 3: ""}


def test_robomimics_demonstrations_come_in_numeric_order_with_their_dones(client, tmp_path):
    with pytest.warns(UserWarning, match="left out states: name them in fields"):
        table = offline.import_robomimic(client, "t", robomimic(tmp_path / "a.hdf5", DONES))
    assert story(table, OBS) == ["0>1 1>2!", "20>21 21>22! 22>23!", "100>101 101>102?"]
    batch = table.get(table.scan().ids, n_step=3, gamma=1)
    assert batch["reward"].tolist() == [1, 1, 41, 21, 22, 201, 101]


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_robomimic_without_next_obs(client, tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr("replayring._offline.rows.CHUNK_BYTES", chunk_bytes)
    path = robomimic(tmp_path / "a.hdf5", DONES, outcomes=False)
    want = ["0>1 1>1!", "20>21 21>22! 22>22!", "100>101?"]
    assert story(offline.import_robomimic(client, "t", path), OBS) == want


def test_without_its_dones_an_action_chunk_reaches_the_end_of_a_demonstration(client, tmp_path):
    path = robomimic(tmp_path / "a.hdf5", DONES, outcomes=False)
    table = offline.import_robomimic(client, "t", path, fields=["obs", "actions"])
    assert table.size() == 7
    chunks = table.get([2, 5], steps={"action": range(4)})["action"]
    assert chunks[..., 0].tolist() == [[20, 21, 22, 0], [100, 101, 0, 0]]


def test_a_recording_without_rewards_keeps_every_step(client, tmp_path):
    arrays = {"data/demo_1/actions": [1, 2], "data/demo_1/states": [3, 4]}
    rows = offline.import_robomimic(client, "t", write_hdf5(tmp_path / "a.hdf5", **arrays)).scan()
    assert (rows["states"].tolist(), rows["truncated"].tolist()) == ([3, 4], [False, True])
    path = write_hdf5(tmp_path / "a.hdf5", **arrays, **{"data/demo_1/obs/x": [5, 6]})
    table = offline.import_robomimic(client, "u", path)
    assert (sorted(table.fields), table.size()) == (["action", "obs.x", "terminated", "truncated"], 2)


def test_the_command_takes_a_filter_key_and_fields(client, server, tmp_path):
    path = robomimic(tmp_path / "a.hdf5", DONES, **{"mask/valid": np.array(["demo_10", "demo_2"], "S")})
    result("import", "t", path, "--filter-key=valid", "--fields=obs/eef pos,states", "--url", server.url)
    assert client.table("t").scan()["states"][:, 0].tolist() == [20, 21, 22, 100, 101]
    assert sorted(client.table("t").fields) == [OBS, "states"]


def test_a_demonstration_of_images_is_read_in_bounded_memory(client, tmp_path):
    shape = 3000, 64, 64, 3
    with h5py.File(path := robomimic(tmp_path / "a.hdf5", {0: "." * shape[0]}), "a") as file:
        file.create_dataset("data/demo_0/obs/image", shape, np.uint8, fillvalue=7, compression="gzip")
    tracemalloc.start()
    try:
        table = offline.import_robomimic(client, "t", path, fields="obs.image")
        assert tracemalloc.get_traced_memory()[1] < np.prod(shape) / 2
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(
        table.get([2999])["obs.image"][0], np.full(shape[1:], 7, np.uint8), strict=True
    )


def test_a_bad_file_of_demonstrations_makes_no_table(client, tmp_path):
    path = tmp_path / "a.hdf5"
    for words, arrays, options in [
        ("data/demo_2 lacks 'reward', which data/demo_0 has.*fields", {"data/demo_2/rewards": None}, {}),
        ("data/demo_2 lacks 'actions'", {"data/demo_2/actions": None}, {}),
        ("data/demo_0 lacks 'obs.x', which data/demo_2 has", {"data/demo_2/obs/x": [1, 2, 3]}, {}),
        (r"'data/demo_10/actions' has rows of the shape \(2,\)", {"data/demo_10/actions": np.eye(2)}, {}),
        ("'data/demo_10/obs/eef pos' has 3 rows, want 2", {"data/demo_10/obs/eef pos": column(0, 3)}, {}),
        ("'data/demo_0/dones' holds 2", {"data/demo_0/dones": [0, 2]}, {}),
        (r"no filter key 'a'; it has \['b'\]", {"mask/b": [b"demo_0"]}, {"filter_key": "a"}),
        ("names 'demo_1', which is not in data", {"mask/a": [b"demo_1"]}, {"filter_key": "a"}),
        ("fields names 'obs.absent'", {}, {"fields": "obs/absent"}),
    ]:
        with pytest.raises(replayring.InvalidError, match=f"^{path}: .*{words}"):
            offline.import_robomimic(client, "t", robomimic(path, DONES, **arrays), **options)
    with pytest.raises(replayring.InvalidError, match="lacks 'rewards_1'"):
        offline.import_d3rlpy(client, "t", d3rlpy_episodes(path, 2, rewards_1=None))
    with pytest.raises(replayring.InvalidError, match="leave out --filter-key"):
        offline.import_robomimic(client, "t", d3rlpy_flat(path), filter_key="a")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(replayring.MalformedError, match="git-lfs"):
        offline.import_robomimic(client, "t", path)
    assert client.tables() == []


def test_imitations_trajectories(client, tmp_path):
    arrays = {"acts": [0, 1, 0], "rews": [0, 1, 3], "infos": np.array([{}] * 3), "terminal": [True, False]}
    np.savez(path := tmp_path / "a.npz", obs=column(0, 5), indices=[2], **arrays)
    with pytest.warns(UserWarning, match="left out infos"):
        assert story(offline.import_file(client, "t", path)) == ["0>1 1>2!", "3>4?"]
    np.savez(path, obs=column(0, 6), indices=[2], **arrays)
    with pytest.raises(replayring.InvalidError, match="do not make trajectories"):
        offline.import_file(client, "t", path)
