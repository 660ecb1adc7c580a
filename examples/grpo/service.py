"""What the processes share: their options, and the table. It imports no torch, so a scorer starts quickly."""

import argparse
import os
import signal

import replayring
from replayring import grpo


def command_line(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the common options, and lets Ctrl-C end the process with no traceback."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--url", default="http://127.0.0.1:7420")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--size", type=int, default=8, help="completions in a group")
    parser.add_argument("--groups", type=int, default=4, help="groups in a step")
    parser.add_argument("--tokens", type=int, default=16, help="the most in a completion")
    parser.add_argument("--max-staleness", type=int, default=1, help="in versions of the weights")
    parser.add_argument("--lease", default="10s", help="how long a dead worker keeps its rows")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--learning-rate", type=float, default=5e-6)
    parser.add_argument("--output", default="grpo-output", help="the folder for the trained model")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def connect(options: argparse.Namespace) -> tuple[replayring.Client, replayring.Table]:
    """Gets or creates the table, so the processes may start in any order."""
    client = replayring.connect(options.url, token=os.getenv("REPLAYRING_TOKEN"))
    # More live groups than this would be stale before the trainer came to them.
    max_open = options.groups * (options.max_staleness + 1)
    table = grpo.create_table(
        client,
        "rollouts",
        groups={"size": options.size, "max_open": max_open, "timeout": "5m"},
        max_completion_length=options.tokens,
        fields={"completion": "string", "answer": "string"},
        lease=options.lease,
    )
    return client, table
