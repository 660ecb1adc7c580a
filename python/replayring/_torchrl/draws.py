"""Draws that the server makes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._batch import Batch, with_epoch
from .._batches import Batches
from .._data.arrays import Array, as_array
from .._errors import NotReadyError
from .rows import Rows


class EmptyError(NotReadyError, RuntimeError):
    """TorchRL raises RuntimeError for this."""

    def __init__(self, message: str = "Cannot sample from an empty storage.") -> None:
        super().__init__(message)


class Draws:
    """Draws through an iterator if it is to prefetch, or if the rows are to stay on the GPU."""

    def __init__(self, prefetch: int) -> None:
        self._prefetch = prefetch
        self._batches: dict[int, Batches] = {}  # by batch size

    def __reduce__(self) -> tuple[Any, ...]:
        return Draws, (self._prefetch,)

    def draw(
        self,
        rows: Rows,
        n: int,
        beta: float | None,
        seed: Callable[[], int],
        *,
        is_usual: bool,
        timeout: float,
    ) -> tuple[Batch, Array]:
        """Returns a batch, and its ids on the host. Only batches of the usual size are prefetched."""
        if (table := rows.find_table()) is None:
            raise EmptyError
        options: dict[str, Any] = {} if beta is None else {"beta": beta, "normalize": "table"}
        depth, device = self._prefetch * is_usual, rows.home.device if rows.home.is_on_gpu else None
        if depth or device:
            if n not in self._batches:  # each has its own buffers, so keep few
                self._close([size for size, old in self._batches.items() if not old.prefetch][:-1])
                self._batches[n] = table.batches(
                    n, prefetch=depth, seed=seed(), device=device, timeout=0, **options
                )
            self._batches[n].beta = beta
            with suppress(NotReadyError):  # the call below waits, or raises it again
                batch = next(self._batches[n])
                ids = with_epoch(as_array("_id", batch._ids).copy(), batch._epoch)
                table._recent_ids.note(ids)  # in a tensor they lose their epoch
                return batch, ids
        try:
            drawn = table.sample(n, seed=seed(), timeout=timeout, **options)
        except NotReadyError as error:
            raise EmptyError(
                f"Cannot sample from an empty storage, or one that is held back: {error}"
            ) from None
        return drawn, drawn.ids

    def stop(self) -> None:
        """Drops the batches that were drawn ahead."""
        self._close(list(self._batches))

    def _close(self, sizes: list[int]) -> None:
        for size in sizes:
            self._batches.pop(size).close()
