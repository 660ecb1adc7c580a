"""Reads Kafka topics, and runs librdkafka's mock cluster."""

import os
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from replayring._data import safetensors

MOCK = """
import sys
from confluent_kafka import Producer
cluster = Producer({"test.mock.num.brokers": 2})
print(",".join(f"{b.host}:{b.port}" for b in cluster.list_topics().brokers.values()), flush=True)
sys.stdin.read()
"""


class MockCluster:
    """Two brokers on loopback, in a process of their own. A topic is made on first use, with 4 partitions."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen([sys.executable, "-c", MOCK], text=True, **pipes)
        self.brokers = self._process.stdout.readline().strip()

    @contextmanager
    def silent(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._process.communicate()


def read_topic(brokers, topic):
    """Returns every record that a topic holds, in order within each partition."""
    settings = {
        "group.id": topic,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 10,
    }
    with closing(Consumer({"bootstrap.servers": brokers, **settings})) as consumer:
        unread = set(consumer.list_topics(topic).topics[topic].partitions)
        consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unread])
        records = []
        while unread:
            record = consumer.poll()
            if not record.error():
                records.append(record)
            elif record.error().code() == KafkaError._PARTITION_EOF:
                unread.discard(record.partition())
        return records


def rows_of(record):
    return safetensors.decode(np.frombuffer(record.value(), np.uint8))


def header(record, name):
    return dict(record.headers())[name].decode()
