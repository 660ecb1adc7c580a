"""The writer."""

import copy
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from faulty_link import FaultyLink
from test_batches import until

import replayring
from replayring import _writer

NEVER = float("inf")
FLAGS = {"reward": 0.0, "terminated": False, "truncated": False}


def counters(client, capacity=10_000, **options):
    return client.create_table("t", capacity=capacity, fields={"x": "int64"}, **options)


def episodic(client):
    return client.create_table("t", capacity=1000, like={"x": 0, **FLAGS}, episodes={})


def test_a_reused_array_gives_different_rows(client):
    a = np.zeros(2, np.float32)
    table = client.create_table("t", capacity=8, like={"obs": {"a": a}})
    with table.writer(interval=NEVER) as writer:
        writer.add({"obs": {"a": a}})
        a += 1
        writer.extend({"obs.a": a[np.newaxis]})
        a += 1
        writer.add({"obs.a": a})
    assert table.scan()["obs.a"].tolist() == [[0, 0], [1, 1], [2, 2]]


def test_rows_are_sent_when_a_batch_is_full(client):
    table = counters(client, min_size=3)
    with table.writer(batch_size=3, interval=NEVER) as writer:
        writer.extend({"x": [0, 1]})
        assert table.size() == 0
        writer.add({"x": 2})
        assert sorted(table.sample(3, replace=False, timeout=60)["x"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("table", "writer", "appends"),
    [
        ({}, {}, 1),
        ({}, {"batch_size": 1024}, 4),
        ({}, {"max_pending": 2048}, 2),
        ({"sampler": "fifo"}, {}, 16),
    ],
)
def test_a_large_extend_is_one_append_unless_something_limits_it(client, server, table, writer, appends):
    with FaultyLink(server) as link:
        with counters(replayring.connect(link.url, transport="http"), **table).writer(**writer) as opened:
            opened.extend({"x": np.arange(4096)})
        assert sum("/append" in line for line in link.requests) == appends
    assert client.table("t").size() == 4096


def test_a_large_extend_copies_columns_of_any_layout_and_alignment(client):
    n = 20_001
    rows = {
        "flag": np.arange(n) % 3 == 0,
        "x": np.arange(2 * n)[::2],
        "y": np.arange(2.0 * n).reshape(2, n).T,
    }
    like, want = {name: column[0] for name, column in rows.items()}, copy.deepcopy(rows)
    table = client.create_table("t", capacity=n, like=like, episodes={"terminated": "flag", "truncated": ""})
    with table.writer(interval=NEVER) as writer:
        writer.extend(rows, streams=np.arange(n) % 5000)
        rows["x"][:] = 0
    stored = table.scan(n=n)
    for name, column in {**want, "_stream": np.arange(n) % 5000}.items():
        np.testing.assert_array_equal(stored[name], column)


def test_a_backlog_goes_in_batches_of_half_the_queue(client, server):
    is_held, may_go = threading.Event(), threading.Event()
    with FaultyLink(server) as link:
        table = counters(replayring.connect(link.url, transport="http"))
        link.faults.append(lambda: (is_held.set(), may_go.wait()))
        with table.writer(interval=NEVER) as writer:
            writer.extend({"x": np.arange(1024)})
            is_held.wait()
            for x in range(1024, 8192):
                writer.add({"x": x})
            may_go.set()
        assert sum("/append" in line for line in link.requests) == 4  # the first, its retry, 4,096 and 3,072
    assert client.table("t").scan(n=9000)["x"].tolist() == list(range(8192))


def test_rows_are_sent_when_the_interval_has_passed(client):
    queue = counters(client, sampler="fifo")
    with queue.writer(interval=0.01) as writer:
        for x in range(3):
            writer.add({"x": x})
            assert queue.sample(1, timeout=60)["x"].tolist() == [x]


EDGES = [
    0,
    1,
    -1,
    2,
    0.5,
    0.1,
    1.0,
    True,
    127,
    128,
    255,
    256,
    -129,
    65504,
    65519.9,
    65520.0,
    2**31,
    2**32 - 1,
]
EDGES += [2**53 + 1, 2**63 - 1, 2**63, float(2**63), -float(2**63), 2**64 - 1, float(2**64), 3.39e38, 3.4e38]
EDGES += [1e39, -1e-50, float("inf"), float("nan"), 1 + 2**-8 + 2**-40, np.float16(65504), np.float32(3.4e38)]
EDGES += [np.int64(-1), np.int32(300), np.uint64(2**63), np.int8(-1), np.bool_(True), torch.tensor(3.0)]
EDGES += [np.array(0.1), np.array(1e39), np.array(-1), np.array(2, np.uint8), np.array(True)]


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64"])
def test_add_takes_and_refuses_exactly_what_the_server_does(client, dtype):
    direct, written = (client.create_table(name, capacity=100, fields={"x": dtype}) for name in "ab")
    with written.writer() as writer:
        for value in EDGES:
            try:
                direct.append({"x": value})
            except replayring.InvalidError:
                with pytest.raises(replayring.InvalidError, match="'x'"):
                    writer.add({"x": value})
            else:
                writer.add({"x": value})
    np.testing.assert_array_equal(written.scan()["x"], direct.scan()["x"])


@pytest.mark.parametrize(
    ("row", "options", "culprit"),
    [
        ({"x": np.zeros(3, np.int64)}, {}, "shape"),
        ({"x": np.zeros((1, 2), np.int64)}, {}, "shape"),
        ({}, {}, "'x' is missing"),
        ({"x": [0, 0], "bonus": 1}, {}, "bonus"),
        ({"x": [0, 0]}, {"priority": 1}, "not prioritized"),
        ({"x": [0, 0]}, {"stream": 2**63}, "_stream"),
        ({"x": [0, 0], "_stream": 1}, {"stream": 2}, "twice"),
        ([0, 0], {}, "mapping"),
    ],
)
def test_a_bad_row_is_refused_at_add_and_costs_no_other(client, row, options, culprit):
    table = client.create_table("t", capacity=8, fields={"x": ("int64", [2])})
    with table.writer(interval=NEVER) as writer:
        writer.add({"x": [1, 2]})
        with pytest.raises(replayring.InvalidError, match=culprit):
            writer.add(row, **options)
        writer.add({"x": np.array([4, 3], ">i8")[::-1]})
    assert table.scan()["x"].tolist() == [[1, 2], [3, 4]]


def test_rows_with_and_without_priorities_keep_their_order(client):
    table = counters(client, sampler="prioritized")
    with table.writer(interval=NEVER) as writer:
        writer.add({"x": 0}, priority=5)
        writer.add({"x": 1})
        writer.extend({"x": [2, 3]}, priorities=[1, 2])
        with pytest.raises(replayring.InvalidError, match="_priority"):
            writer.add({"x": 9, "_priority": float("nan")})
    rows = table.scan()
    assert (rows["x"].tolist(), rows.priorities.tolist()) == ([0, 1, 2, 3], [5, 5, 1, 2])


def test_each_row_goes_to_its_stream(client):
    table = episodic(client)
    with table.writer() as writer, table.writer() as other:
        writer.add({"x": 0, **FLAGS})
        writer.add({"x": 1, **FLAGS}, stream=7)
        step = {"x": [2, 3], **{name: [value] * 2 for name, value in FLAGS.items()}}
        writer.extend(step, streams=writer.stream + np.arange(2))
        writer.extend({**step, "_stream": [8, 9]})
    assert table.scan().streams.tolist() == [writer.stream, 7, writer.stream, writer.stream + 1, 8, 9]
    assert other.stream != writer.stream


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_takes_a_new_stream_and_leaves_the_parents_rows(client):
    table = episodic(client)

    def child():
        writer.add({"x": 1, **FLAGS})
        writer.close()

    with table.writer(interval=NEVER) as writer:
        writer.add({"x": 0, **FLAGS})
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
    rows = table.scan()
    assert rows["x"].tolist() == [1, 0]
    assert (rows.streams == writer.stream).tolist() == [False, True]


def test_threads_may_share_a_writer(client):
    table = counters(client)
    with table.writer(batch_size=16, max_pending=32) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: [writer.add({"x": x}) for x in range(first, 2000, 4)], range(4)))
    got = table.scan(n=3000)["x"]
    assert [got[got % 4 == first].tolist() for first in range(4)] == [
        list(range(f, 2000, 4)) for f in range(4)
    ]


