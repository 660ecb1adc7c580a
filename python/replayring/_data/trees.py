"""A model's state, which is nested dicts, lists and tuples of any library's arrays, as named tensors."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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

_VERSIONS = "_metadata"  # of the modules in a torch state_dict, some of which load wrongly without it


@dataclass(frozen=True)
class _Leaf:
    place: int  # among the tree's names
    is_number: bool = False  # it was a Python number. An optimizer's state uses those as keys


class Tree(NamedTuple):
    """A state without its arrays."""

    skeleton: Any  # its containers, with a _Leaf for each array
    names: list[str]

    def fill(self, arrays: Mapping[str, Any]) -> Any:
        def value(_: str, leaf: _Leaf) -> Any:
            array = arrays[self.names[leaf.place]]
            return array.item() if leaf.is_number else array

        return _map_leaves(self.skeleton, "", value)

    def to_json(self) -> str | None:
        """Returns None for a flat dict of arrays, which the names alone describe."""
        spelled = _spell(self.skeleton)
        return None if spelled == _spell(flat_tree(self.names).skeleton) else json.dumps(spelled)


def flat_tree(names: list[str]) -> Tree:
    return Tree({name: _Leaf(place) for place, name in enumerate(names)}, names)


def tree_from_json(text: str | None, names: list[str]) -> Tree:
    return flat_tree(names) if text is None else Tree(_read(json.loads(text)), names)


def _spell(node: Any) -> Any:
    """JSON has no tuples, and no keys but strings."""
    if isinstance(node, dict):
        versions = {_VERSIONS: getattr(node, _VERSIONS)} if hasattr(node, _VERSIONS) else {}
        return {"dict": [[key, _spell(item)] for key, item in node.items()], **versions}
    if isinstance(node, list | tuple):
        items = [_spell(item) for item in node]
        return items if isinstance(node, list) else {"tuple": items}
    return node and ({"number": node.place} if node.is_number else node.place)


def _read(spelled: Any) -> Any:
    match spelled:
        case {"dict": pairs}:
            return _with_versions({key: _read(item) for key, item in pairs}, spelled.get(_VERSIONS))
        case {"tuple": items}:
            return tuple(map(_read, items))
        case {"number": place}:
            return _Leaf(place, is_number=True)
        case list():
            return list(map(_read, spelled))
    return None if spelled is None else _Leaf(spelled)


def _with_versions(items: dict[Any, Any], versions: Any) -> dict[Any, Any]:
    if versions is None:
        return items
    ordered = OrderedDict(items)
    setattr(ordered, _VERSIONS, {module: dict(own) for module, own in versions.items()})  # torch changes them
    return ordered


def split(state: Any) -> tuple[Tree, dict[str, Any]]:
    """Returns the state's tree, and its arrays by name: their keys, joined with dots."""
    leaves: dict[str, Any] = {}

    def take(path: str, leaf: Any) -> _Leaf:
        name, is_array = path[:-1], hasattr(leaf, "dtype") and not hasattr(leaf, "state_dict")
        if not is_array and not isinstance(leaf, int | float):
            advice = (
                "its state_dict()" if hasattr(leaf, "state_dict") else "dicts, lists and tuples of arrays"
            )
            raise InvalidError(
                f"{repr(name) if name else 'the state'} has the type {type(leaf).__name__}, want {advice}"
            )
        add_once(leaves, f"{name}." if name == METADATA else name, leaf if is_array else as_array(name, leaf))
        return _Leaf(len(leaves) - 1, is_number=not is_array)

    return Tree(_map_leaves(state, "", take), list(leaves)), leaves


def _map_leaves(node: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(node, Mapping):
        for key in node:
            if not isinstance(key, str | int):
                raise InvalidError(f"the key {key!r:.80} is neither a string nor an int")
        mapped = {key: _map_leaves(item, f"{path}{key}.", change) for key, item in node.items()}
        return _with_versions(mapped, getattr(node, _VERSIONS, None))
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
