"""Tells a description's figures, which add up over shards, from its settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_Named = Mapping[str, Any]

_OF_TABLE = ("capacity", "size", "holes", "ready", "appended", "sampled", "bytes", "mass", "evicted_early")
_OF_CONSUMER = ("available", "leased", "finished", "expired")
_OF_GROUPS = ("open", "sealed", "live", "dropped")


def add_up(shards: Sequence[_Named]) -> dict[str, Any]:
    """Returns the first shard's description, with the figures of them all."""
    whole = _summed(shards, _OF_TABLE)
    for key, figures in (("dropped", whole.get("dropped", ())), ("groups", _OF_GROUPS)):
        if whole.get(key):
            whole[key] = _summed(_under(shards, key), figures)
    if names := whole.get("consumers"):
        consumers = _under(shards, "consumers")
        whole["consumers"] = {name: _summed(_under(consumers, name), _OF_CONSUMER) for name in names}
    return whole


def setting(description: _Named, key: str) -> Any:
    """Returns a key of a description as a definition has it."""
    if not (value := description.get(key)):
        return value
    if key == "consumers":
        return {name: _without(consumer, _OF_CONSUMER) for name, consumer in value.items()}
    return _without(value, _OF_GROUPS) if key == "groups" else value


def _summed(parts: Sequence[_Named], figures: Iterable[str]) -> dict[str, Any]:
    present = [key for key in figures if any(key in part for part in parts)]
    return {**parts[0], **{key: sum(part.get(key, 0) for part in parts) for key in present}}


def _under(parts: Sequence[_Named], key: str) -> list[_Named]:
    """Leaves out the shards that lack the key, as some do in the middle of an alter."""
    return [part[key] for part in parts if part.get(key)]


def _without(named: _Named, keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key not in keys}
