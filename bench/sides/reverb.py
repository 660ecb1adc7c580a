"""Reverb, with an item to a row and its server in another process.

Its server listens on every interface and has no setting for that, so this module runs in a network
namespace that has only loopback.
"""

import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from subprocess import PIPE
from typing import Any

import reverb
import tensorflow as tf
from reverb import structured_writer

from ..data import Columns, require
from ..system import child
from ..wire import TCP
from .base import Side, Ways

TABLE = "bench"
IN_FLIGHT = 512
MOST_ROWS = 20_000  # a million would take minutes to insert, and a smaller table is no slower
CORES = len(os.sched_getaffinity(0))

Write = Callable[[list[Columns]], None]


class Buffer(Side):
    package = "dm-reverb"
    transport = TCP
    quiet_seconds = 0.02
    most_prefetched = 6 * CORES  # each stream has 3 batches in flight, and tf.data holds up to 3 more

    def fill(self) -> None:
        self.capacity = min(self.capacity, MOST_ROWS)
        command = [sys.executable, "-m", __name__, str(self.capacity), self.scratch]
        process = self.cleanup.enter_context(child(command, stdin=PIPE, stdout=PIPE))
        assert process.stdout
        self.servers, self.address = [process.pid], f"127.0.0.1:{int(process.stdout.readline())}"
        self.client = reverb.Client(self.address)
        self.writers: list[Any] = []
        write = self._plain_writer(1)  # a row to a chunk, so that a sample moves no rows but its own
        for chunk in self.rows.chunks(self.capacity):
            write(_split(chunk))
        self.flush()

    def _plain_writer(self, chunk: int) -> Write:
        writer = self.client.writer(chunk, chunk_length=chunk, max_in_flight_items=IN_FLIGHT)
        self.cleanup.callback(writer.close, retry_on_unavailable=False)
        self.writers.append(writer)

        def write(rows: list[Columns]) -> None:
            for row in rows:
                writer.append(row)
                writer.create_item(TABLE, 1, 1.0)

        return write

    def _trajectory_writer(self, chunk: int) -> Write:
        writer = self.client.trajectory_writer(chunk, validate_items=False)
        for name in self.rows.example:
            writer.configure((name,), num_keep_alive_refs=chunk, max_chunk_length=chunk)
        self.writers.append(writer)

        def write(rows: list[Columns]) -> None:
            for row in rows:
                writer.append(row)
                writer.create_item(TABLE, 1.0, _newest(writer.history))
            writer.flush(block_until_num_items=len(rows))  # this batch may stay in flight

        return write

    def _structured_writer(self) -> Write:
        pattern = structured_writer.pattern_from_transform(self.rows.example, _newest)
        writer = self.client.structured_writer([structured_writer.create_config(pattern, TABLE)])
        self.writers.append(writer)

        def write(rows: list[Columns]) -> None:
            for row in rows:
                writer.append(row)
            writer.flush(block_until_num_items=len(rows))

        return write

    def size(self) -> int:
        return int(self.client.server_info()[TABLE].current_size)

    def sample(self, n: int) -> Ways:
        dtypes = {name: tf.as_dtype(value.dtype) for name, value in self.rows.example.items()}
        shapes = {name: tf.TensorShape([1, *value.shape]) for name, value in self.rows.example.items()}

        def batches(workers: int) -> Any:
            dataset = reverb.TrajectoryDataset(self.address, TABLE, dtypes, shapes, 3 * n, workers)
            return dataset.batch(n, drop_remainder=True)

        streams = tf.data.Dataset.range(CORES)
        datasets = {
            "TrajectoryDataset, 1 worker": batches(1),
            f"TrajectoryDataset, {CORES} workers, prefetch": batches(CORES).prefetch(2),
            f"{CORES} interleaved TrajectoryDatasets": streams.interleave(
                lambda _: batches(1), CORES, num_parallel_calls=CORES, deterministic=False
            ),
        }
        return {name: partial(next, iter(dataset)) for name, dataset in datasets.items()}

    def append(self, batch: Columns) -> Ways:
        rows = _split(batch)
        writers = {
            "Writer, a batch to a chunk": self._plain_writer(len(rows)),
            "Writer, a row to a chunk": self._plain_writer(1),
            "TrajectoryWriter, a batch to a chunk": self._trajectory_writer(len(rows)),
            "StructuredWriter": self._structured_writer(),
        }
        return {name: partial(write, rows) for name, write in writers.items()}

    def columns(self, batch: Any) -> Columns:
        return dict(batch.data)

    def flush(self) -> None:
        for writer in self.writers:
            writer.flush()


def _newest(steps: Columns) -> Columns:
    return {name: column[-1:] for name, column in steps.items()}


def _split(batch: Columns) -> list[Columns]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _serve(capacity: int, scratch: str) -> None:
    require([name for _, name in socket.if_nameindex()] == ["lo"], "the network has more than loopback")
    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    table = reverb.Table(TABLE, selectors.Uniform(), selectors.Fifo(), capacity, limiter)
    server = reverb.Server([table], checkpointer=reverb.checkpointers.DefaultCheckpointer(scratch))
    print(server.port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve(int(sys.argv[1]), sys.argv[2])
