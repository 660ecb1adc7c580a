"""Sends an actor's rows through Kafka. Importing this module needs confluent-kafka."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ._data.safetensors import DTYPE_CODES
from ._data.steps import StepCounter
from ._data.varied_packing import VariedPacker, packer_for
from ._errors import InvalidError
from ._fields import STRING, Field, parse_fields
from ._kafka.outbox import TopicOutbox, record_room
from ._kafka.settings import producer_settings, record_limit
from ._table import Table
from ._transport.retry import deadline_after
from ._writer import Destination, Writer

__all__ = ["writer"]

# A source never splits a record, so one must fit beside the rows that a reader or a consumer waits for.
_RECORDS_IN_A_QUEUE = 64
_DTYPES = (*DTYPE_CODES, STRING)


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
    spec, parsed = (fields._spec, fields.fields) if isinstance(fields, Table) else (None, _check(fields))
    packer = packer_for(parsed, spec)
    settings = producer_settings(brokers, config or {})
    room = record_room({**parsed, **packer.fields}, record_limit(settings), packer.group_size)
    if spec and (spec.draws_remove_rows or spec.holds_rows):
        room = room._replace(rows=min(room.rows, max(1, spec.capacity // _RECORDS_IN_A_QUEUE)))
    if isinstance(packer, VariedPacker):
        packer.most_bytes = room.size
        if isinstance(fields, Table):
            packer.read_groups = partial(_read_groups, fields)
    open_outbox = partial(TopicOutbox, settings, topic, room, timeout)
    return Writer(Destination(packer, open_outbox, StepCounter()), stream, batch_size, interval, max_pending)


def _read_groups(table: Table, groups: Any, rows: int) -> tuple[Any, str]:
    if len(table._target.servers) > 1:
        raise InvalidError("Kafka cannot take a row to its group's shard: extend with whole groups")
    named = table._recent_groups.read(groups, table._spec.epoch)
    epoch = named.epoch(table._spec.epoch)
    table._recent_groups.note_sent(named, rows, table._spec.epoch)
    return named.ids, epoch


def _check(specs: Mapping[str, Any]) -> dict[str, Field]:
    """Parses fields that no server has seen."""
    if not isinstance(specs, Mapping) or not (fields := parse_fields(specs)):
        raise InvalidError(f"fields is {specs!r:.80}, want a table, or a mapping from names to dtypes")
    for name, (dtype, shape) in fields.items():
        if name.startswith("_") or dtype not in _DTYPES or min(shape, default=1) < 1:
            raise InvalidError(
                f"field {name!r} is {dtype} of the shape {list(shape)}, want a name that does not start "
                f"with _, axes of 1 or more, and one of {', '.join(_DTYPES)}"
            )
    return fields
