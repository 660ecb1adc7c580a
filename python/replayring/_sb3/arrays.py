"""Stand-ins for a buffer's NumPy arrays, which read and write its table."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._adapters.pages import page_rows
from .._data.arrays import Array, Columns
from .._errors import InvalidError
from .._fields import Field
from .callers import is_cutting
from .ring import Ring
from .rows import FLAGS


def _ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Runs a ufunc on copies, and assigns to the stand-ins and views that it would have changed in place."""
    outputs = options.pop("out", ())
    changed = [x for x in (inputs[:1] if method == "at" else outputs) if isinstance(x, TableArray | _View)]
    copies = {id(x): np.array(x) for x in changed}

    def plain(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)]
        return np.asarray(x) if isinstance(x, TableArray | _View) else x

    options = {name: plain(value) for name, value in options.items()}
    if outputs:
        options["out"] = tuple(map(plain, outputs))
    result = getattr(ufunc, method)(*map(plain, inputs), **options)
    for x in changed:
        x[...] = copies[id(x)]
    return outputs[0] if len(outputs) == 1 else result


class _View(np.ndarray[Any, Any]):
    """What a slice held when it was taken. Assignment and `+=` reach the table, and other writes raise."""

    # The array, the slice's key, and its own memory. A further slice or a copy has none.
    source: "tuple[TableArray, Any, Array] | None" = None

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.source is None:
            super().__setitem__(key, value)  # NumPy refuses this, unless it is a copy
            return
        array, place, memory = self.source
        now = np.array(array[place])
        now[key] = value
        array[place] = now
        memory[...] = now

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _ufunc(ufunc, method, inputs, options)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


class TableArray(NDArrayOperatorsMixin):
    """An array of the shape [buffer_size, n_envs, ...]. Indexing it reads or writes only the rows named."""

    def __init__(self, connect: Callable[[], Ring], name: str, field: Field) -> None:
        self._connect, self._name, self._row_shape = connect, name, field.shape
        self.dtype, self.ndim = np.dtype(field.dtype), 2 + len(field.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._connect().grid.shape, *self._row_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"TableArray({self._name!r}, {self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        slots, within, is_basic = self._locate(key)
        rows = self._read(slots.ravel(), is_batch=not is_basic)
        picked = rows.reshape((*slots.shape, *self._row_shape))[within]
        if not (is_basic and isinstance(picked, np.ndarray)):
            return picked
        view = picked.view(_View)
        view.source, view.flags.writeable = (self, key, picked), False
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        slots, within, _ = self._locate(key)
        before = self._read(slots.ravel())
        after = before.copy()
        after.reshape((*slots.shape, *self._row_shape))[within] = value
        # Of a row that is named twice, the last value counts.
        last = slots.size - 1 - np.unique(slots.ravel()[::-1], return_index=True)[1]
        changed = last[(after != before).any(axis=tuple(range(1, after.ndim)))[last]]
        if len(changed):
            self._write(slots.ravel()[changed], after[changed])

    def __iter__(self) -> Iterator[Any]:
        count = page_rows({"step": Field(self.dtype.name, self.shape[1:])})
        for start in range(0, len(self), count):
            yield from self[start : start + count]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The result is read-only unless a copy was asked for, since a write to it would be lost."""
        whole = self._read(self._connect().grid.ravel()).reshape(self.shape)
        whole.flags.writeable = bool(copy)
        return whole if dtype is None else whole.astype(dtype, copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _ufunc(ufunc, method, inputs, options)

    def __getattr__(self, name: str) -> Any:
        """Gives NumPy's other methods, such as `mean` and `reshape`, on a read-only copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)

    def fill(self, value: Any) -> None:
        self[...] = value

    def assign(self, value: Any) -> None:
        """Stands for replacing the whole array."""
        if value is self:  # as after `*=`
            return
        if np.shape(value) != self.shape:
            raise InvalidError(f"the new {self._name} have the shape {np.shape(value)}, want {self.shape}")
        self[...] = value

    def _locate(self, key: Any) -> tuple[Array, tuple[Any, ...], bool]:
        """Returns the slots to read, the key for their rows, and whether NumPy would give a view."""
        grid, parts = self._connect().grid, key if isinstance(key, tuple) else (key,)
        is_basic = all(x is None or x is ... or isinstance(x, slice | int | np.integer) for x in parts)
        count = 1 if parts and not isinstance(parts[0], slice) and _is_mask_of_both(parts[0]) else 2
        lead, rest = parts[:count], parts[count:]
        if any(x is None or x is ... for x in lead) or not (is_basic or all(map(_is_slice, rest))):
            return grid, parts, is_basic  # such a key moves axes about, so NumPy gets the whole array
        slots = np.asarray(grid[lead])
        return slots, (slice(None),) * slots.ndim + rest, is_basic

    def _read(self, slots: Array, is_batch: bool = False) -> Array:
        return self._connect().read([self._name], slots, is_batch)[self._name]

    def _write(self, slots: Array, values: Array) -> None:
        self._connect().write(slots, {self._name: values})


class FlagArray(TableArray):
    """`dones` or `timeouts`, which the table holds as `terminated` and `truncated`."""

    def __init__(self, connect: Callable[[], Ring], name: str) -> None:
        super().__init__(connect, name, Field("float32"))

    def __setitem__(self, key: Any, value: Any) -> None:
        if is_cutting(sys._getframe(1)) and not (ring := self._connect()).can_change_flags:
            ring.cut()
        else:
            super().__setitem__(key, value)

    def _both(self, slots: Array, is_batch: bool = False) -> Columns:
        terminated, truncated = self._connect().read(FLAGS, slots, is_batch).values()
        return {"dones": terminated | truncated, "timeouts": truncated > terminated}

    def _read(self, slots: Array, is_batch: bool = False) -> Array:
        return self._both(slots, is_batch)[self._name].astype(np.float32)

    def _write(self, slots: Array, values: Array) -> None:
        if not np.isin(values, (0, 1)).all():
            raise InvalidError(f"{self._name} can hold only 0 and 1")
        flags = self._both(slots) | {self._name: values > 0}
        # A time limit always ends its episode.
        truncated = flags["timeouts"] & (flags["dones"] | (self._name == "timeouts"))
        self._connect().write(slots, {"terminated": flags["dones"] > truncated, "truncated": truncated})


class DictOfArrays(dict[str, Any]):
    """The arrays of a dict observation. Assigning to a key writes to the table."""

    def __setitem__(self, key: str, value: Any) -> None:
        self[key].assign(value)

    def assign(self, values: Any) -> None:
        if not isinstance(values, Mapping) or values.keys() != self.keys():
            raise InvalidError(f"the new observations must be a dict with the keys {list(self)}")
        for key, value in values.items():
            self[key] = value

    update = assign  # type: ignore[assignment]

    def _refuse(self, *_: Any) -> NoReturn:
        raise InvalidError("the observations' keys cannot change")

    __delitem__ = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _is_mask_of_both(part: Any) -> bool:
    return np.ndim(part) == 2 and np.asarray(part).dtype == bool


def _is_slice(part: Any) -> bool:
    return part is ... or isinstance(part, slice)
