"""Variables."""

from typing import Any, NamedTuple

from ._data.arrays import Array, as_array
from ._fields import Field
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._transport.resource import Resource
from ._transport.server import Policy


class Reading(NamedTuple):
    value: Array
    version: int


class Assignment(NamedTuple):
    old: Array
    new: Array
    version: int


class Variable:
    """A tensor on the server, with a version that counts the runs that assigned to it.

    Get one from `Client.variable`. In a graph's function, its methods add a node and return traced values.
    """

    def __init__(self, resource: Resource, name: str, field: Field, epoch: str | None) -> None:
        self._resource, self._name, self._field = resource, name, field
        self._epoch = epoch  # of the last version given out

    def __repr__(self) -> str:
        return f"Variable({self._name!r})"

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(f"variable {self._name!r} is not a value: write variable.read()")

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> str:
        return self._field.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._field.shape

    def read(self) -> Array:
        """Returns the value."""
        return self.get().value

    def get(self, *, after: int | None = None, timeout: float | None = None) -> Reading:
        """Returns the value and its version, first waiting for a version above `after`."""
        if after is not None:
            refuse_in_graph("get(after=)")
        if tracing():
            return Reading(*ops.read(self._resource, self._name, self._field))
        params = {} if after is None else {"after": after, "epoch": self._epoch}
        tensors, self._epoch = self._resource.call("", {}, params, Policy(timeout))
        return Reading(tensors["value"], int(tensors["_version"]))

    def assign(self, value: Any, *, if_version: int | None = None) -> Assignment:
        """Replaces the value. With `if_version`, raises AbortedError unless that is the current version."""
        if tracing():
            if if_version is not None:
                ops.check(self.get().version == if_version, f"variable {self._name} has changed")
            return Assignment(*ops.assign(self._resource, self._name, self._field, "assign", value))
        params = {} if if_version is None else {"if_version": if_version, "epoch": self._epoch}
        body = {"value": as_array("value", value)}
        tensors, self._epoch = self._resource.call("assign", body, params, Policy(changes=True))
        return Assignment(tensors["old"], tensors["new"], int(tensors["_version"]))

    def assign_add(self, value: Any) -> Assignment:
        """Adds to the value, with broadcasting. Only inside a graph's function."""
        return Assignment(*ops.assign(self._resource, self._name, self._field, "assign_add", value))

    def delete(self) -> None:
        """Removes the variable. The server refuses while a graph uses it."""
        refuse_in_graph("delete")
        self._resource.manage("DELETE")
