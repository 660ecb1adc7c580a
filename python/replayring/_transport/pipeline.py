"""Prefetch over shared memory. It needs no thread: the server works through the calls that were sent."""

from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .._cuda.fallback import NOT_LOCAL, SHARDED, Detour
from .._cuda.slots import GpuSlot, map_on_gpu
from .._data import safetensors
from .._data.arrays import Array, Columns
from .._errors import Error
from .orders import Order
from .resource import Reply, Resource, Store
from .server import deadline_after, logger, silence_after, spell_query, spell_wait, wait_until
from .session import SPARE_SLOTS, Link
from .slots import ALIGNMENT, HostSlot, Slot

_HEADER_ROOM = 256  # for an update's header. Its 12 bytes a row fit where the batch's own 16 will be
_UPDATE_BYTES = 12  # an id and a priority
_TO_COMPANION = 128  # from the number of a slot on a GPU to that of its companion in host memory
_PARTING_SECONDS = 2.0


class WantedGpu(NamedTuple):
    """The GPU on which the trainer wants its batches, by this process's numbering."""

    ordinal: int
    detour: Detour


class Pipeline:
    def __init__(self, link: Link, route: str, timeout: float | None, is_on_gpu: bool) -> None:
        self.is_on_gpu = is_on_gpu
        wait = wait_until(deadline_after(timeout))
        link.set_silence(silence_after(wait))
        self._link, self._prefix = link, f"{route}?{spell_wait(wait)}&"
        self._params: Mapping[str, Any] | None = None
        self._target = b""

    def send(self, order: Order) -> None:
        if order.params is not self._params:
            self._target = (self._prefix + "&".join(spell_query(order.params))).encode()
            self._params = order.params
        target, body = self._target, b""
        if order.seed is not None:
            target += b"&seed=%d" % order.seed
        if order.update:
            ids, priorities, epoch = order.update
            query, header = _framing(len(ids) // 8, epoch)
            target, body = target + query, header + ids + priorities
        try:
            self._link.send_ahead(target, body)
        except OSError:
            self._link.stop_sending()  # the replies that came before are still there to read

    def receive(self) -> Reply | None:
        try:
            _, epoch, _, tensors, _ = self._link.receive()
        except OSError:
            return None
        return None if tensors is None else Reply(tensors, epoch)

    def interrupt(self) -> None:
        self._link.stop_sending()

    def close(self) -> None:
        try:
            self._link.drain(_PARTING_SECONDS)
        finally:
            self._link.close()


@lru_cache(maxsize=64)
def _framing(count: int, epoch: str | None) -> tuple[bytes, bytes]:
    """Returns what an update adds to the query, and the header that goes before its ids and priorities."""
    header = safetensors.encode({"_id": np.empty(count, "<i8"), "_priority": np.empty(count, "<f4")})[0]
    return "".join(f"&{part}" for part in spell_query({"epoch": epoch})).encode(), bytes(header)


def open_pipeline(
    store: Store, example: Columns, prefetch: int, timeout: float | None, gpu: WantedGpu | None
) -> Pipeline | None:
    """Returns a pipeline for batches like the example, if the table is all on this machine."""
    if not isinstance(store, Resource):
        if gpu:
            gpu.detour.warn(SHARDED)
        return None
    route = f"{store.path}/sample"
    size = _HEADER_ROOM + sum(array.nbytes + ALIGNMENT for array in example.values())
    link = None
    try:
        link = store.server.link(fresh=True)
        if link is None:
            if gpu:
                gpu.detour.warn(NOT_LOCAL)
            return None
        count = prefetch + SPARE_SLOTS
        is_on_gpu = gpu is not None and _reserve_on_gpu(link, gpu, route, count, size, example["_id"])
        if is_on_gpu or link.reserve(prefetch, size):
            pipeline, link = Pipeline(link, route, timeout, is_on_gpu), None
            return pipeline
        logger.warning("no shared memory for batches of %d bytes, so they are slower; see --max-shared", size)
    except (OSError, Error) as error:  # the next ordinary call meets it too
        logger.debug("cannot prefetch over shared memory: %s", error)
    finally:
        if link:
            link.close()
    return None


def _reserve_on_gpu(link: Link, gpu: WantedGpu, route: str, count: int, size: int, ids: Array) -> bool:
    """Maps that many slots on the GPU, each with one in host memory for priorities and ids, or none."""
    slots: list[Slot] = []
    numbers = [(number, number + _TO_COMPANION) for number in range(1, count + 1)]
    room = max(_HEADER_ROOM + _UPDATE_BYTES * len(ids), ids.nbytes)
    try:
        for number, companion in numbers:
            slot = map_on_gpu(link, number, size, gpu.ordinal, route, partial(GpuSlot, number))
            slot.companion = link.map_apart(companion, room, "", partial(HostSlot, companion))
            slots.append(slot)
    except Error as error:
        gpu.detour.warn(error)
        for number in chain(*numbers):
            link.unmap(number)
        return False
    link.use_in_turn(slots)
    return True
