"""The Kafka writer, on librdkafka's mock cluster. test_real_kafka.py has what needs Apache Kafka."""

import socket
import subprocess
import sys
import uuid
from collections import defaultdict
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from test_frame_groups import create_cameras, film
from test_frames import assert_holds
from topics import MockCluster, header, read_topic, rows_of

import replayring
from replayring import gym, kafka

NEVER = float("inf")
X = {"x": "int64"}
ATARI = {"obs": ("uint8", (4, 84, 84)), "next_obs": ("uint8", (4, 84, 84)), "x": "int64"}


@pytest.fixture(scope="module")
def cluster():
    with closing(MockCluster()) as started:
        yield started


@pytest.fixture
def topic():
    return uuid.uuid4().hex


@pytest.fixture
def nobody():
    """A port of our own that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


def column(records, name):
    return [value for record in records for value in rows_of(record)[name].tolist()]


def test_records_say_all_that_a_source_needs_and_a_stream_keeps_to_one_partition(cluster, topic):
    for _ in "an actor", "and its restart":
        with kafka.writer(cluster.brokers.split(","), topic, X, batch_size=40) as writer:
            for step in range(10):
                writer.extend({"x": np.full(16, step)}, streams=np.arange(16), priorities=2)
    records, homes, seqs = read_topic(cluster.brokers, topic), defaultdict(set), defaultdict(list)
    for record in records:
        assert header(record, "content-type") == replayring.CONTENT_TYPE
        seqs[header(record, "writer"), record.partition(), record.key()].append(int(header(record, "seq")))
        for stream in rows_of(record)["_stream"].tolist():
            homes[stream].add(record.partition())
    assert [len(partitions) for partitions in homes.values()] == [1] * 16
    assert len(seqs) == len({key for _, _, key in seqs}) == 2 * 4
    assert all(numbers == list(range(len(numbers))) for numbers in seqs.values())
    assert column(records, "_step") == column(records, "x")
    assert column(records, "_priority") == [2] * 320


def test_it_records_an_environment(cluster, topic, client):
    envs = gymnasium.make_vec("CartPole-v1", 3)
    table = client.create_table("t", capacity=1000, fields=gym.fields(envs), episodes={})
    with kafka.writer(cluster.brokers, topic, table) as writer:
        with pytest.raises(replayring.InvalidError, match="not prioritized"):
            writer.add({name: np.zeros(field.shape) for name, field in table.fields.items()}, priority=1)
        envs = gym.record(envs, writer)
        envs.reset(seed=0)
        rewards = sum(envs.step(np.zeros(3, int))[1].sum() for _ in range(50))
    for record in read_topic(cluster.brokers, topic):
        table.append(rows_of(record))
    batch = table.sample(table.size(), replace=False, n_step=50, gamma=1)
    assert table.size() == rewards
    assert batch["reward"].max() >= 8


def test_atari_rows_are_cut_into_records_that_a_broker_takes(cluster, topic):
    frames = np.random.default_rng(0).integers(256, size=(40, 4, 84, 84), dtype=np.uint8)
    with kafka.writer(cluster.brokers, topic, ATARI) as writer:
        writer.extend({"obs": frames, "next_obs": frames, "x": np.arange(40)})
    records = read_topic(cluster.brokers, topic)
    assert [len(rows_of(record)["x"]) for record in records] == [17, 17, 6]
    assert np.array_equal(np.concatenate([rows_of(record)["obs"] for record in records]), frames)


def test_records_fill_a_table_with_groups_of_frames(cluster, topic, client):
    table, rows = create_cameras(client, capacity=100), film(20)
    with kafka.writer(cluster.brokers, topic, table) as writer:
        writer.extend(rows)
    for record in read_topic(cluster.brokers, topic):
        table.append(rows_of(record))
    assert_holds(table, rows)


def test_records_for_a_queue_leave_room_for_its_readers_batches(cluster, topic, client):
    queue = client.create_table("q", capacity=500, fields=X, sampler="fifo")
    with kafka.writer(cluster.brokers, topic, queue) as writer:
        writer.extend({"x": np.arange(1600)})
    taken = []
    for record in read_topic(cluster.brokers, topic):
        queue.append(rows_of(record), timeout=0)
        if queue.size() >= 400:
            taken += queue.sample(400)["x"].tolist()
    assert taken == list(range(1600))


def test_a_broker_that_refuses_connections_is_logged_once(nobody, topic, caplog):
    writer = kafka.writer(nobody, topic, X, timeout=1)
    writer.add({"x": 1})
    with pytest.raises(replayring.UnavailableError, match="refused"), writer:
        writer.flush()
    assert 1 <= sum("FAIL" in record.message for record in caplog.records) <= 3


def test_a_web_address_is_no_broker(topic):
    with pytest.raises(replayring.InvalidError, match="HOST:PORT"):
        kafka.writer("http://127.0.0.1:9092", topic, X)


def test_the_largest_row_that_is_accepted_can_be_sent(cluster, topic):
    def open_writer(size):
        return kafka.writer(
            cluster.brokers, topic, {"x": ("uint8", [size])}, config={"message.max.bytes": 2000}
        )

    for size in range(2000, 0, -8):
        try:
            writer = open_writer(size)
            break
        except replayring.TooLargeError as error:
            refusal = str(error)
    assert "max.message.bytes" in refusal
    with writer:
        writer.add({"x": np.ones(size, np.uint8)}, priority=1)
    assert column(read_topic(cluster.brokers, topic), "x") == [[1] * size]


@pytest.mark.parametrize("limit", [{"queue.buffering.max.messages": 1}, {"queue.buffering.max.kbytes": 1}])
def test_it_waits_for_room_in_the_producers_queue(cluster, topic, limit):
    with kafka.writer(cluster.brokers, topic, X, config=limit) as writer:
        writer.extend({"x": np.arange(400)}, streams=np.arange(400) % 8)
    assert sorted(column(read_topic(cluster.brokers, topic), "x")) == list(range(400))


@pytest.mark.parametrize("limit", [{"timeout": 1}, {"config": {"delivery.timeout.ms": 1000}}])
def test_a_failed_delivery_is_raised_and_its_record_goes_again_under_its_seq(cluster, topic, limit):
    with kafka.writer(cluster.brokers, topic, X, max_pending=1, **limit) as writer:
        writer.add({"x": 0})
        until_sent(writer)
        with cluster.silent():
            writer.add({"x": 1})
            with pytest.raises(replayring.UnavailableError, match=topic):
                writer.add({"x": 2})  # which has to wait for room
        until_sent(writer)
        writer.add({"x": 2})
        until_sent(writer)
    records = read_topic(cluster.brokers, topic)
    seen = {
        (header(r, "writer"), header(r, "seq"), *column([r], "x"), *column([r], "_step")) for r in records
    }
    assert sorted(found[1:] for found in seen) == [("0", 0, 0), ("1", 1, 1), ("2", 2, 2)]


def until_sent(writer):
    """Flushes a writer whose timeout is too short for a busy machine."""
    while True:
        try:
            return writer.flush()
        except replayring.UnavailableError:
            pass


def test_flush_and_close_say_why_kafka_cannot_be_reached(nobody, caplog):
    writer = kafka.writer(nobody, "t", X, timeout=0.5, interval=NEVER)
    writer.add({"x": 0})
    for call in writer.flush, writer.close:
        with pytest.raises(replayring.UnavailableError, match="Connection refused"):
            call()
    assert "1 rows unsent" in caplog.text


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("enable.idempotence", False),
        ("acks", 1),
        ("topic.request.required.acks", 0),
        ("delivery.report.only.error", True),
        ("transactional.id", "a"),
        ("partitioner", "random"),
        ("on_delivery", print),
        ("metadata.broker.list", ""),
        ("retries", 0),
        ("max.in.flight", 6),
        ("no.such.setting", 1),
    ],
)
def test_a_setting_that_would_break_a_guarantee_is_refused_by_name(nobody, setting, value):
    with pytest.raises(replayring.InvalidError, match=setting):
        kafka.writer(nobody, "t", X, config={setting: value})


def test_other_settings_reach_the_producer(cluster, topic, capfd):
    config = {"acks": "all", "enable.idempotence": True, "compression.type": "zstd"}
    with kafka.writer(cluster.brokers, topic, X, config=config) as writer:
        writer.add({"x": 1})
    assert capfd.readouterr().err == ""
    writer = kafka.writer(cluster.brokers, topic, X, timeout=0.5, config={"security.protocol": "SSL"})
    writer.add({"x": 2})
    with pytest.raises(replayring.UnavailableError):
        writer.close()
    assert column(read_topic(cluster.brokers, topic), "x") == [1]


@pytest.mark.parametrize("fields", [{}, None, {"x": "int65"}, {"x": ("int8", [-1])}, {"_step": "int64"}])
def test_bad_fields_are_refused(nobody, fields):
    with pytest.raises(replayring.InvalidError, match="field"):
        kafka.writer(nobody, "t", fields)


FORK = """
import os, sys
from replayring import kafka

