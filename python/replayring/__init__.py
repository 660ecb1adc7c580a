"""The client of replayring, a replay-buffer service for reinforcement learning. Start with `connect`."""

import importlib
from types import ModuleType

from ._batch import Batch
from ._batches import Batches, DrawnBatch
from ._checkpoint import Restored
from ._client import Client, connect
from ._consumers.batch import ConsumedBatch
from ._consumers.batches import ConsumerBatches
from ._consumers.consumer import Consumer
from ._consumers.groups import GroupId
from ._data.safetensors import CONTENT_TYPE
from ._errors import (
    AbortedError,
    AlreadyAppliedError,
    ConflictError,
    Error,
    ForbiddenError,
    InternalError,
    InvalidError,
    LeaseWarning,
    MalformedError,
    NotFoundError,
    NotReadyError,
    OutOfSpaceError,
    PartlyAppliedError,
    ShardWarning,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from ._fields import Field
from ._graph.control import cond, while_loop
from ._graph.graph import Graph
from ._graph.ops import check
from ._graph.results import Results
from ._graph.value import Value, constant
from ._mix import Mix, mix
from ._ragged import Ragged
from ._serve import PrivateClient, serve
from ._table import Table, encode
from ._variable import Assignment, Reading, Variable
from ._weights import Fetched, Weights
from ._writer import Writer

__version__ = "0.1.0"

__all__ = [
    "CONTENT_TYPE",
    "AbortedError",
    "AlreadyAppliedError",
    "Assignment",
    "Batch",
    "Batches",
    "Client",
    "ConflictError",
    "ConsumedBatch",
    "Consumer",
    "ConsumerBatches",
    "DrawnBatch",
    "Error",
    "Fetched",
    "Field",
    "ForbiddenError",
    "Graph",
    "GroupId",
    "InternalError",
    "InvalidError",
    "LeaseWarning",
    "MalformedError",
    "Mix",
    "NotFoundError",
    "NotReadyError",
    "OutOfSpaceError",
    "PartlyAppliedError",
    "PrivateClient",
    "Ragged",
    "Reading",
    "Restored",
    "Results",
    "ShardWarning",
    "Table",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "Value",
    "Variable",
    "Weights",
    "Writer",
    "check",
    "cond",
    "connect",
    "constant",
    "encode",
    "mix",
    "serve",
    "while_loop",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `replayring.aio` when it is first used, since asyncio is slow to import."""
    if name == "aio":
        return importlib.import_module(".aio", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
