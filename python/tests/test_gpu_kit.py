"""The GPU kit's runner and command line. `make test-gpu-kit` also rehearses the steps themselves."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY

import replayring

SOURCE = Path(__file__).parents[2] / "gpu" / "kit"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kit is for Linux")

PRELUDE = """
import atexit, ctypes, os, signal, subprocess, sys, time
from pathlib import Path
from runner import run_steps
from step import Skip, Step
HERE = Path.cwd()

def run(*steps, seconds=3600, **options):
    steps = [step if isinstance(step, Step) else Step(step.__name__, step, 3600) for step in steps]
    sys.exit(0 if run_steps(steps, "# Title", Path("report.md"), seconds, **options) else 1)

def passes():
    print("a finding")
    print("chatter", file=sys.stderr)
"""


def start(folder, script):
    environment = {**os.environ, "PYTHONPATH": str(SOURCE), "TMPDIR": str(folder)}
    command = [sys.executable, "-c", PRELUDE + script]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def run(folder, script):
    """Returns the exit status, the report, and what was printed."""
    with start(folder, script) as runner:
        printed = runner.stdout.read()
    return runner.returncode, (folder / "report.md").read_text(), printed


def outcomes(report):
    return dict(re.findall(r"^## (\S+): ([A-Za-z ]*\w)", report, re.MULTILINE))


def test_a_step_that_fails_crashes_or_hangs_costs_only_itself(tmp_path):
    status, report, printed = run(
        tmp_path,
        """
def raises():
    print("found first")
    Path("server.log").write_text("the server's last words")
    raise ValueError("the reason")

def crashes():
    ctypes.string_at(0)

def aborts_at_exit():
    atexit.register(os.abort)

def skips():
    raise Skip("nothing to do it with")

run(raises, crashes, aborts_at_exit, Step("hangs", lambda: time.sleep(3600), 0.1), skips, passes)
""",
    )
    assert status == 1
    assert outcomes(report) == outcomes(printed)
    assert list(outcomes(report).values()) == [*["FAILED"] * 3, "TIMED OUT", "skipped", "passed"]
    for words in (
        "found first",
        "last words",
        "ValueError: the reason",
        "signal 11",
        "in crashes",
        "a finding",
    ):
        assert words in report
    assert "chatter" not in report
    assert "chatter" in (tmp_path / "report.md.log").read_text()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["report.md", "report.md.log"]


def test_nothing_outlives_its_step(tmp_path):
    status, report, _ = run(
        tmp_path,
        """
def leaves_children():
    plain, daemon = (subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True))
    (HERE / "pids").write_text(f"{plain.pid} {daemon.pid}")

def looks():
    print("alive:", [os.path.exists(f"/proc/{pid}") for pid in (HERE / "pids").read_text().split()])

run(leaves_children, looks)
""",
    )
    assert status == 0
    assert "alive: [False, False]" in report


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_kit_leaves_its_report_and_no_process(number, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    script = """
def waits():
    subprocess.run(["sh", "-c", "echo started; sleep 600"], stdout=open(HERE / "fifo", "w"))

run(passes, waits, Step("later", passes, 3600))
"""
    with start(tmp_path, script) as runner, (tmp_path / "fifo").open() as fifo:
        assert fifo.readline() == "started\n"
        runner.send_signal(number)
        assert fifo.read() == ""  # it ends when the step and its children have all gone
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"passes": "passed", "waits": "UNFINISHED"}
    assert "a finding" in report
    assert "1 NOT REACHED: later" in report


def test_the_deadline_cuts_one_step_short_and_leaves_out_the_rest(tmp_path):
    script = """
hangs = Step("hangs", lambda: time.sleep(3600), 3600)
run(passes, hangs, Step("later", passes, 3600), seconds=1000, clock=iter([0, 0, 999.9, 1000]).__next__)
"""
    status, report, _ = run(tmp_path, script)
    assert status == 1
    assert outcomes(report) == {"passes": "passed", "hangs": "TIMED OUT"}
    assert "1 NOT REACHED: later" in report


def test_only_a_step_that_passed_changes_the_later_ones(tmp_path):
    script = """
marks = []
run(
    Step("fails", lambda: 1 / 0, 3600, lambda: marks.append("failed")),
    Step("passes", lambda: marks.append("inside"), 3600, lambda: marks.append("passed")),
    Step("looks", lambda: print(marks), 3600),
)
"""
    assert "['passed']" in run(tmp_path, script)[1]


def test_a_long_output_keeps_both_ends_in_the_report_and_all_in_the_log(tmp_path):
    script = """run(Step("rants", lambda: sys.exit("first" + "-" * 99999 + "last"), 3600))"""
    _, report, _ = run(tmp_path, script)
    assert re.search("first-+\n.*\n-+last", report)
    assert len(report) < 10_000 < (tmp_path / "report.md.log").stat().st_size


def test_a_speed_is_the_baselines_time_over_ours(tmp_path):
    script = """
