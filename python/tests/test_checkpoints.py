"""Checkpoints in files, and the programs that run through a restore."""

import errno
import io
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from commands import result, run

import replayring

STEP = {"obs": "int64", "next_obs": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}


def steps(first, count):
    obs, never = np.arange(first, first + count), np.zeros(count, bool)
    return {"obs": obs, "next_obs": obs + 1, "reward": obs * 0.0 + 1, "terminated": never, "truncated": never}


def contents(table):
    return {name: column.tolist() for name, column in table.scan(n=10_000).items()}


def filled(client, name="t"):
    table = client.create_table(name, capacity=1000, fields=STEP, episodes={}, sampler="prioritized")
    for stream in range(6):
        table.append(steps(100 * stream, 5), stream=stream, priority=stream + 1)
    return table


def test_a_restore_takes_a_table_back_and_its_handles_go_on(any_client, tmp_path):
    table, path = filled(any_client), tmp_path / "é 1.rr"
    other = any_client.create_table("other", capacity=10, fields={"x": "int8"})
    before, drawn = contents(table), table.sample(20, seed=3)
    any_client.checkpoint(path, tables=table)
    late = table.append(steps(1000, 3), stream=0)
    other.append({"x": 1})
    with pytest.raises(replayring.ConflictError, match="replace"):
        any_client.restore(path)
    assert any_client.restore(path, replace=True, check=True) == (["t"], [], [])
    assert table.size() == 33

    assert any_client.restore(path, replace=True) == (["t"], [], [])
    assert (contents(table), other.size()) == (before, 1)
    assert table.sample(20, seed=3).ids.tolist() == drawn.ids.tolist()
    assert table.append(steps(2000, 3), stream=0).tolist() == late.tolist()
    is_sharded = len(any_client.shards) > 1
    with pytest.warns(replayring.ShardWarning) if is_sharded else pytest.raises(replayring.ConflictError):
        table.update(drawn.ids, priority=np.full(20, 99))
    assert 99 not in contents(table)["_priority"]
    assert table.update(table.sample(4).ids, priority=np.ones(4))["_found"].all()
    assert (os.listdir(tmp_path), path.stat().st_mode & 0o777) == ([path.name], 0o600)


def test_everything_moves_to_another_server_through_an_open_file(client, start_server):
    table, variable = filled(client), client.variable("v", 2)
    client.graph("g", lambda: table.size() + variable.read())
    client.checkpoint(file := io.BytesIO(b"head"), tables=[])  # of nothing
    assert client.restore(io.BytesIO(file.getvalue())) == ([], [], [])
    (file := io.BytesIO()).write(b"head")
    client.checkpoint(file)
    other = replayring.connect(start_server("--max-body", "2KiB").url)
    assert file.tell() > 2048
    file.seek(4)
    assert other.restore(file) == (["t"], ["v"], ["g"])
    assert contents(other.table("t")) == contents(table)
    assert list(other.graph("g")().values()) == [32]


def test_a_writer_goes_on_after_a_gap(any_client, tmp_path):
    table = any_client.create_table("t", capacity=100, fields=STEP, episodes={})
    with table.writer() as writer:
        for first, then in (0, any_client.checkpoint), (10, lambda p: any_client.restore(p, replace=True)):
            for obs in first, first + 1:
                writer.add({name: column[0] for name, column in steps(obs, 1).items()})
            writer.flush()
            then(tmp_path / "c.rr")
        writer.add({name: column[0] for name, column in steps(12, 1).items()})
    batch = table.sample(100, n_step=3, seed=0)
    assert dict(zip(batch["obs"].tolist(), batch["next_obs"].tolist(), strict=True)) == {0: 2, 1: 2, 12: 13}


