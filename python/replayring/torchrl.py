"""TorchRL's two buffers of TensorDicts, with their rows in a table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torchrl import data as theirs
from torchrl.data import PrioritizedSampler

from ._errors import InvalidError
from ._torchrl import old_pickles
from ._torchrl.reading import ReadingCalls
from ._torchrl.sampler import TableSampler, in_process
from ._torchrl.saved import load_pages
from ._torchrl.writing import WritingCalls

__all__ = ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]

old_pickles.register_gone_classes()


class TensorDictReplayBuffer(WritingCalls, ReadingCalls):
    """Takes TorchRL's arguments, and `storage` may also be a capacity.

    With no `url` it starts a private server. With no `table` it creates a temporary one. The token comes
    from REPLAYRING_TOKEN. A copy that `multiprocessing`, a fork or `copy.copy` makes uses the same table.
    One that `copy.deepcopy`, `pickle` or `torch.save` makes has rows of its own.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_home" in state:
            TensorDictReplayBuffer.__init__(self, **old_pickles.keywords_of(state))
        else:
            super().__setstate__(state)

    def state_dict(self) -> Any:
        with self._held_still():
            return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of TorchRL's own buffer, or of version 0.1.0."""
        self._draws.stop()
        if "pages" in state_dict:
            self._load_pages(state_dict["pages"], state_dict["fields"])
            return
        saved = state_dict.get("_sampler", {})
        self._check_same_kind(is_prioritized="_alpha" in saved)
        if "_priorities" in saved and not isinstance(self.sampler, TableSampler):
            twin = in_process(saved, self._sampler, self._storage.max_size)
            state_dict = {**state_dict, "_sampler": twin.state_dict()}
        super().load_state_dict(state_dict)

    def _load_pages(self, pages: Sequence[Mapping[str, torch.Tensor]], fields: Any) -> None:
        """Loads a state of version 0.1.0."""
        if pages:
            self._check_same_kind(is_prioritized="_priority" in pages[0])
        self._stop_prefetching()
        priorities = load_pages(self.storage, pages, fields)
        rows = self._storage.rows
        rows.count = len(self._storage)
        if priorities is not None:
            index = torch.from_numpy(rows.held(rows.extent()))
            self._sampler.update_priority(index, priorities, storage=self._storage)

    def _check_same_kind(self, is_prioritized: bool) -> None:
        if is_prioritized != isinstance(self.sampler, PrioritizedSampler):
            raise InvalidError("one of this buffer and the saved one is prioritized, want both or none")

    def dumps(self, path: str | Path) -> None:
        with self._held_still():
            super().dumps(path)

    def loads(self, path: str | Path) -> None:
        self._draws.stop()
        super().loads(path)

    @contextmanager
    def _held_still(self) -> Iterator[None]:
        """Lets the storage, the sampler and the writer save the same rows."""
        self._draws.stop()  # so that this buffer and a resumed one take their next seeds alike
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock, self.storage.rows.pinned():
                yield


class TensorDictPrioritizedReplayBuffer(
    TensorDictReplayBuffer,
    theirs.TensorDictPrioritizedReplayBuffer,  # type: ignore[misc]
):
    """The table keeps the priorities, for every process that shares it. So `sync` has no effect."""

    _sync = True

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        sync: bool = True,
        sampler_device: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(sampler=PrioritizedSampler(1, alpha, beta, eps, reduction=reduction), **keywords)
