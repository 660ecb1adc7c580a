"""Appends and updates whose fields go from CUDA arrays to a table on the same GPU."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Columns, as_array, flatten
from .._data.layout import Place
from .._data.ragged_input import is_on_host, on_host
from .._data.safetensors import encode, with_lengths
from .._data.spec import TableSpec
from .._errors import Error
from .._ragged import values_of
from .._transport.call import Body, Call
from .._transport.retry import SILENCE_SECONDS
from .._transport.server import Server
from .._transport.shared import GPU_INPUTS_SLOT, SharedSession
from .._transport.slots import ALIGNMENT, with_headroom
from .._transport.verbs import APPEND
from .arrays import cuda_ordinal, view_of
from .dlpack import View
from .driver import open_gpu
from .fallback import NOT_LOCAL, SHARDED, FallbackWarning
from .slots import InputSlot, map_on_gpu

_REFUSED_SECONDS = 60.0  # how long to use the host after a GPU slot is refused


class GpuInputs:
    """Lets the calls of a table on a GPU take CUDA arrays without a copy to the host."""

    def __init__(self, spec: TableSpec) -> None:
        self._spec, self.fallback = spec, FallbackWarning(f"CUDA arrays for table {spec.name!r}")
        self._refused_until: dict[int, float] = {}  # by GPU

    def as_columns(self, rows: Mapping[str, Any], lead: tuple[int, ...] | None = None) -> Columns:
        """Leaves the fields that are CUDA arrays as they are.

        The server keeps ids, streams and priorities on the host, so reading those here spares it a wait.
        """
        if self._spec.ragged:
            return self._spec.ragged.as_columns(rows, lead, self._stays)
        columns = flatten(rows)
        for name, value in columns.items():
            if type(value) is np.ndarray or not self._stays(name, value):
                columns[name] = as_array(name, value)
        return columns

    def _stays(self, name: str, value: Any) -> bool:
        """Reports whether a value can stay on its GPU."""
        if name not in self._spec.fields:
            return False
        if cuda_ordinal(value) is None:
            self.fallback.warn_if_on_gpu(value, f"{name!r} is not one array on one GPU")
            return False
        return math.prod(value.shape) > 0

    def wrap(self, call: Call) -> Call:
        """Takes a call whose inputs came from `as_columns`, and returns one that a channel can encode."""
        arrays = {name: x for name, x in (call.inputs or {}).items() if not isinstance(x, np.ndarray)}
        if arrays and self._spec.ragged:
            arrays = {name: values_of(x) for name, x in arrays.items() if not is_on_host(x)}
        return call.replace(inputs=_CudaColumns(self, call, arrays)) if arrays else call

    def place(self, session: SharedSession, route: str, arrays: Mapping[str, Any]) -> list[Place]:
        """Copies the arrays that are on the table's GPU into the session's slot there."""
        by_gpu: dict[Any, dict[str, Any]] = {}
        for name, array in arrays.items():
            by_gpu.setdefault(cuda_ordinal(array), {})[name] = array
        for ordinal, neighbours in by_gpu.items():
            if time.monotonic() >= self._refused_until.get(ordinal, 0):
                try:
                    return self._fill(session, route, ordinal, neighbours)
                except Error as error:
                    self.fallback.warn(error)
                    self._refused_until[ordinal] = time.monotonic() + _REFUSED_SECONDS
        return []

    def _fill(
        self, session: SharedSession, route: str, ordinal: int, arrays: Mapping[str, Any]
    ) -> list[Place]:
        places: list[Place] = []
        views: list[View] = []  # kept until the block ends, which is when the copies are done
        size = 0
        with open_gpu(ordinal).borrow_stream() as stream:
            for name, array in arrays.items():
                view = view_of(array, stream)
                if view.dtype and view.is_compact:
                    views.append(view)
                    places.append({"name": name, "dtype": view.dtype, "shape": view.shape, "offset": size})
                    size += view.nbytes + -view.nbytes % ALIGNMENT
            if views:
                slot = self._slot(session, route, ordinal, size)
                for place, view in zip(places, views, strict=True):
                    stream.copy(slot.address + place["offset"], view.address, view.nbytes)
        return places

    def _slot(self, session: SharedSession, route: str, ordinal: int, size: int) -> InputSlot:
        """Returns the session's input slot, replacing it if it is too small or on another GPU."""
        slot, home = session.gpu_inputs, (ordinal, self._spec.device)
        if not (isinstance(slot, InputSlot) and slot.home == home and slot.size >= size):
            session.gpu_inputs = None
            make = partial(InputSlot, home)
            slot = map_on_gpu(session, GPU_INPUTS_SLOT, with_headroom(size), ordinal, route, make)
            session.gpu_inputs = slot
        return slot


def check_shared(servers: Sequence[Server], spec: TableSpec, ordinal: int) -> None:
    """Raises the reason why this process's GPU cannot share memory with a table, if there is one."""
    if len(servers) > 1:
        raise Error(SHARDED)
    session = servers[0].dialer.open_session(SILENCE_SECONDS)
    try:
        if not isinstance(session, SharedSession):
            raise Error(NOT_LOCAL)
        make = partial(InputSlot, (ordinal, spec.device))
        map_on_gpu(session, GPU_INPUTS_SLOT, with_headroom(1), ordinal, Call(spec.path, APPEND).route, make)
    finally:
        if session:
            session.close()


class _CudaColumns(NamedTuple):
    """A call's inputs, some of which are CUDA arrays. Each attempt copies those to its own session's slot."""

    table: GpuInputs
    call: Call
    arrays: Mapping[str, Any]

    def encode(self, channel: Any) -> tuple[Body, str]:
        is_local = isinstance(channel, SharedSession)
        places = self.table.place(channel, self.call.route, self.arrays) if is_local else []
        placed = {place["name"] for place in places}
        rest = _on_host(with_lengths(self.call.inputs), placed)
        if left := [name for name in self.arrays if name not in placed]:
            why = f"{left[0]!r} is on another GPU, or is strided and has no copy method"
            self.table.fallback.warn(why if is_local else NOT_LOCAL)
        return encode(rest) if rest else (), json.dumps(places) if places else ""

    def columns(self) -> Columns:
        self.table.fallback.warn(SHARDED)
        return _on_host(self.call.inputs, set())


def _on_host(columns: Mapping[str, Any], placed: set[str]) -> Columns:
    return {name: on_host(name, column) for name, column in columns.items() if name not in placed}
