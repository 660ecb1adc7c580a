"""The nodes that touch tables and variables, and `check`."""

from collections.abc import Mapping
from typing import Any

from .._batch import Batch
from .._data.arrays import add_once, flatten
from .._data.spec import TableSpec
from .._errors import InvalidError
from .._fields import HAS, Field, axis_of
from .._ragged import LENGTH, Ragged
from .._transport.server import Server, Target
from .._transport.verbs import FIELDS, FUTURES, OLD_VALUES, STEP_MASKS, Verb
from . import ragged
from .trace import Trace, current
from .value import Value, apply, operand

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
    inputs = _with_lengths(table, flatten(rows))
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
    types = _select(table, _result_types(table, verb, inputs, keys), wanted)
    results = {name: Value(f"{node_id}.{name}", *kind) for name, kind in types.items()}
    return Batch(ragged.group(results, table.fields))


def _with_lengths(table: TableSpec, inputs: dict[str, Any]) -> dict[str, Any]:
    """Takes each Ragged apart. Where an axis has lengths from several places, the run checks them."""
    if not table.ragged:
        return inputs
    for name, axis in table.ragged.axes.items():
        if name not in inputs or isinstance(rows := inputs[name], Value):
            continue
        if not (isinstance(rows, Ragged) and isinstance(rows.values, Value)):  # it is a constant
            rows = table.ragged.as_columns({name: rows})[name]
        inputs[name], known = rows.values, inputs.setdefault(LENGTH + axis, rows.lengths)
        if known is not rows.lengths:
            check(
                apply("eq", known, rows.lengths),
                f"{name!r} has other lengths than the rest of the axis {axis!r}",
            )
    return inputs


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
    fields: _Types = {
        name: (ragged.stored_as(field), (1 if axis_of(name, field) else axes) + len(field.shape))
        for name, field in table.fields.items()
    }
    # FIELD:A:B gives [n, steps], and FIELD:A gives [n].
    stepped = {item.partition(":")[0]: item.count(":") for item in keys.get("steps", ())}
    read = {name: (dtype, ndim - axes + stepped.get(name, axes)) for name, (dtype, ndim) in fields.items()}
    priority: _Types = {"_priority": ("float32", 1)}
    old = {name: kind for name, kind in (fields | priority).items() if name in inputs}
    grouping = dict.fromkeys(("_group", "_version") if table.group_size else (), ("int64", axes))
    is_leased = "lease" in table.consumers.get(keys.get("consumer", ""), ())

    def with_companions(some: _Types) -> _Types:
        own = {companion: name for name in some for companion in _companions(table, name)}
        return some | {c: ("bool" if c.startswith(HAS) else "int64", stepped.get(own[c], axes)) for c in own}

    possible: dict[str, _Types] = {
        FIELDS: with_companions(read) | grouping,
        OLD_VALUES: with_companions(old),
        "_lease": {"_lease": ("int64", 1)} if is_leased else {},
        "_group": {"_group": ("int64", 1)},
        FUTURES: {f"_future.{name}": fields[name] for name in keys.get("future", ()) if name in fields},
        STEP_MASKS: {f"_mask.{name}": ("bool", ndim) for name, ndim in stepped.items()},
        "_id": {"_id": ("int64", axes)},
        "_found": {"_found": ("bool", 1 if "_lease" in inputs else axes)},
        "_probability": {"_probability": ("float32", 1)},
        "_weight": {"_weight": ("float32", 1)},
        "_priority": priority if table.has_priorities else {},
        "_stream": {"_stream": ("int64", 1)} if table.has_streams else {},
        "_mask": {"_mask": ("bool", 2)} if table.has_windows else {},
        "_discount": {"_discount": ("float32", 1)} if "n_step" in keys else {},
    }
    return {name: kind for result in verb.results for name, kind in possible[result].items()}


def _companions(table: TableSpec, name: str) -> list[str]:
    """Returns the results that come with a field: its axis's lengths, and which rows have it."""
    if not (field := table.fields.get(name)):
        return []
    return [LENGTH + axis for axis in [axis_of(name, field)] if axis] + [HAS + name] * field.late


def _select(table: TableSpec, types: _Types, wanted: str | None) -> _Types:
    if wanted is None:
        return types
    names = wanted.split(",") if wanted else []
    for name in names:
        if name not in types:
            raise InvalidError(f"unknown field {name!r}, want one of {', '.join(types)}")
    names += [companion for name in names for companion in _companions(table, name)]
    always = {name for name in types if name.startswith("_") and not name.startswith((HAS, LENGTH))}
    return {name: kind for name, kind in types.items() if name in names or name in always}
