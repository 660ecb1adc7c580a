"""A writer's batches, from when they are made until Kafka has them."""

import ctypes
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from .._data import safetensors
from .._data.arrays import Columns
from .._data.spans import VERSION, row_sizes, rows_together, spans
from .._errors import (
    Error,
    ForbiddenError,
    InvalidError,
    NotFoundError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from .._fields import WRITER_EXTRAS, Field, axis_of, numpy_dtype, row_bytes
from .._shards.ids import pick_rows
from .._shards.streams import group_by_home
from .._transport import fork
from .._transport.outbox import halves
from .._transport.retry import deadline_after
from .._transport.sequence import new_writer_name

_FRAMING_BYTES = 256  # for a record's key and headers, and the header of Kafka's record batch
_POLL_SECONDS = 0.1
_NEW_TOPIC_SECONDS = 3.0  # a broker may not yet have heard of a topic that was just created
_KINDS: dict[int, type[Error]] = {
    KafkaError.MSG_SIZE_TOO_LARGE: TooLargeError,
    KafkaError.RECORD_LIST_TOO_LARGE: TooLargeError,
    KafkaError.UNKNOWN_TOPIC_OR_PART: NotFoundError,
    KafkaError._UNKNOWN_TOPIC: NotFoundError,
    KafkaError._UNKNOWN_PARTITION: NotFoundError,
    KafkaError.TOPIC_EXCEPTION: InvalidError,
    KafkaError.INVALID_RECORD: InvalidError,
    KafkaError._AUTHENTICATION: UnauthorizedError,
    KafkaError.TOPIC_AUTHORIZATION_FAILED: ForbiddenError,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: ForbiddenError,
}


class RecordRoom(NamedTuple):
    """What one record may hold."""

    rows: int
    size: int  # of the rows, in bytes
    group_size: int | None  # of the groups that it keeps whole


def record_room(fields: Mapping[str, Field], limit: int, group_size: int | None) -> RecordRoom:
    """Finds what fits a record of at most `limit` bytes. It refuses fields of which no row does."""
    layout = {**fields, **WRITER_EXTRAS}
    size = row_bytes(layout)
    # No header is longer than that of more rows than fit. A ragged field may have a step for each byte.
    entries = [
        (name, numpy_dtype(f.dtype), (limit if axis_of(name, f) else limit // size + 1, *f.shape))
        for name, f in layout.items()
    ]
    overhead = len(safetensors.write_header(tuple(entries))[0]) + _FRAMING_BYTES
    if size + overhead > limit:
        raise TooLargeError(
            f"a record of one row takes {size + overhead} bytes, and may have {limit}: raise the topic's "
            "max.message.bytes, and give the same number as message.max.bytes in config"
        )
    return RecordRoom((limit - overhead) // size, limit - overhead, group_size)


@dataclass
class _Partition:
    """The records that wait for one partition."""

    records: deque[Columns] = field(default_factory=deque)
    seq: int = 0  # of the first of them
    is_in_doubt: bool = False  # Kafka may have the first, which must then go again whole, under its seq


class TopicOutbox:
    """The outbox that produces records.

    A partition has one record on its way at a time, so none overtakes one that has failed. That one is kept
    and sent again under the same `seq`, so a source drops the copy if the first attempt did arrive.
    """

    def __init__(
        self, settings: Mapping[str, Any], topic: str, room: RecordRoom, timeout: float | None
    ) -> None:
        self._settings, self._topic, self._room, self._timeout = settings, topic, room, timeout
        self._name = new_writer_name()
        self._producer: Producer | None = None  # made by the first send, and by the first after a failure
        self._troubles: deque[KafkaError] = deque(maxlen=1)  # the producer's latest with the brokers
        # Counted once, so that streams stay where they are when the topic gains partitions.
        self._partitions: list[_Partition] = []
        self._count = 0  # as each producer finds it. If the topic was made again with fewer, ours share them
        self._batch: Columns | None = None  # until it is cut into records
        self._through = 0  # the rows up to the end of the newest batch
        self._whole = 0  # the rows up to the end of the newest batch that has arrived
        self.sent = self.stranded = self.refused = 0
        self.is_abandoned = False
        fork.watch(self)

    def _after_fork(self) -> None:
        # Freeing the parent's producer, even at exit, would wait for threads that the child does not have.
        if self._producer is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._producer))

    @property
    def has_batch(self) -> bool:
        return self._whole < self._through

    def has_all_before(self, count: int) -> bool:
        return self._whole >= count

    def abandon(self) -> None:
        self.is_abandoned = True

    def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            producer.purge()  # the records that it still holds must not go later
            producer.close()

    def read_defaults(self) -> Mapping[str, Any]:
        return {}  # it never calls the server

    def put(self, rows: Columns) -> None:
        self._batch = rows
        self._through += len(rows["_stream"])

    def send_one(self, patience: float | None = None) -> None:
        """Sends the first record of each partition, and waits for them all."""
        deadline = deadline_after(self._timeout if patience is None else patience)
        try:
            if self._producer is None:
                self._producer = self._open_producer()
                self._count = self._count_partitions(self._producer, deadline)
                self._partitions = self._partitions or [_Partition() for _ in range(self._count)]
            if self._batch:
                self._cut(self._batch)
            self._deliver(self._producer, deadline)
        except Exception:
            self.close()  # some errors are fatal to a producer
            raise
        if self.sent == self._through:
            self._whole = self._through

    def _open_producer(self) -> Producer:
        self._troubles.clear()
        on_error = partial(_note_trouble, self._troubles, self._settings.get("error_cb"))
        return Producer({**self._settings, "error_cb": on_error})

    def _count_partitions(self, producer: Producer, deadline: float) -> int:
        began, wait = time.monotonic(), 1.0
        while True:
            try:
                left = max(_POLL_SECONDS, deadline - time.monotonic())
                found = producer.list_topics(self._topic, min(wait, left)).topics[self._topic]
            except KafkaException:
                wait = min(2 * wait, 30.0)  # short at first, so that a refused login is soon heard of
            else:
                if found.partitions:
                    return len(found.partitions)
                if found.error and time.monotonic() >= min(deadline, began + _NEW_TOPIC_SECONDS):
                    raise self._failure(found.error)
            producer.poll(_POLL_SECONDS)
            self._check_time(deadline)

    def _cut(self, batch: Columns) -> None:
        room, together = self._room, rows_together(batch, self._room.group_size)
        streams = batch["_stream"][::together].repeat(together)  # a whole group goes with its first row
        for index, places in group_by_home(streams, len(self._partitions)).items():
            rows = pick_rows(batch, places)
            for part in spans(row_sizes(rows, len(places)), room.rows, room.size, together):
                self._partitions[index].records.append({name: column[part] for name, column in rows.items()})
        self._batch = None

    def _deliver(self, producer: Producer, deadline: float) -> None:
        unsent = deque(index for index, partition in enumerate(self._partitions) if partition.records)
        in_flight: set[int] = set()
        failures: list[Error] = []

        def report(index: int, was_in_doubt: bool, error: KafkaError | None, _: object = None) -> None:
            in_flight.discard(index)
            partition = self._partitions[index]
            if error is None:
                self.sent += len(partition.records.popleft()["_stream"])
                partition.seq, partition.is_in_doubt = partition.seq + 1, False
                return
            failure = self._failure(error)
            if (
                isinstance(failure, TooLargeError) and not was_in_doubt
            ):  # the topic has a lower limit than ours
                partition.is_in_doubt = False
                if parts := halves(partition.records[0], self._room.group_size):
                    size = max(int(row_sizes(part, len(part["_stream"])).sum()) for part in parts)
                    self._room = self._room._replace(size=min(self._room.size, size))
                    partition.records.popleft()
                    partition.records.extendleft(reversed(parts))
                    return
            failures.append(failure)

        while unsent or in_flight:
            while unsent:
                on_delivery = partial(report, unsent[0], self._partitions[unsent[0]].is_in_doubt)
                try:
                    self._produce(producer, unsent[0], on_delivery)
                    in_flight.add(unsent[0])
                except BufferError:
                    if in_flight:  # the producer's queue is full, until some of those have gone
                        break
                    on_delivery(KafkaError(KafkaError.MSG_SIZE_TOO_LARGE, "above queue.buffering.max.kbytes"))
                except KafkaException as error:
                    on_delivery(error.args[0])
                unsent.popleft()
            producer.flush(_POLL_SECONDS)
            if failures:
                raise failures[0]
            if in_flight:
                self._check_time(deadline)

    def _produce(self, producer: Producer, index: int, on_delivery: Any) -> None:
        partition, name = self._partitions[index], f"{self._name}-{index}"
        rows = dict(partition.records[0])
        grouping = {"version": str(rows.pop(VERSION)[0])} if VERSION in rows else {}
        if epoch := getattr(rows.get("_group"), "epoch", None):
            grouping["epoch"] = epoch
        producer.produce(
            self._topic,
            b"".join(safetensors.encode(rows)),
            key=name,  # so that a tool that copies the topic by key keeps streams together
            partition=index % self._count,
            headers={
                "writer": name,
                "seq": str(partition.seq),
                "content-type": safetensors.CONTENT_TYPE,
                **grouping,
            },
            on_delivery=on_delivery,
        )
        partition.is_in_doubt = True

    def _check_time(self, deadline: float) -> None:
        """Raises if it is no use to wait longer."""
        if self._troubles and self._troubles[0].code() == KafkaError._AUTHENTICATION:
            raise self._failure(self._troubles[0])
        if self.is_abandoned or time.monotonic() >= deadline:
            raise self._failure(KafkaError(KafkaError._TIMED_OUT, "no acknowledgement came in time"))

    def _failure(self, error: KafkaError) -> Error:
        kind = _KINDS.get(error.code(), UnavailableError)
        cause = f" (after: {self._troubles[0].str()})" if self._troubles and kind is UnavailableError else ""
        if kind is TooLargeError:
            cause = "; one row does not fit the topic's max.message.bytes, so raise that"
        return kind(f"cannot send rows to the topic {self._topic!r}: {error.str()}{cause}")


def _note_trouble(troubles: deque[KafkaError], users_callback: Any, error: KafkaError) -> None:
    if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which follows the errors that say why
        troubles.append(error)
    if users_callback:
        users_callback(error)
