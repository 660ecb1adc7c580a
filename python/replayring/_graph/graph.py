"""Graphs: traced from a function, and called like one."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._batch import Batch, with_epoch
from .._data.arrays import add_once, as_columns, flatten
from .._errors import Error
from .._fields import fields_json, parse_fields
from .._transport.call import Call, bare_epoch, open_call, resource_path
from .._transport.retry import Options
from .._transport.server import Server
from .._transport.verbs import DELETE, DESCRIBE, GET, RUN
from .structure import put_together, take_apart
from .trace import Trace, recording, refuse_in_graph
from .value import Value, as_value, operand

_NODE_ID = re.compile(r"\w+-\d+_*")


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
    ) -> None:
        self._server, self.name = server, str(description["name"])
        self._path = resource_path("graphs", self.name)
        # The table of each input and output that holds ids. An input for several has no one epoch.
        ids = description["ids"]
        self._id_inputs = {name: tables[0] for name, tables in ids["inputs"].items() if len(tables) == 1}
        self._id_outputs: Mapping[str, str] = ids["outputs"]
        # `outline` is the structure of the function's result, or ... for a graph that was opened by name.
        self._positional, self._outline, self._origins = positional, outline, origins or {}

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
        call = self._prepare({} if inputs is None else inputs)
        with _with_source_lines(self._origins):
            reply = self._server.call(call, Options(timeout))
        tensors = reply.result
        if self._id_outputs and reply.epoch:
            epochs = dict(item.split("=") for item in reply.epoch.split(","))
            for name, table in self._id_outputs.items():
                tensors[name] = with_epoch(tensors[name], epochs[table])
        return Batch(tensors) if self._outline is ... else put_together(self._outline, tensors)

    def info(self) -> dict[str, Any]:
        """Returns the definition, as a configuration file takes it, with its name and its results' types."""
        return dict(self._server.call(Call(self._path, DESCRIBE)).result)

    def delete(self) -> None:
        """Removes the graph."""
        self._server.call(Call(self._path, DELETE))

    def _prepare(self, inputs: Mapping[str, Any]) -> Call:
        """Returns the run, with the epochs of the ids among its inputs."""
        columns, epochs = as_columns(inputs), dict[str, dict[str, str]]()
        for name, value in flatten(inputs).items() if self._id_inputs else ():
            if (table := self._id_inputs.get(name)) and (epoch := getattr(value, "epoch", None)):
                epochs.setdefault(table, {})[name] = epoch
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
    fields = parse_fields(inputs)
    trace = Trace(server.url, fields)
    with recording(trace):
        traced = Batch({key: Value(key, field.dtype, len(field.shape)) for key, field in fields.items()})
        arguments = {top: traced[top] for top in (key.partition(".")[0] for key in fields)}
        leaves, outline = take_apart(function(**arguments))
        outputs = {key: operand(as_value(value)) for key, value in leaves.items()}
    definition = {"inputs": fields_json(fields), "nodes": trace.blocks[0], "outputs": outputs}
    with _with_source_lines(trace.origins):
        description = server.call(open_call(resource_path("graphs", name), definition)).result
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name in arguments]
    return Graph(server, description, positional, outline, trace.origins)


@contextmanager
def _with_source_lines(origins: Mapping[str, str]) -> Iterator[None]:
    """Adds to the server's error, for each node that it names, the line of Python that made the node."""
    try:
        yield
    except Error as error:
        named = dict.fromkeys(found for found in _NODE_ID.findall(str(error)) if found in origins)
        error.args = (str(error) + "".join(f"\n  {found}: {origins[found]}" for found in named),)
        raise
