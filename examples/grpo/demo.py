"""Runs a private server, two generators, a scorer and a trainer.

Midway the scorer is killed while it holds rows, and another takes its place.
"""

import importlib
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

import replayring
from examples.grpo import service

GENERATORS = 2


def run(role: str, *flags: str) -> None:
    """Does what `python -m examples.grpo.ROLE FLAGS` does."""
    sys.argv[1:] = flags
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    importlib.import_module(f"examples.grpo.{role}").main()


def main(start_method: str = "spawn") -> None:
    context: Any = multiprocessing.get_context(start_method)
    options = service.command_line(__doc__).parse_args()
    for number in signal.SIGINT, signal.SIGTERM:  # so that the blocks below clean up
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with replayring.serve() as client, ExitStack() as children:
        os.environ["REPLAYRING_TOKEN"] = client.token
        os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // (GENERATORS + 1), 1)))

        def start(role: str, *flags: str) -> Any:
            child = context.Process(target=run, args=(role, *sys.argv[1:], f"--url={client.url}", *flags))
            child.start()
            children.callback(child.join)
            children.callback(child.kill)
            return child

        trainer = start("trainer")
        generators = [start("generator", f"--seed={options.seed + i}") for i in range(GENERATORS)]
        scorer = start("scorer", f"--die-at={options.steps // 2 * options.groups * options.size}")
        while trainer.is_alive():
            if (status := scorer.exitcode) == -signal.SIGKILL:
                scorer = start("scorer")
            elif status is not None or not any(child.is_alive() for child in generators):
                sys.exit("the scorer or the generators have failed")
            trainer.join(0.1)
        if trainer.exitcode != 0:
            sys.exit("the trainer has failed")
        info = client.table("rollouts").info()
        score, train = info["consumers"]["score"], info["consumers"]["train"]
        print(f"{train['finished']} groups trained on, {info['groups']['dropped']} dropped")
        print(f"{score['finished']} rows scored, {score['expired']} leases expired")


if __name__ == "__main__":
    main()
