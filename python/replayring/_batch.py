"""Batches, and the ids in them."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from ._data.arrays import Array
from ._errors import InvalidError
from ._shards.ids import are_within
from ._transport.call import bare_epoch, named_epochs

_MOST_RECENT, _MOST_NOTED = 16, 1 << 14  # replies, and ids in each
_JOINS = (np.concatenate, np.stack, np.hstack, np.vstack)


class Ids(np.ndarray[Any, np.dtype[np.int64]]):
    """Row ids that keep their table's epoch through indexing, joining, copies and pickle."""

    epoch: str | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.epoch = getattr(source, "epoch", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()]  # the results of arithmetic are plain numbers

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        result = super().__array_function__(function, types, args, keywords)
        if (
            function in _JOINS
            and result.dtype == self.dtype
            and all(getattr(x, "epoch", None) == self.epoch for x in args[0])
        ):
            return with_epoch(result, self.epoch)
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return with_epoch, (np.asarray(self), self.epoch)


def with_epoch(ids: Array, epoch: str | None) -> Ids:
    marked = ids.view(Ids)
    marked.epoch = epoch
    return marked


class RecentIds:
    """The ids that a table gave last. They give an epoch to ids that have lost theirs, as in a list."""

    def __init__(self, epoch: str | None) -> None:
        self._recent = deque([(epoch, b"")], _MOST_RECENT)

    def note(self, ids: Ids) -> None:
        self._recent.append((ids.epoch, (ids if ids.size <= _MOST_NOTED else ids.max()).tobytes()))

    def epoch_of(self, ids: Array) -> str | None:
        """Returns the epoch of the reply that had just these ids, or else the latest.

        An id above all that were given may come from a later timeline, so then it leaves the timeline out.
        """
        recent, wanted = self._recent.copy(), ids.tobytes()
        for epoch, given in reversed(recent):
            if given == wanted:
                return epoch
        latest = recent[-1][0]
        seen = np.frombuffer(b"".join(given for epoch, given in recent if epoch == latest), np.int64)
        return latest if ids.dtype.kind in "iu" and are_within(ids, seen) else bare_epoch(latest)


def epoch_for(table: str, ids: Any) -> str | None:
    """Returns the epoch that some ids carry for a table. Those of a mix have one for each of theirs."""
    epoch: str | None = getattr(ids, "epoch", None)
    if not epoch or "=" not in epoch:
        return epoch
    found = {own for name, own in named_epochs(epoch) if name == table}
    if not found:
        raise InvalidError(f"the ids come from a mix of other tables than {table!r}")
    return found.pop() if len(found) == 1 else None  # tables on two servers may have one name


class _Result:
    """Exposes one of the server's tensors as an attribute: `batch.ids` is `batch["_id"]`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, batch: Any, _owner: Any = None) -> Array:
        try:
            return cast(Array, self if batch is None else batch[self._name])
        except KeyError as error:
            raise AttributeError(*error.args) from None


class Batch(Mapping[str, Any]):
    """Arrays by name. A nested field is both batch["obs.image"] and batch["obs"]["image"].

    The arrays are the caller's own, and may be written to.
    """

    __slots__ = ("_tensors",)

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Any:
        if name in self._tensors:
            return self._tensors[name]
        prefix = f"{name}."
        inner = {key[len(prefix) :]: value for key, value in self._tensors.items() if key.startswith(prefix)}
        if not inner:
            raise KeyError(f"no {name!r} among {', '.join(self._tensors) or 'no tensors'}")
        return Batch(inner)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        parts = (
            f"{name}: {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else name
            for name, value in self._tensors.items()
        )
        return f"Batch({', '.join(parts)})"

    @property
    def fields(self) -> dict[str, Array]:
        """The rows without the names that start with "_", as `append` takes them."""
        return {name: value for name, value in self._tensors.items() if not name.startswith("_")}

    @property
    def masks(self) -> "Batch":
        """Where the fields that `steps` named have rows: `masks["obs"]` is `batch["_mask.obs"]`."""
        named = self._tensors.items()
        return Batch({name.removeprefix("_mask."): mask for name, mask in named if name.startswith("_mask.")})

    ids = _Result("_id")
    weights = _Result("_weight")
    probabilities = _Result("_probability")
    priorities = _Result("_priority")
    found = _Result("_found")
    mask = _Result("_mask")
    discounts = _Result("_discount")
    streams = _Result("_stream")
    tables = _Result("_table")
