"""A change is applied, is not applied, or is in doubt."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from faulty_link import FaultyLink
from test_batches import until

import replayring
from replayring import _errors
from replayring._transport.call import Refusal, Reply
from replayring._transport.sequence import Sequencer
from replayring._transport.verbs import APPEND, UPDATE


def counters(client, name="t", **options):
    return client.create_table(name, capacity=1000, fields={"x": "int64"}, **options)


def sequences(link):
    """Returns the writer and the seq of each change that came."""
    return [found.groups() for line in link.requests if (found := re.search(r"writer=(\w+)&seq=(\d+)", line))]


@pytest.mark.parametrize(
    ("verb", "answer", "doubts", "seq"),
    [
        (APPEND, Reply({}, None), (False, False), 1),
        (UPDATE, Refusal(409, _errors.AlreadyAppliedError()), (False, False), 1),
        (APPEND, Refusal(422, _errors.InvalidError()), (False, False), 0),
        (APPEND, Refusal(404, _errors.NotFoundError()), (False, False), 0),
        (APPEND, Refusal(429, _errors.NotReadyError()), (False, False), 0),
        (UPDATE, Refusal(429, _errors.NotReadyError()), (False, True), 0),
        (APPEND, Refusal(413, _errors.TooLargeError()), (False, True), 0),
        (APPEND, Refusal(401, _errors.UnauthorizedError()), (False, True), 0),
        (APPEND, Refusal(503, _errors.UnavailableError()), (False, True), 0),
        (APPEND, Refusal(504, _errors.UnavailableError()), (True, True), 0),
    ],
)
def test_what_an_answer_settles_at_once_and_after_a_lost_one(verb, answer, doubts, seq):
    for attempts, is_in_doubt in zip((1, 2), doubts, strict=True):
        sequencer = Sequencer()
        assert len({sequencer.begin_attempt() for _ in range(attempts)}) == 1
        assert sequencer.is_in_doubt
        sequencer.record(verb, answer)
        assert sequencer.is_in_doubt == is_in_doubt
        assert sequencer.begin_attempt().endswith(f"&seq={seq}")


def test_a_batch_in_doubt_is_neither_split_nor_reported_as_refused(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)

    def restart_with(max_body):
        server.flags = ["--data-dir", str(tmp_path), "--max-body", max_body]
        server.restart()

    with FaultyLink(server) as link:
        client = replayring.connect(link.url, transport="http", retry=0)
        table = client.create_table("t", capacity=100, fields={"x": ("uint8", [2000])})
        with table.writer(interval=float("inf")) as writer:
            writer.extend({"x": np.zeros((40, 2000), np.uint8)})
            link.faults.append(lambda: restart_with("64KiB"))
            for cause in ("", "max-body"):
                with pytest.raises(replayring.UnavailableError, match=f"{cause}.*may have been applied"):
                    writer.flush()
            restart_with("1MiB")
        assert table.size() == 40
    assert sequences(link) == sequences(link)[:1] * 3


def test_a_refused_change_leaves_its_writer_and_seq_to_the_next(client, server):
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport="http"), sampler="fifo")
        for x in range(3):
            with pytest.raises(replayring.NotReadyError):
                queue.sample(1, timeout=0)
            queue.append({"x": x})
            queue.sample(1, timeout=0)
    writers, seqs = zip(*sequences(link), strict=True)
    assert (len(set(writers)), "".join(seqs)) == (1, "001223445")


def test_a_shard_that_loses_the_reply_to_an_update_is_said_to_be_in_doubt(client, server, start_server):
    with FaultyLink(server) as link:
        cluster = replayring.connect([link.url, start_server().url], transport="http")
        counters(cluster)
        ids = cluster.shards[0].table("t").append({"x": 1}).tolist()
        table = cluster.table("t")
        link.faults.append("reply")
        with pytest.warns(replayring.ShardWarning, match="may have been applied"):
            table.update(ids, {"x": [2]})
    assert client.table("t").scan()["x"].tolist() == [2]


WAITING_WITH_A_FORK = """
import os, sys, threading, time, replayring
queue = replayring.connect(sys.argv[1], transport="http").table("t")
threading.Thread(target=queue.sample, args=(4,)).start()
while not queue.info()["waiting"]:
    time.sleep(0.01)
if not os.fork():
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_reader_takes_nothing_from_a_queue_though_its_fork_lives(client, server):
    queue = counters(client, sampler="fifo")
    command = [sys.executable, "-W", "ignore", "-c", WAITING_WITH_A_FORK, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        reader.send_signal(signal.SIGKILL)
        until(lambda: not queue.info()["waiting"])
        queue.append({"x": np.arange(4)})
        assert queue.size() == 4
