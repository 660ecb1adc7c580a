"""Variables."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ._data.arrays import Array, as_array
from ._errors import ConflictError, Error, InvalidError, NotFoundError
from ._fields import Field
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._transport.call import Call, Reply, bare_epoch, resource_path
from ._transport.retry import Options
from ._transport.server import Server
from ._transport.verbs import ASSIGN, DELETE, DESCRIBE, READ


class Reading(NamedTuple):
    value: Array
    version: int


class Assignment(NamedTuple):
    old: Array
    new: Array
    version: int


class Versions:
    """Remembers the epoch in which versions were given out, since one from before a restore means nothing."""

    def __init__(self, epoch: str | None) -> None:
        # The last version with its epoch, and the same for the epoch before.
        self._given: tuple[tuple[str | None, int], ...] = ((epoch, -1), (None, -1))

    def note(self, epoch: str | None, version: int) -> int:
        last, earlier = self._given
        self._given = (epoch, version), (earlier if epoch == last[0] else last)
        return version

    def epoch_of(self, version: int | None) -> str | None:
        """A later version than the last one given out may come from a later timeline."""
        (epoch, last), (earlier_epoch, earlier) = self._given
        if version is None:
            return None
        if version <= last:
            return epoch
        return earlier_epoch if version == earlier else bare_epoch(epoch)

    def wait(self, server: Server, call: Call, after: int | None, timeout: float | None) -> Reply:
        """Makes a call wait for a version above `after`, unless the variable has been restored since."""
        if after is not None:
            waiting = call.replace(params={"after": after}, epoch=self.epoch_of(after))
            with suppress(ConflictError):
                return server.call(waiting, Options(timeout))
        return server.call(call, Options(timeout))


class Variable:
    """A tensor on the server, with a version that counts the runs that assigned to it.

    Get one from `Client.variable`. In a graph's function, its methods add a node and return traced values.
    """

    def __init__(self, server: Server, description: Mapping[str, Any]) -> None:
        self.name: str = description["name"]
        self._server, self._path = server, resource_path("variables", self.name)
        self._adopt(description)
        self._versions = Versions(description["epoch"])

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
        reply = self._versions.wait(self._server, Call(self._path, READ), after, timeout)
        if "value" not in reply.result:
            raise InvalidError(f"variable {self.name!r} holds weights: open it with client.weights")
        return Reading(reply.result["value"], self._note(reply))

    def assign(self, value: Any, *, if_version: int | None = None) -> Assignment:
        """Replaces the value. With `if_version`, raises AbortedError unless that is the current version."""
        if tracing():
            if if_version is not None:
                ops.check(self.get().version == if_version, f"variable {self.name} has changed")
            return Assignment(*ops.assign(self._server, self.name, self._field, "assign", value))
        inputs = {"value": as_array("value", value)}
        epoch = self._versions.epoch_of(if_version)
        reply = self._server.call(Call(self._path, ASSIGN, {"if_version": if_version}, inputs, epoch))
        return Assignment(reply.result["old"], reply.result["new"], self._note(reply))

    def assign_add(self, value: Any) -> Assignment:
        """Adds to the value, with broadcasting. Only inside a graph's function."""
        return Assignment(*ops.assign(self._server, self.name, self._field, "assign_add", value))

    def delete(self) -> None:
        """Removes the variable. The server refuses while a graph uses it."""
        refuse_in_graph("delete")
        self._server.call(Call(self._path, DELETE))

    def _adopt(self, description: Mapping[str, Any]) -> None:
        self._field = Field(description["dtype"], tuple(description["shape"]))
        self.dtype, self.shape = self._field
        self._epoch: str | None = description["epoch"]

    def _note(self, reply: Reply) -> int:
        """Returns the reply's version. With another epoch, the dtype and the shape may be new too."""
        if bare_epoch(reply.epoch) != self._epoch:
            with suppress(Error):  # the call has succeeded, and the next one asks again
                self._adopt(describe_variable(self._server, self.name))
        return self._versions.note(reply.epoch, int(reply.result["_version"]))


def describe_variable(server: Server, name: str) -> Mapping[str, Any]:
    """Uses the listing: a variable's own route gives its value, in which bfloat16 looks like float32."""
    for found in server.call(Call("/v1/variables", DESCRIBE)).result["variables"]:
        if found["name"] == name:
            return dict(found)
    raise NotFoundError(f"there is no variable {name!r}")