def test_a_queues_reader_goes_on(client, tmp_path):
    queue = client.create_table("q", capacity=10, fields={"x": "int8"}, sampler="fifo")
    queue.append({"x": [1, 2, 3]})
    client.checkpoint(tmp_path / "c.rr")
    with queue.batches(1) as batches:
        assert (queue.sample(1)["x"], next(batches)["x"]) == (1, 2)
        client.restore(tmp_path / "c.rr", replace=True)
        assert (queue.sample(1)["x"], next(batches)["x"]) == (1, 2)


def test_a_damaged_part_changes_no_shard(cluster, tmp_path):
    table, path = filled(cluster), tmp_path / "c.rr"
    cluster.shards[1].variable("v", 1)
    cluster.checkpoint(path, tables=["t"], variables=["v"])
    table.append(steps(0, 12), stream=np.arange(12))
    saved, before = path.read_bytes(), contents(table)
    flipped = saved[:-100] + bytes([saved[-100] ^ 1]) + saved[-99:]
    for damaged in flipped, saved[:-1], b"", b"PK" + saved:
        with pytest.raises(replayring.MalformedError):
            cluster.restore(io.BytesIO(damaged), replace=True)
    with pytest.raises(replayring.InvalidError, match="of 3 server"):
        cluster.shards[0].restore(path, replace=True)
    assert "shards" in run("restore", path, "--replace", "--url", cluster._servers[0].url, status=1).stderr
    assert contents(table) == before
    assert cluster.restore(path, replace=True) == (["t"], ["v"], [])
    assert table.size() == 30


def test_a_shard_that_fails_after_the_check_is_reported(servers, tmp_path):
    cluster = replayring.connect([server.url for server in servers], retry=0)
    filled(cluster)
    cluster.checkpoint(saved := io.BytesIO())

    class KillsOnTheSecondPass(io.BytesIO):
        starts = 0

        def seek(self, *place):
            self.starts += place == (0,)
            if self.starts == 2:
                servers[2].kill()
            return super().seek(*place)

    with pytest.raises(replayring.PartlyAppliedError, match="restore again"):
        cluster.restore(KillsOnTheSecondPass(saved.getvalue()), replace=True)


