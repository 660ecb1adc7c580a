"""Runs one round: servers that it kills, a relay that loses messages, the workers, and then the audit."""

import collections
import contextlib
import multiprocessing
import os
import pickle
import random
import signal
import time
import urllib.request

import numpy as np
from conftest import ServerProcess
from faulty_link import FaultyLink

import replayring

from .audit import audit
from .workers import RANKED_ROWS, TABLES, WORKERS, Plan, work

SETUPS = ("shared", "tcp", "http", "shards")
HANG_SECONDS = 120


def run_round(setup, seed, kills, folder):
    """Raises AssertionError if anything went wrong, and otherwise returns counts of what happened."""
    rng, counts = random.Random(seed), collections.Counter(kills=kills)
    with contextlib.ExitStack() as stack:
        servers, client, link, urls = start_servers(stack, setup, folder)
        for name, definition in TABLES.items():
            client.create_table(name, **definition)
        for shard in client.shards:
            shard.table("ranked").append({"x": np.arange(RANKED_ROWS)})

        context = multiprocessing.get_context("spawn")
        shared = context.RawValue("b"), context.RawArray("q", len(WORKERS))
        # With the shorter retry, calls give up during an outage, and leave changes in doubt.
        plan = Plan(seed, folder, urls, "tcp" if setup == "shards" else setup, rng.choice([0.02, 5]), *shared)
        workers = [context.Process(target=work, args=(plan, index)) for index in range(len(WORKERS))]
        for worker in workers:
            worker.start()
            stack.callback(lambda worker=worker: (worker.kill(), worker.join()))

        for _ in range(kills):
            if setup != "shared":
                lose_messages(rng, link)
            await_progress(plan, workers)
            kill(rng, rng.choice(servers))
        link.faults.clear()
        await_progress(plan, workers)
        plan.is_over.value = 1
        for worker in workers:
            worker.join(HANG_SECONDS)
            assert worker.exitcode == 0, explain(worker)

        ledgers = collections.defaultdict(list)
        for path in folder.glob("*.ledger"):
            ledgers[path.name.partition("-")[0]].append(ledger := pickle.loads(path.read_bytes()))
            counts += ledger["counts"] + collections.Counter({"rows in doubt": len(ledger["in doubt"])})
        counts["lost by the relay"] = link.lost
        return counts + audit(client, ledgers)


def start_servers(stack, setup, folder):
    """Returns them, their client, a relay to the first, and the addresses for the workers."""
    servers = []
    for index in range(3 if setup == "shards" else 1):
        servers.append(
            ServerProcess(["--data-dir", folder / f"data-{index}"], folder / f"log-{index}").start()
        )
        stack.callback(servers[-1].kill)
    client = stack.enter_context(replayring.connect([server.url for server in servers]))
    link = stack.enter_context(FaultyLink(servers[0]))
    urls = [servers[0].url if setup == "shared" else link.url, *(server.url for server in servers[1:])]
    return servers, client, link, urls


def lose_messages(rng, link):
    link.faults.extend(rng.choices(["request", "reply", "half", None], [1, 2, 1, 12], k=24))


def kill(rng, server):
    if rng.random() < 0.1:
        urllib.request.urlopen(f"{server.url}/v1/snapshot", b"").close()
    server.kill()
    time.sleep(rng.choice([0, 0, 0, 0.05, 0.3]))
    server.start()


def await_progress(plan, workers):
    deadline, before = time.monotonic() + HANG_SECONDS, list(plan.progress)
    for index, worker in enumerate(workers):
        while plan.progress[index] < before[index] + 10:
            assert worker.is_alive() and time.monotonic() < deadline, explain(worker)  # noqa: PT018
            time.sleep(0.002)


def explain(worker):
    if not worker.is_alive():
        return f"a worker ended with the status {worker.exitcode}"
    os.kill(worker.pid, signal.SIGUSR1)
    time.sleep(1)
    return "a worker hangs, and has printed where"
