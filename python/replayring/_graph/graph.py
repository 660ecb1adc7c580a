"""Graphs: traced from a function, and called like one."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from .._batch import Batch
from .._data.arrays import add_once, as_columns
from .._errors import Error
from .._fields import fields_json, parse_fields
from .._transport.resource import Resource
from .._transport.server import Policy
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
        resource: Resource,
        name: str,
        positional: Sequence[str] = (),
        outline: Any = ...,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        self._resource, self._name = resource, name
        self._positional, self._outline, self._origins = positional, outline, origins or {}

    def __repr__(self) -> str:
        return f"Graph({self._name!r})"

    @property
    def name(self) -> str:
        return self._name

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        """Runs the graph, waiting for as long as its tables are not ready."""
        if len(args) > len(self._positional):
            raise TypeError(
                f"graph {self._name!r} takes {len(self._positional)} inputs by position, got {len(args)}"
            )
        for name, value in zip(self._positional, args, strict=False):
            add_once(inputs, name, value)
        return self.run(inputs)

    def run(self, inputs: Mapping[str, Any] | None = None, *, timeout: float | None = None) -> Any:
        """Runs the graph on a mapping of inputs, waiting up to `timeout` seconds for its tables."""
        refuse_in_graph("running another graph")
        body = as_columns({} if inputs is None else inputs)
        with _located(self._origins):
            tensors = self._resource.call("run", body, {}, Policy(timeout, changes=True)).tensors
        return Batch(tensors) if self._outline is ... else put_together(self._outline, tensors)

    def info(self) -> dict[str, Any]:
        """Returns the definition, as a configuration file takes it, with its name and its results' types."""
        return dict(self._resource.manage("GET"))

    def delete(self) -> None:
        """Removes the graph."""
        self._resource.manage("DELETE")


def build_graph(
    resource: Resource, name: str, inputs: Mapping[str, Any], function: Callable[..., Any]
) -> Graph:
    fields = parse_fields(inputs)
    trace = Trace(resource.server, fields)
    with recording(trace):
        traced = Batch({key: Value(key, field.dtype, len(field.shape)) for key, field in fields.items()})
        arguments = {top: traced[top] for top in (key.partition(".")[0] for key in fields)}
        leaves, outline = take_apart(function(**arguments))
        outputs = {key: operand(as_value(value)) for key, value in leaves.items()}
    with _located(trace.origins):
        resource.open({"inputs": fields_json(fields), "nodes": trace.blocks[0], "outputs": outputs})
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name in arguments]
    return Graph(resource, name, positional, outline, trace.origins)


@contextmanager
def _located(origins: Mapping[str, str]) -> Iterator[None]:
    """Follows the server's message with the line of Python that made each node that it names."""
    try:
        yield
    except Error as error:
        named = dict.fromkeys(found for found in _NODE_ID.findall(str(error)) if found in origins)
        error.args = (str(error) + "".join(f"\n  {found}: {origins[found]}" for found in named),)
        raise