def test_a_checkpoint_that_fails_leaves_the_old_file(client, tmp_path):
    (path := tmp_path / "c.rr").write_bytes(b"old")
    with pytest.raises(replayring.NotFoundError, match="absent"):
        client.checkpoint(path, tables=["absent"])
    with pytest.raises(replayring.InvalidError, match="want names"):
        client.checkpoint(path, tables=[1])
    with pytest.raises(replayring.InvalidError, match="not a plain file"):
        client.checkpoint(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nowhere/c\.rr"):
        client.checkpoint(tmp_path / "nowhere" / "c.rr")
    assert (os.listdir(tmp_path), path.read_bytes()) == (["c.rr"], b"old")


def test_a_files_error_is_not_taken_for_an_outage(client):
    class Failing(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "full")

        def read(self, size):
            if size > 32:
                raise OSError(errno.EIO, "unreadable")
            return super().read(size)

    filled(client)
    client.checkpoint(saved := io.BytesIO())
    with pytest.raises(OSError, match="full"):
        client.checkpoint(Failing())
    with pytest.raises(OSError, match="unreadable"):
        client.restore(Failing(saved.getvalue()), replace=True)


def big(client):
    """Returns a table that no socket's buffers can hold."""
    table = client.create_table("big", capacity=48, fields={"x": ("uint8", [1 << 20])})
    table.append({"x": np.repeat(np.arange(48, dtype=np.uint8)[:, None], 1 << 20, axis=1)})
    return table


class Interrupted(io.BytesIO):
    """Calls a function at its first write."""

    def __init__(self, interruption):
        super().__init__()
        self.pending = [interruption]

    def write(self, piece):
        if self.pending:
            self.pending.pop()()
        return super().write(piece)


def test_a_checkpoint_starts_again_when_its_server_does(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    table = big(client := replayring.connect(server.url))
    client.checkpoint(file := Interrupted(server.restart))
    table.delete()
    file.seek(0)
    client.restore(file)
    assert table.scan(n=48)["x"][:, -1].tolist() == list(range(48))


def test_failures_after_the_first_bytes_keep_their_reasons(client):
    table = big(client)
    client.checkpoint(saved := io.BytesIO())
    saved.seek(0)
    with pytest.raises(replayring.ConflictError, match="big"):
        client.restore(saved)
    with pytest.raises(replayring.ConflictError, match="big"):
        client.checkpoint(Interrupted(table.delete))


def test_a_restore_whose_reply_is_lost_is_never_reported_as_a_conflict(client):
    client.checkpoint(saved := io.BytesIO())
    saved.seek(0)
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: mute.accept()[0].close())
        with pytest.raises(replayring.UnavailableError, match="may have been applied"):
            replayring.connect(f"http://127.0.0.1:{mute.getsockname()[1]}").restore(saved)


def test_actors_and_trainers_run_through_checkpoints_and_restores(any_client, tmp_path):
    table, done = filled(any_client), threading.Event()
    rounds = {"act": 0, "train": 0}

    def act():
        with table.writer() as writer:
            while not done.is_set():
                writer.add({name: column[0] for name, column in steps(1000 + rounds["act"], 1).items()})
                writer.flush()
                rounds["act"] += 1

    def train():
        with table.batches(32, n_step=3, gamma=1.0) as batches:
            while not done.is_set():
                batch = next(batches)
                assert (batch["next_obs"] - batch["obs"] == batch["reward"]).all(), (
                    "a return crosses a restore"
                )
                batch.update_priorities(np.ones(32))
                rounds["train"] += 1

    def let_both_go_on():
        target = {name: count + 8 for name, count in rounds.items()}
        while any(rounds[name] < target[name] for name in rounds) and not any(r.done() for r in running):
            done.wait(0.001)

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(act), pool.submit(train)]
        try:
            for _ in range(3):
                any_client.checkpoint(tmp_path / "c.rr")
                let_both_go_on()
                any_client.restore(tmp_path / "c.rr", replace=True)
                let_both_go_on()
        finally:
            done.set()
        assert [future.result() for future in running] == [None, None]
    assert 30 < table.size() < 30 + rounds["act"]


def test_the_commands_save_and_restore(client, server, tmp_path):
    table, path, url = filled(client), tmp_path / "c.rr", f"--url={server.url}"
    client.variable("v", 1)
    assert result("checkpoint", path, "--tables=t", url) == {"bytes": path.stat().st_size}
    assert result("checkpoint", path, url, status=1)["code"] == "conflict"
    refusal = {"code": "conflict", "detail": 'table "t" exists; pass --replace to replace it'}
    assert result("restore", path, url, status=1) == refusal
    table.clear()
    assert "Nothing was changed" in run("restore", path, "--replace", "--check", url).stdout
    assert table.size() == 0
    assert result("restore", path, "--replace", url) == {"tables": ["t"], "variables": [], "graphs": []}
    assert table.size() == 30
    run("checkpoint", path, "--overwrite", url)
    assert client.restore(path, replace=True).variables == ["v"]


def test_the_only_table_of_a_checkpoint_can_take_another_name(client):
    table, file = filled(client), io.BytesIO()
    client.graph("count", table.size)
    client.checkpoint(file, tables=table)
    before = contents(table)
    table.append(steps(1000, 3), stream=0)
    assert client.restore(io.BytesIO(file.getvalue()), table="twin") == (["twin"], [], [])
    assert (contents(client.table("twin")), table.size()) == (before, 33)
    with pytest.raises(replayring.InvalidError, match="name"):
        client.restore(io.BytesIO(file.getvalue()), table="no good")
    client.checkpoint(file := io.BytesIO())
    with pytest.raises(replayring.InvalidError, match="one table"):
        client.restore(io.BytesIO(file.getvalue()), table="third")
    assert client.tables() == ["t", "twin"]
