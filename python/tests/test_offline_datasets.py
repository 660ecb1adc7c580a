"""Import of Minari datasets and D4RL-style HDF5, from files that Minari and h5py write here."""

import json
import os
import re
import sys
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from commands import result, run
from datasets_on_disk import flags, story, write_hdf5
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import replayring
import replayring.gym
from replayring import offline

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")


@pytest.fixture(autouse=True)
def scratch(tmp_path, server, monkeypatch):
    """Keeps Minari's datasets and scratch files in the test's folder, and checks that no scratch stays."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("REPLAYRING_URL", server.url)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    assert os.listdir(folder) == []


def d4rl(path, count, **arrays):
    """Row i has the observation [i, i] and the reward i."""
    rows = np.arange(count, dtype=np.float32)
    plain = {
        "observations": np.stack([rows, rows], 1),
        "actions": rows,
        "rewards": rows,
        "terminals": rows < 0,
    }
    return write_hdf5(path, **{**plain, "infos/qpos": rows, "metadata/algorithm": "SAC", **arrays})


def test_the_command_reads_hdf5_after_a_user_block(client, tmp_path):
    plain, path = d4rl(tmp_path / "plain", 3, timeouts=flags("...")), tmp_path / "a.mat"
    with h5py.File(plain) as source, h5py.File(path, "w", userblock_size=2048) as file:
        for key in source:
            source.copy(key, file)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    assert offline.import_file(client, "t", path).scan()["reward"].tolist() == [0, 1]


def outcomes(*values):
    return np.float32([[value, value] for value in values])


@pytest.mark.parametrize("chunk_bytes", [1, 50, 1 << 20])
@pytest.mark.parametrize(
    ("arrays", "episode_steps", "want"),
    [
        (
            {"timeouts": flags("...x.."), "next_observations": outcomes(1, 9, 3, 8, 5, 6)},
            None,
            ["0>1 1>9!", "2>3 3>8?", "4>5 5>6?"],
        ),
        ({"next_observations": outcomes(1, 9, 3, 8, 5, 6)}, None, ["0>1 1>9!", "2>3 3>8?", "4>5 5>6?"]),
        ({"timeouts": flags("...x..")}, None, ["0>1 1>1!", "2>3?", "4>5?"]),
        ({"timeouts": flags(".xxx..")}, None, ["0>1 1>1!?", "4>5?"]),
        ({}, 3, ["0>1 1>1!", "2>3 3>4?"]),
        ({"timeouts": flags("......")}, 3, ["0>1 1>1!", "2>3 3>4?"]),
    ],
)
def test_no_step_joins_two_episodes(client, tmp_path, monkeypatch, chunk_bytes, arrays, episode_steps, want):
    monkeypatch.setattr("replayring._offline.rows.CHUNK_BYTES", chunk_bytes)
    path = d4rl(tmp_path / "a.hdf5", 6, terminals=flags(".x...."), **arrays)
    assert story(offline.import_d4rl(client, "t", path, episode_steps=episode_steps)) == want


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *[(name, flags("...x..")) for name in ("truncations", "truncated", "infos/TimeLimit.truncated")],
        *[(name, flags(".x.x..")) for name in ("episode_terminals", "dones", "done", "is_last")],
        *[(name, flags("x.x.x.")) for name in ("episode_starts", "is_first")],
        *[(name, [7, 7, 3, 3, 4, 4]) for name in ("episode_ids", "episode_id", "episode_index")],
    ],
)
def test_the_ends_of_episodes_may_have_other_names(client, tmp_path, name, values):
    path = d4rl(tmp_path / "a.hdf5", 6, terminals=None, terminations=flags(".x...."), **{name: values})
    assert story(offline.import_d4rl(client, "t", path)) == ["0>1 1>1!", "2>3?", "4>5?"]


@pytest.mark.parametrize("name", ["next_observations", "next_observation", "next_obs", "next_states"])
@pytest.mark.parametrize("timeouts", [None, flags(".....x")])
def test_an_unmarked_end_is_found_from_the_next_observations(client, tmp_path, name, timeouts):
    path = d4rl(tmp_path / "a.hdf5", 6, timeouts=timeouts, **{name: outcomes(1, 9, 3, 4, 5, 6)})
    assert story(offline.import_d4rl(client, "t", path)) == ["0>1 1>9?", "2>3 3>4 4>5 5>6?"]


def test_a_time_limit_counts_from_every_kind_of_end(client, tmp_path):
    path = d4rl(tmp_path / "a.hdf5", 6, next_observations=outcomes(1, 9, 3, 4, 5, 6))
    assert story(offline.import_d4rl(client, "t", path, episode_steps=3)) == [
        "0>1 1>9?",
        "2>3 3>4 4>5?",
        "5>6?",
    ]


def test_rounding_and_nan_do_not_end_an_episode(client, tmp_path):
    seen = np.array([[0.1, np.nan], [0.2, np.nan], [0.3, np.nan]])
    path = d4rl(tmp_path / "a.hdf5", 2, observations=np.float32(seen[:-1]), next_observations=seen[1:])
    assert offline.import_d4rl(client, "t", path).scan()["truncated"].tolist() == [False, True]


def test_every_array_and_step_that_is_left_out_is_named(client, tmp_path):
    others = {"gamma": 0.9, "returns": [1, 2], "link": h5py.SoftLink("/rewards")}
    with pytest.warns(UserWarning, match="left out") as said:
        offline.import_d4rl(client, "t", d4rl(tmp_path / "a.hdf5", 4, timeouts=flags(".x.."), **others))
    assert [str(each.message).partition(":")[0] for each in said] == [
        "left out gamma, infos.qpos, link, metadata.algorithm, returns",
        "left out 2 of 4 steps",
    ]


def test_odd_but_clear_layouts(client, tmp_path):
    path = write_hdf5(
        tmp_path / "a.h5",
        **{
            "observations/image": np.full((3, 2, 2), 7, np.uint8),
            "observations/speed": np.array([1, 2, 3], ">f8"),
        },
        actions=[0, 1, 0],
        rewards=[[0.5], [1], [2]],
        terminals=np.float32([[0], [0], [1]]),
    )
    table = offline.import_d4rl(client, "t", path, episode_steps=3)
    assert table.fields["next_obs.image"] == ("uint8", (2, 2))
    assert table.scan()["next_obs.speed"].tolist() == [2, 3, 3]
    assert set(table.sample(30, n_step=3, gamma=0.5)["reward"]) == {1.5, 2}


def test_fields_picks_from_an_hdf5_file_by_either_name(client, tmp_path):
    more = {"observations/joint pos": [1, 2, 3], "observations/broken": [1], "task": ["a", "ü" * 2000, ""]}
    path = d4rl(tmp_path / "a.hdf5", 3, observations=None, timeouts=flags(".x."), **more)
    with pytest.raises(replayring.InvalidError, match=r"'observations/broken' has 1 rows.*fields"):
        offline.import_d4rl(client, "t", path)
    fields = ["observations/joint pos", "action", "infos", "task"]
    rows = offline.import_d4rl(client, "t", path, fields=fields).scan()
    assert rows.fields.keys() == {"obs.joint--20--pos", "action", "infos.qpos", "task"}
    assert (rows["task"], rows.streams.tolist()) == (
        ["a", "ü" * 2000, ""],
        [0, 0, 1],
    )  # no step needs a next one


def test_a_bad_hdf5_file_makes_no_table(client, tmp_path):
    path = tmp_path / "a.hdf5"
    for words, arrays in {
        "lacks 'actions'": {"actions": None},
        "'timeouts' has 2 rows, want 3": {"timeouts": [0, 0]},
        r"'terminals' holds 0\.5": {"terminals": [0, 0.5, 0]},
        "'rewards' has the shape": {"rewards": np.zeros((3, 2))},
        "'rewards' is not an array of numbers": {"rewards": ["a", "b", "c"]},
        "next_observations has the shapes": {"next_observations": np.zeros((3, 5))},
        "no timeouts or next_observations.*also has ends, infos": {"timeouts": None, "ends": [0, 1, 0]},
        "'dones' has 1 rows": {"dones": [1]},
        "no rows": {"timeouts": [1, 1, 1]},
        "part of a Minari dataset": {"episode_0/rewards": [1]},
        "'actions' has 2 rows, want 3": {"actions": [1, 2]},
    }.items():
        with pytest.raises(replayring.InvalidError, match=f"^{path}: .*{words}"):
            offline.import_d4rl(client, "t", d4rl(path, 3, **{"timeouts": [0, 0, 0], **arrays}))
    path.write_bytes(d4rl(path, 3).read_bytes()[:-10])
    with pytest.raises(replayring.MalformedError, match="truncated"):
        offline.import_d4rl(client, "t", path)
    assert client.tables() == []


def test_hdf5_is_read_in_bounded_memory(client, tmp_path):
    rows, width = 4096, 8192
    path = d4rl(tmp_path / "a.hdf5", rows, observations=None, timeouts=np.zeros(rows))
    with h5py.File(path, "a") as file:
        file.create_dataset("observations", (rows, width), np.uint8)
    tracemalloc.start()
    try:
        assert offline.import_d4rl(client, "t", path).size() == rows - 1
        assert tracemalloc.get_traced_memory()[1] < rows * width  # half of what the table holds
    finally:
        tracemalloc.stop()


def make_minari(name, episodes, **keywords):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about authors and links
        return minari.create_dataset_from_buffers(name, episodes, **keywords)


@pytest.fixture
def cartpole():
    env, episodes = gymnasium.make("CartPole-v1", max_episode_steps=12), []
    for seed, policy in enumerate([[0] * 12, [0, 1] * 6, [1, 0, 1]]):  # it falls, times out, and is cut off
        observations, steps = [env.reset(seed=seed)[0]], []
        for action in policy:
            observation, *step, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *step))
            if step[1]:
                break
        columns = zip(
            ("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True
        )
        episodes.append(
            EpisodeBuffer(observations=observations, **{name: list(values) for name, values in columns})
        )
    return make_minari("tests/cartpole-v0", episodes, env=env)


def test_minari_episodes_become_the_rows_that_a_recorder_writes(client, cartpole):
    table = offline.import_minari(client, "t", cartpole.id)
    assert table.fields == replayring.gym.fields(cartpole.recover_environment())
    rows = table.scan()
    for stream, (episode, end) in enumerate(
        zip(cartpole, ["terminated", "truncated", "truncated"], strict=True)
    ):
        own = {name: column[rows.streams == stream] for name, column in rows.fields.items()}
        assert np.array_equal(own["obs"], episode.observations[:-1])
        assert np.array_equal(own["next_obs"], episode.observations[1:])
        assert np.array_equal(own["action"], episode.actions)
        assert np.flatnonzero(own["terminated"] | own["truncated"]).tolist() == [len(episode) - 1]
        assert own[end][-1]
    short = cartpole.filter_episodes(lambda episode: len(episode) == 3)
    assert offline.import_minari(client, "short", short).scan()["action"].tolist() == [1, 0, 1]


def test_minari_nested_spaces_images_and_text(client):
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    episode = EpisodeBuffer(
        observations={
            "image": [np.full(image.shape, 80 * i, np.uint8) for i in range(3)],
            "mission": ["go", "went", "gone"],
        },
        actions=([1, 0], np.float64([[0.1], [0.2]])),
        rewards=[1, 2],
        terminations=[False, True],
        truncations=[False, False],
        infos={"success": np.arange(3)},
    )
    dataset = make_minari(
        "nested-v0",
        [episode],
        observation_space=spaces.Dict(image=image, mission=spaces.Text(5)),
        action_space=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
    )
    with pytest.warns(UserWarning, match="left out") as said:
        rows = offline.import_minari(client, "t", dataset).scan()
    named = [str(each.message).partition(":")[0] for each in said]
    assert named == ["left out infos.success"]
    assert rows["next_obs.mission"] == ["went", "gone"]
    assert np.array_equal(rows["next_obs.image"], dataset[0].observations["image"][1:])
    assert rows["action.0"].tolist() == [1, 0]
    np.testing.assert_array_equal(rows["action.1"], np.float32([[0.1], [0.2]]), strict=True)
    rows = offline.import_minari(client, "u", dataset, fields=["obs.mission", "infos"]).scan()
    assert (rows["obs.mission"], rows["infos.success"].tolist()) == (["go", "went"], [1, 2])


def test_a_bad_minari_dataset_makes_no_table(client, cartpole, tmp_path):
    def refused(source, words):
        with pytest.raises(replayring.Error, match=words):
            offline.import_minari(client, "t", source)

    refused("tests/absent-v0", "no local Minari dataset")
    refused(tmp_path, "metadata.json")
    data = cartpole.storage.data_path
    metadata = json.loads((data / "metadata.json").read_text())
    for error in (-1, 1):
        (data / "metadata.json").write_text(
            json.dumps({**metadata, "total_steps": cartpole.total_steps + error})
        )
        refused(data.parent, f"has {cartpole.total_steps} steps, and its metadata says")
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file["episode_2/observations"].resize(3, axis=0)
    refused(data, r"episode 2: field 'obs' has the shape \[3, 4\], want \[4, 4\]")
    os.truncate(data / "main_data.hdf5", 3000)
    refused(cartpole, "cartpole-v0: cannot read it.*truncated")
    assert client.tables() == []


def test_the_command_takes_both_formats(client, cartpole, tmp_path):
    assert result("import", "minari", cartpole.id)["rows"] == cartpole.total_steps
    done = run("import", "t", d4rl(tmp_path / "a.hdf5", 4), "--episode-steps=2", "--progress=always")
    assert story(client.table("t")) == ["0>1?", "2>3?"]
    assert "reading: 100%" in done.stderr
    refusal = result("import", "u", d4rl(tmp_path / "a.hdf5", 4, actions=None), status=1)
    assert refusal["detail"].startswith(f"{tmp_path}/a.hdf5: it lacks 'actions'")
    assert (
        "pip install" in run("import", "u", tmp_path, status=1, REPLAYRING_PYTHON=tmp_path / "absent").stderr
    )


def test_a_missing_package_is_named_with_the_command(client, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    for module in [name for name in sys.modules if name.startswith("replayring._offline.")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(replayring.Error, match=r"h5py.*pip install"):
        offline.import_d4rl(client, "t", tmp_path / "a.hdf5")


def test_the_manuals_examples_run(client, cartpole, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    d4rl("hopper_medium-v2.hdf5", 4, timeouts=np.zeros(4))
    os.link("hopper_medium-v2.hdf5", "cartpole.h5")
    demo = {"data/demo_0/actions": [1], "data/demo_0/obs/object": [1], "mask/train": [b"demo_0"]}
    write_hdf5("lift.hdf5", **demo)
    page = (Path(__file__).parents[2] / "docs/guide/offline.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(
        code.replace("http://127.0.0.1:7420", server.url).replace("mujoco/hopper/medium-v0", cartpole.id), {}
    )
    assert client.table("copy").size() == cartpole.total_steps
    guide = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs/guide").glob("*.md"))
    assert [name for name in offline.__all__ if f"offline.{name}(" not in guide] == []
