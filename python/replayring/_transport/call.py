"""A call, and the two answers that it can get."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

from .._data.arrays import Columns
from .._errors import Error, InvalidError
from .verbs import CREATE, DESCRIBE, Verb

Body = Sequence[bytes | memoryview]


class Inputs(Protocol):
    """Tensors that have a quicker way to a server than being encoded as NumPy arrays."""

    def encode(self, channel: Any) -> tuple[Body, str]:
        """Returns the body, and the places of any inputs that it put in the channel's slot on a GPU."""

    def columns(self) -> Columns:
        """Returns them as NumPy arrays, to be split over shards."""


@dataclass(slots=True)  # quicker to make than a NamedTuple, as Reply is
class Call:
    """One request to a table, a variable or a graph. Nothing in it may be modified once it is sent.

    The seed and the epoch are apart from the other parameters because they differ from step to step of a
    loop. A channel encodes the rest only once for calls that share the same objects.
    """

    path: str
    verb: Verb
    params: Mapping[str, Any] = field(default_factory=dict)  # those that are None are left out
    inputs: Any = None  # Columns, Inputs, or the document of a JSON verb
    epoch: str | None = None  # of the ids or the version that it names
    seed: Any = None

    @property
    def route(self) -> str:
        return f"{self.path}/{self.verb.name}" if self.verb.name else self.path

    def replace(self, **changes: Any) -> "Call":
        return replace(self, **changes)

    def columns(self) -> Columns:
        inputs: Columns | Inputs = self.inputs
        return inputs if isinstance(inputs, dict) else inputs.columns()


@dataclass(slots=True)
class Reply:
    result: Any  # tensors by name, or the document of a JSON verb
    epoch: str | None


class Refusal(NamedTuple):
    status: int
    error: Error


def resource_path(collection: str, name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidError(f"the name is {name!r}, want a string that is not empty")
    return f"/v1/{collection}/{quote(name, safe='')}"


def open_call(path: str, definition: Mapping[str, Any] | None) -> Call:
    """Returns the call that describes a resource. With a definition, it first creates one that is absent."""
    return Call(path, DESCRIBE if definition is None else CREATE, inputs=definition)
