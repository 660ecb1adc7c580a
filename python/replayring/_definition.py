"""The keys of a table's definition that Python may spell in other ways than JSON does."""

import math
from collections.abc import Collection, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

from ._errors import InvalidError
from ._fields import leaves


def spell_keys(keys: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """Returns some keys of a definition as the server wants them. The server refuses what is malformed."""
    spelt = dict(keys)
    if isinstance(consumers := keys.get("consumers"), Mapping):
        spelt["consumers"] = {name: _consumer_json(name, one, fields) for name, one in consumers.items()}
    if "groups" in keys:
        spelt["groups"] = _with_duration(keys["groups"], "timeout", "groups")
    return spelt


def _consumer_json(name: str, consumer: Any, fields: Collection[str]) -> Any:
    consumer = _with_duration(consumer, "lease", f"consumer {name!r}")
    if isinstance(consumer, Mapping) and isinstance(needs := consumer.get("needs"), str | list | tuple):
        listed = [needs] if isinstance(needs, str) else needs
        flat = [
            leaf for need in listed for leaf in (leaves(need, fields) if isinstance(need, str) else [need])
        ]
        return {**consumer, "needs": flat}
    return consumer


def _with_duration(settings: Any, key: str, owner: str) -> Any:
    """Spells one key, which may be seconds or a timedelta, as a string such as "1.5s"."""
    if not isinstance(settings, Mapping) or isinstance(given := settings.get(key), str | None):
        return settings
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise InvalidError(
            f"the {key} of {owner} is {given!r:.80}, "
            'want a time above 0: seconds, a timedelta or a string such as "90s"'
        )
    return {**settings, key: f"{max(float(seconds), 1e-9):.9f}".rstrip("0").rstrip(".") + "s"}
