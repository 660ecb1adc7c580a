"""A call, and the two answers that it can get."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import quote

from .._data.arrays import Array, Columns
from .._errors import BY_CODE, Error, InvalidError, UnavailableError
from .verbs import CREATE, DESCRIBE, Verb

if TYPE_CHECKING:
    from .transfer import Download, Upload

Body = Sequence[bytes | memoryview]

_GATEWAY_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


class Inputs(Protocol):
    """Tensors that have a quicker way to a server than being encoded as NumPy arrays."""

    def encode(self, channel: Any) -> tuple[Body, str]:
        """Returns the body, and the places of any inputs that it put in the channel's slot on a GPU."""

    def columns(self) -> Columns:
        """Returns them as NumPy arrays, to be split over shards."""


@dataclass(slots=True)  # quicker to make than a NamedTuple, as Reply is
class Call:
    """One request to a table, a variable or a graph. Nothing in it may be modified once it is sent.

    The epoch, the seed and the stamp are apart from the other parameters because they differ from step to
    step of a loop. A channel encodes the rest only once for calls that share the same objects.
    """

    path: str
    verb: Verb
    params: Mapping[str, Any] = field(default_factory=dict)  # those that are None are left out
    inputs: Any = None  # Columns, Inputs, or the document of a JSON verb
    epoch: str | None = None  # of the ids or the version that it names
    seed: Any = None
    # A writer's name and a seq of the caller's own, for priorities. Sending such a call again, or a later
    # one, does no harm. The server keeps no reply, so a repeat raises AlreadyAppliedError.
    stamp: tuple[str, int] | None = None
    transfer: "Download | Upload | None" = None  # a file that takes the reply's body, or gives the request's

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
    epoch: str | None  # with its timeline, as EPOCH.TIMELINE, and then .COUNT if the table was altered


class Streamed(NamedTuple):
    """The result of a publish or a fetch."""

    version: int
    file: Array | None = None


class Refusal(NamedTuple):
    status: int
    error: Error
    applied: bool | None = None  # whether its writer's seq is in effect, if the server looked that up
    is_foreign: bool = False  # it comes from a proxy, which may have passed the request on


def read_refusal(status: int, body: bytes) -> Refusal:
    """Reads an error's body, which may come from a proxy and not be problem+json."""
    try:
        problem = json.loads(body)
        return Refusal(status, BY_CODE.get(problem["code"], Error)(problem["detail"]), problem.get("applied"))
    except (ValueError, KeyError, TypeError):
        kind = UnavailableError if status in _GATEWAY_STATUSES else Error
        return Refusal(status, kind(f"HTTP status {status}: {body[:200]!r}"), is_foreign=True)


def bare_epoch(epoch: str | None) -> str | None:
    """Drops the timeline from an epoch, or from each of several shards' epochs."""
    return epoch and ",".join(part.partition(".")[0] for part in epoch.split(","))


@lru_cache(maxsize=64)
def revision_of(epoch: str | None) -> str:
    """Drops only the timeline from an epoch. The rest changes when a table is altered, restored or remade."""
    return re.sub(r"(^|,)(\w*)\.\w+", r"\1\2", epoch or "")


@lru_cache(maxsize=64)
def named_epochs(epoch: str | None) -> tuple[tuple[str, str], ...]:
    """Splits the NAME=EPOCH,... of a graph or a mix. A sharded table's epoch has commas of its own."""
    pieces = re.split(r"(?:^|,)([\w-]+)=", epoch or "")
    return tuple(zip(pieces[1::2], pieces[2::2], strict=True))


def resource_path(collection: str, name: str) -> str:
    if not isinstance(name, str) or not name:
        raise InvalidError(f"the name is {name!r}, want a string that is not empty")
    return f"/v1/{collection}/{quote(name, safe='')}"


def open_call(path: str, definition: Mapping[str, Any] | None) -> Call:
    """Returns the call that describes a resource. With a definition, it first creates one that is absent."""
    return Call(path, DESCRIBE if definition is None else CREATE, inputs=definition)
