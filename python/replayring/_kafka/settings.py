"""The settings of librdkafka's producer: the user's, and those that the writer's guarantees rest on."""

import logging
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaException, Producer

from .._errors import InvalidError

_RECORD_BYTES = 1_000_000  # librdkafka's default, a little below the broker's
_REPEAT_SECONDS = 10.0

_ACKNOWLEDGED = "a record must be on every replica that is in sync before it counts as sent"
_REPORTED = "the writer must hear of each record's delivery, and raises a failure itself"
# The settings that a user may not change. Each has the values that change nothing, and the reason.
_FIXED: dict[str, tuple[tuple[str, ...], str]] = {
    "enable.idempotence": (("true", "1"), "without it, retries repeat and reorder records"),
    "acks": (("all", "-1"), _ACKNOWLEDGED),
    "request.required.acks": (("all", "-1"), _ACKNOWLEDGED),
    "delivery.report.only.error": (("false", "0"), _REPORTED),
    "on_delivery": ((), _REPORTED),
    "transactional.id": ((), "the writer makes no transactions"),
    "partitioner": ((), "a stream's number decides its partition"),
    "bootstrap.servers": ((), "give the brokers as the first argument"),
    "metadata.broker.list": ((), "give the brokers as the first argument"),
    "default.topic.config": ((), "put those settings in config itself"),
}


class _QuietLog:
    """Passes librdkafka's messages on, but leaves out repeats. It logs every attempt to reach a broker."""

    def __init__(self) -> None:
        self._since, self._said = time.monotonic(), set[str]()

    def log(self, level: int, template: str, *parts: Any) -> None:
        if time.monotonic() - self._since > _REPEAT_SECONDS:
            self._since, self._said = time.monotonic(), set()
        if (gist := re.sub(r"\d+", "", template % parts)) not in self._said:
            self._said.add(gist)
            logging.getLogger("replayring.kafka").log(level, template, *parts)


def producer_settings(brokers: str | Sequence[str], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all the settings, once librdkafka has accepted them."""
    servers = brokers if isinstance(brokers, str) else ",".join(brokers)
    if not servers.strip(", ") or re.search("https?://", servers):
        raise InvalidError(f"brokers is {brokers!r}, want one or more of HOST:PORT")
    for name, value in config.items():
        allowed, reason = _FIXED.get(name.removeprefix("topic."), (None, ""))  # librdkafka takes that prefix
        if allowed is not None and str(value).lower() not in allowed:
            raise InvalidError(f"config cannot set {name} to {value!r:.80}: {reason}")
    settings = {
        "client.id": "replayring",
        "logger": _QuietLog(),
        "message.max.bytes": _RECORD_BYTES,
        **config,
        "enable.idempotence": True,
    }
    try:
        Producer(settings)  # which has no brokers to connect to
    except KafkaException as error:
        raise InvalidError(f"librdkafka refuses the config: {error.args[0].str()}") from error
    return {**settings, "bootstrap.servers": servers}


def record_limit(settings: Mapping[str, Any]) -> int:
    """Returns the bytes that a record may have."""
    return int(settings["message.max.bytes"])
