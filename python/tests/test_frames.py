"""A writer of a table with `frames`, which sends each frame of a batch once."""

import faulty_link
import numpy as np
import pytest
from faulty_link import FaultyLink
from test_interrupts import ctrl_c, every_moment, signal_at
from test_shards import eventually

import replayring
from replayring._data.frames import FrameFinder, Stacking

pytestmark = pytest.mark.device

NEVER = float("inf")
FRAME = (32, 32)  # the smallest that a writer shares
STACKED = ("obs", "next_obs")


def create(client, name="t", depth=4, stacked=STACKED, dtype="uint8", capacity=2000, room=None):
    shape = (depth, *FRAME) if depth > 1 else FRAME
    fields = {"n": "int64", "terminated": "bool"} | dict.fromkeys(STACKED, (dtype, shape))
    frames = {"fields": list(stacked), "stack": depth, **({"capacity": room} if room else {})}
    return client.create_table(
        name, capacity=capacity, fields=fields, frames=frames, episodes={"truncated": ""}
    )


def play(count, streams=1, depth=4, seed=0):
    """Returns the rows of some environments that take turns, and whose stacks slide."""
    frames = np.random.default_rng(seed).integers(256, size=(count + depth, streams, *FRAME), dtype=np.uint8)
    n = np.arange(count * streams)
    at, stream = n[:, None] // streams + np.arange(depth), n % streams
    obs, next_obs = frames[at, stream[:, None]], frames[at + 1, stream[:, None]]
    return {"n": n, "terminated": n < 0, "obs": obs, "next_obs": next_obs, "_stream": stream}


def part(rows, which):
    return {name: column[which] for name, column in rows.items()}


def assert_holds(table, rows):
    stored = table.scan(n=len(rows["n"]) + 1)
    order = np.argsort(stored["n"])
    for name, column in rows.items():
        np.testing.assert_array_equal(stored[name][order], column, name)


