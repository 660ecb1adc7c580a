import argparse
import collections
import itertools
import tempfile
from pathlib import Path

from . import supervisor
from .rollouts import supervisor as rollouts

KILLS_A_ROUND = 25
SETUPS = {setup: kind.run_round for kind in (supervisor, rollouts) for setup in kind.SETUPS}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A soak of the Python client.")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", default="0")
    parser.add_argument("--setup", choices=SETUPS, action="append")
    arguments = parser.parse_args()
    totals = collections.Counter()
    for number, setup in enumerate(itertools.cycle(arguments.setup or SETUPS)):
        if totals["kills"] >= arguments.kills:
            break
        seed = f"{arguments.seed}.{number}"
        print(f"{setup}, seed {seed}, after {totals['kills']} kills", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            totals += SETUPS[setup](
                setup, seed, min(KILLS_A_ROUND, arguments.kills - totals["kills"]), Path(folder)
            )
    print("passed:", ", ".join(f"{count:,} {name}" for name, count in sorted(totals.items())))
