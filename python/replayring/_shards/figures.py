"""Tells a description's figures, which add up over shards, from its settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_Named = Mapping[str, Any]

_TOTALS = (
    "capacity",
    "size",
    "holes",
    "ready",
    "appended",
    "sampled",
    "waiting",
    "bytes",
    "mass",
    "evicted_early",
)
_GROUP_TOTALS = ("open", "sealed", "live", "dropped")
_GROUP_SETTINGS = ("size", "min", "timeout", "max_open")

# These keys map names to consumers and to axes.
_NAMED_TOTALS = {"consumers": ("available", "leased", "finished", "expired"), "ragged": ("capacity", "used")}
_NAMED_SETTINGS = {
    "consumers": ("needs", "passes", "order", "lease", "attempts", "hold", "by", "stride"),
    "ragged": ("capacity", "max"),
}


def add_up(shards: Sequence[_Named]) -> dict[str, Any]:
    """Returns the first shard's description, with the figures of them all."""
    whole = _summed(shards, _TOTALS)
    if dropped := whole.get("dropped"):
        whole["dropped"] = _summed(_under(shards, "dropped"), dropped)
    if "free_frames" in whole:
        whole["free_frames"] = list(map(min, zip(*_under(shards, "free_frames"), strict=False)))
    if whole.get("groups"):
        groups = _under(shards, "groups")
        whole["groups"] = _summed(groups, _GROUP_TOTALS) | {
            "oldest_open": max(g["oldest_open"] for g in groups)
        }
    for key, totals in _NAMED_TOTALS.items():
        if names := whole.get(key):
            whole[key] = {name: _summed(_under(_under(shards, key), name), totals) for name in names}
    return whole


def setting(description: _Named, key: str) -> Any:
    """Returns a key of a description as a definition has it."""
    if not (value := description.get(key)):
        return value
    if key in _NAMED_SETTINGS:
        return {name: _only(named, _NAMED_SETTINGS[key]) for name, named in value.items()}
    return _only(value, _GROUP_SETTINGS) if key == "groups" else value


def _summed(parts: Sequence[_Named], figures: Iterable[str]) -> dict[str, Any]:
    """What a consumer lacks is true only of its shard, so that is left out."""
    present = [key for key in figures if any(key in part for part in parts)]
    first = {key: value for key, value in parts[0].items() if key != "lacks"}
    return first | {key: sum(part.get(key, 0) for part in parts) for key in present}


def _under(parts: Sequence[_Named], key: str) -> list[_Named]:
    """Leaves out the shards that lack the key, as some do in the middle of an alter."""
    return [part[key] for part in parts if part.get(key)]


def _only(named: _Named, keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key in keys}