@pytest.mark.parametrize("method", ["add", "extend"])
@pytest.mark.parametrize("streams", [1, 8])
def test_each_frame_crosses_the_wire_once(client, server, monkeypatch, method, streams):
    rows, sizes, read = play(400 // streams, streams), [], faulty_link._read_message

    def count(stream):
        sizes.append(len(message := read(stream)) * message.startswith(b"POST"))
        return message

    monkeypatch.setattr(faulty_link, "_read_message", count)
    with FaultyLink(server) as link:
        table = create(replayring.connect(link.url, transport="http"))
        with table.writer(interval=NEVER) as writer:
            for n in range(0, 400, 1 if method == "add" else streams):
                getattr(writer, method)(part(rows, n if method == "add" else slice(n, n + streams)))
    frames = (400 + 4 * streams) * 1024
    assert frames < sum(sizes) < frames + 400 * 64 + 1024
    assert_holds(client.table("t"), rows)


class Actor:
    """Changes its two arrays in place, in most of the ways that stacks can follow each other."""

    def __init__(self, random, depth, dtype):
        self.random, self.obs, self.next_obs = random, *np.zeros((2, depth, *FRAME), dtype)

    def frames(self, count):
        """Frames are often equal, and otherwise differ in just one value."""
        frames = np.zeros((count, 1024), self.obs.dtype)
        frames[:, self.random.choice([0, 500, 1023])] = self.random.integers(9, size=count)
        return frames.reshape(count, *FRAME)

    def step(self):
        self.obs[:] = self.next_obs
        match self.random.integers(12):
            case 0:  # a reset, padded with the first frame
                self.obs[:] = self.frames(1)
            case 1:  # no overlap with the last row
                self.obs[:] = self.frames(len(self.obs))
            case 2:  # the array is changed after it was written
                self.obs[self.random.integers(len(self.obs)), -1, -1] += 1
        self.next_obs[:] = np.concatenate([self.obs[1:], self.frames(1)])
        match self.random.integers(12):
            case 0:  # the newest frame comes first
                self.next_obs[:] = np.concatenate([self.frames(1), self.obs[:-1]])
            case 1:  # no overlap within the row
                self.next_obs[:] = self.frames(len(self.obs))
        shape = self.obs.shape[len(self.obs) == 1 :]
        stacks = {"obs": self.obs.reshape(shape), "next_obs": self.next_obs.reshape(shape)}
        return {**stacks, "terminated": self.random.random() < 0.1}


@pytest.mark.parametrize("seed", range(6))
def test_a_writer_stores_what_whole_stacks_would(any_client, seed):
    random = np.random.default_rng(seed)
    depth, stacked = [(4, STACKED), (1, STACKED), (3, ["obs"])][seed % 3]
    dtype = ["uint8", "float32", "uint8", "bfloat16", "int16", "uint8"][seed]
    whole, written = (create(any_client, name, depth, stacked, dtype, 200, 2000) for name in "ab")
    actors = [Actor(random, depth, "float32" if seed % 2 else "uint8") for _ in range(5)]
    with written.writer(batch_size=int(random.choice([3, 40, 1000])), interval=NEVER) as writer:
        for n in range(0, 200, 5):
            streams = random.permutation(5)[: random.integers(1, 6)].tolist()
            rows = [{**actors[s].step(), "n": n + i, "_stream": s} for i, s in enumerate(streams)]
            batch = {name: np.array([row[name] for row in rows], order="F") for name in rows[0]}
            whole.append(batch)
            if random.random() < 0.3:
                writer.extend(batch)
            else:
                for row in rows:
                    writer.add(row)
            if random.random() < 0.1:
                writer.flush()
    want = whole.scan()
    names = ("n", "terminated", "_stream", *STACKED)
    assert_holds(written, {name: want[name][np.argsort(want["n"])] for name in names})


@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_small_batches_take_no_more_of_the_ring_of_frames(client, batch_size):
    table, rows = create(client, capacity=200, room=200 + 4 * 4), play(50, 4)
    with table.writer(batch_size=batch_size, interval=NEVER) as writer:
        writer.extend(rows)
    assert_holds(table, rows)


def test_a_retry_neither_repeats_nor_loses_a_frame(client, server):
    rows = play(20, 2)
    with FaultyLink(server) as link:
        with create(replayring.connect(link.url, transport="http")).writer(batch_size=8) as writer:
            link.faults.extend([None, "reply", "request", None, "half", None, "request"])
            writer.extend(rows)
        assert link.lost == 4
    assert_holds(client.table("t"), rows)


@pytest.mark.parametrize("keeps_rows", [True, False])
def test_a_writer_goes_on_after_a_restart(start_server, tmp_path, keeps_rows):
    server = start_server(*(["--data-dir", tmp_path, "--fsync", "always"] if keeps_rows else []))
    table, rows = create(replayring.connect(server.url)), play(20, 2)
    with table.writer(interval=NEVER) as writer:
        writer.extend(part(rows, slice(10)))
        writer.flush()
        writer.extend(part(rows, slice(10, 20)))
        server.restart()
        table = create(replayring.connect(server.url))
        writer.extend(part(rows, slice(20, None)))
    assert_holds(table, part(rows, slice(0 if keeps_rows else 10, None)))


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_streams_take_their_frames_along_to_another_shard(start_server, tmp_path):
    servers = [start_server("--data-dir", tmp_path / name, "--fsync", "always") for name in "ab"]
    table, rows = create(replayring.connect([server.url for server in servers])), play(30, 4)
    with table.writer(interval=NEVER) as writer:
        writer.extend(part(rows, slice(40)))
        writer.flush()
        assert [shard["size"] for shard in table.info()["shards"]] == [20, 20]
        servers[0].kill()
        writer.extend(part(rows, slice(40, 80)))
        writer.flush()
        assert table.info()["shards"][1]["size"] == 60
        servers[0].start()
        eventually(lambda: table.size() == 80)
        writer.extend(part(rows, slice(80, None)))
    assert [shard["size"] for shard in table.info()["shards"]] == [40, 80]
    assert_holds(table, rows)


def test_a_batch_above_the_servers_limit_is_split_with_its_frames(start_server):
    table, rows = create(replayring.connect(start_server("--max-body", "64KiB").url)), play(100, 2)
    with table.writer() as writer:
        writer.extend(rows)
    for n in range(0, 200, 5):
        np.testing.assert_array_equal(table.get(np.arange(n, n + 5))["obs"], rows["obs"][n : n + 5])


def test_append_takes_frames_and_refuses_a_bad_index_whole(any_client):
    table, rows = create(any_client), play(1, 6)
    frames = np.concatenate([rows["next_obs"], rows["obs"]], axis=1).reshape(-1, *FRAME)
    index = np.arange(48).reshape(6, 8)
    others = {"n": rows["n"], "terminated": rows["terminated"], "_frames": frames}
    for wrong in (index + 1, index - 1, index[:, :4]):
        with pytest.raises(replayring.InvalidError, match="_frame_index"):
            table.append({**others, "_frame_index": wrong}, stream=rows["_stream"])
    table.append({**others, "_frame_index": index}, stream=rows["_stream"])
    assert_holds(table, rows)


def test_a_graph_appends_frames_with_their_index(client):
    table, rows = create(client), play(1)

    @client.graph("g", inputs={"frames": ("uint8", [-1, *FRAME]), "index": ("int32", [-1, 8])})
    def append(frames, index):
        row = {"n": [0], "terminated": [False], "_frames": frames, "_frame_index": index}
        return table.append(row, stream=0)

    append(np.concatenate([rows["obs"][0], rows["next_obs"][0, -1:]]), [[1, 2, 3, 4, 0, 1, 2, 3]])
    assert_holds(table, rows)


def test_ctrl_c_in_an_add_harms_no_other_rows_frames(client):
    table, rows = create(client), play(3)

    def trial(moment):
        table.clear()
        with table.writer(interval=NEVER, batch_size=2) as writer:
            writer.add(part(rows, 0))
            with signal_at(moment, ctrl_c) as fired:
                writer.add(part(rows, 1))
            writer.add(part(rows, 2))
        assert_holds(table, part(rows, [0, 2] if table.size() == 2 else [0, 1, 2]))
        return fired

    every_moment(trial)


def test_a_stream_is_remembered_for_a_batch_and_forgotten_after_two():
    def is_shared_after(others):
        finder = FrameFinder(Stacking(("obs",), 2, replayring.Field("uint8", (2, 2))))
        finder.window = 10
        first = finder.split(b"a", [b"aabb"])
        for _ in range(others):
            finder.split(b"b", [b"ccdd"])
        return finder.split(b"a", [b"bbcc"])[0] is first[1]

    assert is_shared_after(10)
    assert not is_shared_after(20)
