"""Actors that append at a steady rate beside a trainer, each in a process of its own."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

from frameworks import load_torch
from numpy.testing import assert_equal
from server import no_detours
from setting import Setting
from workload import control_rows

import replayring

COUNT = 2
PERIOD = 0.02  # seconds from one append of an actor to its next

_FORK = multiprocessing.get_context("fork")


class Actors:
    """Make them before this process uses CUDA. They append only inside `appending`."""

    def __init__(self, setting: Setting, url: str, rows: int, from_gpu: bool) -> None:
        self._setting, self._url, self._rows, self._from_gpu = setting, url, rows, from_gpu
        self._appends, self._seconds = 0, 0.0
        self._pipes, self._processes = [], []
        for _ in range(COUNT):
            ours, theirs = _FORK.Pipe()
            process = _FORK.Process(target=self._act, args=(theirs,), daemon=True)
            process.start()
            theirs.close()  # so that reading from an actor that has died raises
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def rate(self) -> float:
        """The appends a second that they have managed together."""
        return self._appends / self._seconds

    @contextmanager
    def appending(self, table: replayring.Table) -> Iterator[None]:
        """Every actor has appended once when the block starts, and is idle after it."""
        self._ask(table.name)
        began = time.monotonic()
        yield
        self._appends += sum(self._ask("pause"))
        self._seconds += time.monotonic() - began

    def stop(self) -> None:
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            pipe.send(None)
            process.join()
            assert_equal(process.exitcode, 0, "an actor's exit status")

    def _ask(self, message: str) -> list[int]:
        for pipe in self._pipes:
            pipe.send(message)
        return [pipe.recv() for pipe in self._pipes]

    def _act(self, pipe: Connection) -> None:
        rows = control_rows(self._rows, seed=1)
        if self._from_gpu:
            torch = load_torch(self._setting)
            rows = {name: torch.from_numpy(x).to(self._setting.array_device) for name, x in rows.items()}
        with no_detours(), replayring.connect(self._url, retry=0) as client:
            while name := pipe.recv():
                table = client.table(name)
                table.append(rows)
                pipe.send(0)
                began, appends = time.monotonic(), 0
                while not pipe.poll(max(0, began + (appends + 0.5) * PERIOD - time.monotonic())):
                    table.append(rows)
                    appends += 1
                pipe.recv()
                pipe.send(appends)
