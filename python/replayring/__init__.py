"""The client of replayring, a replay-buffer service for reinforcement learning. Start with `connect`."""

from ._batch import Batch
from ._batches import Batches, DrawnBatch
from ._checkpoint import Restored
from ._client import Client, connect
from ._data.safetensors import CONTENT_TYPE
from ._errors import (
    AbortedError,
    AlreadyAppliedError,
    ConflictError,
    Error,
    ForbiddenError,
    InternalError,
    InvalidError,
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
    "DrawnBatch",
    "Error",
    "Fetched",
    "Field",
    "ForbiddenError",
    "Graph",
    "InternalError",
    "InvalidError",
    "MalformedError",
    "Mix",
    "NotFoundError",
    "NotReadyError",
    "OutOfSpaceError",
    "PartlyAppliedError",
    "PrivateClient",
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
