"""Runs a private server, two generators, a scorer and a trainer.

Midway the scorer is killed while it holds rows, and another takes its place.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import replayring
from examples.grpo import service

GENERATORS = 2


def main() -> int | str:
    options = service.command_line(__doc__).parse_args()
    for number in signal.SIGINT, signal.SIGTERM:  # so that the blocks below clean up
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with replayring.serve() as client, ExitStack() as children:
        threads = max((os.cpu_count() or 1) // (GENERATORS + 1), 1)
        variables = {"OMP_NUM_THREADS": str(threads), **os.environ, "REPLAYRING_TOKEN": client.token}

        def start(role: str, *flags: str) -> "subprocess.Popen[bytes]":
            command = [sys.executable, "-m", f"examples.grpo.{role}", *sys.argv[1:], f"--url={client.url}"]
            child = children.enter_context(subprocess.Popen([*command, *flags], env=variables))
            children.callback(child.kill)
            return child

        trainer = start("trainer")
        generators = [start("generator", f"--seed={options.seed + i}") for i in range(GENERATORS)]
        scorer = start("scorer", f"--die-at={options.steps // 2 * options.groups * options.size}")
        while trainer.poll() is None:
            if scorer.poll() == -signal.SIGKILL:
                scorer = start("scorer")
            elif scorer.returncode is not None or all(child.poll() is not None for child in generators):
                return "the scorer or the generators have failed"
            time.sleep(0.1)
        if trainer.returncode != 0:
            return "the trainer has failed"
        info = client.table("rollouts").info()
        score, train = info["consumers"]["score"], info["consumers"]["train"]
        print(f"{train['finished']} groups trained on, {info['groups']['dropped']} dropped")
        print(f"{score['finished']} rows scored, {score['expired']} leases expired")
        return 0


if __name__ == "__main__":
    sys.exit(main())
