"""Batches, and the ids in them."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from ._data.arrays import Array, as_array
from ._errors import InvalidError
from ._fields import HAS
from ._ragged import Ragged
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

    The arrays are the caller's own, and may be written to. A ragged field is a Ragged, and strings a list.
    """

    __slots__ = ("_tensors",)

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: Any) -> Any:
        """In a graph, a traced mask or index picks rows, so a nested field is indexed as any other is."""
        if not isinstance(name, str) and hasattr(name, "_reference"):
            return Batch({key: value[name] for key, value in self._tensors.items()})
        if name in self._tensors:
            return self._tensors[name]
        if not (inner := self._under(f"{name}.")):
            raise KeyError(f"no {name!r} among {', '.join(self._tensors) or 'no tensors'}")
        return inner

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Batch({', '.join(name + _describe(value) for name, value in self._tensors.items())})"

    @property
    def fields(self) -> dict[str, Any]:
        """The rows without the names that start with "_", as `append` takes them.

        If some rows lack a late field, its `_has.FIELD` stays, so that their zeros do not pass for values.
        """
        return {
            name: value
            for name, value in self._tensors.items()
            if not name.startswith("_") or (name.startswith(HAS) and self._lacks(name))
        }

    def _lacks(self, has: str) -> bool:
        flags = self._tensors[has]
        if has.removeprefix(HAS) not in self._tensors:
            return False
        return hasattr(flags, "_reference") or not as_array(has, flags).all()  # a traced value may lack any

    @property
    def has(self) -> "Batch":
        """Which rows have each late field: `has["reward"]` is `batch["_has.reward"]`."""
        return self._under(HAS)

    @property
    def masks(self) -> "Batch":
        """Where the fields that `steps` named have rows: `masks["obs"]` is `batch["_mask.obs"]`."""
        return self._under("_mask.")

    def _under(self, prefix: str) -> "Batch":
        named = self._tensors.items()
        return Batch({name.removeprefix(prefix): value for name, value in named if name.startswith(prefix)})

    ids = _Result("_id")
    weights = _Result("_weight")
    probabilities = _Result("_probability")
    priorities = _Result("_priority")
    found = _Result("_found")
    mask = _Result("_mask")
    discounts = _Result("_discount")
    streams = _Result("_stream")
    tables = _Result("_table")
    groups = _Result("_group")
    versions = _Result("_version")
    leases = _Result("_lease")


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f": {value.dtype}{list(value.shape)}"
    if isinstance(value, list):
        return f": string[{len(value)}]"
    return f": {value!r}" if isinstance(value, Ragged) else ""