import types, timing
from setting import Mode, Setting
now = [0.0]
timing.time = types.SimpleNamespace(perf_counter=lambda: now[0])
timing.cpu_seconds = lambda pid: now[0] / 4

def taking(seconds):
    return lambda: now.append(now.pop() + seconds)

def times(mode):
    timer = timing.Timer(Setting(mode), finish=lambda: None)
    baseline = timer.fastest({"clumsy": taking(0.009), "neat": taking(0.002)})
    ours = [timing.Side("quick", taking(0.001), 1, 1.5), timing.Side("slow", taking(0.004), None, 1.5)]
    timer.compare(mode.name, [baseline, *ours])

run(Step("times", lambda: [times(mode) for mode in Mode], 3600))
"""
    status, report, _ = run(tmp_path, script)
    assert status == 0  # a missed target is no failure
    assert [line for line in report.splitlines() if line.startswith("|")][2:] == [
        "| neat | 2000.0 | baseline |  |  |",
        "| quick | 1000.0 | 2.000x (2.000 to 2.000) | 250 | 1.5x: met |",
        "| slow | 4000.0 | 0.500x (0.500 to 0.500) |  | 1.5x: MISSED |",
    ]
    assert "- SIMULATED: it ran." in report
    assert "- REHEARSAL: it ran." in report


@pytest.fixture
def kit(tmp_path):
    """Runs a copy of the kit, with this folder first on the PATH. It has no Go tests."""
    shutil.copytree(SOURCE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "replayring").symlink_to(Path(replayring.__file__).parent)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "replayring").symlink_to(Path(BINARY).resolve())
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def run_kit(*arguments):
        command = [sys.executable, "run.py", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run_kit


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def listed(done):
    return {name: int(seconds) for name, seconds, _ in map(str.split, done.stdout.splitlines())}


def test_steps_are_listed_and_picked_by_name(kit):
    assert list(listed(kit("--list", "time-append*", "go-moves"))) == [
        "machine",
        "go-moves",
        "time-append",
        "time-append-episodes",
    ]
    everything = kit("--list")
    assert len(listed(everything)) == len(everything.stdout.splitlines())  # no name is used twice
    misspelt = kit("go-movies")
    assert misspelt.returncode == 2
    assert "no step matches 'go-movies'" in misspelt.stderr


def test_the_sanitizer_gets_every_check_and_more_time(kit, tmp_path):
    write_program(tmp_path / "compute-sanitizer", "exit 1")
    checks = {
        name: seconds for name, seconds in listed(kit("--list")).items() if not name.startswith("time-")
    }
    assert listed(kit("--list", "--sanitize", "memcheck")) == {name: 4 * s for name, s in checks.items()}


def test_a_warning_from_the_client_fails_a_step(kit, tmp_path):
    with (tmp_path / "service.py").open("a") as service:
        service.write("\nimport logging\n")
        service.write(
            "rows_come_back_unchanged = lambda _: logging.getLogger('replayring').warning('detour')"
        )
    done = kit("--rehearse", "--patience=20", "service-rows", "service-graphs")
    assert done.stdout.startswith("# REHEARSAL")
    assert outcomes(done.stdout) == {
        "machine": "passed",
        "service-rows": "FAILED",
        "service-graphs": "passed",
    }
    assert "the client warned: ['detour']" in done.stdout


@pytest.mark.device
@pytest.mark.cudasim
@pytest.mark.parametrize(("ending", "outcome"), [("exit $?", "passed"), ("exit 86", "FAILED")])
def test_the_sanitizer_wraps_the_server_and_the_go_tests(ending, outcome, kit, tmp_path):
    """Like the real one, the stand-in is the program's parent, and gives its verdict when that has ended."""
    skip_flags = 'while [ "${1#--}" != "$1" ]; do shift; done'
    write_program(tmp_path / "compute-sanitizer", f'{skip_flags}\necho "watching $1"\n"$@"\n{ending}')
    write_program(tmp_path / "gpu.test", "echo '--- PASS: TestConformance/MovesTables (0.00s)'")
    done = kit("--sanitize=memcheck", "go-moves", "service-rows")
    assert done.stdout.startswith("# SIMULATED")
    assert outcomes(done.stdout) == {"machine": "passed", "go-moves": outcome, "service-rows": outcome}
    watched = re.findall("watching .*/(.*)", (tmp_path / "gpu-report.md.log").read_text())
    assert set(watched) == {"gpu.test", "replayring"}


@pytest.mark.device
@pytest.mark.cudasim
def test_a_group_of_go_tests_that_matches_nothing_fails(kit, tmp_path):
    write_program(tmp_path / "gpu.test", "echo '--- PASS: TestConformance (0.00s)'")
    assert "no test ran" in kit("--patience=20", "go-moves").stdout
