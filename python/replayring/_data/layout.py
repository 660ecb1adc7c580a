"""Where a reply's tensors lie in a block of memory, and bfloat16, which NumPy lacks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Place = Mapping[str, Any]  # one tensor's name, dtype, shape and offset


class Layout:
    def __init__(self, places: Sequence[Place], epoch: str | None = None, ids_on_host: bool = False) -> None:
        self.places, self.epoch = places, epoch
        self.ids_on_host = ids_on_host  # a GPU slot's companion in host memory has a copy of the ids
        self.names = [place["name"] for place in places]
        self._bfloat16 = [place["name"] for place in places if place["dtype"] == "bfloat16"]
        self._arrays = [(tuple(p["shape"]), stored_dtype(p["dtype"]), p["offset"]) for p in places]

    def views(self, memory: NDArray[Any]) -> list[NDArray[Any]]:
        return [np.ndarray(shape, dtype, memory, offset) for shape, dtype, offset in self._arrays]

    def name(self, views: Iterable[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Names a reply's arrays, and widens bfloat16."""
        tensors = dict(zip(self.names, views))  # noqa: B905 (the keyword doubles the cost)
        for name in self._bfloat16:
            tensors[name] = widen(tensors[name], "bfloat16")
        return tensors


def stored_dtype(dtype: str) -> np.dtype[Any]:
    """Returns a NumPy dtype that holds the bits of the server's."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def widen(stored: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    """Turns the bits of bfloat16 into float32, and leaves any other dtype as it is."""
    if dtype != "bfloat16":
        return stored
    wide = stored.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)
