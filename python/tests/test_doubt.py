"""A change is applied, is not applied, or is in doubt."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import warnings

import numpy as np
import pytest
from faulty_link import FaultyLink
from test_batches import until

import replayring
from replayring._transport.call import read_refusal
from replayring._transport.sequence import Sequencer
from replayring._transport.verbs import APPEND, CREATE


def counters(client, name="t", **options):
    return client.create_table(name, capacity=1000, fields={"x": "int64"}, **options)


def sequences(link):
    """Returns the writer and the seq of each change that came."""
    return [found.groups() for line in link.requests if (found := re.search(r"writer=(\w+)&seq=(\d+)", line))]


def refusal(status, code, **members):
    return read_refusal(status, json.dumps({"code": code, "detail": "why", **members}).encode())


@pytest.mark.parametrize(
    ("verb", "answer", "doubts"),
    [
        (APPEND, refusal(422, "invalid", applied=False), (False, False)),
        (APPEND, refusal(429, "not_ready", applied=False), (False, False)),
        (APPEND, refusal(429, "not_ready", applied=True), (True, True)),
        (APPEND, refusal(500, "internal", applied=True), (True, True)),
        (APPEND, refusal(429, "not_ready"), (False, True)),
        (APPEND, refusal(401, "unauthorized"), (False, True)),
        (APPEND, refusal(503, "unavailable"), (False, True)),
        (APPEND, read_refusal(413, b"<html>"), (False, True)),
        (APPEND, read_refusal(503, b"<html>"), (True, True)),
        (CREATE, refusal(409, "conflict"), (False, False)),
        (CREATE, refusal(503, "unavailable"), (False, True)),
    ],
)
def test_what_a_refusal_settles_at_once_and_after_a_lost_answer(verb, answer, doubts):
    for attempts, is_in_doubt in zip((1, 2), doubts, strict=True):
        sequencer = Sequencer()
        assert len({sequencer.begin_attempt(verb, None) for _ in range(attempts)}) == 1
        sequencer.record(verb, answer)
        assert sequencer.may_have_applied == is_in_doubt
        sequencer.next_change()
        assert sequencer.acknowledge()[1] == (is_in_doubt or attempts > 1), "its seq may yet be applied"


@pytest.mark.parametrize("fault", ["request", "reply"])
def test_a_batch_in_doubt_is_split_only_if_it_was_not_applied(start_server, tmp_path, fault, remote):
    server = start_server("--data-dir", tmp_path)
    with FaultyLink(server) as link:
        client = replayring.connect(link.url, transport=remote, retry=0)
        table = client.create_table("t", capacity=100, fields={"x": ("uint8", [2000])})
        with table.writer(interval=float("inf")) as writer:
            writer.extend({"x": np.zeros((40, 2000), np.uint8)})
            link.faults.append(fault)
            with pytest.raises(replayring.UnavailableError, match="may have been applied"):
                writer.flush()
            server.flags += ["--max-body", "64KiB"]
            server.restart()
        assert table.size() == 40
    assert len(sequences(link)) == {"request": 4, "reply": 2}[fault]


def test_a_run_is_not_reported_as_refused_when_its_graph_has_gone_since(client, server, remote):
    total = client.variable("total", 0)
    graph = client.graph("bump", lambda: total.assign_add(1).new)
    with FaultyLink(server) as link:
        bump = replayring.connect(link.url, transport=remote).graph("bump")
        link.faults.append(graph.delete)
        with pytest.raises(replayring.AlreadyAppliedError):
            bump()
    assert total.read() == 1


MAKERS = {
    "table": counters,
    "variable": lambda client: client.variable("t", 0),
    "graph": lambda client: client.graph("t", lambda: 1),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_delete_whose_reply_is_lost_succeeds_and_spares_a_successor(client, server, kind, is_made_again):
    with FaultyLink(server) as link:
        thing = MAKERS[kind](replayring.connect(link.url, transport="http"))
        link.faults.extend([None, (lambda: MAKERS[kind](client)) if is_made_again else "reply"])
        thing.delete()
        assert [line.split()[0] for line in link.requests].count("DELETE") == 2
    assert getattr(client, f"{kind}s")() == ["t"] * is_made_again


def test_a_clear_whose_reply_is_lost_spares_a_successor(client, server, remote):
    def make_again():
        client.table("t").delete()
        counters(client).append({"x": 1})

    with FaultyLink(server) as link:
        table = counters(replayring.connect(link.url, transport=remote))
        link.faults.extend([None, make_again])
        table.clear()
    assert client.table("t").size() == 1


def test_a_definition_whose_reply_is_lost_is_said_to_be_in_doubt(client, server):
    with FaultyLink(server) as link:
        link.faults.append("reply")
        with pytest.raises(replayring.UnavailableError, match="may have been applied"):
            counters(replayring.connect(link.url, retry=0))


def test_a_queues_rows_outlive_a_lost_reply_and_a_crash(start_server, tmp_path, remote):
    server = start_server("--data-dir", tmp_path)
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport=remote, retry=0), sampler="fifo")
        queue.append({"x": np.arange(6)})
        link.faults.append(server.restart)
        with pytest.raises(replayring.UnavailableError):
            queue.sample(4)
        assert [queue.sample(3)["x"].tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]


def test_a_refused_change_leaves_its_writer_and_seq_to_the_next(client, server, remote):
    with FaultyLink(server) as link:
        linked = replayring.connect(link.url, transport=remote)
        for x in range(3):
            queue = counters(linked, sampler="fifo")
            with pytest.raises(replayring.NotReadyError):
                queue.sample(1, timeout=0)
            client.table("t").append({"x": x})
            queue.sample(1, timeout=0)
    writers, seqs = zip(*sequences(link), strict=True)
    assert (len(set(writers)), "".join(seqs)) == (1, "001122")


class Cluster:
    """Two shards, of which the first is behind a faulty link. `streams` has one that lives on each."""

    def __init__(self, link, other, transport="tcp", **options):
        self.link, self.client = (
            link,
            replayring.connect([link.url, other.url], transport=transport, **options),
        )

    def create(self, **options):
        table = self.client.create_table("t", **{"capacity": 1000, "fields": {"x": "int64"}, **options})
        homes = table._target._router.by_home({"_stream": np.arange(8)})
        self.streams = [int(homes[index][0]) for index in range(2)]
        return table

    def lose_until_mended(self, first):
        self.link.faults.extend([first, *["request"] * 1000])

    def mend(self, table):
        self.link.faults.clear()
        until(lambda: None not in table.info()["shards"])


@pytest.fixture
def cluster(client, server, start_server, remote):
    with FaultyLink(server) as link, warnings.catch_warnings():
        warnings.simplefilter("ignore", replayring.ShardWarning)
        yield Cluster(link, start_server(), remote, retry=0.05)


def test_a_shard_that_loses_a_reply_is_asked_again(client, server, start_server):
    with FaultyLink(server) as link:
        cluster = Cluster(link, start_server())
        table = cluster.create()
        ids = table.append({"x": [1, 2]}, stream=cluster.streams)
        link.faults.append("reply")
        old = table.update(ids, {"x": [3, 4]})
        assert (old["x"].tolist(), old.found.all()) == ([1, 2], True)
        link.faults.extend([None, "reply"])
        table.clear()
        assert table.size() == 0


def test_an_update_in_doubt_on_a_shard_is_not_reported_as_not_found(cluster):
    table = cluster.create()
    ids = table.append({"x": [1, 2]}, stream=cluster.streams)
    cluster.lose_until_mended("reply")
    old = table.update(ids, {"x": [3, 4]})
    with pytest.raises(replayring.UnavailableError, match="may have been applied"):
        old["_found"]


def test_an_append_in_doubt_goes_to_no_other_shard(cluster):
    table = cluster.create()
    cluster.lose_until_mended("reply")
    with pytest.raises(replayring.UnavailableError, match="may have been applied"):
        table.append({"x": 1}, stream=cluster.streams[0])
    table.append({"x": 2}, stream=cluster.streams[0])
    cluster.mend(table)
    assert table.scan()["x"].tolist() == [1, 2]


def test_an_append_that_only_some_shards_took_says_which_rows(cluster):
    queue = cluster.create(capacity=1, sampler="fifo")
    queue.append({"x": 0}, stream=cluster.streams[1])
    with pytest.raises(replayring.PartlyAppliedError, match="1 of 2 rows") as raised:
        queue.append({"x": [1, 2]}, stream=cluster.streams[::-1], timeout=0)
    assert raised.value.ids.tolist() == [-1, 0]
    assert isinstance(raised.value.__cause__, replayring.NotReadyError)


@pytest.mark.parametrize("fault", ["request", "reply"])
def test_a_writer_sets_rows_in_doubt_aside_until_their_shard_is_back(cluster, fault):
    fields = {"x": "int64", "terminated": "bool", "truncated": "bool"}
    table = cluster.create(fields=fields, episodes={}, sequence={"length": 2})

    def add(start):
        writer.extend({"x": [start, start + 1], "terminated": [False] * 2, "truncated": [False] * 2})

    with table.writer(stream=cluster.streams[0], batch_size=2) as writer:
        add(0)
        writer.flush()
        cluster.lose_until_mended(fault)
        add(2), add(4)
        with pytest.raises(replayring.UnavailableError, match="may have been applied"):
            writer.flush()
        cluster.mend(table)
        add(6)
    assert sorted(table.scan()["x"]) == list(range(8))
    assert set(np.diff(table.sample(table.info()["ready"], replace=False)["x"]).ravel()) == {1}


def test_the_rows_that_a_silent_shard_took_from_a_queue_come_when_it_is_back(cluster):
    queue = cluster.create(sampler="fifo")
    queue.append({"x": [1, 2]}, stream=cluster.streams[0])
    cluster.lose_until_mended("reply")
    with pytest.raises(replayring.NotReadyError):
        queue.sample(2, timeout=0)
    cluster.mend(queue)
    assert (queue.size(), queue.sample(2, timeout=0)["x"].tolist()) == (0, [1, 2])


def test_priorities_for_a_shard_that_is_down_wait_for_it(cluster):
    table = cluster.create(sampler="prioritized")
    ids = table.append({"x": [1, 2]}, stream=cluster.streams)
    with table.batches(64, prefetch=0, seed=0) as batches:
        batch = next(batches)
        cluster.lose_until_mended("request")
        for priority in (5, 6):
            batch.update_priorities(priority)
            next(batches)
    cluster.mend(table)
    assert table.get(ids).priorities.tolist() == [6, 6]


def test_an_idle_client_gives_a_shard_that_is_back_its_rows_and_priorities(client, cluster):
    tables = [cluster.create(sampler="prioritized")]
    tables.append(cluster.client.create_table("u", capacity=8, fields={"x": "int64"}, sampler="prioritized"))
    ids = [table.append({"x": [1, 2]}, stream=cluster.streams) for table in tables]
    writer = tables[0].writer(stream=cluster.streams[0], interval=0)
    cluster.lose_until_mended("request")
    writer.add({"x": 3}, priority=1)
    until(lambda: writer._outbox.stranded)
    for table, own in zip(tables, ids, strict=True):
        table.sample(1, update=(own, [7, 7]))
    cluster.link.faults.clear()
    until(lambda: [client.table(name).scan().priorities.tolist() for name in "tu"] == [[7, 1], [7]])
    writer.close()


def test_closing_an_iterator_outlasts_a_lost_request_and_names_what_it_must_keep(client, cluster):
    table = cluster.create(sampler="prioritized")
    table.append({"x": [1, 2]}, stream=cluster.streams)
    with table.batches(64, prefetch=0, seed=0) as batches:
        (batch := next(batches)).update_priorities(9)
        cluster.link.faults.append("request")
    assert client.table("t").scan().priorities.tolist() == [9]
    cluster.lose_until_mended("request")
    with pytest.warns(replayring.ShardWarning) as warned:
        batch.update_priorities(3)
    assert "updates are kept" in str(warned[-1].message)
    cluster.mend(table)


def test_rows_that_were_set_aside_are_split_if_they_prove_too_large(start_server):
    with FaultyLink(start_server("--max-body", "64KiB")) as link, pytest.warns(replayring.ShardWarning):  # noqa: PT031
        cluster = Cluster(link, start_server(), retry=0)
        table = cluster.create(fields={"x": ("uint8", [2000])})
        with table.writer(stream=cluster.streams[0], interval=0) as writer:
            cluster.lose_until_mended("request")
            writer.extend({"x": np.zeros((40, 2000), np.uint8)})
            until(lambda: writer._outbox.stranded)
            cluster.mend(table)
        assert table.size() == 40


def test_a_second_close_sends_what_the_first_could_not(client, server, remote):
    with FaultyLink(server) as link:
        writer = counters(replayring.connect(link.url, transport=remote, retry=0)).writer(interval=1e6)
        writer.add({"x": 1})
        link.faults.append("request")
        with pytest.raises(replayring.UnavailableError):
            writer.close()
        writer.close()
    assert client.table("t").size() == 1


@pytest.mark.parametrize("n", [1, 2, 3])
def test_a_request_that_arrives_after_its_retry_was_refused_loses_no_rows_of_a_queue(
    client, server, n, remote
):
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport=remote, retry=0), sampler="fifo")
        link.faults.append("request")
        with pytest.raises(replayring.UnavailableError):
            queue.sample(2)
        delayed = link.requests[-1].split()[1]
        with pytest.raises(replayring.NotReadyError):
            queue.sample(2, timeout=0)
        client.table("t").append({"x": np.arange(6)})
        urllib.request.urlopen(server.url + delayed, b"").close()
        assert [x for _ in range(6 // n) for x in queue.sample(n, timeout=0)["x"]] == list(range(6))


def test_an_append_that_was_reported_as_refused_is_never_applied(client, server, remote):
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport=remote), sampler="fifo")
        queue.append({"x": np.arange(queue.info()["capacity"])})
        link.faults.append("request")
        sent = len(link.requests)
        with pytest.raises(replayring.NotReadyError):
            queue.append({"x": -1}, timeout=0)
        client.table("t").clear()
        delayed = urllib.request.Request(server.url + link.requests[sent].split()[1], b'{"x": -1}')
        with pytest.raises(urllib.error.HTTPError, match="409"):
            urllib.request.urlopen(delayed)
        queue.append({"x": 7})
        assert queue.scan()["x"].tolist() == [7]


def test_an_append_that_arrives_just_before_it_is_withdrawn_is_reported_as_applied(
    client, server, monkeypatch, remote
):
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport=remote), sampler="fifo")
        ids = queue.append({"x": np.arange(queue.info()["capacity"])})
        sent, withdrawal = len(link.requests), Sequencer.withdrawal

        def arrive_first(sequencer):
            client.table("t").clear()
            urllib.request.urlopen(server.url + link.requests[sent].split()[1], b'{"x": -1}').close()
            return withdrawal(sequencer)

        monkeypatch.setattr(Sequencer, "withdrawal", arrive_first)
        link.faults.append("request")
        assert queue.append({"x": -1}, timeout=0).tolist() == [len(ids)]
        assert queue.scan()["x"].tolist() == [-1]


def test_clearing_a_queue_drops_the_rows_that_a_failed_call_took(client, server, remote):
    with FaultyLink(server) as link:
        queue = counters(replayring.connect(link.url, transport=remote, retry=0), sampler="fifo")
        queue.append({"x": 1})
        link.faults.append("reply")
        with pytest.raises(replayring.UnavailableError):
            queue.sample(1)
        queue.clear()
        queue.append({"x": 2})
        assert queue.sample(1)["x"].tolist() == [2]


def test_a_lack_of_shared_memory_does_not_pass_for_another_epoch(start_server):
    server = start_server("--max-sessions", "1")
    table = counters(replayring.connect(server.url, transport="shared"), sampler="prioritized")
    table.append({"x": 1})
    batches = table.batches(1, prefetch=0)
    next(batches).update_priorities(5)
    session = table._target.dialer.for_tensors(60)  # as if another thread were using it
    with pytest.raises(replayring.ConflictError, match="cannot share memory"):
        batches.close()
    table._target.dialer.keep(session)
    batches.close()
    assert table.scan().priorities.tolist() == [5]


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
