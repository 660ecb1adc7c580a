"""Rows of different lengths."""

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, NoReturn

import numpy as np

from ._cuda.arrays import cuda_ordinal
from ._data.arrays import Array, as_array
from ._data.torch import is_torch
from ._errors import InvalidError

LENGTH = "_length."  # before an axis, it names the rows' lengths

_LONG_ROW = 128  # from so many steps, copying row by row is quicker than indexing each step


class Ragged:
    """Rows of different lengths, which lie end to end in `values`. Both are NumPy arrays or torch tensors.

    `lengths` has the shape of the batch's ids: [n], or [n, length] for windows. Indexing works as it does on
    `lengths`, and gives one row as a view of `values`, or several as a Ragged.
    """

    __slots__ = ("_axis", "_bounds", "_lengths", "_values")

    is_nested = True  # as torch says of its own

    def __init__(self, values: Any, lengths: Any) -> None:
        self._axis: str | None = None  # whose lengths go with it when it is sent
        self._bounds: Array | None = None
        if hasattr(values, "_reference"):  # it is traced, so the server checks it when the graph runs
            self._values, self._lengths = values, lengths
            return
        stays = is_torch(values) or cuda_ordinal(values) is not None
        self._values = values if stays else as_array("values", values)
        if not len(self._values.shape):
            raise InvalidError("the values of a Ragged are one number, want an array")
        checked = checked_lengths("the lengths of a Ragged", lengths, self._values.shape[0])
        if not checked.ndim:
            raise InvalidError("the lengths of a Ragged are one number, want one for each row")
        self._lengths = lengths.long() if is_torch(lengths) and is_torch(values) else checked

    def __reduce__(self) -> tuple[Any, ...]:
        return unchecked, (self.values, self._lengths, self._axis)

    @property
    def values(self) -> Any:
        """The steps of all the rows: [sum of lengths, ...]."""
        return self._values

    @property
    def lengths(self) -> Any:
        return self._lengths

    @property
    def offsets(self) -> Any:
        """Where each row starts in `values`, and then where the last one ends. It has one axis."""
        if not is_torch(self._lengths):
            return self._host_offsets().copy()
        import torch

        return torch.cat([self._lengths.new_zeros(1), self._lengths.flatten().cumsum(0)])

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self._lengths.nbytes)

    def __repr__(self) -> str:
        if hasattr(self.values, "_reference"):
            return f"Ragged({self.values!r}, {self._lengths!r})"
        return f"Ragged({self.dtype}{list(self.values.shape)} in {list(self._lengths.shape)} rows)"

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[Any]:
        if self._lengths.ndim > 1:
            return map(self.__getitem__, range(len(self)))
        values = self.values
        return (values[start:end] for start, end in pairwise(self._host_offsets().tolist()))

    def __getitem__(self, key: Any) -> Any:
        bounds, shape = self._host_offsets(), tuple(self._lengths.shape)
        keys = key if isinstance(key, tuple) else (key,)
        keys = tuple(as_array("the index", k) if is_torch(k) else k for k in keys)
        starts, ends = bounds[:-1].reshape(shape)[keys], bounds[1:].reshape(shape)[keys]
        if not starts.ndim:
            return self.values[int(starts) : int(ends)]
        lengths = ends - starts
        if is_torch(self._lengths):
            lengths = self._lengths.new_tensor(lengths)
        return unchecked(_gather(self.values, starts.ravel(), ends.ravel()), lengths, self._axis)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("a Ragged is not one array: use its values, or padded()")

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        is_join = function is np.concatenate and all(issubclass(kind, Ragged) for kind in types)
        if not is_join or any(args[1:]) or any(keywords.values()):
            return NotImplemented
        lengths = _join([part.lengths for part in args[0]])
        return unchecked(_join([part.values for part in args[0]]), lengths, self._axis)

    def tolist(self) -> list[Any]:
        return [row.tolist() for row in self]

    def padded(
        self,
        fill: Any = 0,
        *,
        side: Literal["right", "left"] = "right",
        length: int | None = None,
        return_mask: bool = False,
    ) -> Any:
        """Returns one array of [n, length, ...], with `fill` on that side of each row. No row is ever cut.

        `length` defaults to the longest row's. `return_mask` adds a mask that is false at the padding.
        """
        values, lengths = self.values, as_array("lengths", self._lengths)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else operator.index(length)
        if length < longest:
            raise InvalidError(f"length is {length}, but the longest row has {longest} steps")
        if side not in ("right", "left"):
            raise InvalidError(f"side is {side!r:.80}, want 'right' or 'left'")
        fill, shape = _checked_fill(fill, values), (*lengths.shape, length, *values.shape[1:])
        places = np.arange(length) if side == "right" else np.arange(length - 1, -1, -1)
        mask: Any
        if is_torch(values):
            import torch

            ends = torch.as_tensor(self._lengths, device=values.device)
            mask = torch.as_tensor(places, device=values.device) < ends[..., None]
            whole = values.new_full(shape, fill)
        else:
            mask, whole = places < lengths[..., None], np.full(shape, fill, values.dtype)
        whole[mask] = values
        return (whole, mask) if return_mask else whole

    def to(self, *args: Any, **keywords: Any) -> "Ragged":
        """Returns the rows as torch tensors, moved or converted as by `Tensor.to`."""
        import torch

        values = torch.as_tensor(self.values).to(*args, **keywords)
        return unchecked(values, torch.as_tensor(self._lengths, device=values.device), self._axis)

    def to_nested(self) -> Any:
        """Returns a jagged nested tensor of torch that shares `values`. Windows give their rows in turn."""
        import torch

        rows = self.to()
        return torch.nested.nested_tensor_from_jagged(rows.values, rows.offsets)

    def _host_offsets(self) -> Array:
        if self._bounds is None:
            self._bounds = np.append(0, as_array("lengths", self._lengths).cumsum())
        return self._bounds


