"""Batches as JAX arrays."""

import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ._data.arrays import Array, as_array, flatten
from ._data.keys import nest
from ._data.torch import compact_copy, is_torch
from ._errors import InvalidError
from ._fields import dtype_name
from ._ragged import LENGTH, values_of

__all__ = ["to_jax"]

_MOST_UNFINISHED = 16  # XLA queues 32 computations, and each batch takes a copy and at least one step

_lock = threading.Lock()
_unfinished: list[tuple[Any, Any]] = []  # for each copy that JAX has queued: its token, and what it reads


def to_jax(batch: Mapping[str, Any], device: Any = None) -> dict[str, Any]:
    """Returns a copy of a batch as nested dicts of JAX arrays, on a device or a sharding.

    The batch may be dropped or written to at once, however far JAX runs ahead of its device.

    Ids and streams need 64 bits, which JAX lacks by default, so they are left out: keep the batch for them.
    So are groups, leases and strings. A ragged field gives its values end to end, beside `_length`.
    Other 64-bit values are narrowed as JAX does it, except that an integer that would change is refused.
    """
    arrays: dict[str, Any] = {}
    by_gpu: dict[int, dict[str, Any]] = {}
    for name, value in (flat := flatten(batch)).items():
        if name in ("_id", "_stream", "_group", "_lease") or (
            LENGTH + name in flat and isinstance(value, list)
        ):
            continue
        value = values_of(value)
        if not is_torch(value):
            arrays[name] = _fit_array(name, as_array(name, value))
        elif value.is_cuda:
            by_gpu.setdefault(value.device.index, {})[name] = _fit_tensor(name, value)
        else:
            arrays[name] = jax.dlpack.from_dlpack(_fit_tensor(name, value))
    for ordinal, tensors in by_gpu.items():
        import torch

        with torch.cuda.device(ordinal):  # torch exports only from its current GPU
            arrays |= _adopt(tensors)
    return nest(jax.device_put(arrays, device))


def _fit_array(name: str, array: Array) -> Array:
    """Returns a copy in JAX's dtype, since `device_put` may keep its input, or read it later."""
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")
    if array.dtype.kind in "iu" and narrow.dtype != array.dtype and (lost := narrow != array).any():
        raise InvalidError(
            f"field {name!r} holds {array[lost].flat[0]}, which does not fit JAX's {narrow.dtype}: "
            "set jax_enable_x64"
        )
    return narrow


def _fit_tensor(name: str, tensor: Any) -> Any:
    """Returns a copy in JAX's dtype. Torch makes the copy, so it does not wait for JAX's queued work."""
    import torch

    if tensor.element_size() < 8:
        return compact_copy(tensor)
    narrow = np.dtype(jax.dtypes.canonicalize_dtype(dtype_name(tensor.dtype)))
    if narrow.kind in "iu" and narrow.itemsize < 8 and tensor.numel():
        # Read as int64, since torch cannot reduce uint64. This waits for the current stream.
        least, greatest = torch.stack(torch.aminmax(tensor.view(torch.int64))).tolist()
        if least < np.iinfo(narrow).min or greatest > np.iinfo(narrow).max:
            _fit_array(name, as_array(name, tensor))  # raises, with the value
    return compact_copy(tensor, narrow.name)


def _adopt(tensors: dict[str, Any]) -> dict[str, Any]:
    """Copies tensors of one GPU into JAX's memory, and holds them until that copy has run.

    XLA lets go of an input as soon as its last use is queued, and torch would then reuse the memory.
    """
    copies: dict[str, Any]
    copies, token = _copy({name: jax.dlpack.from_dlpack(tensor) for name, tensor in tensors.items()})
    with _lock:
        _unfinished.append((token, tensors))
        _unfinished[:] = [entry for entry in _unfinished if not entry[0].is_ready()]
        if len(_unfinished) > _MOST_UNFINISHED:
            _unfinished[0][0].block_until_ready()
            del _unfinished[0]
    return copies


@jax.jit
def _copy(views: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """Returns copies, and a token that is ready when they are. A donated copy can no longer be polled."""
    return {name: view.copy() for name, view in views.items()}, jax.numpy.zeros(())
