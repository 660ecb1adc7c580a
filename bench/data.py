"""The workloads' random rows, in files that every side maps."""

import os
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

Columns = dict[str, Any]

ALPHA, BETA = 0.6, 0.4
EPISODE, WINDOW, STACK = 1000, 64, 4
ENVIRONMENTS, GAMMA = 4096, 0.99
FIELDS = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
SPARE_ROWS = {"control": 16_384, "pixels": 256, "atari": EPISODE}


def generate(path: Path, workload: str, capacity: int) -> None:
    """Writes rows to fill a buffer with, and spare ones to append. A row's reward is its number."""
    rng, count = np.random.default_rng(0), capacity + SPARE_ROWS[workload]

    def frames(*shape: int) -> Any:
        return (
            rng.integers(2**64, size=(*shape, 84 * 84 // 8), dtype=np.uint64)
            .view(np.uint8)
            .reshape(*shape, 84, 84)
        )

    path.mkdir()
    is_control = workload == "control"
    if workload == "atari":
        np.save(path / "frames", frames(count // EPISODE, EPISODE + 1))
    else:
        for name in "obs", "next_obs":
            np.save(path / name, rng.random((count, 17), "f") if is_control else frames(count, STACK))
    np.save(path / "action", rng.random((count, 6), "f") if is_control else rng.integers(18, size=count))
    np.save(path / "reward", np.arange(count, dtype=np.float32))
    np.save(path / "terminated", np.arange(count) % EPISODE == EPISODE - 1)
    np.save(path / "truncated", np.zeros(count, bool))
    for file in path.iterdir():  # so that they are not written back during a pass
        with file.open("rb") as written:
            os.fsync(written.fileno())


class Stacks:
    """A column of sliding stacks. As in Gymnasium, an episode's first frame pads its first stacks."""

    def __init__(self, frames: Any, steps_ahead: int) -> None:
        self._frames, self._offsets = frames, np.arange(1 - STACK, 1) + steps_ahead

    def __getitem__(self, rows: Any) -> Any:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else np.asarray(rows)
        episode, step = np.divmod(numbers[..., None], EPISODE)
        return self._frames[episode, np.maximum(step + self._offsets, 0)]


class Rows:
    """A workload's rows, and the judge of whether a batch is made of them."""

    def __init__(self, path: str) -> None:
        """The directory has the name of its workload."""
        files = {file.stem: np.load(file, mmap_mode="r") for file in Path(path).iterdir()}
        if "frames" in files:
            files |= {"obs": Stacks(files["frames"], 0), "next_obs": Stacks(files["frames"], 1)}
        self.columns = {name: files[name] for name in FIELDS}
        self.capacity = len(self.columns["reward"]) - SPARE_ROWS[Path(path).name]
        self.example = {name: np.array(column[0]) for name, column in self.columns.items()}
        self.row_bytes = sum(value.nbytes for value in self.example.values())
        self._unused = self.capacity

    def between(self, start: int, stop: int) -> Columns:
        return {name: np.array(column[start:stop]) for name, column in self.columns.items()}

    def chunks(self, stop: int | None = None, start: int = 0, size: int | None = None) -> Iterator[Columns]:
        """The rows that fill a buffer, by default a few megabytes at a time."""
        stop, size = stop or self.capacity, size or (10_000 if self.row_bytes < 1000 else 100)
        for first in range(start, stop, size):
            yield self.between(first, min(first + size, stop))

    def spare(self, n: int) -> Columns:
        """Rows that no buffer made from this object has held."""
        self._unused += n
        require(self._unused <= len(self.columns["reward"]), "the spare rows have run out")
        return self.between(self._unused - n, self._unused)

    def identify(self, batch: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
        """Returns the numbers of a batch's rows, having checked every value in it."""
        numbers = np.asarray(batch["reward"]).astype(np.int64).reshape(shape)
        for name, values in batch.items():
            want = self.columns[name][numbers]
            require(np.array_equal(np.asarray(values).reshape(want.shape), want), f"wrong values in {name}")
        return numbers

    def identify_transitions(self, batch: Mapping[str, Any], n_step: int) -> Any:
        """The same for n-step transitions, from a table whose ids are the rows' numbers."""
        first = np.array(batch["_id"])
        steps = np.minimum(n_step, EPISODE - first % EPISODE)
        last, ahead = first + steps - 1, np.arange(n_step)
        for name, numbers in {"obs": first, "action": first, "next_obs": last, "terminated": last}.items():
            require(np.array_equal(batch[name], self.columns[name][numbers]), f"wrong values in {name}")
        rewards = (first[:, None] + ahead) * GAMMA**ahead * (ahead < steps[:, None])
        require(np.allclose(batch["reward"], rewards.sum(axis=1), rtol=1e-6), "wrong values in reward")
        require(np.allclose(batch["_discount"], GAMMA**steps * ~batch["terminated"]), "wrong discounts")
        return first


def actor_steps(rows: Columns) -> list[Columns]:
    """Splits rows as an actor holds them: within an episode, `obs` is the array that `next_obs` last was."""
    steps = [{name: column[i] for name, column in rows.items()} for i in range(len(rows["reward"]))]
    for before, step in pairwise(steps):
        if not before["terminated"]:
            step["obs"] = before["next_obs"]
    return steps


def vector_steps(rows: Columns) -> list[Columns]:
    """Makes an episode's worth of steps of all the environments, as views of ENVIRONMENTS + EPISODE rows.

    Each step begins one row later. So about four episodes end in each, and repeating the list keeps that up.
    """
    return [{name: column[t : t + ENVIRONMENTS] for name, column in rows.items()} for t in range(EPISODE)]


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(otherwise)
