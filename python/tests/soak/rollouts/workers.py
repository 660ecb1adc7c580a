"""Generators, scorers and trainers. Each writes an ack down before it is sent, and after its reply."""

import asyncio
import contextlib
import faulthandler
import logging
import random
import signal
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import replayring
from replayring import aio

from ..workers import persist
from .ledger import Ledger
from .rows import FOR_EVER, LEASE_SECONDS, SIZE, make_ref, make_row, see

GENERATING, DRAINING, OVER = range(3)
IN_DOUBT = (asyncio.TimeoutError, replayring.UnavailableError, replayring.PartlyAppliedError)


class Plan(NamedTuple):
    seed: str
    folder: Path
    urls: list
    transport: str
    phase: Any
    version: Any  # of the trainers' weights
    progress: Any  # the steps of each worker


class Worker:
    def __init__(self, plan, index, life):
        self.plan, self.index = plan, index
        self.random = random.Random(f"{plan.seed} {index} {life}")
        self.ledger = Ledger(plan.folder / f"{index}-{life}.ledger")

    def new_number(self):
        return self.random.randrange(1, 2**62)


class AsyncWorker(Worker):
    """Runs its step in several tasks, and cancels them when its phase is over."""

    tasks, last_phase = 4, DRAINING

    def run(self):
        asyncio.run(self.run_tasks())

    async def run_tasks(self):
        async with aio.connect(self.plan.urls, transport=self.plan.transport) as client:
            self.table = await client.table("rollouts")
            tasks = [asyncio.create_task(self.repeat()) for _ in range(self.tasks)]
            while self.plan.phase.value <= self.last_phase:
                for task in (await asyncio.wait(tasks, timeout=0.02))[0]:
                    task.result()  # which raises
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def repeat(self):
        while self.plan.phase.value <= self.last_phase:
            with contextlib.suppress(*IN_DOUBT):
                await self.step()
                self.plan.progress[self.index] += 1

    async def impatiently(self, call):
        """Sometimes cancels a call, at about the time that it takes."""
        if self.random.random() > 0.15:
            return await call
        try:
            return await asyncio.wait_for(call, 10 ** self.random.uniform(-4, -2))
        except asyncio.TimeoutError:
            self.ledger.write("cancelled", [()])
            raise


class Generator(AsyncWorker):
    last_phase = GENERATING

    async def step(self):
        version = self.random.choice([FOR_EVER, self.plan.version.value])
        try:
            group = await self.impatiently(self.table.open(version=version))
        except replayring.AbortedError:  # the version has expired
            return
        self.ledger.write("opened", [(group, version)])
        counts = self.random.choice(
            [[SIZE], [SIZE], [1, SIZE - 1], [2, SIZE - 2], [SIZE - 1], [1], [SIZE, 1]]
        )
        for count in counts:
            await self.append(group, [make_row(self.new_number()) for _ in range(count)])
        if sum(counts) < SIZE and self.random.random() < 0.8:
            await self.impatiently(self.table.seal(group))

    async def append(self, group, rows):
        keys = [row["key"] for row in rows]
        self.ledger.write("appending", [(group, *keys)])
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        ids = await self.impatiently(self.table.append(columns, group=group))
        self.ledger.write("appended", zip(keys, (ids >= 0).tolist(), strict=True))


class Scorer(AsyncWorker):
    async def step(self):
        async with await self.impatiently(self.table.consume("score", 6, at_least=1)) as batch:
            self.ledger.write("to score", rows := see(batch))
            keys, reward = [row.key for row in rows], self.new_number()
            values = {"reward": np.full(len(keys), reward), "ref": [make_ref(key, reward) for key in keys]}
            self.ledger.write("scoring", [(key, reward) for key in keys])
            if self.random.random() < 0.03:  # it stalls, and writes after another may have
                batch.detach()
                await asyncio.sleep(1.2 * LEASE_SECONDS)
                found = (await self.table.ack("score", batch.ids, batch.leases, values)).found
            else:
                found = await self.impatiently(batch.ack(values))
            self.ledger.write("scored", zip(keys, [reward] * len(keys), found.tolist(), strict=True))


class Trainer(Worker):
    def run(self):
        table = persist(replayring.connect(self.plan.urls, transport=self.plan.transport).table, "rollouts")
        with table.consumer("train").batches(2, at_least=1, timeout=0.1) as batches:
            while self.plan.phase.value < OVER:
                with contextlib.suppress(replayring.NotReadyError, *IN_DOUBT):
                    self.train(next(batches))
                    self.plan.progress[self.index] += 1
                    if self.random.random() < 0.3:
                        self.plan.version.value += 1
                        table.expire(max(0, self.plan.version.value - 2))

    def train(self, batch):
        self.ledger.write("to train", rows := see(batch))
        groups, mark = batch.by_group(), self.new_number()
        self.ledger.write("training", [(g, mark, *(rows[i].key for i in some)) for g, some in groups.items()])
        found = batch.ack({"trained": np.full(len(rows), mark)})
        self.ledger.write(
            "trained", [(group, mark, bool(found[some].all())) for group, some in groups.items()]
        )


WORKERS = (Generator, Generator, Scorer, Scorer, Trainer, Trainer)


def work(plan, index, life):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    faulthandler.register(signal.SIGUSR1)  # shows where a worker hangs
    WORKERS[index](plan, index, life).run()
