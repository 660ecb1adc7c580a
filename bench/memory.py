"""What Atari transitions take with `frames`, and what a snapshot adds."""

from pathlib import Path

import numpy as np

import replayring

from .arena import Arena
from .data import EPISODE, STACK, Columns, Rows, require
from .mixed import snapshot
from .races import resident_verdict
from .results import Result, at_most, spread
from .system import resident_bytes, serve

CHUNK = 20


def _episode() -> Columns:
    """Random frames, stacked as Gymnasium does it: an episode's first frame pads its first stacks."""
    frames = np.random.default_rng(0).integers(256, size=(EPISODE + 1, 84, 84), dtype=np.uint8)
    stacks = frames[np.maximum(np.arange(EPISODE + 1)[:, None] + np.arange(1 - STACK, 1), 0)]
    steps = np.arange(EPISODE)
    flags = {"terminated": steps == EPISODE - 1, "truncated": steps < 0}
    return {"obs": stacks[:-1], "next_obs": stacks[1:], "action": steps, "reward": steps.astype("f"), **flags}


def _renumber(episode: Columns, number: int) -> None:
    """Writes a number into each frame, so that no two episodes share one."""
    for name in "obs", "next_obs":
        episode[name][:, :, 0, :4] = np.frombuffer(number.to_bytes(4, "little"), np.uint8)


def atari(arena: Arena) -> Result:
    arena.empty()
    capacity, episode = arena.size.atari, _episode()
    with serve(str(arena.scratch)) as server, replayring.connect(server.url) as client:
        like = {name: column[0] for name, column in episode.items()}
        frames = {"fields": ["obs", "next_obs"], "stack": STACK}
        table = client.create_table("atari", capacity=capacity, like=like, episodes={}, frames=frames)
        for number in range(capacity // EPISODE):
            _renumber(episode, number)
            for start in range(0, EPISODE, CHUNK):
                table.append({name: rows[start : start + CHUNK] for name, rows in episode.items()}, stream=0)
        info, resident = table.info(), resident_bytes(server.pid)
        require(info["size"] == capacity, f"the table kept {info['size']} rows of {capacity}")
        batch = table.sample(64)
    for i, row in enumerate(batch.ids.tolist()):
        _renumber(episode, row // EPISODE)
        same = (np.array_equal(batch[name][i], column[row % EPISODE]) for name, column in episode.items())
        require(all(same), f"row {row} came back changed")
    bound, plain = 8000 * capacity / 1e6, 2 * episode["obs"][0].nbytes * capacity
    verdicts = [
        at_most(f"reserved for {capacity:,} transitions", spread([info["bytes"] / 1e6]), bound, " MB"),
        at_most("resident when full", spread([resident / 1e6]), bound, " MB"),
        resident_verdict(resident, info["bytes"]),
    ]
    return Result(verdicts, notes=[f"Stored plainly, the stacks are {plain / 1e6:,.0f} MB."])


def snapshot_memory(arena: Arena) -> Result:
    arena.empty()
    rows = Rows(arena.rows("pixels"))
    with serve(str(arena.scratch), durable=True) as server, replayring.connect(server.url) as client:
        table = client.create_table("pixels", capacity=rows.capacity, like=rows.example)
        for chunk in rows.chunks():
            table.append(chunk)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes(server.pid)
        taken = snapshot(server)
        added = max(resident_bytes(server.pid, "VmHWM") - before, 0)
    require(taken["bytes"] >= rows.capacity * rows.row_bytes, "the snapshot is smaller than the rows")
    measure = f"memory that a snapshot of {taken['bytes'] / 2**20:,.0f} MiB adds at its peak"
    notes = [f"It took {taken['seconds']:.2f} s."]
    return Result([at_most(measure, spread([added / 2**20]), 128, " MiB")], notes=notes)
