"""A server that comes back with less than it acknowledged, and one that only restarts."""

import shutil

import numpy as np
import pytest

import replayring

FIELDS = {"step": "int64", "terminated": "bool", "truncated": "bool"}


def steps(start, stop):
    step = np.arange(start, stop)
    return {"step": step, "terminated": step < 0, "truncated": step < 0}


def windows(table):
    return sorted(map(tuple, table.sample(table.info()["ready"], replace=False)["step"].tolist()))


class Backup:
    def __init__(self, server, folder):
        self.server, self.live, self.copy = server, folder / "live", folder / "copy"

    def make(self):
        shutil.copytree(self.live, self.copy)

    def restore(self):
        self.server.kill()
        shutil.rmtree(self.live)
        self.copy.rename(self.live)
        self.server.start()


@pytest.fixture
def backup(start_server, tmp_path):
    return Backup(start_server("--data-dir", tmp_path / "live"), tmp_path)


@pytest.fixture(params=["shared", "tcp", "http"])
def client(request, backup):
    return replayring.connect(backup.server.url, transport=request.param)


def episodic(client, **options):
    return client.create_table(
        "t", capacity=100, fields=FIELDS, episodes={}, sequence={"length": 2}, **options
    )


@pytest.mark.parametrize("way", ["append", "one writer", "a writer each", "graph"])
@pytest.mark.parametrize("is_rewound", [False, True])
def test_a_stream_goes_on_after_a_restart_but_not_after_a_rewind(client, backup, way, is_rewound):
    table = episodic(client)
    writer = table.writer(stream=1)
    inputs = {**table.columns, "stream": ("int64", [-1])}
    graph = client.graph("g", lambda stream, **rows: table.append(rows, stream=stream), inputs=inputs)

    def append(rows):
        if way == "append":
            table.append(rows, stream=1)
        elif way == "graph":
            graph(**rows, stream=[1, 1])
        else:
            own = writer if way == "one writer" else table.writer(stream=1)
            own.extend(rows)
            own.flush()

    append(steps(0, 2))
    size = client.graph("size", table.size)
    assert [size() for _ in range(40)] == [2] * 40, "runs that change nothing must not hide the rewind"
    backup.make()
    append(steps(2, 4))
    backup.restore() if is_rewound else backup.server.restart()
    append(steps(4, 6))
    assert windows(table) == ([(0, 1), (4, 5)] if is_rewound else [(step, step + 1) for step in range(5)])


def test_the_ids_that_a_rewind_lost_touch_no_new_row(client, backup):
    table = episodic(client, sampler="prioritized")
    mark = client.graph(
        "mark", lambda ids: table.update(ids, {"step": ids * 0 - 1}).found, inputs={"ids": ("int64", [-1])}
    )
    kept = table.append(steps(0, 2), stream=1)
    backup.make()
    lost = table.append(steps(2, 4), stream=1)
    batches = table.batches(64, prefetch=0, seed=0)
    batch = next(batches)
    backup.restore()
    new = client.table("t").append(steps(4, 6), stream=2)
    assert new.tolist() == lost.tolist()

    for joined in (np.concatenate([kept, lost]), [*kept.tolist(), *lost.tolist()]):
        assert table.get(joined).found.tolist() == [True, True, False, False]
    table.scan(n=1)  # which shows it the new timeline
    assert table.update(lost.tolist(), {"step": [-1, -1]}).found.tolist() == [False, False]
    assert mark(np.concatenate([lost, lost])).tolist() == [False] * 4
    inputs = dict.fromkeys("ab", ("int64", [-1]))
    both = client.graph("both", lambda a, b: (table.get(a).found, table.get(b).found), inputs=inputs)
    assert [found.tolist() for found in both(lost, new)] == [[False, False], [True, True]]
    assert table.update(lost, {"step": [-1, -1]}).found.tolist() == [False, False]
    assert table.remove(lost).found.tolist() == mark(lost).tolist() == [False, False]
    batch.update_priorities(7)
    batches.close()
    rows = table.scan()
    assert (rows["step"].tolist(), rows.priorities.tolist()) == ([0, 1, 4, 5], [7, 7, 1, 1])
    assert table.get(kept).found.all()
    assert mark(new).all()


def test_a_torchrl_buffers_late_priorities_spare_the_new_rows(backup):
    torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
    from replayring.torchrl import TensorDictPrioritizedReplayBuffer

    def rows(x):
        return tensordict.TensorDict({"x": torch.full((2,), x)}, [2])

    options = {"alpha": 1, "beta": 1, "storage": 8, "batch_size": 64, "prefetch": 2}
    buffer = TensorDictPrioritizedReplayBuffer(url=backup.server.url, table="t", **options)
    buffer.extend(rows(0))
    backup.make()
    buffer.extend(rows(1))
    sample = buffer.sample()
    backup.restore()
    buffer.extend(rows(2))
    buffer.update_priority(sample["index"], 9.0)
    assert buffer.table.scan().priorities.tolist() == [9, 9, 1, 1]
    buffer.close()


def test_after_a_restart_old_and_new_ids_both_count(client, backup):
    table = episodic(client)
    old = table.append(steps(0, 2), stream=1)
    backup.server.restart()
    new = client.table("t").append(steps(2, 4), stream=1)
    for ids in (old, new, old.tolist(), new.tolist(), np.concatenate([old, new])):
        assert table.get(ids).found.all()


def test_a_version_that_a_rewind_lost_swaps_nothing(client, backup):
    variable = client.variable("v", 0)
    backup.make()
    lost = variable.assign(1).version
    backup.restore()
    assert client.variable("v").assign(2).version == lost
    with pytest.raises(replayring.AbortedError):
        variable.assign(3, if_version=lost)
    assert variable.get(after=lost, timeout=0) == (2, lost)
    assert variable.assign(3, if_version=lost).old == 2


def test_ids_keep_their_epoch_through_a_graph(client):
    def make():
        table = client.create_table("t", capacity=8, fields={"x": "float32"})
        add = client.graph("add", lambda x: table.append({"x": x}), inputs={"x": ("float32", [-1])})
        find = client.graph("find", lambda ids: table.get(ids).found, inputs={"ids": ("int64", [-1])})
        return table, add, find

    table, add, find = make()
    old = add([1.0])
    assert find(old).all()
    for thing in (add, find, table):
        thing.delete()
    table, add, find = make()
    add([2.0])
    for use in (find, client.graph("find").run, table.get):
        with pytest.raises(replayring.ConflictError, match="epoch"):
            use(old if use in (find, table.get) else {"ids": old})


@pytest.mark.parametrize("shards", [1, 2])
def test_rows_whose_steps_skip_are_not_joined(start_server, shards):
    table = episodic(replayring.connect([start_server().url for _ in range(shards)]))
    for start in (0, 2, 5):
        table.append(rows := steps(start, start + 2), stream=1, step=rows["step"])
    assert windows(table) == [(0, 1), (1, 2), (2, 3), (5, 6)]
