"""replayring with its defaults, except that `sample` and `append` never share memory."""

from itertools import cycle
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import replayring

from .. import pagecache, wire
from ..data import (
    ALPHA,
    BETA,
    ENVIRONMENTS,
    GAMMA,
    STACK,
    WINDOW,
    Columns,
    actor_steps,
    require,
    vector_steps,
)
from ..system import is_shared_memory, resident_bytes, serve
from .base import Side, Ways, random_priorities

REMOTE: Any = "tcp"  # the transport that a client on another machine gets
SEEN_AS = {"shared": wire.SHARED, "tcp": wire.TCP, "http": wire.HTTP}  # by `Client.transport`
PREFETCHES_IN_A_PASS = 8  # at least

DEFINITIONS: dict[str, Any] = {
    "uniform": {},
    "prioritized": {"sampler": {"kind": "prioritized", "alpha": ALPHA}},
    "sequence": {"episodes": {}, "sequence": {"length": WINDOW}},
    "vector": {"episodes": {}},
    "frames": {"episodes": {}, "frames": {"fields": ["obs", "next_obs"], "stack": STACK}},
}


class Buffer(Side):
    package = "replayring"
    writer: replayring.Writer | None = None

    def fill(
        self,
        scale: int = 1,
        durable: bool = False,
        transport: Any = "auto",
        shards: int = 1,
        prefetch: int | None = None,
        n_step: int | None = None,
        disk: str = "",
    ) -> None:
        """`disk` is "cached" or "uncached" for a table on disk."""
        self.disk, self.starts_uncached = disk, disk == "uncached"
        self.files = self.cleanup.enter_context(TemporaryDirectory(dir=self.scratch)) if disk else ""
        servers = [
            self.cleanup.enter_context(serve(self.scratch, durable, self.files)) for _ in range(shards)
        ]
        self.urls, self.servers = [server.url for server in servers], [server.pid for server in servers]
        self.asked_transport, self.prefetch, self.n_step = transport, prefetch, n_step
        self.beta = BETA if self.prioritized else None
        if durable:
            self.quiet_seconds = 0.5  # the time between syncs
        each = self.capacity // shards
        for index, url in enumerate(self.urls):
            self._fill_shard(url, index * each, (index + 1) * each, scale)
        self.capacity *= scale
        self.checked = self._connect("http").table("bench")  # not by the path that is timed
        self.rest()

    def _connect(self, transport: Any) -> replayring.Client:
        return self.cleanup.enter_context(replayring.connect(self.urls, retry=0, transport=transport))

    def _fill_shard(self, url: str, start: int, stop: int, scale: int) -> None:
        definition = DEFINITIONS[self.kind] | ({"episodes": {}} if self.n_step else {})
        definition |= {"device": "disk"} if self.disk else {}
        is_vector = self.kind == "vector"
        stream = np.arange(ENVIRONMENTS) if is_vector else 0 if "episodes" in definition else None
        with replayring.connect(url, retry=0) as client:
            capacity = scale * (stop - start)
            table = client.create_table("bench", capacity=capacity, like=self.rows.example, **definition)
            for _ in range(scale):
                for chunk in self.rows.chunks(stop, start, ENVIRONMENTS if is_vector else None):
                    priority = random_priorities(len(chunk["reward"])) if self.prioritized else None
                    table.append(chunk, stream=stream, priority=priority)

    def _table(self, may_share: bool = True) -> replayring.Table:
        """Connects for a new call to time, and notes the transport that it must be seen to use."""
        asked = self.asked_transport if may_share or self.asked_transport != "auto" else REMOTE
        client, want = self._connect(asked), "shared" if asked == "auto" else asked
        table = client.table("bench")
        require(client.transport == want, f"the client's transport is {client.transport}, and not {want}")
        self.transport = SEEN_AS[want]
        return table

    def size(self) -> int:
        return self.checked.size()

    def memory(self) -> dict[str, int]:
        return {"reserved": self.checked.info()["bytes"], "resident": resident_bytes(self.servers[0])}

    def sample(self, n: int) -> Ways:
        table, priorities = self._table(may_share=False), self.priorities[:n]
        ids = table.sample(n).ids.copy()

        def prioritized() -> replayring.Batch:
            nonlocal ids
            batch = table.sample(n, beta=BETA, update=(ids, priorities))
            ids = batch.ids.copy()  # a view would keep the batch alive
            return batch

        return {"sample": prioritized if self.prioritized else lambda: table.sample(n)}

    def reader(self, n: int) -> Any:
        return lambda: self.checked.sample(n)

    def append(self, batch: Columns) -> Ways:
        table = self._table(may_share=False)
        return {"append": lambda: table.append(batch)}

    def batches(self, n: int) -> Ways:
        batches = self._table().batches(n, prefetch=self.prefetch, beta=self.beta, n_step=self.n_step)
        self.cleanup.enter_context(batches)
        self.most_prefetched = batches.prefetch
        self.fewest_calls = PREFETCHES_IN_A_PASS * batches.prefetch
        if self.transport == wire.SHARED:
            shared = [is_shared_memory(next(batches)["obs"]) for _ in range(16)]
            require(all(shared[1:]), "the batches are not in shared memory")
        priorities = self.priorities[:n]

        def prioritized() -> replayring.Batch:
            batch = next(batches)
            batch.update_priorities(priorities)
            return batch

        way = f"batches(), prefetch={batches.prefetch}"
        return {way: prioritized if self.prioritized else batches.__next__}

    def add(self, rows: Columns) -> Ways:
        writer = self.writer = self.cleanup.enter_context(self._table().writer())
        steps = cycle(actor_steps(rows))
        return {"writer().add": lambda: writer.add(next(steps))}

    def extend(self, rows: Columns) -> Ways:
        writer = self.writer = self.cleanup.enter_context(self._table().writer())
        steps, streams = cycle(vector_steps(rows)), np.arange(ENVIRONMENTS)

        def call() -> None:
            writer.extend(next(steps), streams=streams)

        call()
        call()
        writer.flush()
        # A stream's second row has the number after its first, so a 2-step return shows which were linked.
        batch = self.checked.sample(256, n_step=2, newest=2 * ENVIRONMENTS)
        linked = np.isclose(batch.discounts, GAMMA**2)
        first = np.rint((batch["reward"][linked].astype(float) - GAMMA) / (1 + GAMMA)).astype(int)
        require(linked.mean() > 0.3, "the streams' steps are not linked")
        self.rows.identify({"reward": first, "obs": batch["obs"][linked]}, (-1,))
        self.rows.identify({"reward": first + 1, "next_obs": batch["next_obs"][linked]}, (-1,))
        return {"writer().extend": call}

    def rest(self) -> None:
        if self.starts_uncached:
            pagecache.evict(self.servers[0], self.files)

    def flush(self) -> None:
        if self.writer:
            self.writer.flush()
