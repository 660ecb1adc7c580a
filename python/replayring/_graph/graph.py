"""Graphs: traced from a function, and called like one."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from .._batch import Batch, RecentIds, epoch_for, with_epoch
from .._batches import checked_depth
from .._data.arrays import Array, add_once, as_array, as_columns, flatten
from .._data.axes import RaggedFields, ragged_fields
from .._data.spec import TableSpec
from .._data.torch import find_device, to_torch
from .._errors import Error
from .._fields import Field, fields_json, parse_fields
from .._transport.call import Call, Reply, bare_epoch, named_epochs, open_call, resource_path
from .._transport.retry import Options, deadline_after
from .._transport.server import Server
from .._transport.verbs import (
    ACK,
    APPEND,
    CONSUME,
    DELETE,
    DESCRIBE,
    EXPIRE,
    GET,
    OPEN,
    RELEASE,
    REMOVE,
    RENEW,
    RUN,
    SAMPLE,
    SEAL,
    UPDATE,
)
from . import ragged
from .results import Results, RunStream
from .structure import put_together, take_apart
from .trace import Trace, recording, refuse_in_graph
from .value import Value, as_value, operand

_NODE_ID = re.compile(r"\w+-\d+_*")
_TAKING_OPS = {REMOVE.name, CONSUME.name, OPEN.name}  # a run of these that nobody gets has a cost
_CHANGING_OPS = {
    *_TAKING_OPS,
    *(verb.name for verb in (APPEND, UPDATE, ACK, RENEW, RELEASE, SEAL, EXPIRE)),
    "assign",
    "assign_add",
}


class Graph:
    """A program on the server that runs atomically. Get one from `Client.graph`.

    A call returns what the traced function returned, with arrays in place of the traced values.
    A graph that was opened by name alone takes keywords, and returns a Batch of its outputs.
    """

    def __init__(
        self,
        server: Server,
        description: Mapping[str, Any],
        positional: Sequence[str] = (),
        outline: Any = ...,
        origins: Mapping[str, str] | None = None,
        recent_ids: Mapping[str, RecentIds] | None = None,
        ragged_inputs: RaggedFields | None = None,
    ) -> None:
        self._server, self.name = server, str(description["name"])
        self._path = resource_path("graphs", self.name)
        # The table of each input and output that holds ids. An input for several has no one epoch.
        ids = description["ids"]
        self._id_inputs = {name: tables[0] for name, tables in ids["inputs"].items() if len(tables) == 1}
        self._id_outputs: Mapping[str, str] = ids["outputs"]
        # Shared with the tables that the function used, so that ids which have lost their epoch get it back.
        tables = {*self._id_inputs.values(), *self._id_outputs.values()}
        self._recent_ids = {table: (recent_ids or {}).get(table) or RecentIds(None) for table in tables}
        # `outline` is the structure of the function's result, or ... for a graph that was opened by name.
        self._positional, self._outline, self._origins = positional, outline, origins or {}
        self._ragged_inputs = ragged_inputs

    def __repr__(self) -> str:
        return f"Graph({self.name!r})"

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        """Runs the graph, waiting for as long as its tables are not ready."""
        if len(args) > len(self._positional):
            raise TypeError(
                f"graph {self.name!r} takes {len(self._positional)} inputs by position, got {len(args)}"
            )
        for name, value in zip(self._positional, args, strict=False):
            add_once(inputs, name, value)
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Any:
        """Runs the graph on a mapping of inputs, waiting up to `timeout` seconds for its tables."""
        refuse_in_graph("running another graph")
        call = self._prepare(self._spread({} if inputs is None else inputs))
        with _with_source_lines(self._origins):
            return self._finish(self._server.call(call, Options(timeout)))

    def batches(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        prefetch: int | None = None,
        device: Any = None,
        timeout: float | None = None,
        **named: Any,
    ) -> Results:
        """Returns an endless iterator of the graph's results on these inputs, given as keywords or a mapping.

        When a result is returned, the next `prefetch` runs are already asked for: 3 by default, and none if
        the graph takes out or consumes rows, or opens groups. Each run is applied once. With a `device` the
        results hold torch tensors. `timeout` is for each run.
        """
        refuse_in_graph("running another graph")
        deadline_after(timeout)
        description, given = self.info(), self._copy_inputs(inputs, named)
        nodes = list(_all_nodes(description))
        dequeues, removes = self._dequeues(nodes), any(node["op"] in _TAKING_OPS for node in nodes)
        depth = checked_depth(0 if prefetch is None and removes else prefetch, dequeues)
        changes = dequeues or any(map(_is_change, nodes))
        convert = None
        if device is not None:
            results = description["results"].items()
            convert = to_torch(find_device(device), {name: Field(kind["dtype"]) for name, kind in results})
        stream = RunStream(self._server, self._prepare(given), self._id_inputs, changes, depth, timeout)
        return Results(self, stream, given, partial(self._finish, convert=convert))

    def info(self) -> dict[str, Any]:
        """Returns the definition, as a configuration file takes it, with its name and its results' types."""
        return dict(self._server.call(Call(self._path, DESCRIBE)).result)

    def delete(self) -> None:
        """Removes the graph."""
        self._server.call(Call(self._path, DELETE))

    def _dequeues(self, nodes: Sequence[Mapping[str, Any]]) -> bool:
        """Reports whether the graph takes rows that never come back: a queue's, or those with no lease."""
        readers = {
            (node["table"], node.get("consumer"))
            for node in nodes
            if node["op"] in (SAMPLE.name, CONSUME.name)
        }
        for table, consumer in readers:
            spec = TableSpec(self._server.call(Call(resource_path("tables", table), DESCRIBE)).result)
            if spec.draws_remove_rows or (consumer and "lease" not in spec.consumers.get(consumer, ())):
                return True
        return False

    def _spread(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return ragged.spread(inputs, self._ragged_inputs) if self._ragged_inputs else inputs

    def _finish(self, reply: Reply, convert: Callable[[Any], dict[str, Any]] | None = None) -> Any:
        arrays = reply.result
        tensors = convert(arrays) if convert else arrays
        for name, table in self._id_outputs.items():
            ids = with_epoch(arrays[name], dict(named_epochs(reply.epoch))[table])
            self._recent_ids[table].note(ids)
            if convert:
                tensors[name].epoch = ids.epoch
            else:
                tensors[name] = ids
        return Batch(tensors) if self._outline is ... else put_together(self._outline, tensors)

    def _explain(self, error: Error) -> None:
        _add_source_lines(error, self._origins)

    def _epoch_of(self, name: str, value: Any, array: Array) -> str | None:
        """Returns the epoch of an input that holds ids: the one that they carry, or else their table's."""
        if not (table := self._id_inputs.get(name)) or not array.size:
            return None
        return epoch_for(table, value) or self._recent_ids[table].epoch_of(array)

    def _copy_inputs(self, inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> dict[str, Any]:
        """Returns copies of the inputs by their flat names. Ids keep the epoch that they have now."""
        given, copies = flatten({} if inputs is None else inputs), dict[str, Any]()
        for name, value in flatten(named).items():
            add_once(given, name, value)
        for name, value in self._spread(given).items():
            array = np.array(as_array(name, value))
            epoch = self._epoch_of(name, value, array)
            copies[name] = with_epoch(array, epoch) if epoch else array
        return copies

    def _prepare(self, inputs: Mapping[str, Any]) -> Call:
        """Returns the run, with the epochs of the ids among its inputs."""
        columns, epochs = as_columns(inputs), dict[str, dict[str, str]]()
        for name, value in flatten(inputs).items() if self._id_inputs else ():
            if epoch := self._epoch_of(name, value, columns[name]):
                epochs.setdefault(self._id_inputs[name], {})[name] = epoch
        params = {}
        for table, by_input in epochs.items():
            epoch, *others = set(by_input.values())
            params[f"epoch.{table}"] = bare_epoch(epoch) if others else epoch
            for name, own in by_input.items() if others else ():
                # A run takes one timeline for a table, so each input's lost ids are taken out beforehand.
                ids = columns[name]
                get = Call(resource_path("tables", table), GET, {"fields": ""}, {"_id": ids.ravel()}, own)
                columns[name] = np.where(self._server.call(get).result["_found"].reshape(ids.shape), ids, -1)
        return Call(self._path, RUN, params, columns)


def build_graph(server: Server, name: str, inputs: Mapping[str, Any], function: Callable[..., Any]) -> Graph:
    declared = parse_fields(inputs)
    fields = ragged.declare(declared)
    trace = Trace(server.url, fields)
    with recording(trace):
        values = {key: Value(key, field.dtype, len(field.shape)) for key, field in fields.items()}
        traced = Batch(ragged.group(values, declared))
        arguments = {top: traced[top] for top in (key.partition(".")[0] for key in declared)}
        leaves, outline = take_apart(function(**arguments))
        outputs = {key: operand(as_value(value)) for key, value in leaves.items()}
    definition = {"inputs": fields_json(fields), "nodes": trace.blocks[0], "outputs": outputs}
    with _with_source_lines(trace.origins):
        description = server.call(open_call(resource_path("graphs", name), definition)).result
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name in arguments]
    return Graph(
        server, description, positional, outline, trace.origins, trace.recent_ids, ragged_fields(declared)
    )


def _all_nodes(block: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for node in block.get("nodes") or ():
        yield node
        for key in ("then", "else", "test", "body"):
            yield from _all_nodes(node.get(key) or {})


def _is_change(node: Mapping[str, Any]) -> bool:
    return node["op"] in _CHANGING_OPS or (node["op"] == SAMPLE.name and bool(node.get("in")))


@contextmanager
def _with_source_lines(origins: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except Error as error:
        _add_source_lines(error, origins)
        raise


def _add_source_lines(error: Error, origins: Mapping[str, str]) -> None:
    """Adds to the server's error, for each node that it names, the line of Python that made the node."""
    named = dict.fromkeys(found for found in _NODE_ID.findall(str(error)) if found in origins)
    error.args = (str(error) + "".join(f"\n  {found}: {origins[found]}" for found in named),)
