"""Traced values: what a graph's function computes with."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from .._data.arrays import as_array
from .._fields import dtype_name, field_like
from .trace import current

_BOOLEAN_OPS = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"}
_WHOLE = slice(None)


def _unary(op: str) -> Callable[["Value"], "Value"]:
    return lambda self: apply(op, self)


def _forward(op: str) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: apply(op, self, other)


def _reflected(op: str) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: apply(op, other, self)


class Value:
    """A tensor that will exist when the graph runs. It has NumPy's operators and common methods."""

    def __init__(self, reference: str, dtype: str, ndim: int) -> None:
        self._reference, self.dtype, self.ndim = reference, dtype, ndim
        self._block = current("a traced value").blocks[-1]

    def __repr__(self) -> str:
        return f"Value({self._reference!r}, dtype={self.dtype}, ndim={self.ndim})"

    @property
    def shape(self) -> tuple["Value", ...]:
        """The length of each axis, as traced int64 scalars."""
        lengths = node("shape", [self], "int64", 1)
        return tuple(lengths[axis] for axis in range(self.ndim))

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")

    __eq__, __ne__ = _forward("eq"), _forward("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value is not known until the graph runs, so Python's if, while, and, or and not cannot "
            "test it. Write replayring.cond(flag, then, otherwise), np.where(flag, a, b), "
            "replayring.while_loop(test, body, state), or the operators &, | and ~"
        )

    def __iter__(self) -> NoReturn:
        raise TypeError("Python cannot loop over a traced value. Write replayring.while_loop(...)")

    def __len__(self) -> NoReturn:
        raise TypeError("a traced value's length is not known until the graph runs. Write value.shape[0]")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "a traced value holds no numbers until the graph runs. Write value.astype(dtype) to convert it, "
            "np.stack(values) to join several, replayring.constant(array)[value] to index an array with it, "
            "or return it from the graph's function"
        )

    __float__ = __int__ = __index__ = __array__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Value":
        if method != "__call__" or options:
            raise TypeError(
                f"in a graph, np.{ufunc.__name__} takes only operands. For a += b write a = a + b"
            )
        if ufunc is np.square:
            return apply("mul", self, self)
        return apply(_supported(_UFUNCS, ufunc), *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _supported(_FUNCTIONS, function)(*args, **kwargs)

    def __getitem__(self, key: Any) -> "Value":
        """NumPy's basic indexing, in which a number may be traced. One axis may take an array instead."""
        keys = _spell_out(key if isinstance(key, tuple) else (key,), self.ndim)
        if all(k is None or _is_whole(k) for k in keys):
            return self._with_new_axes(keys)
        keys = [k if k is None or isinstance(k, slice) else _as_index(k) for k in keys]
        picks = [k for k in keys if isinstance(k, Value)]
        if len(picks) > 1 and any(pick.ndim for pick in picks):
            raise TypeError(
                "in a graph, an array index combines only with slices. To pick one value from each row, as "
                "q[np.arange(n), a] does, write "
                "np.where(a[:, None] == np.arange(columns), q, 0).sum(axis=1). For q[a, 0], write q[:, 0][a]"
            )
        value, layout = self, list[slice | None]()  # of the result's axes so far, with None for a new one
        for k in keys:
            axis = sum(kept is not None for kept in layout)
            if isinstance(k, Value):
                value = value._pick(k, axis)
                layout += [_WHOLE] * k.ndim
            else:
                value = value if k is None or _is_whole(k) else value._slice(k, axis)
                layout.append(k and _WHOLE)
        return value._with_new_axes(layout) if None in layout else value

    def _pick(self, index: "Value", axis: int) -> "Value":
        if index.dtype != "bool":
            return node("take", [self, index], self.dtype, index.ndim + self.ndim - 1, axis=axis)
        if axis or index.ndim != 1:
            raise TypeError("in a graph, a mask has one flag for each row of the first axis")
        return node("filter", [self, index], self.dtype, self.ndim)

    def _slice(self, key: slice, axis: int) -> "Value":
        given = {"start": key.start, "stop": key.stop, "step": key.step}
        bounds = {name: _as_bound(bound) for name, bound in given.items() if bound is not None}
        return node("slice", [self], self.dtype, self.ndim, axis=axis, **bounds)

    def _with_new_axes(self, keys: Sequence[slice | None]) -> "Value":
        lengths = iter(self.shape)
        return self.reshape([1 if key is None else next(lengths) for key in keys])

    def astype(self, dtype: Any) -> "Value":
        return node("cast", [self], dtype_name(dtype), self.ndim, dtype=dtype_name(dtype))

    def reshape(self, *shape: Any) -> "Value":
        axes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        lengths = [operand(axis) if isinstance(axis, Value) else operator.index(axis) for axis in axes]
        return node("reshape", [self], self.dtype, len(lengths), shape=lengths)

    def clip(self, min: Any = None, max: Any = None) -> "Value":
        if min is not None and max is not None:
            return apply("clip", self, min, max)
        bounded = self if min is None else apply("max", self, min)
        return bounded if max is None else apply("min", bounded, max)

    def sum(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        if self.dtype in ("int8", "uint8", "int16", "uint16"):  # or a few pixels would overflow
            return self.astype("int64").sum(axis, keepdims=keepdims)
        return self._reduce("sum", "int64" if self.dtype == "bool" else self.dtype, axis, keepdims)

    def mean(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return self._reduce("mean", self.dtype if "float" in self.dtype else "float64", axis, keepdims)

    def min(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return self._reduce("min", self.dtype, axis, keepdims)

    def max(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return self._reduce("max", self.dtype, axis, keepdims)

    def var(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        values = self if "float" in self.dtype else self.astype("float64")
        deviation = values - values.mean(axis, keepdims=True)
        return (deviation * deviation).mean(axis, keepdims=keepdims)

    def std(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return apply("sqrt", self.var(axis, keepdims=keepdims))

    def any(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return self.astype("bool").sum(axis, keepdims=keepdims) > 0

    def all(self, axis: int | tuple[int, ...] | None = None, *, keepdims: bool = False) -> "Value":
        return (~self.astype("bool")).sum(axis, keepdims=keepdims) == 0

    def _reduce(self, kind: str, dtype: str, axis: int | tuple[int, ...] | None, keepdims: bool) -> "Value":
        op = f"reduce_{kind}"
        if axis is None:
            return node(op, [self], dtype, self.ndim if keepdims else 0, keepdims=keepdims)
        axes = [a + self.ndim if -self.ndim <= a < 0 else a for a in np.atleast_1d(axis).tolist()]
        if len(set(axes)) < len(axes):
            raise ValueError(f"the axes {axis} repeat")
        result = self
        for one in sorted(axes, reverse=True):
            result = node(op, [result], dtype, result.ndim - (not keepdims), axis=one, keepdims=keepdims)
        return result


def _spell_out(keys: tuple[Any, ...], ndim: int) -> list[Any]:
    """Returns a key for each axis, with the Nones among them."""
    ellipses = [place for place, key in enumerate(keys) if key is ...]
    spare = ndim - sum(key is not None and key is not ... for key in keys)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if spare < 0:
        raise IndexError(f"too many indices for a value with {ndim} axes")
    place = ellipses[0] if ellipses else len(keys)
    return [*keys[:place], *[_WHOLE] * spare, *keys[place + 1 :]]


def _is_whole(key: Any) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def _as_index(key: Any) -> Value:
    return as_value(key, "int64" if isinstance(key, list) and not key else None)


def _as_bound(bound: Any) -> Any:
    if isinstance(bound, Value):
        return operand(bound)
    return max(-sys.maxsize, min(operator.index(bound), sys.maxsize))


def operand(value: Any) -> Any:
    """Returns a node's operand: a reference, or a literal that takes the other operands' dtype."""
    if not isinstance(value, Value):
        return as_array("a constant", value)
    if not any(block is value._block for block in current("a traced value").blocks):
        raise TypeError(
            f"{value!r} was made in another graph, or in a branch or a loop that has ended. "
            "Return it from that function to use it here"
        )
    return value._reference


def node(op: str, operands: Sequence[Any], result_dtype: str, ndim: int, /, **keys: Any) -> Value:
    node_id = current("a traced value").add(op, {"in": [operand(x) for x in operands], **keys})
    return Value(node_id, result_dtype, ndim)


def constant(value: Any, dtype: Any = None) -> Value:
    """Returns a traced constant. Without a dtype, an array keeps its own and a Python float is float32."""
    array = as_array("a constant", value)
    name = field_like("a constant", value).dtype if dtype is None else dtype_name(dtype)
    node_id = current("constant").add("const", {"dtype": name, "value": array if array.size else []})
    if array.size or array.ndim == 1:
        return Value(node_id, name, array.ndim)
    return Value(node_id, name, 1).reshape(array.shape)  # nested lists cannot spell a shape such as (0, 3)


def as_value(value: Any, dtype: str | None = None) -> Value:
    return value if isinstance(value, Value) else constant(value, dtype)


def _with_one_dtype(operands: Sequence[Any]) -> list[Value]:
    """Gives constants the dtype of the first traced operand, or else of the first array."""
    typed = [x.dtype for x in operands if isinstance(x, Value)]
    typed += [dtype_name(x.dtype) for x in operands if hasattr(x, "dtype")]
    if not typed:
        typed = [field_like("a constant", [as_array("a constant", x).sum().item() for x in operands]).dtype]
    return [as_value(x, typed[0]) for x in operands]


def apply(op: str, *operands: Any) -> Value:
    values = _with_one_dtype(operands)
    ndim = max(value.ndim for value in values)
    if op == "matmul":
        ndim = max(ndim, 2) - sum(value.ndim == 1 for value in values)
    return node(op, values, "bool" if op in _BOOLEAN_OPS else values[0].dtype, ndim)


def _where(condition: Any, x: Any, y: Any) -> Value:
    values = [as_value(condition), *_with_one_dtype([x, y])]
    return node("where", values, values[1].dtype, max(value.ndim for value in values))


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Value:
    values = _with_one_dtype(arrays)
    return node("concat", values, values[0].dtype, values[0].ndim, axis=operator.index(axis))


def _expand_dims(a: Value, axis: int) -> Value:
    if not -a.ndim - 1 <= axis <= a.ndim:
        raise ValueError(f"axis {axis} is out of range for a result with {a.ndim + 1} axes")
    return a[(*[slice(None)] * (axis % (a.ndim + 1)), None)]


def _stack(arrays: Sequence[Any], axis: int = 0) -> Value:
    return _concatenate([_expand_dims(value, axis) for value in _with_one_dtype(arrays)], axis)


def _take(a: Any, indices: Any, axis: int | None = None) -> Value:
    value = as_value(a).reshape(-1) if axis is None else as_value(a)
    if not -value.ndim <= (axis := axis or 0) < value.ndim:
        raise ValueError(f"axis {axis} is out of range for a value with {value.ndim} axes")
    return value[(*[_WHOLE] * (axis % value.ndim), indices)]


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Value:
    traced = next(x for x in (a, a_min, a_max) if isinstance(x, Value))
    return as_value(a, traced.dtype).clip(a_min, a_max)


def _supported(table: dict[Any, Any], function: Any) -> Any:
    if function not in table:
        known = sorted({f.__name__ for f in (*_UFUNCS, np.square, *_FUNCTIONS)})
        raise TypeError(f"a graph has no np.{function.__name__}. It has {', '.join(known)}")
    return table[function]


# The op for each of NumPy's ufuncs: arithmetic, then comparisons, then logic.
_UFUNCS: dict[Any, str] = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div"}
_UFUNCS |= {np.power: "pow", np.minimum: "min", np.maximum: "max", np.negative: "neg", np.absolute: "abs"}
_UFUNCS |= {np.sqrt: "sqrt", np.exp: "exp", np.log: "log", np.matmul: "matmul"}
_UFUNCS |= {np.equal: "eq", np.less: "lt", np.greater: "gt"}
_UFUNCS |= {np.not_equal: "ne", np.less_equal: "le", np.greater_equal: "ge"}
_UFUNCS |= {np.logical_and: "and", np.logical_or: "or", np.logical_not: "not"}
_UFUNCS |= {np.bitwise_and: "and", np.bitwise_or: "or", np.invert: "not"}

_REDUCTIONS = ("sum", "mean", "min", "max", "var", "std", "any", "all")
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.expand_dims: _expand_dims,
    np.take: _take,
    np.clip: _clip,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    **{getattr(np, name): getattr(Value, name) for name in _REDUCTIONS},
}
