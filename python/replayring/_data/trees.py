"""A model's state, which is nested dicts, lists and tuples of any library's arrays, as named tensors."""

import json
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import numpy as np

from .._cuda.arrays import is_jax
from .._errors import InvalidError
from .arrays import Array, add_once, as_array, is_bfloat16
from .layout import stored_dtype, widen
from .safetensors import DTYPE_CODES, METADATA
from .torch import is_torch

Framework = Literal["numpy", "torch", "jax"]


class Tree(NamedTuple):
    """A state without its arrays."""

    skeleton: Any  # its containers, with each array replaced by its place in `names`
    names: list[str]

    def fill(self, arrays: Mapping[str, Any]) -> Any:
        return _map_leaves(self.skeleton, "", lambda _, place: arrays[self.names[place]])

    def to_json(self) -> str | None:
        """Returns None for a flat dict, which the names alone describe."""
        return None if self == flat_tree(self.names) else json.dumps(_spell(self.skeleton))


def flat_tree(names: list[str]) -> Tree:
    return Tree({name: place for place, name in enumerate(names)}, names)


def tree_from_json(text: str | None, names: list[str]) -> Tree:
    def container(spelled: dict[str, Any]) -> Any:
        return dict(spelled["dict"]) if "dict" in spelled else tuple(spelled["tuple"])

    return flat_tree(names) if text is None else Tree(json.loads(text, object_hook=container), names)


def _spell(node: Any) -> Any:
    """JSON has no tuples, and no keys but strings."""
    if isinstance(node, dict):
        return {"dict": [[key, _spell(item)] for key, item in node.items()]}
    if isinstance(node, list | tuple):
        items = [_spell(item) for item in node]
        return items if isinstance(node, list) else {"tuple": items}
    return node


def split(state: Any) -> tuple[Tree, dict[str, Any]]:
    """Returns the state's tree, and its arrays by name: their keys, joined with dots."""
    leaves: dict[str, Any] = {}

    def take(path: str, leaf: Any) -> int:
        name = path[:-1]
        array = leaf if hasattr(leaf, "dtype") else as_array(name, leaf)
        add_once(leaves, f"{name}." if name == METADATA else name, array)
        return len(leaves) - 1

    return Tree(_map_leaves(state, "", take), list(leaves)), leaves


def _map_leaves(node: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(node, Mapping):
        for key in node:
            if not isinstance(key, str | int):
                raise InvalidError(f"the key {key!r:.80} is neither a string nor an int")
        return {key: _map_leaves(item, f"{path}{key}.", change) for key, item in node.items()}
    if isinstance(node, list | tuple):
        items = [_map_leaves(item, f"{path}{place}.", change) for place, item in enumerate(node)]
        if hasattr(node, "_fields"):
            return type(node)(*items)
        return items if isinstance(node, list) else tuple(items)
    return None if node is None else change(path, node)


def dtype_of(name: str, array: Any) -> str:
    dtype: str = getattr(array.dtype, "name", None) or str(array.dtype).removeprefix("torch.")
    if dtype not in DTYPE_CODES:
        raise InvalidError(f"{name!r} has the dtype {dtype}, want one of {', '.join(DTYPE_CODES)}")
    return dtype


def host_bits(name: str, array: Any) -> Array:
    """Returns an array's values in host memory, compact, with bfloat16 as uint16. May share its memory."""
    dtype = stored_dtype(dtype_of(name, array))
    if not is_bfloat16(array):
        array = as_array(name, array)
    elif is_torch(array):
        import torch

        array = as_array(name, array.detach().resolve_neg().view(torch.int16)).view(dtype)
    elif is_jax(array) or isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array).view(dtype)
    else:
        array = as_array(name, array).view(np.uint32) >> 16
    return np.asarray(array, dtype, order="C")


def framework_of(arrays: Mapping[str, Any]) -> Framework:
    if any(map(is_torch, arrays.values())):
        return "torch"
    return "jax" if any(map(is_jax, arrays.values())) else "numpy"


def installed_or_numpy(framework: str | None) -> Framework:
    if framework == "torch" and find_spec("torch"):
        return "torch"
    return "jax" if framework == "jax" and find_spec("jax") else "numpy"


def from_bits(bits: Array, dtype: str, framework: Framework, numpy_bfloat16: Any) -> Any:
    """Undoes `host_bits`. NumPy has no bfloat16 of its own, so without one those are widened to float32."""
    if framework == "torch":
        import torch

        if dtype == "bfloat16":
            return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(bits)
    if framework == "jax":
        import jax

        array = bits.view(jax.numpy.bfloat16) if dtype == "bfloat16" else bits
        would_narrow = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype  # without jax_enable_x64
        return array if would_narrow else jax.device_put(array)
    if dtype == "bfloat16" and numpy_bfloat16 is not None:
        return bits.view(numpy_bfloat16)
    return widen(bits, dtype)
