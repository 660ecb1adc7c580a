"""What one trainer pays for a batch as its table is spread over more servers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import replayring

from . import wire
from .arena import Arena
from .data import Rows, require
from .results import Result, Timing
from .sides.ours import PREFETCHES_IN_A_PASS, REMOTE, SEEN_AS
from .system import serve

COUNTS = (1, 3, 10, 30, 100)
ROWS_EACH, BATCH, FEWEST_CALLS = 500, 256, 24
WAYS: dict[str, Any] = {"sample": None, "batches()": {}, "batches(prefetch=32)": {"prefetch": 32}}


@contextmanager
def _drawing(table: replayring.Table, way: str) -> Iterator[tuple[Callable[[], replayring.Batch], int]]:
    """Yields a warm call, and the fewest of it in a pass. Nothing is drawn ahead after the block."""
    with ExitStack() as cleanup:
        draw: Callable[[], replayring.Batch]
        if (options := WAYS[way]) is None:
            draw, ahead = lambda: table.sample(BATCH), 0
        else:
            batches = cleanup.enter_context(table.batches(BATCH, **options))
            draw, ahead = batches.__next__, batches.prefetch
        for _ in range(2 * ahead + 1):
            draw()
        yield draw, max(FEWEST_CALLS, PREFETCHES_IN_A_PASS * ahead)


def _check(table: replayring.Table, way: str, rows: Rows, count: int) -> Timing:
    """Checks the rows of a pass and how they travel. Returns a timing that has no passes yet."""
    seen_shards: set[int] = set()
    with _drawing(table, way) as (draw, calls), wire.watch() as traffic:
        for _ in range(calls):
            batch = draw()
            drawn = rows.identify({name: batch[name] for name in rows.columns}, (BATCH,))
            seen_shards.update(drawn // ROWS_EACH)
    require(len(seen_shards) == count, "a shard is missing from the batches")
    seen = traffic.transport(calls * BATCH * rows.row_bytes / 2)
    require(seen == SEEN_AS[REMOTE], f"the rows travelled by {seen}, and not by {SEEN_AS[REMOTE]}")
    return Timing(f"{BATCH} uniform rows", transport=seen, tcp_bytes=traffic.tcp_bytes / calls)


def shards(arena: Arena) -> Result:
    arena.empty()
    rows = Rows(arena.rows("control"))
    with ExitStack() as cleanup:
        servers, tables = [], {}
        for index in range(min(COUNTS[-1], arena.size.servers)):
            servers.append(cleanup.enter_context(serve(str(arena.scratch))))
            with replayring.connect(servers[-1].url) as client:
                table = client.create_table("replay", capacity=ROWS_EACH, like=rows.example)
                table.append(rows.between(index * ROWS_EACH, (index + 1) * ROWS_EACH))
        for count in (count for count in COUNTS if count <= len(servers)):
            client = replayring.connect([server.url for server in servers[:count]], transport=REMOTE)
            tables[count] = cleanup.enter_context(client).table("replay")
        timings = {(count, way): _check(tables[count], way, rows, count) for count in tables for way in WAYS}
        for _ in range(arena.size.long_passes):
            for (count, way), timing in timings.items():
                with _drawing(tables[count], way) as (draw, stride):
                    timing.time(draw, stride, arena.size.seconds, [server.pid for server in servers[:count]])
    return Result(timings={f"{count} servers, {way}": timing for (count, way), timing in timings.items()})