def test_a_small_queue_gets_every_row_whatever_its_reader_asks_for(client):
    queue = counters(client, 10, sampler="fifo")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [x for _ in range(40) for x in queue.sample(7, timeout=60)["x"]])
        with queue.writer() as writer:
            writer.extend({"x": np.arange(280)})
        assert reading.result() == list(range(280))


def test_a_batch_above_the_servers_limit_is_split(start_server):
    client = replayring.connect(start_server("--max-body", "64KiB").url)
    table = client.create_table("t", capacity=20, fields={"x": ("int64", [1000]), "n": "int64"})
    with table.writer() as writer:
        writer.extend({"x": np.zeros((20, 1000), np.int64), "n": np.arange(20)})
    assert table.scan(fields="n")["n"].tolist() == list(range(20))


def test_a_full_writer_blocks_then_raises_and_loses_nothing(client):
    queue = counters(client, 2, sampler="fifo")
    queue.append({"x": [0, 1]})
    with queue.writer(max_pending=2, interval=NEVER, timeout=0.05, batch_size=2) as writer:
        writer.extend({"x": [2, 3]})
        with pytest.raises(replayring.NotReadyError):
            writer.add({"x": 4})
        assert queue.sample(2)["x"].tolist() == [0, 1]
    assert queue.scan()["x"].tolist() == [2, 3]


def test_a_flush_that_failed_in_doubt_is_retried_without_repeats(client, server):
    with FaultyLink(server) as link:
        table = counters(replayring.connect(link.url, transport="http", retry=0))
        with table.writer(interval=NEVER) as writer:
            writer.add({"x": 0})
            link.faults.append("reply")
            with pytest.raises(replayring.UnavailableError):
                writer.flush()
            writer.add({"x": 1})
        assert table.scan()["x"].tolist() == [0, 1]


def test_close_raises_when_the_table_has_gone(client, caplog):
    table = counters(client)
    writer = table.writer(interval=NEVER)
    writer.add({"x": 0})
    table.delete()
    with pytest.raises(replayring.NotFoundError):
        writer.close()
    assert "1 rows unsent" in caplog.text
    with pytest.raises(replayring.Error, match="closed"):
        writer.add({"x": 1})


def test_an_exception_is_not_held_up_by_a_blocked_writer(client, monkeypatch):
    monkeypatch.setattr(_writer, "_LAST_FLUSH_SECONDS", 0.05)
    queue = counters(client, 1, sampler="fifo")
    queue.append({"x": 0})
    writer = queue.writer(interval=0)
    writer.add({"x": 1})
    until(lambda: queue.info()["waiting"])
    with pytest.raises(KeyboardInterrupt), writer:
        raise KeyboardInterrupt
    until(lambda: not queue.info()["waiting"])
    until(lambda: "replayring-writer" not in [thread.name for thread in threading.enumerate()])


def test_a_writer_left_open_flushes_at_exit(client, server):
    table = counters(client)
    code = f"from replayring import *; connect({server.url!r}).table('t').writer(interval=1e6).add({{'x':3}})"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert table.scan()["x"].tolist() == [3]
