"""Runs a server, two actors and a trainer on this machine, and exits with the trainer's status."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
ACTORS = 2
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Processes(ExitStack):
    """The demo's child processes. Leaving the block ends them, the last started first."""

    def __init__(self) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="replayring-demo-")))
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        # Settings meant for another server, its data directory above all, must not reach this one.
        self._env = {k: v for k, v in os.environ.items() if not re.match("REPLAYRING_(?!DEVICE$)", k)}
        self._env.setdefault("REPLAYRING_DEVICE", "auto")
        self._env |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

    def path(self, name: str) -> Path:
        return self._folder / name

    def start(self, name: str, *command: object, shown: bool = False, **options: Any) -> None:
        """Starts a command. Unless it is shown, its output is kept for the case that it fails."""
        log = self.enter_context(self.path(name).open("wb"))
        output = None if shown else log
        try:
            child = subprocess.Popen(
                [str(word) for word in command], env=self._env, stdout=output, stderr=output, **options
            )
        except OSError as error:
            sys.exit(f"demo: cannot start the {name}: {error}")
        self._children[name] = self.enter_context(child)
        self.callback(_stop, child)

    def read(self, name: str, pattern: str) -> str:
        """Waits for a match in a child's output, and returns its group."""
        while not (found := re.search(pattern, self.path(name).read_text())):
            self._watch(self._children)
        return found[1]

    def wait(self, name: str) -> int:
        while (status := self._children[name].poll()) is None:
            self._watch({other: child for other, child in self._children.items() if other != name})
        return status

    def _watch(self, children: dict[str, subprocess.Popen[bytes]]) -> None:
        time.sleep(0.05)
        for name, child in children.items():
            if child.poll() is not None:
                output = self.path(name).read_text()
                sys.exit(f"{output}demo: the {name} ended with status {child.returncode}")


def _stop(child: subprocess.Popen[bytes]) -> None:
    for number in STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(number, signal.SIG_IGN)
    child.terminate()
    try:
        child.wait(timeout=20)
    except subprocess.TimeoutExpired:
        child.kill()


def start_kafka(processes: Processes) -> str:
    print("starting Apache Kafka", flush=True)
    # The broker lives as long as cat, which waits on a pipe from this process.
    holder = ["sh", "-c", 'echo "brokers: $KAFKA_BROKERS"; exec cat']
    script = [sys.executable, ROOT / "scripts" / "kafka", "run", "--topic", f"cartpole:{ACTORS}"]
    processes.start("Kafka broker", *script, "--", *holder, stdin=subprocess.PIPE)
    return processes.read("Kafka broker", r"brokers: (\S+)\n")


def start_server(processes: Processes, binary: str, brokers: str | None) -> str:
    flags = ["--listen", "127.0.0.1:0"]
    if brokers:
        config = processes.path("server.yaml")
        config.write_text(Path(__file__).with_name("server.yaml").read_text().replace("kafka:9092", brokers))
        flags += ["--config", str(config)]
    processes.start("server", binary, "serve", *flags)
    return "http://" + processes.read("server", r"serving.*?(127\.0\.0\.1:\d+)\D")


def describe_device(processes: Processes) -> str:
    """Returns the server's device, with the GPU's model or the reason that it has none."""
    device = processes.read("server", r"msg=serving .*device=(\S+) ")
    detail = re.search(r'(?:model|reason)="(.*)"', processes.path("server").read_text())
    return f"{device}: {detail[1]}" if detail else device


def run(processes: Processes, options: argparse.Namespace, trainer_flags: list[str]) -> int:
    brokers = start_kafka(processes) if options.kafka else None
    url = start_server(processes, options.server, brokers)
    route = f"Kafka at {brokers}" if brokers else "HTTP"
    print(f"{options.server} serves {url}; {ACTORS} actors send their rows over {route}")
    print(f"the table is on {describe_device(processes)}", flush=True)

    def agent(module: str, number: int) -> list[str]:
        seed = options.seed * (ACTORS + 1) + number
        return [sys.executable, "-m", f"examples.cartpole.{module}", f"--url={url}", f"--seed={seed}"]

    actor_flags = [f"--brokers={brokers}"] if brokers else []
    for number in range(1, ACTORS + 1):
        processes.start(f"actor {number}", *agent("actor", number), *actor_flags, cwd=ROOT)
    processes.start("trainer", *agent("trainer", 0), *trainer_flags, shown=True, cwd=ROOT)
    return processes.wait("trainer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the trainer.")
    parser.add_argument("--server", default="bin/replayring", help="the server's binary")
    parser.add_argument("--kafka", action="store_true", help="send the actors' rows through Apache Kafka")
    parser.add_argument("--seed", type=int, default=0)
    options, trainer_flags = parser.parse_known_args()
    if options.seed < 0:
        parser.error(f"--seed is {options.seed}, expected 0 or more")
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with Processes() as processes:
        sys.exit(run(processes, options, trainer_flags))


if __name__ == "__main__":
    main()
