"""A TensorDict of all the rows that reads each entry when it is first used.

TorchRL's slice samplers take `storage[:][key]` at every sample, which must not read the other entries.
"""

from collections import UserDict
from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict import TensorDict

_Key = tuple[str, ...]


class _Entries(UserDict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        if isinstance(value := self.data[key], partial):
            value = self.data[key] = value()
        return value


def lazy_view(like: Any, shape: tuple[int, ...], read: Callable[[_Key], Any], path: _Key = ()) -> Any:
    """`like` has the entries, for no rows. The view has `shape` in place of its first axis."""
    names: list[Any] = [*[None] * len(shape), *like.names[1:]]
    view: Any = TensorDict({}, (*shape, *like.shape[1:]), like.device, names if any(names) else None)
    view._tensordict = _Entries()
    for key, value in like.items():
        inner = (*path, key)
        is_nested = type(value) is TensorDict
        view._tensordict[key] = lazy_view(value, shape, read, inner) if is_nested else partial(read, inner)
    return view
