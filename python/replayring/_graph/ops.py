"""The nodes that touch tables and variables, and `check`."""

from collections.abc import Mapping
from typing import Any

from .._batch import Batch
from .._data.arrays import add_once, flatten
from .._errors import InvalidError
from .._fields import ROW_EXTRAS, Field, parse_fields
from .._transport.resource import Resource, Store
from .trace import Trace, current
from .value import Value, operand

_Types = dict[str, tuple[str, int]]  # the dtype and the number of axes of each result


def check(flag: Any, message: str) -> None:
    """Fails the run with AbortedError and this message, undoing it, unless every flag is true."""
    current("check").add("check", {"in": [operand(flag)], "message": message})


def size(store: Store, name: str) -> Any:
    return Value(_trace_for(store, name, "size").add("size", {"table": name}), "int64", 0)


def read(resource: Resource, name: str, field: Field) -> tuple[Any, Any]:
    node_id = _trace_for(resource, name, "read").add("read", {"variable": name})
    return Value(node_id, field.dtype, len(field.shape)), Value(f"{node_id}._version", "int64", 0)


def assign(resource: Resource, name: str, field: Field, op: str, value: Any) -> tuple[Any, Any, Any]:
    node_id = _trace_for(resource, name, op).add(op, {"variable": name, "in": [operand(value)]})
    old, new = (Value(f"{node_id}.{result}", field.dtype, len(field.shape)) for result in ("old", "new"))
    return old, new, Value(f"{node_id}._version", "int64", 0)


def table_op(
    store: Store,
    description: Mapping[str, Any],
    op: str,
    rows: Mapping[str, Any],
    extras: Mapping[str, Any],
    params: Mapping[str, Any],
) -> Batch:
    trace = _trace_for(store, description["name"], op)
    inputs = flatten(rows)
    for name, value in extras.items():
        if value is not None:
            add_once(inputs, name, value)
    given = {key: value for key, value in params.items() if value is not None}
    wanted = given.pop("fields", None)
    keys = {key: value if isinstance(value, str) else operand(value) for key, value in given.items()}
    if "future" in keys:
        keys["future"] = keys["future"].split(",")
    if inputs:
        keys["in"] = {name: operand(value) for name, value in inputs.items()}
    node_id = trace.add(op, {"table": description["name"], **keys})
    types = _select(_result_types(description, op, inputs, keys), wanted)
    return Batch({name: Value(f"{node_id}.{name}", *kind) for name, kind in types.items()})


def _trace_for(store: Store, name: str, op: str) -> Trace:
    trace = current(op)
    if not isinstance(store, Resource) or store.server.url != trace.server.url:
        raise InvalidError(f"{name!r} is not on {trace.server.url} alone, and a graph runs on one server")
    return trace


def _result_types(
    table: Mapping[str, Any], op: str, inputs: Mapping[str, Any], keys: Mapping[str, Any]
) -> _Types:
    """Mirrors the routes' replies, so that a traced batch has the names of a real one."""
    lead = 2 if op == "sample" and table.get("sequence") else 1
    if "_id" in inputs:
        ids = inputs["_id"]
        lead = max(1, (ids if isinstance(ids, Value) else operand(ids)).ndim)
    fields: _Types = {n: (f.dtype, lead + len(f.shape)) for n, f in parse_fields(table["fields"]).items()}
    extras: _Types = {name: (field.dtype, 1) for name, field in ROW_EXTRAS.items()}
    kept = {"_priority": extras["_priority"]} if table["sampler"]["kind"] == "prioritized" else {}
    if op == "append":
        return {"_id": ("int64", 1)}
    if op == "update":
        return {n: kind for n, kind in (fields | extras).items() if n in inputs} | {"_found": ("bool", lead)}
    if op == "get":
        return fields | kept | {"_found": ("bool", lead)}
    if op == "scan":
        if table.get("episodes") is not None or table.get("frames"):
            kept["_stream"] = extras["_stream"]
        return fields | kept | {"_id": ("int64", 1)}
    types = fields | {"_id": ("int64", lead), "_probability": ("float32", 1), "_weight": ("float32", 1)}
    if lead == 2:
        types["_mask"] = ("bool", 2)
    if "n_step" in keys:
        types["_discount"] = ("float32", 1)
    return types | {f"_future.{name}": fields[name] for name in keys.get("future", ()) if name in fields}


def _select(types: _Types, wanted: str | None) -> _Types:
    if wanted is None:
        return types
    names = wanted.split(",") if wanted else []
    for name in names:
        if name not in types:
            raise InvalidError(f"unknown field {name!r}, want one of {', '.join(types)}")
    return {name: kind for name, kind in types.items() if name in names or name.startswith("_")}
