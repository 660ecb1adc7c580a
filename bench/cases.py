"""Every case, with its target."""

from collections.abc import Callable

from . import on_disk
from .arena import Arena, Entrant
from .checkpoints import checkpoint
from .consumers import consumers
from .data import ENVIRONMENTS
from .delay import delay
from .kafka import kafka
from .memory import atari, snapshot_memory
from .mix import mix
from .mixed import mixed
from .races import Case, against_cpprb, against_libraries, against_reverb, against_services, data_dir, growth
from .ragged import ragged
from .removal import removal
from .results import Result
from .shards import shards
from .sides.ours import REMOTE
from .steps import steps
from .weights import weights

REMOTELY = Entrant("replayring, TCP", "ours", settings={"transport": REMOTE})
PLAIN_HTTP = Entrant("replayring, HTTP", "ours", settings={"transport": "http"})
SHARDED = Entrant("replayring, 10 shards", "ours", settings={"transport": REMOTE, "shards": 10})
SHARDED_32 = Entrant(f"{SHARDED.name}, prefetch=32", "ours", settings={**SHARDED.settings, "prefetch": 32})
THREE_STEP = Entrant("replayring, 3-step", "ours", settings={"n_step": 3})

# Cases that share buffers are neighbours, and samples come before appends.
# Neighbours in which the other sides do the same work are run as one race.
CASES: dict[str, Case | Callable[[Arena], Result]] = {
    "tcp/control-sample": against_reverb("control", "sample", 256, 22),
    "http/control-sample": against_reverb("control", "sample", 256, None, PLAIN_HTTP),
    "batches/control": against_libraries("control", "uniform", "batches", 256, 5),
    "batches/3-step": against_cpprb("control", "uniform", "batches", 256, 2, THREE_STEP),
    "tcp/batches": against_cpprb("control", "uniform", "batches", 256, 1.5, REMOTELY),
    "sharded/batches": against_cpprb("control", "uniform", "batches", 256, 0.2, SHARDED),
    "sharded/prefetch-32": against_cpprb("control", "uniform", "batches", 256, 0.7, SHARDED_32),
    "batches/control-32768": against_cpprb("control", "uniform", "batches", 32_768, 10),
    "growth/sample": lambda a: growth(a, "uniform", "sample", 256),
    "growth/batches": lambda a: growth(a, "uniform", "batches", 256),
    "growth/append": lambda a: growth(a, "uniform", "append", 256),
    "tcp/control-append": against_reverb("control", "append", 256, 57),
    "writer/add": against_libraries("control", "uniform", "add", 1, 1.2),
    "data-dir/control": lambda a: data_dir(a, "control", 256),
    "tcp/prioritized": against_libraries("control", "prioritized", "sample", 256, 1),
    "batches/prioritized": against_libraries("control", "prioritized", "batches", 256, 5),
    "tcp/batches-prioritized": against_cpprb("control", "prioritized", "batches", 256, 3, REMOTELY),
    "sharded/prioritized-32": against_cpprb("control", "prioritized", "batches", 256, 1, SHARDED_32),
    "batches/prioritized-32768": against_cpprb("control", "prioritized", "batches", 32_768, 10),
    "growth/prioritized": lambda a: growth(a, "prioritized", "batches", 256),
    "batches/sequence": against_libraries("control", "sequence", "batches", 16, 3.5),
    "growth/sequence": lambda a: growth(a, "sequence", "batches", 16),
    "writer/extend": against_cpprb("control", "vector", "extend", ENVIRONMENTS, 0.7),
    "tcp/pixels-sample-32": against_services("pixels", "sample", 32),
    "tcp/pixels-sample-256": against_services("pixels", "sample", 256),
    "batches/pixels-32": against_libraries("pixels", "uniform", "batches", 32, 1.15),
    "batches/pixels-256": against_libraries("pixels", "uniform", "batches", 256, 1.2),
    "tcp/pixels-append": against_services("pixels", "append", 32),
    "data-dir/pixels": lambda a: data_dir(a, "pixels", 32),
    "batches/atari": against_cpprb("atari", "frames", "batches", 32, 1.2),
    "writer/atari": against_cpprb("atari", "frames", "add", 1, 1, REMOTELY),
    "steps/control": lambda a: steps(a, "control", 256),
    "steps/pixels": lambda a: steps(a, "pixels", 32),
    "mix/control": lambda a: mix(a, "control", "uniform", 256),
    "mix/prioritized": lambda a: mix(a, "control", "prioritized", 256),
    "mix/pixels": lambda a: mix(a, "pixels", "uniform", 256),
    "disk/cached-control": on_disk.cached("control", 256),
    "disk/uncached-control": on_disk.uncached("control", 256, 10),
    "disk/cached-pixels": on_disk.cached("pixels", 32),
    "disk/uncached-pixels": on_disk.uncached("pixels", 32, 1),
    "removal/control": lambda a: removal(a, "uniform", 256),
    "removal/control-32768": lambda a: removal(a, "uniform", 32_768),
    "removal/prioritized": lambda a: removal(a, "prioritized", 256),
    "ragged/append": lambda a: ragged(a, "append", 512),
    "ragged/consume": lambda a: ragged(a, "consume", 512),
    "consumers/rows": lambda a: consumers(a, "rows", 256),
    "consumers/groups": lambda a: consumers(a, "groups", 256),
    "memory/snapshot": snapshot_memory,
    "memory/atari": atari,
    "checkpoint": checkpoint,
    "weights": weights,
    "mixed": mixed,
    "shards": shards,
    "delay": delay,
    "kafka": kafka,
}

# The patterns that the name "headline" stands for.
HEADLINE = ["batches", "sharded", "writer", "tcp/batches*", "*/control-sample", "tcp/control-append"]
