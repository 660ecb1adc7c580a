"""Sends an actor's rows through Kafka. Importing this module needs confluent-kafka."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ._data.packing import Packer
from ._data.safetensors import DTYPE_CODES
from ._data.steps import StepCounter
from ._errors import InvalidError
from ._fields import Field, parse_fields
from ._kafka.outbox import TopicOutbox, rows_per_record
from ._kafka.settings import producer_settings, record_limit
from ._table import Table
from ._transport.retry import deadline_after
from ._writer import Destination, Writer

__all__ = ["writer"]

# A source never splits a record, so one must fit a queue beside the rows of a sample that is not yet whole.
_RECORDS_IN_A_QUEUE = 64


def writer(
    brokers: str | Sequence[str],
    topic: str,
    fields: Table | Mapping[str, Any],
    *,
    stream: int | None = None,
    batch_size: int | None = None,
    interval: float = 0.1,
    max_pending: int | None = None,
    timeout: float | None = 60.0,
    config: Mapping[str, Any] | None = None,
) -> Writer:
    """Returns a writer like that of `Table.writer`, whose rows go to a topic. It never calls the server.

    `brokers` are HOST:PORT. `fields` is the table that the topic feeds, or its fields as `create_table` takes
    them. A batch fails when Kafka has not acknowledged it for `timeout` seconds. `config` holds librdkafka's
    settings, such as those for TLS and SASL.
    """
    if not isinstance(topic, str) or not topic:
        raise InvalidError(f"the topic is {topic!r}, want a string that is not empty")
    deadline_after(timeout)
    packer = (
        Packer(fields.fields, fields._spec) if isinstance(fields, Table) else Packer(_check(fields), None)
    )
    settings = producer_settings(brokers, config or {})
    record_rows = rows_per_record(packer.fields, record_limit(settings))
    if isinstance(fields, Table) and fields._spec.draws_remove_rows:
        record_rows = min(record_rows, max(1, fields._spec.capacity // _RECORDS_IN_A_QUEUE))
    open_outbox = partial(TopicOutbox, settings, topic, record_rows, timeout)
    return Writer(Destination(packer, open_outbox, StepCounter()), stream, batch_size, interval, max_pending)


def _check(specs: Mapping[str, Any]) -> dict[str, Field]:
    """Parses fields that no server has seen."""
    if not isinstance(specs, Mapping) or not (fields := parse_fields(specs)):
        raise InvalidError(f"fields is {specs!r:.80}, want a table, or a mapping from names to dtypes")
    for name, (dtype, shape) in fields.items():
        if name.startswith("_") or dtype not in DTYPE_CODES or min(shape, default=1) < 1:
            raise InvalidError(
                f"field {name!r} is {dtype} of the shape {list(shape)}, want a name that does not start "
                f"with _, axes of 1 or more, and one of {', '.join(DTYPE_CODES)}"
            )
    return fields