class RowList(Ragged):
    """Rows that are still the caller's arrays, of one dtype and step. They are sent without being joined."""

    __slots__ = ("rows",)

    def __init__(self, rows: Sequence[Array], lengths: Array, axis: str) -> None:
        self.rows, self._values, self._lengths, self._axis, self._bounds = rows, None, lengths, axis, None

    @property
    def values(self) -> Any:
        if self._values is None:
            self._values = np.concatenate(self.rows)
        return self._values


def unchecked(values: Any, lengths: Any, axis: str | None) -> Ragged:
    """Makes a Ragged of what is known to agree. One row with no batch axis has lengths of the shape []."""
    rows = Ragged.__new__(Ragged)
    rows._values, rows._lengths, rows._axis, rows._bounds = values, lengths, axis, None
    return rows


def values_of(column: Any) -> Any:
    """Returns the array that holds a column, ragged or not."""
    return column.values if isinstance(column, Ragged) else column


def with_values(rows: Ragged, values: Any) -> Ragged:
    return unchecked(values, rows.lengths, rows._axis)


def checked_lengths(what: str, lengths: Any, steps: int | None = None) -> Array:
    """Returns lengths as int64 on the host, if they are counts that add up to `steps`."""
    given = as_array(what, lengths)
    if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or int(given.max()) >= 2**31):
        raise InvalidError(f"{what} are {given.tolist()!r:.80}, want whole numbers from 0 to 2**31 - 1")
    counts = given.astype(np.int64, copy=False)
    if steps is not None and (total := int(counts.sum())) != steps:
        raise InvalidError(f"{what} add up to {total}, but there are {steps} values")
    return counts


def place_rows(parts: Sequence[Ragged], places: Sequence[Array], count: int) -> Ragged:
    """Puts each part's rows at its places among `count` rows. The others are empty."""
    first = parts[0]
    lengths = np.zeros((count, *first.lengths.shape[1:]), np.int64)
    for part, where in zip(parts, places, strict=True):
        lengths[where] = part.lengths
    sizes = lengths.sum(tuple(range(1, lengths.ndim)))
    ends = sizes.cumsum()
    values = np.empty((sizes.sum(), *first.values.shape[1:]), first.dtype)
    for part, where in zip(parts, places, strict=True):
        _scatter(values, ends[where] - sizes[where], ends[where], part.values)
    return unchecked(values, lengths, first._axis)


def _gather(values: Any, starts: Array, ends: Array) -> Any:
    """Returns spans of values end to end, as a view if that is how they lie."""
    if not len(starts):
        return values[:0]
    if (starts[1:] == ends[:-1]).all():
        return values[int(starts[0]) : int(ends[-1])]
    if (ends - starts).mean() < _LONG_ROW:
        return values[_steps_of(starts, ends)]
    return _join([values[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)])


def _scatter(whole: Array, starts: Array, ends: Array, values: Array) -> None:
    if len(values) <= _LONG_ROW * len(starts):
        whole[_steps_of(starts, ends)] = values
        return
    for start, end, last in zip(
        starts.tolist(), ends.tolist(), (ends - starts).cumsum().tolist(), strict=True
    ):
        whole[start:end] = values[last - (end - start) : last]


def _steps_of(starts: Array, ends: Array) -> Array:
    lengths = ends - starts
    steps: Array = np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
    return steps


def _join(arrays: list[Any]) -> Any:
    if not is_torch(arrays[0]):
        return np.concatenate(arrays)
    import torch

    return torch.cat(arrays)


def _checked_fill(fill: Any, values: Any) -> Any:
    """Refuses a number that the values' dtype would change, other than by rounding a float."""
    from ._fields import convert, dtype_name  # which imports this module

    return convert("fill", as_array("fill", fill), dtype_name(values.dtype)).item()
