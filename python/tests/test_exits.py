"""What a program still holds is sent however it ends."""

import subprocess
import sys

import pytest

import replayring

START = """
import multiprocessing, sys, threading, replayring
table = replayring.connect(sys.argv[1:]).table("t")

def work():
    global writer, batches
    writer, batches = table.writer(interval=1e6), table.batches(1, seed=0)
    next(batches).update_priorities(5)
    writer.add({"x": 1}, priority=1)

def work_when_the_main_thread_has_ended():
    threading.main_thread().join()
    work()

def work_on_a_thread():
    threading.Thread(target=work_when_the_main_thread_has_ended).start()

def in_a_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
@pytest.mark.parametrize("shards", [1, 3], ids=["one server", "a shard is down"])
@pytest.mark.parametrize(
    "end", ["work()", "work_on_a_thread()", "in_a_child(work)", "in_a_child(work_on_a_thread)"]
)
def test_rows_and_priorities_are_sent_at_the_end(start_server, shards, end):
    servers = [start_server() for _ in range(shards)]
    urls = [server.url for server in servers]
    table = replayring.connect(urls).create_table(
        "t", capacity=8, fields={"x": "int64"}, sampler="prioritized"
    )
    if shards > 1:
        servers[0].kill()
    table.append({"x": 0})
    subprocess.run([sys.executable, "-W", "ignore", "-c", START + end, *urls], check=True)
    rows = table.scan()
    assert sorted(zip(rows["x"].tolist(), rows.priorities.tolist(), strict=True)) == [(0, 5), (1, 1)]
