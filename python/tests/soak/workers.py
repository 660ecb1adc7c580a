"""The programs under test. Each runs in a process of its own, and writes down what it was promised."""

import collections
import faulthandler
import gc
import itertools
import logging
import os
import pickle
import random
import signal
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import replayring

from .signals import INTERRUPTED, KINDS, Signals

WINDOW, RANKED_ROWS, MOST_ROWS = 4, 64, 40_000
STEP = {"life": "int64", "step": "int64", "terminated": "bool", "truncated": "bool"}
TABLES = {
    "steps": {"capacity": 4 * MOST_ROWS, "fields": STEP, "episodes": {}, "sequence": {"length": WINDOW}},
    "queue": {"capacity": 2 * MOST_ROWS, "fields": STEP, "sampler": "fifo"},
    "ranked": {"capacity": RANKED_ROWS, "fields": {"x": "int64"}, "sampler": "prioritized"},
}


class Plan(NamedTuple):
    seed: str
    folder: Path
    urls: list
    transport: str
    retry: float
    is_over: Any
    progress: Any  # the steps of each worker


def has_failed(outcome):
    return outcome is INTERRUPTED or isinstance(outcome, Exception)


def persist(call, *args, **options):
    while True:
        try:
            return call(*args, **options)
        except replayring.UnavailableError:
            time.sleep(0.01)


class Worker:
    table_name = ""

    def __init__(self, plan, index):
        self.plan, self.index = plan, index
        self.random = random.Random(f"{plan.seed} {index}")
        client = replayring.connect(plan.urls, transport=plan.transport, retry=plan.retry)
        self.table = persist(client.table, self.table_name)
        self.counts = collections.Counter()
        # Rows are (life, step). Those in doubt may be there or not, and no others may.
        self.ledger = {"accepted": [], "in doubt": [], "delivered": [], "counts": self.counts}
        self.signals = Signals(self.random, self.counts, self.close, self.in_child)
        self.attempt = self.signals.attempt

    def run(self):
        logging.disable(logging.WARNING)
        gc.freeze()  # so that `hang_up` has few objects to search
        while not (self.plan.is_over.value and all(self.counts[kind] for kind in KINDS)):
            self.step()
            self.plan.progress[self.index] += 1
            time.sleep(self.random.uniform(0, 0.002))
        signal.setitimer(signal.ITIMER_REAL, 0)  # as Python exits, the signal would end the process
        self.finish()
        self.signals.reap()
        self.report()

    def report(self):
        (self.plan.folder / f"{self.table_name}-{os.getpid()}-{self.random.random()}.ledger").write_bytes(
            pickle.dumps(self.ledger)
        )

    def close(self):
        pass

    def in_child(self):
        persist(self.table.info)

    def finish(self):
        pass


class Actor(Worker):
    """Appends numbered steps. A life is a stream in which no row has been refused or left in doubt."""

    table_name = "steps"

    def __init__(self, plan, index):
        super().__init__(plan, index)
        self.begin_life()

    def begin_life(self):
        self.life, self.next_step = self.random.getrandbits(62), 0

    def rows(self, count):
        never = np.zeros(count, bool)
        steps = np.arange(self.next_step, self.next_step + count)
        return {"life": np.full(count, self.life), "step": steps, "terminated": never, "truncated": never}

    def record(self, count, outcome, is_in_doubt):
        rows = [(self.life, self.next_step + i) for i in range(count)]
        self.next_step += count
        if not has_failed(outcome):
            self.ledger["accepted"] += rows
        elif is_in_doubt:
            self.ledger["in doubt"] += rows
        if has_failed(outcome) or self.random.random() < 0.01:
            self.begin_life()

    def step(self):
        count = self.random.randint(1, 3) * (len(self.ledger["accepted"]) < MOST_ROWS)
        outcome = self.attempt(self.table.append, self.rows(count), stream=self.life)
        self.record(count, outcome, outcome is INTERRUPTED or "may have been applied" in str(outcome))

    def in_child(self):
        self.random.seed(f"{self.life} {self.next_step} {os.getpid()}")
        self.ledger = {"accepted": [], "in doubt": [], "delivered": [], "counts": collections.Counter()}
        self.attempt = self.signals.attempt_calmly
        self.begin_life()
        self.live_as_child()
        self.report()

    def live_as_child(self):
        for _ in range(5):
            self.step()


class WritingActor(Actor):
    def __init__(self, plan, index):
        super().__init__(plan, index)
        self.writer = self.open()

    def open(self):
        self.is_closed = False
        return self.table.writer(batch_size=8, max_pending=24, interval=self.random.choice([0, 0.002, 60]))

    def close(self):
        """Flushes first, since a close that fails drops its rows."""
        if not self.is_closed:
            persist(self.writer.flush)
            self.writer.close()
            self.is_closed = True

    def step(self):
        if self.is_closed:
            self.writer = self.open()
        count, choice = self.random.randint(1, 12), self.random.random()
        if choice < 0.1 or len(self.ledger["accepted"]) >= MOST_ROWS:
            if not has_failed(self.attempt(self.writer.flush)) and choice < 0.02:
                self.is_closed = True
                self.attempt(self.writer.close)
                self.writer.close()
        elif choice < 0.3:
            outcome = self.attempt(self.writer.extend, self.rows(count), streams=self.life)
            self.record(count, outcome, outcome is INTERRUPTED)
        else:
            row = {name: column[0] for name, column in self.rows(1).items()}
            outcome = self.attempt(self.writer.add, row, stream=self.life)
            self.record(1, outcome, outcome is INTERRUPTED)

    def live_as_child(self):
        super().live_as_child()
        self.close()

    finish = close


