"""Variables."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ._data.arrays import Array, as_array
from ._fields import Field
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._transport.call import Call, bare_epoch, resource_path
from ._transport.retry import Options
from ._transport.server import Server
from ._transport.verbs import ASSIGN, DELETE, READ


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

    def __init__(self, server: Server, description: Mapping[str, Any]) -> None:
        self.name: str = description["name"]
        self._server, self._path = server, resource_path("variables", self.name)
        self._field = Field(description["dtype"], tuple(description["shape"]))
        self.dtype, self.shape = self._field
        self._last: tuple[str | None, int] = (
            description["epoch"],
            -1,
        )  # the last version given out, and its epoch

    def __repr__(self) -> str:
        return f"Variable({self.name!r})"

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(f"variable {self.name!r} is not a value: write variable.read()")

    def read(self) -> Array:
        """Returns the value."""
        return self.get().value

    def get(self, *, after: int | None = None, timeout: float | None = None) -> Reading:
        """Returns the value and its version, first waiting for a version above `after`."""
        if after is not None:
            refuse_in_graph("get(after=)")
        if tracing():
            return Reading(*ops.read(self._server, self.name, self._field))
        call = Call(self._path, READ, {"after": after}, epoch=self._epoch_of(after))
        tensors = self._call(call, timeout)
        return Reading(tensors["value"], int(tensors["_version"]))

    def assign(self, value: Any, *, if_version: int | None = None) -> Assignment:
        """Replaces the value. With `if_version`, raises AbortedError unless that is the current version."""
        if tracing():
            if if_version is not None:
                ops.check(self.get().version == if_version, f"variable {self.name} has changed")
            return Assignment(*ops.assign(self._server, self.name, self._field, "assign", value))
        inputs = {"value": as_array("value", value)}
        epoch = self._epoch_of(if_version)
        tensors = self._call(Call(self._path, ASSIGN, {"if_version": if_version}, inputs, epoch))
        return Assignment(tensors["old"], tensors["new"], int(tensors["_version"]))

    def assign_add(self, value: Any) -> Assignment:
        """Adds to the value, with broadcasting. Only inside a graph's function."""
        return Assignment(*ops.assign(self._server, self.name, self._field, "assign_add", value))

    def delete(self) -> None:
        """Removes the variable. The server refuses while a graph uses it."""
        refuse_in_graph("delete")
        self._server.call(Call(self._path, DELETE))

    def _call(self, call: Call, timeout: float | None = 0) -> Any:
        reply = self._server.call(call, Options(timeout))
        self._last = reply.epoch, int(reply.result["_version"])
        return reply.result

    def _epoch_of(self, version: int | None) -> str | None:
        """A later version than the last one given out may come from a later timeline."""
        epoch, last = self._last
        if version is None:
            return None
        return epoch if version <= last else bare_epoch(epoch)
