"""TorchRL's prioritized sampler, with its priorities in the table."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import PrioritizedSampler

from .._data.arrays import Array, as_array
from .._errors import Error, InvalidError, NotReadyError
from .draws import EmptyError
from .indexes import flat_slots
from .storage import TableStorage

REDUCTIONS: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "max": lambda values: values.amax(1),
    "min": lambda values: values.amin(1),
    "mean": lambda values: values.mean(1),
    "median": lambda values: values.median(1).values,
    "sum": lambda values: values.sum(1),
}
_SETTLED_DRAWS = 100


def draw_seed(generator: Any) -> int:
    """Takes a seed for one of the server's draws from a generator, or from torch's own."""
    return int(
        torch.randint(2**63 - 1, (), generator=generator, device=generator.device if generator else "cpu")
    )


def in_process(state: Mapping[str, Any], like: Any, capacity: int) -> Any:
    """Returns one of TorchRL's own samplers with a TableSampler's state."""
    twin = PrioritizedSampler(capacity, state["_alpha"], state["_beta"], like._eps, like.dtype)
    if len(priorities := state["_priorities"]):
        twin.update_priority(torch.arange(len(priorities)), priorities)
    twin._max_priority = torch.tensor(float(state["_largest"])), twin._max_priority[1] or 0
    return twin


class TableSampler(PrioritizedSampler):  # type: ignore[misc]
    """Every process that shares the table shares the priorities."""

    is_in_table = True
    requires_shared_state = False
    device = torch.device("cpu")

    _storage: TableStorage
    _alpha: float
    _beta: float
    _eps: float
    _largest = 1.0  # of the priorities that were set from here
    _draws_since_alpha = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rng": None}

    @property
    def default_priority(self) -> float:
        return self._largest

    def _retransform_priority_trees(self, old_alpha: float, new_alpha: float) -> None:
        self._draws_since_alpha = 0

    def has_tables_alpha(self) -> bool:
        """A new alpha makes the server copy the table, so it gets one only when that has stopped changing."""
        rows = self._storage.rows
        if rows.find_table() is None or rows.alpha == float(self._alpha):
            return True
        if self._draws_since_alpha == _SETTLED_DRAWS and not rows.home.is_named:
            with suppress(Error):  # the draws are right without it
                rows.table.alter(sampler={**(rows.sampler or {}), "alpha": float(self._alpha)})
        return rows.alpha == float(self._alpha)

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[str, Any]]:
        rows = self._storage.rows
        ids, weights = self.draw(batch_size)
        index = self._storage.index_of(rows.slots_of(ids))
        return index.unbind(-1) if index.ndim > 1 else index, {"priority_weight": torch.from_numpy(weights)}

    def draw(self, n: int) -> tuple[Array, Array]:
        """Returns ids and their weights."""
        rows, seed, beta = self._storage.rows, draw_seed(self._rng), float(self._beta)
        if (table := rows.find_table()) is None:
            raise EmptyError
        if self.has_tables_alpha():
            try:
                batch = table.sample(n, seed=seed, beta=beta, normalize="table", fields=[], timeout=0)
            except NotReadyError:
                raise EmptyError from None
            return batch.ids, batch.weights
        self._draws_since_alpha += 1
        stored = rows.scan_priorities()
        masses = self._masses(stored["_priority"])
        if not masses.any():
            raise EmptyError
        drawn = np.random.default_rng(seed).choice(len(masses), n, p=masses / masses.sum())
        return stored["_id"][drawn], ((masses[drawn] / masses[masses > 0].min()) ** -beta).astype(np.float32)

    def _masses(self, priorities: Array) -> Array:
        shifted = priorities.astype(np.float64) + self._eps
        return np.where(shifted > 0, shifted ** float(self._alpha), 0)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        slots = flat_slots(index, self._storage.lanes)
        self.set_priorities(self._storage.rows.extent().ids_of(slots), priority)

    def set_priorities(self, ids: Array, priority: Any) -> None:
        """Sets one priority for each id, or the same for all. Rows that are gone are skipped."""
        values = np.asarray(as_array("priority", priority), np.float32).reshape(-1)
        if len(values) not in (1, len(ids)):
            raise InvalidError(
                f"got {len(values)} priorities for {len(ids)} rows, want one each or one for all"
            )
        if self._storage.rows.find_table():
            self._storage.rows.set_priorities(ids, np.broadcast_to(values, len(ids)))
            self.note(values)

    def note(self, priorities: Any) -> None:
        self._largest = max(self._largest, float(priorities.max())) if len(priorities) else self._largest

    def _empty(self) -> None:
        pass

    def _init(self) -> None:
        pass

    def _priorities(self) -> Array:
        """Returns them in the order in which the storage saves its rows."""
        rows = self._storage.rows
        with rows.pinned() as extent:
            return (
                rows.read(rows.held(extent), [])[0]["_priority"] if extent.size else np.zeros(0, np.float32)
            )

    def _in_process(self) -> Any:
        return in_process(self.state_dict(), self, self._storage.max_size)

    _sum_tree = property(lambda self: self._in_process()._sum_tree)
    _min_tree = property(lambda self: self._in_process()._min_tree)

    def state_dict(self) -> dict[str, Any]:
        self.note(priorities := self._priorities())  # other processes may have set larger ones
        settings = {"_alpha": float(self._alpha), "_beta": float(self._beta), "_largest": self._largest}
        return {**settings, "_priorities": torch.from_numpy(priorities)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of TorchRL's own sampler. The storage must have its rows already."""
        rows = self._storage.rows
        extent = rows.extent()
        if "_priorities" in state_dict:
            priorities, largest = state_dict["_priorities"].cpu().numpy(), float(state_dict["_largest"])
        else:
            masses = np.asarray(state_dict["_sum_tree"][torch.arange(extent.size)], np.float64)
            alpha = float(state_dict["_alpha"])
            priorities = np.maximum(masses ** (1 / alpha) - state_dict["_eps"], 0) if alpha else masses
            largest = float(state_dict["_max_priority"][0] or 1)
        if len(priorities) != extent.size:
            raise InvalidError(
                f"the state has {len(priorities)} priorities for the buffer's {extent.size} rows"
            )
        self.alpha, self.beta = float(state_dict["_alpha"]), float(state_dict["_beta"])
        if extent.size:
            ids = extent.ids_of(rows.held(extent))
            self.set_priorities(ids[:1], largest)  # the table remembers the largest, and gives it to new rows
            self.set_priorities(ids, priorities)

    def dumps(self, path: str | Path) -> None:
        self._in_process().dumps(path)

    def loads(self, path: str | Path) -> None:
        twin = PrioritizedSampler(self._storage.max_size, 1, 1, dtype=torch.float64)
        twin.loads(path)
        self.load_state_dict(twin.state_dict())
