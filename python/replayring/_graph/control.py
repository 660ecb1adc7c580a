"""Branches and loops inside a graph."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from .._errors import InvalidError
from .structure import put_together, take_apart
from .trace import Block, current
from .value import Value, as_value, operand


def cond(flag: Any, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
    """Runs one of two functions when the graph runs, and returns what it returns.

    Each is traced once. Both return the same tuples and dicts of values, or nothing.
    """
    trace = current("cond")
    condition = operand(flag)
    with trace.inside([]) as yes:
        if_true, outline = take_apart(then())
    with trace.inside([]) as no:
        if_false, _ = take_apart(otherwise())
    _match("cond: then", if_true, "otherwise", if_false)
    # Reopen each branch to add its constants, which take the dtypes of the other branch's values.
    with trace.inside(yes):
        if_true = {name: as_value(x, _traced_dtype(if_false[name])) for name, x in if_true.items()}
        blocks = {"then": _block(yes, if_true, if_true)}
    with trace.inside(no):
        blocks["else"] = _block(no, if_true, {n: as_value(x, if_true[n].dtype) for n, x in if_false.items()})
    node_id = trace.add("cond", {"if": condition, **blocks})
    return put_together(outline, _results(node_id, if_true))


def while_loop(
    test: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, *, collect: bool = False
) -> Any:
    """Repeats `state = body(state)` while `test(state)` when the graph runs, and returns the last state.

    Each function is traced once. The state is a value, or tuples and dicts of them, and each keeps its dtype
    and its number of axes. With `collect`, the body returns (state, extra), and the loop returns the last
    state and the extras stacked over the iterations.
    """
    trace = current("while_loop")
    first, outline = take_apart(state, "state")
    first = {name: as_value(value) for name, value in first.items()}
    node_id = trace.new_id("while")
    keys: dict[str, Any] = {"state": _outputs(first, first)}
    with trace.inside([]) as nodes:
        flag = as_value(test(put_together(outline, _results(node_id, first))))
        keys["test"] = {"nodes": nodes, "outputs": {"continue": operand(flag)}}
    with trace.inside([]) as nodes:
        returned = body(put_together(outline, _results(node_id, first)))
        if collect and not (isinstance(returned, tuple) and len(returned) == 2):
            raise InvalidError("while_loop: with collect=True the body must return (state, extra)")
        following, _ = take_apart(returned[0] if collect else returned, "state")
        extras, extras_outline = take_apart(returned[1] if collect else None, "extra")
        _match("while_loop: the first state", first, "the body", following)
        outputs = {name: as_value(following[name], value.dtype) for name, value in first.items()}
        outputs |= {name: as_value(value) for name, value in extras.items()}
        keys["body"] = _block(nodes, outputs, outputs)
    trace.add("while", keys, node_id)
    results = _results(node_id, outputs, stacked=extras)
    last = put_together(outline, results)
    return (last, put_together(extras_outline, results)) if collect else last


def _match(this: str, these: Mapping[str, Any], that: str, those: Mapping[str, Any]) -> None:
    if these.keys() != those.keys():
        raise InvalidError(
            f"{this} gives {list(these) or 'nothing'}, but {that} gives {list(those) or 'nothing'}"
        )


def _traced_dtype(value: Any) -> str | None:
    return value.dtype if isinstance(value, Value) else None


def _outputs(order: Mapping[str, Any], values: Mapping[str, Value]) -> dict[str, Any]:
    """Names the values v0, v1, ... in the given order, since the user's keys need not be valid names."""
    return {f"v{i}": operand(values[name]) for i, name in enumerate(order)}


def _block(nodes: Block, order: Mapping[str, Any], values: Mapping[str, Value]) -> dict[str, Any]:
    return {"nodes": nodes, "outputs": _outputs(order, values)}


def _results(node_id: str, like: Mapping[str, Value], stacked: Container[str] = ()) -> dict[str, Value]:
    """Returns the node's numbered outputs under the names in `like`. Stacked ones have one more axis."""
    return {
        name: Value(f"{node_id}.v{i}", value.dtype, value.ndim + (name in stacked))
        for i, (name, value) in enumerate(like.items())
    }
