"""Runs one round: it kills each worker and server in turn, lets the groups drain, and audits."""

import collections
import contextlib
import itertools
import multiprocessing
import random
import signal
import time

import replayring

from ..supervisor import HANG_SECONDS, explain, kill, lose_messages, start_servers
from .audit import audit, collect
from .ledger import read_ledgers
from .rows import TABLE
from .workers import DRAINING, OVER, WORKERS, Plan, work

SETUPS = {"rollouts-shared": "shared", "rollouts-tcp": "tcp", "rollouts-shards": "shards"}


class Crew:
    """The workers' processes. One that ends by itself has failed."""

    def __init__(self, context, plan):
        self.context, self.plan, self.lives = context, plan, itertools.count()
        self.processes = [self.start(index) for index in range(len(WORKERS))]

    def start(self, index):
        process = self.context.Process(target=work, args=(self.plan, index, next(self.lives)))
        process.start()
        return process

    def replace(self, index):
        (process := self.processes[index]).kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, explain(process)
        self.processes[index] = self.start(index)

    def wait_for(self, is_done, describe):
        deadline = time.monotonic() + HANG_SECONDS
        while not is_done():
            for process in self.processes:
                assert not process.exitcode, explain(process)
            assert time.monotonic() < deadline, f"nothing moves: {describe()}"
            time.sleep(0.005)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def play_round(setup, seed, kills, folder):
    """Returns the ledgers' entries, the servers' figures, and counts of the faults."""
    rng, counts, way = random.Random(seed), collections.Counter(kills=kills), SETUPS[setup]
    with contextlib.ExitStack() as stack:
        servers, client, link, urls = start_servers(stack, way, folder)
        table = client.create_table("rollouts", **TABLE)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["replayring.aio", "pytest"])  # so that a new worker starts at once
        shared = context.RawValue("b"), context.RawValue("q"), context.RawArray("q", len(WORKERS))
        plan = Plan(seed, folder, urls, "tcp" if way == "shards" else way, *shared)
        crew = stack.enter_context(contextlib.closing(Crew(context, plan)))

        for victim in itertools.islice(victims(rng), kills):
            if way != "shared":
                lose_messages(rng, link)
            await_progress(crew, table)
            if victim is None:
                kill(rng, rng.choice(servers))
            else:
                crew.replace(victim)
            counts[f"{'server' if victim is None else WORKERS[victim].__name__.lower()}s killed"] += 1
        link.faults.clear()
        await_progress(crew, table)
        drain(crew, client)
        counts["lost by the relay"] = link.lost
        entries = read_ledgers(folder)
        return entries, collect(replayring.connect([server.url for server in servers]), entries), counts


def run_round(setup, seed, kills, folder):
    """Raises AssertionError if anything went wrong, and otherwise returns counts of what happened."""
    entries, figures, counts = play_round(setup, seed, kills, folder)
    return counts + audit(entries, figures)


def victims(rng):
    """Yields workers' indexes, and None for a server. Each eight have every worker, and two servers."""
    while True:
        yield from rng.sample([*range(len(WORKERS)), None, None], len(WORKERS) + 2)


def await_progress(crew, table):
    before = list(crew.plan.progress)
    crew.wait_for(
        lambda: all(now >= then + 3 for now, then in zip(crew.plan.progress, before, strict=True)), table.info
    )


def drain(crew, client):
    """Stops the generators, and the others once no group is live."""
    tables = [shard.table("rollouts") for shard in client.shards]

    def describe():
        return [table.info() for table in tables]

    def have_ended(role):
        kinds = zip(crew.processes, WORKERS, strict=True)
        return all(process.exitcode == 0 for process, kind in kinds if role in (None, kind))

    crew.plan.phase.value = DRAINING
    crew.wait_for(
        lambda: have_ended(WORKERS[0]) and not any(one["groups"]["live"] for one in describe()), describe
    )
    crew.plan.phase.value = OVER
    crew.wait_for(lambda: have_ended(None), describe)
