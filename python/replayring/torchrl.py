"""TorchRL's two buffers of TensorDicts, with their rows in a table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torchrl import data as theirs
from torchrl.data import PrioritizedSampler

from ._errors import InvalidError
from ._torchrl.reading import ReadingCalls
from ._torchrl.sampler import TableSampler, in_process
from ._torchrl.saved import load_pages
from ._torchrl.writing import WritingCalls

__all__ = ["TensorDictPrioritizedReplayBuffer", "TensorDictReplayBuffer"]


class TensorDictReplayBuffer(WritingCalls, ReadingCalls):
    """Takes TorchRL's arguments, and `storage` may also be a capacity.

    With no `url` it starts a private server. With no `table` it creates a temporary one. The token comes
    from REPLAYRING_TOKEN. A copy that `multiprocessing`, a fork or `copy.copy` makes uses the same table.
    One that `copy.deepcopy`, `pickle` or `torch.save` makes has rows of its own.
    """

    def state_dict(self) -> Any:
        self._draws.stop()  # so that this buffer and a resumed one take their next seeds alike
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock, self.storage.rows.pinned():
                return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also takes the state of TorchRL's own buffer, or of version 0.1.0."""
        pages = state_dict.get("pages")
        saved = state_dict.get("_sampler", {}) if pages is None else pages[0] if pages else None
        is_prioritized = isinstance(self.sampler, PrioritizedSampler)
        if saved is not None and is_prioritized != ("_alpha" in saved or "_priority" in saved):
            raise InvalidError("one of this buffer and the saved one is prioritized, want both or none")
        self._draws.stop()
        if pages is not None:
            self._stop_prefetching()
            priorities = load_pages(self._storage, pages, state_dict["fields"])
            self._storage.rows.count = len(self._storage)
            if priorities is not None:
                index = torch.from_numpy(self._storage.rows.held(self._storage.rows.extent()))
                self._sampler.update_priority(index, priorities, storage=self._storage)
            return
        if saved and "_priorities" in saved and not isinstance(self._sampler, TableSampler):
            twin = in_process(saved, self._sampler, self._storage.max_size)
            state_dict = {**state_dict, "_sampler": twin.state_dict()}
        super().load_state_dict(state_dict)

    def dumps(self, path: str | Path) -> None:
        self._draws.stop()
        with self._futures_lock:
            self.synchronize()
            with self._replay_lock, self.storage.rows.pinned():
                super().dumps(path)

    def loads(self, path: str | Path) -> None:
        self._draws.stop()
        super().loads(path)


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
