"""Appends and updates whose fields go from CUDA arrays to a table on the same GPU."""

import json
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .._data.arrays import Columns, as_array, flatten
from .._data.safetensors import encode
from .._errors import Error
from .._transport.resource import WAITING_VERBS, Reply, Resource, Store
from .._transport.server import Policy, Request
from .._transport.session import GPU_INPUTS_SLOT, Body, Link
from .._transport.slots import ALIGNMENT
from .arrays import cuda_ordinal, view_of
from .dlpack import Place, View
from .driver import open_gpu
from .fallback import NOT_LOCAL, SHARDED, Detour
from .slots import InputSlot, map_on_gpu

_REFUSED_SECONDS = 60.0  # until a slot is asked for again


class GpuInputs:
    """Makes the calls of a table that is on a GPU."""

    def __init__(self, store: Store, description: Mapping[str, Any]) -> None:
        self._store, self._fields, self._device = store, description["fields"], description["device"]
        self._detour = Detour(f"CUDA arrays for table {description['name']!r}")
        self._refused_until: dict[int, float] = {}  # by GPU

    def as_columns(self, rows: Mapping[str, Any]) -> Columns:
        """Leaves as they are the fields that are CUDA arrays.

        Ids, streams and priorities are kept on the host. Reading them here spares the server a wait.
        """
        return {
            name: value
            if type(value) is not np.ndarray and self._stays(name, value)
            else as_array(name, value)
            for name, value in flatten(rows).items()
        }

    def _stays(self, name: str, value: Any) -> bool:
        if name not in self._fields:
            return False
        if not isinstance(self._store, Resource):
            self._detour.warn_if_on_gpu(value, SHARDED)
            return False
        if cuda_ordinal(value) is None:
            self._detour.warn_if_on_gpu(value, f"{name!r} is not one array on one GPU")
            return False
        return math.prod(value.shape) > 0

    def call(self, verb: str, columns: Columns, params: Mapping[str, Any], policy: Policy) -> Reply:
        arrays = {name: x for name, x in columns.items() if not isinstance(x, np.ndarray)}
        if not arrays:
            return self._store.call(verb, columns, params, policy)
        assert isinstance(self._store, Resource)
        route = f"{self._store.path}/{verb}"
        pack = partial(self._pack, route, columns, arrays)
        request = Request("POST", route, params, binary=True, needs_ready=verb in WAITING_VERBS, pack=pack)
        return self._store.send(request, policy)

    def _pack(
        self, route: str, columns: Columns, arrays: Mapping[str, Any], link: Link | None
    ) -> tuple[Body, str]:
        places = self._place(link, route, arrays) if link else []
        placed = {place["name"] for place in places}
        rest = {name: as_array(name, x) for name, x in columns.items() if name not in placed}
        if link is None:
            self._detour.warn(NOT_LOCAL)
        elif left := [name for name in arrays if name not in placed]:
            self._detour.warn(f"{left[0]!r} is on another GPU, or is strided and has no copy method")
        return encode(rest) if rest else (), json.dumps(places) if places else ""

    def _place(self, link: Link, route: str, arrays: Mapping[str, Any]) -> list[Place]:
        """Copies the arrays that are on the table's GPU into the link's slot there."""
        by_gpu: dict[Any, dict[str, Any]] = {}
        for name, array in arrays.items():
            by_gpu.setdefault(cuda_ordinal(array), {})[name] = array
        for ordinal, neighbours in by_gpu.items():
            if time.monotonic() >= self._refused_until.get(ordinal, 0):
                try:
                    return self._fill(link, route, ordinal, neighbours)
                except Error as error:
                    self._detour.warn(error)
                    self._refused_until[ordinal] = time.monotonic() + _REFUSED_SECONDS
        return []

    def _fill(self, link: Link, route: str, ordinal: int, arrays: Mapping[str, Any]) -> list[Place]:
        places: list[Place] = []
        views: list[View] = []  # these outlive the block, at whose end the copies are done
        size = 0
        with open_gpu(ordinal).borrow_stream() as stream:
            for name, array in arrays.items():
                view = view_of(array, stream)
                if view.dtype and view.is_compact:
                    views.append(view)
                    places.append({"name": name, "dtype": view.dtype, "shape": view.shape, "offset": size})
                    size += view.nbytes + -view.nbytes % ALIGNMENT
            if views:
                slot = self._slot(link, route, ordinal, size)
                for place, view in zip(places, views, strict=True):
                    stream.copy(slot.address + place["offset"], view.address, view.nbytes)
        return places

    def _slot(self, link: Link, route: str, ordinal: int, size: int) -> InputSlot:
        slot, home = link.gpu_inputs, (ordinal, self._device)
        if not (isinstance(slot, InputSlot) and slot.home == home and slot.size >= size):
            link.gpu_inputs = None
            make = partial(InputSlot, home)
            link.gpu_inputs = slot = map_on_gpu(link, GPU_INPUTS_SLOT, size + size // 4, ordinal, route, make)
        return slot
