"""`batches()` between two network namespaces, with and without a delay on the link that joins them."""

import json
import secrets
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import asdict
from itertools import product

import replayring

from . import wire
from .arena import LOOPBACK_ONLY, Arena
from .data import Rows, require
from .results import Result, Timing, Verdict, at_least, ratio
from .system import BUILD, PLAIN_ENVIRONMENT, REPLAYRING, ROOT, child

DELAYS = ("0s", "1ms", "2ms")  # each way
PREFETCHES = (3, 64)
BATCH, ROWS = 256, 50_000
NEAR, FAR = "192.0.2.1", "192.0.2.2"  # neither namespace has a route to anywhere else


def delay(arena: Arena) -> Result:
    arena.empty()
    script = [sys.executable, "-m", "bench.delay", str(arena.rows("control")), str(arena.size.passes)]
    done = subprocess.run([*LOOPBACK_ONLY, *script], cwd=ROOT, capture_output=True, text=True)
    require(done.returncode == 0, f"it failed in its namespace: {done.stderr[-1000:]}")
    timings = {name: Timing(**timing) for name, timing in json.loads(done.stdout).items()}
    result = Result(timings=timings)
    for prefetch, each in product(PREFETCHES, DELAYS[1:]):
        measure = f"speed with {each} each way against no delay, prefetch={prefetch}"
        speed = ratio(*(timings[f"prefetch={prefetch}, {d}"].wall for d in (DELAYS[0], each)))
        is_enough = prefetch == max(PREFETCHES)
        result.verdicts.append(
            at_least(measure, speed, 0.7) if is_enough else Verdict(measure, "none", speed)
        )
    return result


def _raise(device: str, own: str, peer: str) -> str:
    return f"ip address add {own} peer {peer} dev {device} && ip link set {device} mtu 65535 up"


def _tell(process: "subprocess.Popen[str]", line: str) -> str:
    assert process.stdin
    assert process.stdout
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline()


def _connect(cleanup: ExitStack) -> tuple["subprocess.Popen[str]", int, replayring.Client]:
    """Returns the link, the server's process id and a client. The server gets a namespace of its own."""
    pipes, token = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, secrets.token_hex()
    link = cleanup.enter_context(child([str(BUILD / "link")], **pipes))
    _tell(link, DELAYS[0])
    serve = f'exec "$0" serve --attached --listen {FAR}:7420'
    # It waits to be given the link's far end.
    script = f"read _; echo; read _; {_raise('far', FAR, NEAR)} && {serve}"
    environment = {**PLAIN_ENVIRONMENT, "REPLAYRING_TOKEN": token}
    command = ["unshare", "--net", "sh", "-c", script, REPLAYRING]
    server = cleanup.enter_context(child(command, env=environment, **pipes))
    _tell(server, "")
    hand_over = f"ip link set far netns {server.pid} && {_raise('near', NEAR, FAR)}"
    subprocess.run(["sh", "-c", hand_over], check=True)
    return link, server.pid, replayring.connect(_tell(server, ""), token=token, retry=0)


def _measure(rows: Rows, passes: int, cleanup: ExitStack) -> dict[str, Timing]:
    """Runs in the trainer's namespace."""
    link, server, client = _connect(cleanup)
    require(client.transport == "tcp", f"the client chose {client.transport}")
    table = client.create_table("bench", capacity=ROWS, like=rows.example)
    table.append(rows.between(0, ROWS))
    timings = defaultdict[str, Timing](lambda: Timing("over the link", transport=wire.TCP))
    for each in DELAYS * passes:
        _tell(link, each)
        timings[f"round trip, {each}"].time(lambda: table.sample(1), 8, 0, [server])
        for prefetch in PREFETCHES:
            with table.batches(BATCH, prefetch=prefetch) as batches:
                for _ in range(8 * prefetch):  # TCP's window has to grow
                    batch = next(batches)
                rows.identify({name: batch[name] for name in rows.columns}, (BATCH,))
                timings[f"prefetch={prefetch}, {each}"].time(batches.__next__, 16 * prefetch, 0.1, [server])
    return timings


if __name__ == "__main__":
    with ExitStack() as stack:
        measured = _measure(Rows(sys.argv[1]), int(sys.argv[2]), stack)
    print(json.dumps({name: asdict(timing) for name, timing in measured.items()}))
