"""The nodes that touch tables and variables, and `check`."""

from collections.abc import Mapping
from typing import Any

from .._batch import Batch
from .._data.arrays import add_once, flatten
from .._data.spec import TableSpec
from .._errors import InvalidError
from .._fields import Field
from .._transport.server import Server, Target
from .._transport.verbs import FIELDS, FUTURES, OLD_VALUES, STEP_MASKS, Verb
from .trace import Trace, current
from .value import Value, operand

_Named = Mapping[str, Any]
_Types = dict[str, tuple[str, int]]  # the dtype and the number of axes of each result


def check(flag: Any, message: str) -> None:
    """Fails the run with AbortedError and this message, undoing it, unless every flag is true."""
    current("check").add("check", {"in": [operand(flag)], "message": message})


def size(target: Target, name: str) -> Any:
    return Value(_trace_for(target, name, "size").add("size", {"table": name}), "int64", 0)


def read(target: Target, name: str, field: Field) -> tuple[Any, Any]:
    node_id = _trace_for(target, name, "read").add("read", {"variable": name})
    return Value(node_id, field.dtype, len(field.shape)), Value(f"{node_id}._version", "int64", 0)


def assign(target: Target, name: str, field: Field, op: str, value: Any) -> tuple[Any, Any, Any]:
    node_id = _trace_for(target, name, op).add(op, {"variable": name, "in": [operand(value)]})
    old, new = (Value(f"{node_id}.{result}", field.dtype, len(field.shape)) for result in ("old", "new"))
    return old, new, Value(f"{node_id}._version", "int64", 0)


def table_op(
    target: Target, table: TableSpec, verb: Verb, rows: _Named, extras: _Named, params: _Named
) -> Batch:
    """Adds a node for a table's verb, and returns its results under the names that a real reply has."""
    trace = _trace_for(target, table.name, verb.name)
    inputs = flatten(rows)
    for name, value in extras.items():
        if value is not None:
            add_once(inputs, name, value)
    given = {key: value for key, value in params.items() if value is not None}
    wanted = given.pop("fields", None)
    keys = {key: value if isinstance(value, str) else operand(value) for key, value in given.items()}
    keys |= {key: given[key].split(",") for key in ("future", "steps") if key in given}
    if inputs:
        keys["in"] = {name: operand(value) for name, value in inputs.items()}
    node_id = trace.add(verb.name, {"table": table.name, **keys})
    types = _select(_result_types(table, verb, inputs, keys), wanted)
    return Batch({name: Value(f"{node_id}.{name}", *kind) for name, kind in types.items()})


def _trace_for(target: Target, name: str, op: str) -> Trace:
    trace = current(op)
    if not isinstance(target, Server) or target.url != trace.url:
        raise InvalidError(f"{name!r} is not on {trace.url} alone, and a graph runs on one server")
    return trace


def _result_types(table: TableSpec, verb: Verb, inputs: _Named, keys: _Named) -> _Types:
    """Returns those of the verb's results that this table and these arguments give."""
    axes = 2 if table.has_windows and "_mask" in verb.results else 1  # leading axes: [n] or [n, length]
    if "_id" in inputs:
        ids = inputs["_id"]
        axes = max(1, (ids if isinstance(ids, Value) else operand(ids)).ndim)
    fields: _Types = {name: (field.dtype, axes + len(field.shape)) for name, field in table.fields.items()}
    # FIELD:A:B gives [n, steps], and FIELD:A gives [n].
    stepped = {item.partition(":")[0]: item.count(":") for item in keys.get("steps", ())}
    read = {name: (dtype, ndim - axes + stepped.get(name, axes)) for name, (dtype, ndim) in fields.items()}
    priority: _Types = {"_priority": ("float32", 1)}
    possible: dict[str, _Types] = {
        FIELDS: read,
        OLD_VALUES: {name: kind for name, kind in (fields | priority).items() if name in inputs},
        FUTURES: {f"_future.{name}": fields[name] for name in keys.get("future", ()) if name in fields},
        STEP_MASKS: {f"_mask.{name}": ("bool", ndim) for name, ndim in stepped.items()},
        "_id": {"_id": ("int64", axes)},
        "_found": {"_found": ("bool", axes)},
        "_probability": {"_probability": ("float32", 1)},
        "_weight": {"_weight": ("float32", 1)},
        "_priority": priority if table.has_priorities else {},
        "_stream": {"_stream": ("int64", 1)} if table.has_streams else {},
        "_mask": {"_mask": ("bool", 2)} if table.has_windows else {},
        "_discount": {"_discount": ("float32", 1)} if "n_step" in keys else {},
    }
    return {name: kind for result in verb.results for name, kind in possible[result].items()}


def _select(types: _Types, wanted: str | None) -> _Types:
    if wanted is None:
        return types
    names = wanted.split(",") if wanted else []
    for name in names:
        if name not in types:
            raise InvalidError(f"unknown field {name!r}, want one of {', '.join(types)}")
    return {name: kind for name, kind in types.items() if name in names or name.startswith("_")}
