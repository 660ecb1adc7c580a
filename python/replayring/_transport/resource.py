"""A table, a variable or a graph on one server."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from .._data.arrays import Columns
from .._data.safetensors import decode, encode
from .server import Policy, Request, Server, resource_path

WAITING_VERBS = ("", "append", "sample", "run")


class Reply(NamedTuple):
    tensors: Columns
    epoch: str | None


class Store(Protocol):
    """Where a table's rows are: on one server, or spread over several."""

    def call(self, verb: str, tensors: Columns, params: Mapping[str, Any], policy: Policy) -> Reply:
        """Runs a data route."""

    def manage(self, method: str, document: Any = None) -> Any:
        """Describes (GET), retunes (PATCH) or removes (DELETE) the table."""

    def divide(self, rows: Columns) -> list[Columns]:
        """Splits rows into appends that each succeed or fail whole."""


class Resource:
    def __init__(self, server: Server, collection: str, name: str) -> None:
        self.server = server
        self.path = resource_path(collection, name)

    def call(self, verb: str, tensors: Columns, params: Mapping[str, Any], policy: Policy) -> Reply:
        """Runs a data route. The empty verb is a GET of the resource itself."""
        method, path = ("POST", f"{self.path}/{verb}") if verb else ("GET", self.path)
        body = encode(tensors) if tensors else ()
        request = Request(method, path, params, body, binary=True, needs_ready=verb in WAITING_VERBS)
        return self.send(request, policy)

    def send(self, request: Request, policy: Policy) -> Reply:
        response = self.server.send(request, policy)
        if response.tensors is not None:
            return Reply(response.tensors, response.epoch)
        return Reply(decode(response.body) if response.body.size else {}, response.epoch)

    def manage(self, method: str, document: Any = None, *, hasty: bool = False) -> Any:
        return self.server.json(method, self.path, document, hasty=hasty)

    def open(self, definition: Mapping[str, Any] | None, *, hasty: bool = False) -> Any:
        """Returns the description, first creating the resource if there is a definition and it is absent."""
        return self.manage("GET" if definition is None else "PUT", definition, hasty=hasty)

    def divide(self, rows: Columns) -> list[Columns]:
        return [rows]
