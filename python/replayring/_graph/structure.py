"""The tuples and dicts in which a traced function returns its values. A list is one tensor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._batch import Batch
from .._data.arrays import add_once
from .._ragged import LENGTH, Ragged
from .ragged import like
from .value import Value


class _RaggedLeaves(NamedTuple):
    """Stands in an outline for a Ragged, which is two leaves."""

    example: Ragged
    values: str
    lengths: str


def take_apart(tree: Any, name: str = "") -> tuple[dict[str, Any], Any]:
    """Returns the leaves by their dotted names, and the same tree with those names in their places."""
    leaves: dict[str, Any] = {}

    def visit(item: Any, path: str) -> Any:
        if item is None:
            return None
        if isinstance(item, Mapping):
            named = {key: visit(value, f"{path}.{key}" if path else key) for key, value in item.items()}
            return Batch(named) if isinstance(item, Batch) else named
        path = path or "result"
        if isinstance(item, tuple) or (isinstance(item, list) and any(isinstance(x, Value) for x in item)):
            return tuple(visit(value, f"{path}.{i}") for i, value in enumerate(item))
        if isinstance(item, Ragged):
            return _RaggedLeaves(item, visit(item.values, path), visit(item.lengths, LENGTH + path))
        # A batch has its strings' lengths too, so those may come twice.
        if leaves.get(path) is not item or not path.startswith(LENGTH):
            add_once(leaves, path, item)
        return path

    return leaves, visit(tree, name)


def put_together(outline: Any, leaves: Mapping[str, Any]) -> Any:
    if isinstance(outline, Mapping):
        named = {key: put_together(value, leaves) for key, value in outline.items()}
        return Batch(named) if isinstance(outline, Batch) else named
    if isinstance(outline, _RaggedLeaves):
        return like(outline.example, leaves[outline.values], leaves[outline.lengths])
    if isinstance(outline, tuple):
        return tuple(put_together(item, leaves) for item in outline)
    return None if outline is None else leaves[outline]
