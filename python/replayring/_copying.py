"""Copies and alters a table, on one server or on each of its shards."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ._data.arrays import add_once, as_array, flatten
from ._data.safetensors import DTYPE_CODES
from ._definition import spell_keys
from ._errors import Error, InvalidError, PartlyAppliedError
from ._fields import (
    STRING,
    Field,
    field_like,
    fields_json,
    frames_json,
    is_field_spec,
    leaves,
    parse_defaults,
    parse_fields,
    ragged_json,
)
from ._transport.call import Call, resource_path
from ._transport.retry import Options
from ._transport.server import Server
from ._transport.verbs import COPY, DELETE, DESCRIBE

_UNTIMED = Options(silence=math.inf)  # the server says nothing until it has copied every row


class Changes:
    """How a copy is to differ. Each shard gets a patch of its own, so a second call can finish an alter."""

    def __init__(
        self,
        add: Mapping[str, Any] | None,
        drop: str | Sequence[str],
        defaults: Mapping[str, Any] | None,
        keys: Mapping[str, Any],
    ) -> None:
        for key, given, each in (("add", add, "new field"), ("defaults", defaults, "field")):
            if not isinstance(given, Mapping | None):
                raise InvalidError(
                    f"{key} is {given!r:.80}, want each {each}'s name with its default, "
                    f"as in {key}={{'value': 0.0}}"
                )
        self._defaults = flatten(defaults or {})
        self._keys, self._drop = dict(keys), [drop] if isinstance(drop, str) else list(drop)
        if isinstance(sampler := keys.get("sampler"), str):
            self._keys["sampler"] = {"kind": sampler}
        if (fields := keys.get("fields")) is not None:
            self._keys["fields"] = fields_json(parse_fields(fields), parse_defaults(fields))
        self._add: dict[str, Any] = {}
        for name, described in _new_fields(add or {}):
            add_once(self._add, name, described)

    def patches(self, descriptions: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        shards = [self._keys.get("fields") or description["fields"] for description in descriptions]
        if not (self._add or self._drop or self._defaults):
            return [self._spelt(fields) for fields in shards]
        names = sorted({name for fields in shards for name in fields})
        dropped = set[str]()
        for name in self._drop:  # a nested field stands for all that it holds
            if not (found := {*leaves(name, names)} & {*names}):
                raise InvalidError(f"cannot drop {name!r}: the fields are {', '.join(names)}")
            dropped |= found
        for name in self._add:
            if name in dropped or all(name in fields for fields in shards):
                raise InvalidError(f"cannot add {name!r}, which is a field already")
        kept = [{name: fields[name] for name in fields if name not in dropped} for fields in shards]
        changed = [self._with_defaults(fields | self._add) for fields in kept]
        return [self._spelt(fields) | {"fields": fields} for fields in changed]

    def _with_defaults(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        named = {leaf for name in self._defaults for leaf in leaves(name, fields)}
        described = fields_json(parse_fields(fields), self._defaults)
        return {name: described[name] if name in named else field for name, field in fields.items()}

    def _spelt(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the keys as the server wants them, for a table with these fields."""
        keys = spell_keys(self._keys, fields)
        if "frames" in keys:
            keys["frames"] = frames_json(keys["frames"], fields)
        if "ragged" in keys:
            keys["ragged"] = ragged_json(keys["ragged"])
        return keys


def _new_fields(add: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Describes nested fields, each given as its default, or as a description that has one or is late."""
    for key, value in add.items():
        name = f"{prefix}{key}"
        if _is_only_a_type(value):
            if not (field := parse_fields({name: value})[name]).late:
                raise InvalidError(
                    f"the new field {name!r} needs a default for the rows that are there: "
                    f"write add={ ({name: _with_a_default(field)}) }"
                )
            yield from fields_json({name: field}).items()
        elif not isinstance(value, Mapping):
            if len(distinct := np.unique(as_array(name, value))) != 1:
                raise InvalidError(f"the default of {name!r} has {len(distinct)} different numbers, want one")
            yield from fields_json({name: field_like(name, value)}, {name: distinct[0]}).items()
        elif is_field_spec(value):
            yield from fields_json(parse_fields({name: value}), parse_defaults({name: value})).items()
        else:
            yield from _new_fields(value, f"{name}.")


def _with_a_default(field: Field) -> dict[str, Any]:
    if field.dtype not in DTYPE_CODES:  # it is "string", or the text that was meant as a default
        return {"dtype": STRING, "default": "" if field.dtype == STRING else field.dtype}
    return {**field._asdict(), "shape": list(field.shape), "default": 0}


def _is_only_a_type(value: Any) -> bool:
    """Reports whether a value is a dtype or (dtype, shape), as `create_table` takes a field."""
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, str | type | np.dtype) or type(first).__name__ == "dtype"  # as torch's is


def copy_table(servers: Sequence[Server], name: str, to: str, changes: Changes) -> list[Mapping[str, Any]]:
    """Returns each shard's new description. A copy that fails on one shard is deleted from the others."""
    path, copy_path = resource_path("tables", name), resource_path("tables", to)
    # This raises before a change that would reach only some shards.
    originals = [server.call(Call(path, DESCRIBE)).result for server in servers]
    copies: list[Mapping[str, Any]] = []
    try:
        for server, original, patch in zip(servers, originals, changes.patches(originals), strict=True):
            # The count keeps a patch from dropping a field that another process has just added.
            params = {"to": to, "altered": original.get("altered", 0)}
            copies.append(server.call(Call(path, COPY, params, patch, original["epoch"]), _UNTIMED).result)
    except Error as error:
        if copies and to == name:
            raise PartlyAppliedError(
                f"the first {len(copies)} shards were altered, and the same call can finish the rest: {error}"
            ) from error
        for server, copy in zip(servers, copies, strict=False):
            with suppress(Error):
                server.call_on_epoch(Call(copy_path, DELETE), copy["epoch"])
        raise
    return copies
