"""A table as a dataset for torch's DataLoader."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._data.keys import nest
from ._data.offsets import Steps
from ._errors import InvalidError
from ._table import Table

__all__ = ["Dataset"]


class Dataset(IterableDataset[dict[str, Any]]):
    """Gives batches of n, as nested dicts of tensors on the CPU. Its DataLoader needs `batch_size=None`.

    A pass is `steps` batches across all the workers, or endless. `options` are those of `Table.batches`,
    whose own `steps` is `field_steps` here.
    The seeds come from torch's, and differ for each pass, worker and rank of torch.distributed.
    """

    def __init__(
        self,
        table: Table,
        n: int,
        *,
        steps: int | None = None,
        field_steps: "Steps | None" = None,
        **options: Any,
    ) -> None:
        if isinstance(steps, Mapping):
            raise InvalidError(
                "a Dataset's steps is how many batches a pass has: give offsets as field_steps"
            )
        if steps is not None and operator.index(steps) < 0:
            raise InvalidError(f"steps is {steps}, want a count that is not negative, or None")
        for name, instead in (("seed", "call torch.manual_seed"), ("device", "move the loader's batches")):
            if name in options:
                raise InvalidError(f"a Dataset takes no {name}: {instead}")
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._rank = options.pop("rank", torch.distributed.get_rank() if is_distributed else 0)
        options["steps"] = field_steps
        self._table, self._n, self._steps, self._options = table, n, steps, options
        # This sends nothing. It makes a wrong keyword raise here, and not later in a worker.
        table.batches(n, **options).close()

    def __len__(self) -> int:
        if self._steps is None:
            raise TypeError("a Dataset without steps is endless")
        return self._steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        if info and self._table._spec.draws_remove_rows:
            raise InvalidError("a queue needs num_workers=0: the rows that workers take ahead could be lost")
        turns = itertools.count() if self._steps is None else range(worker, self._steps, workers)
        seed, rank = int(torch.randint(2**63 - 1, (), device="cpu")), self._rank * workers + worker
        with self._table.batches(self._n, seed=seed, rank=rank, device="cpu", **self._options) as batches:
            for _ in turns:
                yield nest(next(batches))
