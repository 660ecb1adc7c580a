"""How long a consumer's leases last now, which an alter may change while they are held."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from .._data.spec import TableSpec
from .._shards.target import ShardedTable
from .._transport.call import Call, revision_of
from .._transport.retry import LAST_TRY
from .._transport.server import Target
from .._transport.verbs import DESCRIBE

_UNIT_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3}


class Terms:
    """A client's batches of one consumer share it, so that one renewal finds an alter for them all."""

    def __init__(self, target: Target, table: TableSpec, consumer: str, seconds: float) -> None:
        self._target, self._path, self._consumer = target, table.path, consumer
        self._revisions = set(table.revision.split(","))  # that `seconds` takes account of
        self.seconds = seconds
        self.asked_at = 0.0  # when any of the batches last tried to renew

    def follow(self, epoch: str | None) -> None:
        """Asks for the lease again if one server's reply shows an alter."""
        if epoch and (revision := revision_of(epoch)) not in self._revisions:
            shards = self._target.shards.live() if isinstance(self._target, ShardedTable) else [0]
            leases = filter(None, map(self.lease_on, shards))
            self.seconds = min(map(lease_seconds, leases), default=self.seconds)
            self._revisions.add(revision)

    def lease_on(self, shard: int) -> str | None:
        """Asks one server for the consumer's lease."""
        description = self._target.servers[shard].call(Call(self._path, DESCRIBE), LAST_TRY).result
        return _lease_of(description.get("consumers") or {}, self._consumer)


_shared: WeakValueDictionary[tuple[Target, str, str], Terms] = WeakValueDictionary()


def terms_of(target: Target, table: TableSpec, consumer: str) -> Terms:
    seconds = lease_seconds(_lease_of(table.consumers, consumer) or "1s")
    terms = _shared.setdefault((target, table.epoch, consumer), Terms(target, table, consumer, seconds))
    terms.seconds = min(terms.seconds, seconds)  # either may be out of date, and renewing early does no harm
    return terms


def _lease_of(consumers: Mapping[str, Mapping[str, Any]], name: str) -> str | None:
    return consumers.get(name, {}).get("lease")


@lru_cache(maxsize=64)
def lease_seconds(text: str) -> float:
    """Reads a duration as the server writes it, such as "20m" or "1m30.5s"."""
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(r"([\d.]+)(ms|[hms])", text))
