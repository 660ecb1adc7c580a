"""Producers and a server on two Apache Kafka brokers. `make test-kafka` runs these."""

import json
import os
import threading
import time
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import datetime

import numpy as np
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from faulty_link import FaultyLink
from kafka import KafkaAdminClient, TopicPartition  # confluent-kafka cannot reassign replicas
from topics import header, read_topic, rows_of

import replayring
from replayring import kafka

pytestmark = pytest.mark.realkafka

FIELDS = {"x": "int64", "next_x": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}
PARTITIONS, EPISODE, N_STEP = 4, 100, 3
ENV = 10**9  # a row's x is this times its environment's number, plus its step


def row(x):
    """Takes one x or an array of them. The rewards differ, so that a return shows which rows it sums."""
    return {
        "x": x,
        "next_x": x + 1,
        "reward": x % 97,
        "terminated": (x + 1) % EPISODE == 0,
        "truncated": x < 0,
    }


class Topic:
    """A new topic whose partitions are on both brokers."""

    def __init__(self, **config):
        self.brokers, self.name = os.environ["KAFKA_BROKERS"], uuid.uuid4().hex
        self._admin = AdminClient({"bootstrap.servers": self.brokers})
        self._admin.create_topics([NewTopic(self.name, PARTITIONS, 2, config=config)])[self.name].result()
        while len(self._leaders()) < PARTITIONS:
            time.sleep(0.02)

    def make_again(self, partitions):
        self._admin.delete_topics([self.name])[self.name].result()
        self._admin.create_topics([NewTopic(self.name, partitions, 2)])[self.name].result()
        while len(self._leaders()) != partitions:
            time.sleep(0.02)

    def _leaders(self):
        partitions = self._admin.list_topics(self.name).topics[self.name].partitions
        return {index: partition.leader for index, partition in partitions.items()}

    def move_leaders(self, partitions):
        """Returns once the other broker leads each of these partitions."""
        wanted = {index: 3 - leader for index, leader in self._leaders().items() if index in partitions}
        with closing(KafkaAdminClient(bootstrap_servers=self.brokers.split(","))) as admin:
            replicas = {TopicPartition(self.name, index): [to, 3 - to] for index, to in wanted.items()}
            assert not any(admin.alter_partition_reassignments(replicas).values())
            while not wanted.items() <= self._leaders().items():
                admin.elect_leaders(0, {self.name: list(wanted)}, raise_errors=False)
                time.sleep(0.02)


class Service:
    """A server with a data directory, whose source feeds a table with episodes."""

    def __init__(self, topic, start_server, folder):
        table = {
            "capacity": 1_000_000,
            "fields": {k: {"dtype": v} for k, v in FIELDS.items()},
            "episodes": {},
        }
        source = {"brokers": topic.brokers.split(","), "topic": topic.name, "table": "t"}
        (folder / "config.yaml").write_text(json.dumps({"tables": {"t": table}, "sources": {"s": source}}))
        self.server = start_server("--config", folder / "config.yaml", "--data-dir", folder / "data")
        self.client = replayring.connect(self.server.url)

    def _wait(self, is_done):
        while not is_done(status := self.client.source("s")):
            assert status["state"] != "failed", status
            time.sleep(0.02)
        assert (status["rejected"], status["lost"]) == (0, 0), status

    def kill_while_it_reads(self):
        self._wait(lambda status: status["records"] > 0)
        self.server.restart()

    def catch_up(self, records):
        ends = {record.partition(): record.offset() + 1 for record in records}
        self._wait(
            lambda status: ends.items() <= {p["partition"]: p["offset"] for p in status["partitions"]}.items()
        )

    def check(self, acknowledged):
        """Checks the rows and every transition, and returns the share that have their full length."""
        table = self.client.table("t")
        assert table.size() == len(acknowledged)
        batch = table.sample(table.size(), replace=False, n_step=N_STEP, gamma=1)
        x, lengths = batch["x"], batch["next_x"] - batch["x"]
        assert np.array_equal(np.sort(x), np.sort(acknowledged))
        left = np.minimum(EPISODE - x % EPISODE, N_STEP)
        returns = sum(row(x + i)["reward"] * (i < lengths) for i in range(N_STEP))
        is_right = (lengths >= 1) & (lengths <= left) & (batch["reward"] == returns)
        assert is_right.all(), f"{np.sum(~is_right)} of {len(x)} transitions are wrong"
        return np.mean((lengths == left) | ~np.isin(batch["next_x"], x))


