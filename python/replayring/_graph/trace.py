"""Records the nodes of a graph while its function runs."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from .._batch import RecentIds

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Block = list[dict[str, Any]]


class Trace:
    def __init__(self, url: str, inputs: Mapping[str, Any]) -> None:
        self.url = url  # of the graph's server
        self.blocks: list[Block] = [[]]  # a stack: the graph's own block, then open branches and loops
        self.origins: dict[str, str] = {}  # each node's line in the user's code
        self.recent_ids: dict[str, RecentIds] = {}  # of each table that it uses
        self._taken = {name.partition(".")[0] for name in inputs}

    def new_id(self, op: str) -> str:
        """Ids follow from the order of the nodes alone, so each process builds the same definition."""
        node_id = f"{op}-{len(self.origins)}"
        while node_id in self._taken:
            node_id += "_"
        self.origins[node_id] = _caller()
        return node_id

    def add(self, op: str, keys: Mapping[str, Any], node_id: str | None = None) -> str:
        node_id = node_id or self.new_id(op)
        self.blocks[-1].append({"id": node_id, "op": op, **keys})
        return node_id

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Sends new nodes to this block until the `with` ends."""
        self.blocks.append(block)
        try:
            yield block
        finally:
            self.blocks.pop()


_current: ContextVar[Trace | None] = ContextVar("replayring.trace", default=None)

tracing = _current.get


@contextmanager
def recording(trace: Trace) -> Iterator[None]:
    token = _current.set(trace)
    try:
        yield
    finally:
        _current.reset(token)


def current(what: str) -> Trace:
    trace = tracing()
    if trace is None:
        raise TypeError(f"{what} works only inside a function that client.graph is tracing")
    return trace


def refuse_in_graph(what: str) -> None:
    if tracing():
        raise TypeError(f"{what} cannot be part of a graph: call it outside the graph's function")


def _caller() -> str:
    """Describes the innermost line on the stack that is neither ours nor NumPy's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if not file.startswith(_PACKAGE) and not module.startswith("numpy."):
            return f'File "{file}", line {line}: {linecache.getline(file, line).strip()}'
    return ""