writer = kafka.writer(*sys.argv[1:], {"x": "int64"}, interval=1e6)
writer.add({"x": 0})
writer.flush()
writer.add({"x": 1})
if os.fork():
    assert os.wait()[1] == 0
    writer.add({"x": 2})
else:
    writer.add({"x": 10})
"""


def test_a_parent_and_its_fork_each_send_their_own_rows_at_exit(cluster, topic):
    subprocess.run([sys.executable, "-c", FORK, cluster.brokers, topic], check=True)
    by_writer = defaultdict(list)
    for record in read_topic(cluster.brokers, topic):
        by_writer[header(record, "writer"), column([record], "_stream")[0]] += column([record], "x")
    assert sorted(by_writer.values()) == [[0, 1, 2], [10]]
    assert [len(set(names)) for names in zip(*by_writer, strict=True)] == [2, 2]


def test_an_exit_is_not_held_up_by_absent_brokers_and_says_what_was_lost(nobody):
    code = f"from replayring import kafka; kafka.writer({nobody!r}, 't', {X}, timeout=None).add({{'x': 1}})"
    run = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True)
    assert "1 rows unsent" in run.stderr


def test_records_leave_defaults_to_the_table(cluster, topic, client):
    table = client.create_table("t", capacity=8, like={"x": 0, "v": 0}, defaults={"v": 1})
    with kafka.writer(cluster.brokers, topic, table, interval=NEVER) as writer:
        for row in {"x": 0}, {"x": 1}, {"x": 2, "v": 7}:
            writer.add(row)
    records = read_topic(cluster.brokers, topic)
    assert ["v" in rows_of(record) for record in records] == [False, True]
    assert column(records, "x") == [0, 1, 2]