@contextmanager
def running(*actors):
    """Runs each actor's function on a thread, and gives it an event that is set when the block ends."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(actors)) as pool:
        futures = [pool.submit(actor, stop) for actor in actors]
        try:
            yield
        finally:
            stop.set()
        for future in futures:
            future.result()


class PlainActor:
    """confluent-kafka at its defaults. A record is one row with no `_step`, keyed by its environment."""

    def __init__(self, topic, envs):
        self._topic, self._envs, self._name = topic, envs, uuid.uuid4().hex
        self.acknowledged = []  # of each row: its partition, its offset and its x

    def __call__(self, stop):
        producer, seq, failures = Producer({"bootstrap.servers": self._topic.brokers}), 0, []

        def report(error, record):
            if error:
                failures.append(error)
            else:
                self.acknowledged.append(
                    (record.partition(), record.offset(), json.loads(record.value())["x"])
                )

        while not stop.wait(0.002):
            for _ in range(4 if len(producer) < 3000 else 0):
                step, index = divmod(seq, len(self._envs))
                env, headers = self._envs[index], {"writer": self._name, "seq": str(seq)}
                value = json.dumps(row(env * ENV + step))
                producer.produce(self._topic.name, value, f"env-{env}", headers=headers, on_delivery=report)
                seq += 1
            producer.poll(0)
        assert (producer.flush(), failures) == (0, [])


def count_late(pairs):
    """Counts the numbers that come after a higher one of their group."""
    highest, late = defaultdict(int), 0
    for group, number in pairs:
        late += number < highest[group]
        highest[group] = max(highest[group], number)
    return late


def test_a_default_producer_loses_and_misjoins_nothing_through_leader_moves_and_kills(
    start_server, tmp_path, capsys
):
    least_late, topic = 200, Topic()
    service = Service(topic, start_server, tmp_path)
    actors = [PlainActor(topic, [1]), PlainActor(topic, [2]), PlainActor(topic, range(3, 11))]

    def acknowledged():
        return sorted(entry for actor in actors for entry in actor.acknowledged.copy())

    moves = 0
    with running(*actors):
        while moves < 10 or count_late((x // ENV, x) for _, _, x in acknowledged()) < least_late:
            assert moves < 100, "the producer does not reorder"
            before = [len(actor.acknowledged) for actor in actors]
            # The old leader is slow to refuse requests while it serves other partitions, so newer records
            # overtake them at the new leader. If all its partitions move at once, hardly any do.
            topic.move_leaders(range(moves % 2, PARTITIONS, 2))
            moves += 1
            if moves in (1, 3, 5, 7, 9):
                service.kill_while_it_reads()
            while any(len(actor.acknowledged) < n + 100 for actor, n in zip(actors, before, strict=True)):
                time.sleep(0.02)

    records = read_topic(topic.brokers, topic.name)
    seqs = [((header(r, "writer"), r.partition()), int(header(r, "seq"))) for r in records]
    late, copies = count_late(dict.fromkeys(seqs)), len(seqs) - len(set(seqs))
    with capsys.disabled():
        print(
            f"\n{moves} leader moves: of {len(records)} records, {late} are out of order and {copies} copies"
        )
    assert late >= least_late
    assert len({partition for partition, _, _ in actors[2].acknowledged}) > 1
    service.catch_up(records)
    whole = service.check([x for _, _, x in acknowledged()])
    with capsys.disabled():
        print(f"{whole:.1%} of the transitions have their full length")
    assert whole > 0.5


def test_our_writer_keeps_every_stream_whole_through_leader_moves_and_kills(start_server, tmp_path):
    topic, envs, written = Topic(), np.arange(16), []
    service = Service(topic, start_server, tmp_path)

    def act(stop):
        with kafka.writer(topic.brokers, topic.name, FIELDS, interval=0.005) as writer:
            while not stop.wait(0.002):
                written.append(envs * ENV + len(written))
                writer.extend(row(written[-1]), streams=envs)

    with running(act):
        service.kill_while_it_reads()
        for move in range(3):
            topic.move_leaders(range(move % 2, PARTITIONS, 2))
            service.kill_while_it_reads()
    service.catch_up(read_topic(topic.brokers, topic.name))
    assert service.check(np.concatenate(written)) == 1


def test_a_source_is_rewound_once_to_an_offset_or_a_time(start_server, tmp_path):
    topic, now = Topic(), int(time.time())
    service, producer = Service(topic, start_server, tmp_path), Producer({"bootstrap.servers": topic.brokers})
    for x in range(3):
        producer.produce(topic.name, json.dumps(row(x)), "env", partition=1, timestamp=now * 1000 + x)
    assert producer.flush() == 0
    records = read_topic(topic.brokers, topic.name)
    service.catch_up(records)
    assert service.client.rewind("s", offset=1, partitions=range(1, 2))["name"] == "s"
    service.catch_up(records)
    service.client.rewind("s", time=datetime.fromtimestamp(now + 0.002))
    service.catch_up(records)
    with FaultyLink(service.server) as link:
        link.faults.append("reply")
        with pytest.raises(replayring.UnavailableError, match="may have been applied"):
            replayring.connect(link.url, transport="http").rewind("s", offset="earliest")
    service.catch_up(records)
    with pytest.raises(replayring.InvalidError):
        service.client.rewind("s")
    assert service.client.table("t").scan()["x"].tolist() == [0, 1, 2, 1, 2, 2, 0, 1, 2]


@pytest.mark.parametrize("config", [{}, {"max.message.bytes": 200_000}])
def test_atari_rows_reach_a_topic_with_the_default_limit_or_a_lower_one(config):
    topic, frames = (
        Topic(**config),
        np.random.default_rng(0).integers(256, size=(64, 8, 84, 84), dtype=np.uint8),
    )
    with kafka.writer(topic.brokers, topic.name, {"frames": ("uint8", frames.shape[1:])}) as writer:
        writer.extend({"frames": frames})
    records = read_topic(topic.brokers, topic.name)
    assert np.array_equal(np.concatenate([rows_of(record)["frames"] for record in records]), frames)
    assert [int(header(record, "seq")) for record in records] == list(range(len(records)))


def send_one_row(brokers, topic, **config):
    with kafka.writer(brokers, topic, {"x": ("int64", [1000])}, config=config) as writer:
        writer.add({"x": np.arange(1000)})


def test_a_refusal_is_raised_with_its_cause():
    topic = Topic(**{"max.message.bytes": 2000})
    with pytest.raises(replayring.TooLargeError, match=topic.name):
        send_one_row(topic.brokers, topic.name)
    with pytest.raises(replayring.NotFoundError, match="absent"):
        send_one_row(topic.brokers, "absent")


def test_a_writer_goes_on_in_a_topic_that_was_made_again_with_fewer_partitions():
    topic, streams = Topic(), np.arange(16)
    with kafka.writer(topic.brokers, topic.name, {"x": "int64"}, timeout=5) as writer:
        writer.extend({"x": streams}, streams=streams)
        writer.flush()
        topic.make_again(1)
        writer.extend({"x": 16 + streams}, streams=streams)
        for _ in range(5):
            with suppress(replayring.NotFoundError, replayring.UnavailableError):
                writer.flush()
    records = {(header(r, "writer"), header(r, "seq")): r for r in read_topic(topic.brokers, topic.name)}
    assert sorted(x for record in records.values() for x in rows_of(record)["x"]) == list(range(16, 32))


def test_it_logs_in_with_sasl():
    topic, brokers = Topic(), os.environ["KAFKA_SASL_BROKERS"]
    login = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "reader"}
    with pytest.raises(replayring.UnauthorizedError, match="password"):
        send_one_row(brokers, topic.name, **login, **{"sasl.password": "a typo"})
    send_one_row(brokers, topic.name, **login, **{"sasl.password": "reader-secret"})
    assert len(read_topic(topic.brokers, topic.name)) == 1
