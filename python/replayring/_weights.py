"""Weights: a model's whole state, which one process publishes and others fetch."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, get_args

import numpy as np

from ._data import safetensors, trees
from ._data.arrays import is_bfloat16
from ._data.layout import stored_dtype
from ._errors import AbortedError, ForbiddenError, InvalidError
from ._fields import Field
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._transport.call import Body, Call, open_call, resource_path
from ._transport.retry import SILENCE_SECONDS, Options, deadline_after
from ._transport.server import Server
from ._transport.verbs import DELETE, FETCH, LAYOUT, PUBLISH, READ, Verb
from ._variable import Versions

_NO_VERSION = -1
_LARGE_BYTES = 16 << 20  # from here on, shared memory repays the time that it takes to map
_SLOWEST_LOG = 10e6  # bytes a second. A server with a data directory is silent while it logs a version


class Fetched(NamedTuple):
    version: int
    state: Any


class _File(NamedTuple):
    """A safetensors file in pieces, as a call's inputs."""

    pieces: Body

    def encode(self, _channel: object) -> tuple[Body, str]:
        return self.pieces, ""


class Weights:
    """Any number of tensors on the server, with one version. Get them from `Client.weights`."""

    def __init__(self, server: Server, name: str, state: Any, framework: trees.Framework | None) -> None:
        if framework is not None and framework not in get_args(trees.Framework):
            raise InvalidError(f'framework is {framework!r}, want "numpy", "torch" or "jax"')
        self.name, self._server, self._path = name, server, resource_path("variables", name)
        # With no state to go by, these are as the weights' creator left them in the metadata.
        self._framework, self._tree = framework, None
        self._numpy_bfloat16: Any = None
        self._versions = Versions(None)
        if state is None:
            self._bytes = _bytes_in(server.call(Call(self._path, LAYOUT)).result)
            return
        self._tree, arrays = trees.split(state)
        self._framework = framework or trees.framework_of(arrays)
        halves = (x.dtype for x in arrays.values() if is_bfloat16(x) and isinstance(x.dtype, np.dtype))
        self._numpy_bfloat16 = next(halves, None)
        description = server.call(open_call(self._path, _definition(self._tree, arrays))).result
        self._versions, self._bytes = Versions(description["epoch"]), description["shape"][0]
        if description["weights"]["version"] == _NO_VERSION:
            with suppress(AbortedError, ForbiddenError):  # another process came first, or a trainer will come
                self.publish(state, if_version=_NO_VERSION)

    def __repr__(self) -> str:
        return f"Weights({self.name!r})"

    def publish(self, state: Any, *, if_version: int | None = None) -> int:
        """Makes `state` the next version, and returns that. Its arrays must not change during the call.

        With `if_version`, raises AbortedError unless that is the current version.
        """
        refuse_in_graph("publish")
        _, arrays = trees.split(state)
        bits = {name: (trees.dtype_of(name, x), trees.host_bits(name, x)) for name, x in arrays.items()}
        file, epoch = _File(safetensors.encode_bits(bits)), self._versions.epoch_of(if_version)
        call = Call(self._path, self._sized(PUBLISH), {"if_version": if_version}, file, epoch)
        reply = self._server.call(call, Options(silence=SILENCE_SECONDS + self._bytes / _SLOWEST_LOG))
        return self._versions.note(reply.epoch, reply.result.version)

    def fetch(self, *, after: int | None = None, timeout: float | None = None) -> Fetched:
        """Returns the newest version and its state, first waiting for a version above `after`.

        The state has memory of its own. After a restore the wait ends at once, and the version may be lower.
        """
        refuse_in_graph("fetch")
        if self._bytes < _LARGE_BYTES:
            reply = self._versions.wait(self._server, Call(self._path, FETCH), after, timeout)
        else:  # wait first, so that waiting actors hold no shared memory
            deadline = deadline_after(timeout)
            self._versions.wait(
                self._server, Call(self._path, READ), _NO_VERSION if after is None else after, timeout
            )
            options = Options(max(0.0, deadline - time.monotonic()))
            reply = self._server.call(Call(self._path, self._sized(FETCH)), options)
        bits, metadata = safetensors.decode_bits(reply.result.file)
        framework = self._framework or trees.installed_or_numpy(metadata.get("framework"))
        arrays = {
            name: trees.from_bits(array, dtype, framework, self._numpy_bfloat16)
            for name, (dtype, array) in bits.items()
        }
        tree = self._tree
        if tree is None or arrays.keys() != set(tree.names):  # a restore may have brought others
            tree = trees.tree_from_json(metadata.get("tree"), list(arrays))
        return Fetched(self._versions.note(reply.epoch, reply.result.version), tree.fill(arrays))

    def version(self) -> int:
        """Returns the current version, or -1 if there is none yet. In a graph's function it adds a node."""
        if tracing():
            version: int = ops.read(self._server, self.name, Field("uint8"))[1]
            return version
        return int(self._server.call(Call(self._path, READ)).result["_version"])

    def delete(self) -> None:
        """Removes the weights. The server refuses while a graph uses them."""
        refuse_in_graph("delete")
        self._server.call(Call(self._path, DELETE))

    def _sized(self, verb: Verb) -> Verb:
        return verb._replace(is_large=self._bytes >= _LARGE_BYTES)


def _bytes_in(definition: Mapping[str, Any]) -> int:
    return sum(math.prod(t["shape"]) * stored_dtype(t["dtype"]).itemsize for t in definition["tensors"])


def _definition(tree: trees.Tree, arrays: Mapping[str, Any]) -> dict[str, Any]:
    metadata = {"framework": trees.framework_of(arrays), "tree": tree.to_json()}
    return {
        "tensors": [
            {"name": name, "dtype": trees.dtype_of(name, array), "shape": tuple(array.shape)}
            for name, array in arrays.items()
        ],
        "metadata": {key: value for key, value in metadata.items() if value is not None},
    }
