"""A source against fetching and discarding, from the benchmark in ingest/ on a real broker."""

import re
import subprocess

from .arena import Arena
from .data import require
from .results import Result, Timing, Verdict, at_least, ratio
from .system import BUILD, ROOT

MISSING_TOOL = 77
MEASURE = "speed against fetching and discarding"


def kafka(arena: Arena) -> Result:
    arena.empty()
    broker = [str(ROOT / "scripts" / "kafka"), "run", "--"]
    flags = ["-test.run=^$", "-test.bench=ControlRecords", f"-test.benchtime={arena.size.passes}x"]
    done = subprocess.run([*broker, BUILD / "ingest.test", *flags], capture_output=True, text=True)
    if done.returncode == MISSING_TOOL:
        return Result([Verdict(MEASURE, "at least 0.8x")], notes=[done.stderr.strip()])
    turns = re.findall(r"turn: (\w+) (\S+) µs a record, (\S+) of CPU", done.stdout)
    require(done.returncode == 0 and turns, f"the benchmark failed: {(done.stdout + done.stderr)[-1000:]}")
    way = "a record of 256 rows; the broker's CPU time is left out"
    timings = {"appending": Timing(way), "discarding": Timing(way)}
    for name, wall, cpu in turns:
        timings[name].note(float(wall), 0.0, float(cpu))
    speed = ratio(timings["discarding"].wall, timings["appending"].wall)
    notes = [f"{256e6 / timings['appending'].median:,.0f} rows/s from one partition."]
    return Result([at_least(MEASURE, speed, 0.8)], timings, notes)
