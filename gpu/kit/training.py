"""Times a training loop that keeps the GPU busy, alone and with actors appending beside it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from actors import COUNT, PERIOD, Actors
from baselines import Ring, Uniform
from server import serve
from setting import Setting
from timing import Call, Side
from workload import Workload, control_rows, served_workload

TARGET = 0.97


class Trainer:
    """Fits a critic by SGD. On batches of 4,096 a step is about 200 GFLOP, in few launches."""

    def __init__(self, work: Workload) -> None:
        self._torch, nn = work.torch, work.torch.nn
        width, self.batch_size = work.setting.size((2048, 4096), (8, 8))
        layers = [layer for inputs in (17, width, width) for layer in (nn.Linear(inputs, width), nn.ReLU())]
        self._net = nn.Sequential(*layers, nn.Linear(width, 1)).to(work.device)
        self._weights = list(self._net.parameters())

    def step(self, batch: Mapping[str, Any]) -> None:
        loss = (self._net(batch["obs"])[:, 0] - batch["reward"]).square().mean()
        gradients = self._torch.autograd.grad(loss, self._weights)
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.data.sub_(gradient, alpha=1e-3)

    def fed_by(self, draw: Any) -> Call:
        return lambda: self.step(draw())


class _InlineActors:
    """Appends as many rows as the actors would, inside the trainer, to the baseline's tensors."""

    def __init__(self, work: Workload) -> None:
        self._append = partial(Ring(work.tensors).append, work.to_device(control_rows(work.envs, seed=1)))
        self._due = 0.0

    @contextmanager
    def appending(self) -> Iterator[None]:
        self._due = time.monotonic()
        yield

    def catch_up(self) -> None:
        while self._due <= time.monotonic():
            self._append()
            self._due += PERIOD / COUNT


def time_busy_trainer(setting: Setting) -> None:
    with served_workload(setting) as (server, work):
        trainer, timer = Trainer(work), work.timer
        plain, n = timer.fastest(Uniform(work, trainer.batch_size).ways()), trainer.batch_size
        with (
            work.batches(work.table(server), n) as on_gpu,
            work.batches(work.table(server, device="cpu"), n) as on_host,
        ):
            sides = [
                Side(plain.name, trainer.fed_by(plain.call)),
                Side("table on the GPU", trainer.fed_by(on_gpu.__next__), server.pid, TARGET),
                Side("table on the host", trainer.fed_by(on_host.__next__), server.pid),
                Side("no draws: one batch for ever", partial(trainer.step, plain.call())),
            ]
            timer.compare("a busy trainer's step", sides)


def time_trainer_with_actors(setting: Setting, from_gpu: bool) -> None:
    """The actors are idle during the baseline's passes."""
    with serve(setting) as server:
        actors = Actors(setting, server.url, setting.size(4096, 8), from_gpu)
        work = Workload(setting)
        trainer, timer, inline = Trainer(work), work.timer, _InlineActors(work)
        plain, table = timer.fastest(Uniform(work, trainer.batch_size).ways()), work.table(server)

        def append_and_draw() -> object:
            inline.catch_up()
            return plain.call()

        with work.batches(table, trainer.batch_size) as batches:
            baseline = Side(plain.name, trainer.fed_by(append_and_draw), during=inline.appending)
            step, busy = trainer.fed_by(batches.__next__), partial(actors.appending, table)
            title = f"a busy trainer's step, with actors that append {'CUDA' if from_gpu else 'host'} rows"
            timer.compare(title, [baseline, Side("table on the GPU", step, server.pid, TARGET, busy)])
        actors.stop()
        if table.info()["appended"] == work.size:
            raise AssertionError("the actors appended nothing")
        pace = f"The actors made {actors.rate:.0f} appends a second, of {COUNT / PERIOD:.0f} asked for."
        if setting.is_real:
            print(pace)
