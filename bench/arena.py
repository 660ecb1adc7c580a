"""Starts the sides' processes, and gives them turns."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import data
from .results import Result, Timing
from .system import BUILD, PLAIN_ENVIRONMENT, ROOT

LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

PEER_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
    "PYTHONDONTWRITEBYTECODE": "",  # or each import takes many seconds
    # Otherwise glibc may return each large batch to the kernel, and the page faults double a peer's time.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@dataclass(frozen=True)
class Size:
    control: int
    pixels: int  # and Atari rows in a race
    atari: int  # in memory/atari
    servers: int
    passes: int
    seconds: float  # of a pass
    long_passes: int  # where a pass must span syncs and snapshots
    long_seconds: float


SIZES = {
    "full": Size(1_000_000, 20_000, 1_000_000, 100, 25, 0.08, 5, 1.5),
    "quick": Size(100_000, 2_000, 20_000, 10, 3, 0.03, 2, 0.5),
    "smoke": Size(50_000, 1_000, 2_000, 3, 2, 0.005, 1, 0.2),
}


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    environment: str = ""  # a peer's, under build/bench
    settings: dict[str, Any] = field(default_factory=dict)


class SideError(Exception):
    pass


class Process:
    """A bench.worker."""

    def __init__(self, entrant: Entrant, scratch: Path, logs: Path) -> None:
        python = BUILD / entrant.environment / "bin" / "python" if entrant.environment else sys.executable
        command = [str(python), "-m", "bench.worker", entrant.module, str(scratch)]
        self._log = logs / f"{entrant.name}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*LOOPBACK_ONLY, *command] if entrant.module == "reverb" else command,
                cwd=ROOT,
                env={**PLAIN_ENVIRONMENT, **(PEER_VARIABLES if entrant.environment else {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # so that Ctrl-C reaches only the arena, which stops it in order
            )

    def send(self, *call: Any) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # receive reports it
            print(json.dumps(call), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise SideError(f"its process ended with status {self._process.wait()}: {last_words}")
        answer = json.loads(line)
        if "error" in answer:
            raise SideError(answer["error"])
        return answer["value"]

    def call(self, *call: Any) -> Any:
        self.send(*call)
        return self.receive()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)  # with its server
            self._process.wait()


class Arena(ExitStack):
    def __init__(self, size: Size, scratch: Path, logs: Path, peers: list[str]) -> None:
        super().__init__()
        self.size, self.scratch, self._logs, self._peers = size, scratch, logs, peers
        self.versions: dict[str, str] = {}
        self.processes: dict[str, Process] = {}
        self._buffer: list[str] = []  # the rows and the kind of the last race

    def rows(self, workload: str) -> str:
        if not (path := self.scratch / workload).exists():
            data.generate(path, workload, self.size.control if workload == "control" else self.size.pixels)
        return str(path)

    def empty(self) -> None:
        """Frees every side's buffer."""
        for process in self.processes.values():
            with suppress(SideError):
                process.call("close")

    def race(
        self, entrants: list[Entrant], workload: str, kind: str, verb: str, n: int, long: bool = False
    ) -> Result:
        """Times a call on each side in turns. A peer that fails is left out, with the reason."""
        result, size = Result(), self.size
        if (buffer := [self.rows(workload), kind]) != self._buffer:
            self.empty()
            self._buffer = buffer
        self._prepare(entrants, buffer, verb, n, result)
        order = list(result.timings)
        for turn in range(size.long_passes if long else size.passes):
            random.Random(turn).shuffle(order)
            for name in order:
                times = self.processes[name].call("time", size.long_seconds if long else size.seconds)
                result.timings[name].note(**times)
        for name, timing in result.timings.items():  # again, in case a client has fallen back since its check
            timing.transport, timing.tcp_bytes = self.processes[name].call("transport")
        return result

    def _prepare(self, entrants: list[Entrant], buffer: list[str], verb: str, n: int, result: Result) -> None:
        def leave_out(entrant: Entrant, why: object) -> None:
            if entrant.environment:
                result.notes.append(f"{entrant.name} was not measured: {why}")
            else:
                result.error = f"{entrant.name}: {why}"

        filling, full = [], []
        for entrant in entrants:  # they fill side by side, and are timed only once all are full
            try:
                self._process(entrant).send("open", *buffer, entrant.settings)
                filling.append(entrant)
            except (SideError, OSError) as error:
                leave_out(entrant, error)
        for entrant in filling:
            try:
                full.append((entrant, self.processes[entrant.name].receive()))
            except SideError as error:
                leave_out(entrant, error)
        for entrant, opened in full:
            own_verb = "sample" if verb == "batches" and entrant.module != "ours" else verb
            try:
                way = self.processes[entrant.name].call("choose", own_verb, n, self.size.seconds)
            except SideError as error:
                leave_out(entrant, error)
                continue
            if opened["capacity"] != full[0][1]["capacity"]:
                way += f"; {opened['capacity']:,} rows"
            result.timings[entrant.name] = Timing(way)
            if entrant.environment:
                self.versions[entrant.name.partition(",")[0]] = opened["version"]
        if result.error:
            raise SideError(result.error)

    def _process(self, entrant: Entrant) -> Process:
        if entrant.environment and entrant.module not in self._peers:
            raise SideError("it was not among the chosen peers")
        if (failure := BUILD / f"{entrant.module}.failed").exists():
            raise SideError("it could not be installed: " + " ".join(failure.read_text().split())[-400:])
        if entrant.name not in self.processes:
            self.processes[entrant.name] = Process(entrant, self.scratch, self._logs)
            self.callback(self.processes[entrant.name].stop)
        return self.processes[entrant.name]