class Producer(WritingActor):
    table_name = "queue"


class Consumer(Worker):
    table_name = "queue"

    def __init__(self, plan, index):
        super().__init__(plan, index)
        self.batches = self.table.batches(5, timeout=0.01)

    def close(self):
        self.batches.close()

    def keep(self, outcome):
        if isinstance(outcome, StopIteration):
            self.batches = self.table.batches(self.random.randint(1, 8), timeout=0.01)
        elif not has_failed(outcome):
            self.ledger["delivered"] += zip(outcome["life"].tolist(), outcome["step"].tolist(), strict=True)
        else:
            assert outcome is INTERRUPTED or outcome.code in ("not_ready", "unavailable"), outcome

    def step(self):
        if self.random.random() < 0.5:
            self.keep(self.attempt(self.batches.__next__))
        else:
            self.keep(self.attempt(self.table.sample, self.random.randint(1, 8), timeout=0.01))

    def finish(self):
        """Collects what failed calls have taken. The audit finds the rest in the queue."""
        while None in persist(self.table.info).get("shards", ()):
            time.sleep(0.01)
        while not isinstance(
            outcome := self.signals.attempt_calmly(self.table.sample, 1, timeout=0), replayring.NotReadyError
        ):
            self.keep(outcome)


class Trainer(Worker):
    """Gives each update a higher priority than the last, so that one that is lost or repeated shows."""

    table_name = "ranked"

    def __init__(self, plan, index):
        super().__init__(plan, index)
        self.ids = self.scan().ids
        self.allowed = {row: {1} for row in self.ids.tolist()}  # the priorities that each row may have
        self.priorities = itertools.count(2)
        self.batches, self.held = self.open(), []

    def scan(self):
        while len((rows := persist(self.table.scan)).ids) < RANKED_ROWS * len(self.plan.urls):
            time.sleep(0.01)  # a shard is down
        return rows

    def open(self):
        return self.table.batches(4, prefetch=self.random.choice([0, 1, 3]), timeout=0.5)

    def close(self):
        persist(self.batches.close)

    def record(self, ids, priority, is_accepted):
        for row in ids.tolist():
            self.allowed[row] = {priority} if is_accepted else self.allowed[row] | {priority}
        self.counts["priorities"] += len(ids)

    def step(self):
        outcome = self.attempt(self.batches.__next__)
        if isinstance(outcome, StopIteration) or self.random.random() < 0.01:
            self.attempt(self.batches.close)
            self.finish()
            self.batches, self.held = self.open(), []
        elif not has_failed(outcome):
            self.held.append(outcome)
        if self.random.random() < 0.7:
            while self.held:
                batch, priority = self.held.pop(0), next(self.priorities)
                self.record(
                    batch.ids, priority, not has_failed(self.attempt(batch.update_priorities, priority))
                )
        if self.random.random() < 0.2:
            self.overrule()

    def overrule(self):
        """Sets the priority of rows whose last update has arrived. Sending that again would undo this."""
        rows = self.signals.attempt_calmly(self.table.get, self.ids)
        if has_failed(rows):
            return
        settled = [
            self.allowed[row] == {now}
            for row, now in zip(self.ids.tolist(), rows.priorities.tolist(), strict=True)
        ]
        ids, priority = self.ids[np.flatnonzero(settled)[-16:]], next(self.priorities)
        try:
            found = self.table.update(ids, priority=priority).found
        except replayring.Error:
            self.record(ids, priority, False)
        else:
            self.record(ids[found], priority, True)

    def in_child(self):
        for _ in range(3):
            self.signals.attempt_calmly(self.batches.__next__)
        self.close()

    def finish(self):
        self.close()
        rows = self.scan()
        check_priorities(dict(zip(rows.ids.tolist(), rows.priorities.tolist(), strict=True)), self.allowed)
        self.counts["audits of priorities"] += 1


def check_priorities(stored, allowed):
    wrong = {
        row: (priority, allowed[row]) for row, priority in stored.items() if priority not in allowed[row]
    }
    assert not wrong, f"priorities were lost or undone, as id: (got, want): {wrong}"


WORKERS = (Actor, WritingActor, Producer, Consumer, Trainer)


def work(plan, index):
    warnings.simplefilter("ignore")
    faulthandler.register(signal.SIGUSR1)  # shows where a worker hangs
    WORKERS[index](plan, index).run()
