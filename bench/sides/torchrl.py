"""TorchRL: a LazyTensorStorage under the plain ReplayBuffer, which does less than the TensorDict one."""

import mmap
import os
from functools import partial
from itertools import cycle
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SliceSampler,
)

from .. import pagecache
from ..data import ALPHA, BETA, ENVIRONMENTS, WINDOW, Columns, actor_steps, vector_steps
from .base import Side, Ways, random_priorities

CORES = len(os.sched_getaffinity(0))


class Buffer(Side):
    package = "torchrl"
    most_prefetched = 3

    def fill(self, disk: str = "", scale: int = 1) -> None:
        """With `disk`, the storage is memory-mapped, and out of the page cache at the start of each pass."""
        self.threads, rows, self.capacity = 0, self.capacity, scale * self.capacity
        self.files = self.cleanup.enter_context(TemporaryDirectory(dir=self.scratch)) if disk else ""
        storage = LazyTensorStorage(self.capacity)
        if disk:
            storage = LazyMemmapStorage(self.capacity, scratch_dir=self.files)
            self.starts_uncached, self.fewest_calls = True, 8 * self.most_prefetched
        if self.prioritized:
            sampler = PrioritizedSampler(self.capacity, ALPHA, BETA)
        elif self.kind == "sequence":
            sampler = SliceSampler(
                slice_len=WINDOW, end_key="terminated", truncated_key=None, init_key=None, cache_values=True
            )
        else:
            sampler = RandomSampler()
        self.new_buffer = partial(ReplayBuffer, storage=storage, sampler=sampler)
        self.buffer = self.new_buffer()
        for _ in range(scale):
            for chunk in self.rows.chunks(rows):
                self.buffer.extend(TensorDict(chunk, [len(chunk["reward"])]))
        if "MADV_RANDOM" in disk:
            pagecache.advise(os.getpid(), self.files, mmap.MADV_RANDOM)
        self.rest()

    def rest(self) -> None:
        if self.starts_uncached:
            pagecache.evict(os.getpid(), self.files)

    def size(self) -> int:
        return len(self.buffer)

    def sample(self, n: int) -> Ways:
        priorities = torch.from_numpy(self.priorities[:n])

        def call(buffer: ReplayBuffer, threads: int) -> Any:
            if threads != self.threads:
                self._use(threads)
            if not self.prioritized:
                return buffer.sample()
            batch, info = buffer.sample(return_info=True)
            buffer.update_priority(info["index"], priorities)
            return batch

        rows, ways = n * WINDOW if self.kind == "sequence" else n, {}
        for threads, prefetch in (1, None), (CORES, None), (1, self.most_prefetched):
            buffer = self.new_buffer(batch_size=rows, prefetch=prefetch)
            ways[f"threads={threads}, prefetch={prefetch}"] = partial(call, buffer, threads)
        if self.prioritized:  # each new ReplayBuffer has given every row the highest priority yet
            spread = torch.from_numpy(random_priorities(self.capacity))
            self.buffer.update_priority(torch.arange(self.capacity), spread)
        return dict(ways)

    def add(self, rows: Columns) -> Ways:
        steps = ({name: torch.as_tensor(value) for name, value in step.items()} for step in actor_steps(rows))
        add, ready = self.buffer.add, cycle([TensorDict(step, []) for step in steps])
        return {"add, of a ready TensorDict": lambda: add(next(ready))}

    def extend(self, rows: Columns) -> Ways:
        ready = cycle([TensorDict(step, [ENVIRONMENTS]) for step in vector_steps(rows)])

        def call(threads: int) -> None:
            if threads != self.threads:
                self._use(threads)
            self.buffer.extend(next(ready))

        return {
            f"extend, ignoring episodes, threads={threads}": partial(call, threads) for threads in (1, CORES)
        }

    def _use(self, threads: int) -> None:
        self.threads = threads
        torch.set_num_threads(threads)
