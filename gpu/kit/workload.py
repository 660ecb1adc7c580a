"""The rows that are timed, kept both in torch tensors and in full tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from frameworks import load_torch
from numpy.testing import assert_equal
from server import Server, serve
from setting import Setting
from timing import Timer

import replayring

Rows = dict[str, Any]

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99


def control_rows(n: int, seed: int = 0) -> Rows:
    random = np.random.default_rng(seed)
    shapes = {"obs": (n, 17), "next_obs": (n, 17), "action": (n, 6)}
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()} | _outcomes(random, n)


def pixel_rows(n: int) -> Rows:
    random = np.random.default_rng(0)
    words = random.integers(2**63, size=(2, n, 4 * 84 * 84 // 8))
    obs, next_obs = words.view(np.uint8).reshape(2, n, 4, 84, 84)
    return {"obs": obs, "next_obs": next_obs, "action": random.integers(18, size=n)} | _outcomes(random, n)


def _outcomes(random: np.random.Generator, n: int) -> Rows:
    flags = {name: random.random(n) < 0.01 for name in ("terminated", "truncated")}
    return {"reward": random.random(n, np.float32)} | flags


class Workload:
    """Row i is a step of environment i % envs, and has the id i in every table."""

    def __init__(self, setting: Setting, pixels: bool = False) -> None:
        self.setting, self.device, self.torch = setting, setting.array_device, load_torch(setting)
        self.timer = Timer(setting, self.torch.cuda.synchronize)
        self.envs = setting.size(1000 if pixels else 4096, 8)
        self.size = self.envs * setting.size(20 if pixels else 256, 8)
        self.rows = pixel_rows(self.size) if pixels else control_rows(self.size)
        self.tensors = self.to_device(self.rows)
        self.priorities = np.random.default_rng(1).random(self.size, np.float32) + np.float32(0.1)

    def to_device(self, rows: Rows) -> Rows:
        return {name: self.torch.from_numpy(x).to(self.device, copy=True) for name, x in rows.items()}

    def table(self, server: Server, kind: str = "uniform", device: str | None = None) -> replayring.Table:
        """Returns a full table. It is filled from the host, so a fault in CUDA appends costs no other timing.

        `kind` is "uniform", "prioritized" or "episodes".
        """
        table = server.client.create_table(
            f"table{len(server.client.tables())}",
            capacity=self.size,
            like={name: column[0] for name, column in self.rows.items()},
            sampler={"kind": kind, "alpha": ALPHA} if kind == "prioritized" else None,
            episodes={} if kind == "episodes" else None,
            device=device,
        )
        for ids in np.split(np.arange(self.size), self.setting.size(16, 2)):
            part = slice(ids[0], ids[-1] + 1)
            table.append(
                {name: column[part] for name, column in self.rows.items()},
                stream=ids % self.envs if kind == "episodes" else None,
                priority=self.priorities[part] if kind == "prioritized" else None,
            )
        return table

    @contextmanager
    def batches(self, table: replayring.Table, n: int, **options: Any) -> Iterator[replayring.Batches]:
        """Gives an iterator that is past its first batch. That of a table on the GPU must stay on the GPU."""
        stays = self.setting.is_real and table.info()["device"] != "cpu"
        with table.batches(n, device=self.device, **options) as batches:
            next(batches)
            assert_equal(batches.is_on_gpu, stays)
            yield batches
            assert_equal(batches.is_on_gpu, stays)


@contextmanager
def served_workload(setting: Setting, pixels: bool = False) -> Iterator[tuple[Server, Workload]]:
    with serve(setting, "--max-shared=2GiB") as server:
        yield server, Workload(setting, pixels)
