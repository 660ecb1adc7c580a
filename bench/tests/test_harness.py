import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from bench import checks, data, races, wire
from bench.cases import CASES
from bench.results import Result, Timing
from bench.sides.base import Side
from bench.sides.ours import REMOTE, SEEN_AS
from bench.system import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


def run(out, *arguments):
    command = [sys.executable, "-m", "bench", "--size=smoke", f"--out={out}", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_tiny_run_measures_our_side_and_names_what_it_left_out(tmp_path):
    shared = ["batches/prioritized", "batches/3-step", "batches/sequence", "batches/atari", "writer/add"]
    shared += ["writer/extend"]
    remote = ["tcp/control-sample", "tcp/control-append", "tcp/prioritized", "tcp/batches", "writer/atari"]
    remote += ["sharded/batches"]
    rows = [*shared, *remote, "http/control-sample", "memory/atari", "mixed", "shards"]
    done = run(tmp_path, "--no-peers", "--passes=1", *rows)
    assert done.returncode == 0, done.stdout + done.stderr

    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert set(results) == set(rows)
    ours = {name: next(iter(result["timings"].values()), None) for name, result in results.items()}
    assert {ours[name]["transport"] for name in shared} == {wire.SHARED}
    assert {ours[name]["transport"] for name in [*remote, "shards"]} == {SEEN_AS[REMOTE]}
    assert ours["http/control-sample"]["transport"] == wire.HTTP
    assert len(results["shards"]["timings"]) == 6
    sample = results["tcp/control-sample"]
    assert set(sample["timings"]) == {"replayring", "HTTP floor"}
    assert all(min(t["wall"] + t["client"]) > 0 < max(t["server"]) for t in sample["timings"].values())
    assert all(len(t["wall"]) == 1 and t["tcp_bytes"] > 256 * 166 for t in sample["timings"].values())
    assert [verdict["value"] is None for verdict in sample["verdicts"]] == [True, False]
    assert "Reverb was not measured: it was not" in (tmp_path / "results.md").read_text(encoding="utf-8")
    assert not list(tmp_path.glob("scratch-*"))


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("--peers=cpprb,ray", "no peer is called 'ray'"),
        ("--passes=0", "want a whole number of at least 1"),
        ("batches/none", "no row is called 'batches/none'"),
    ],
)
def test_a_bad_argument_is_named(tmp_path, argument, complaint):
    done = run(tmp_path, argument)
    assert done.returncode == 2
    assert complaint in done.stderr


def test_the_transport_is_told_from_what_is_sent():
    call = b"POST /v1/tables/bench/append HTTP/1.1\r\nHost: here\r\n\r\n"
    upgrade = b"GET /v1/session HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: replayring\r\n\r\n"
    rows, descriptors = bytes(5000), len(os.listdir("/proc/self/fd"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for head, body, want in (call, rows, wire.HTTP), (upgrade, rows, wire.TCP), (call, b"", wire.SHARED):
            with socket.create_connection(server.getsockname()) as client, server.accept()[0] as accepted:
                with wire.watch() as traffic:
                    client.sendall(head + body)
                    accepted.recv(len(head + body), socket.MSG_WAITALL)
                assert traffic.transport(len(rows)) == want
    assert len(os.listdir("/proc/self/fd")) == descriptors


class Canned:
    """An arena in which each side takes a set time."""

    def __init__(self, times):
        self.times = times

    def race(self, *_):
        return Result(timings={name: Timing("", [time] * 3) for name, time in self.times.items()})


def judged(case, times):
    (result,) = races.run_together(Canned(times), [case])
    return result.verdicts


@pytest.mark.parametrize(
    ("ours", "reverb", "bar", "met"),
    [
        (140, 1500, "Reverb", [True, True]),
        (160, 1500, "Reverb", [False, False]),
        (110, 500, "HTTP floor", [True, True]),
        (120, 500, "HTTP floor", [True, False]),
    ],
)
def test_the_lower_of_two_bars_decides(ours, reverb, bar, met):
    verdicts = judged(CASES["tcp/pixels-append"], {"replayring": ours, "HTTP floor": 100, "Reverb": reverb})
    assert [verdict.met for verdict in verdicts] == met
    assert bar in verdicts[1].measure


def test_the_fastest_library_is_the_bar():
    (verdict,) = judged(CASES["batches/control"], {"replayring": 50, "cpprb": 400, "Tianshou": 150})
    assert (verdict.value.median, verdict.met) == (3, False)
    assert "Tianshou, the best of 2 that ran" in verdict.measure


def test_a_target_against_cpprb_is_against_its_faster_form():
    times = {"replayring": 100, "cpprb": 400, "cpprb, shared frames": 200, "TorchRL": 50}
    target, shown = judged(CASES["batches/atari"], times)
    assert (target.value.median, target.met) == (2, True)
    assert (shown.value.median, shown.met) == (0.5, None)


def test_cases_that_share_a_race_are_judged_by_their_own_side():
    arena = Canned({"replayring": 100, "replayring, HTTP": 250, "HTTP floor": 200, "Reverb": 2500})
    tcp, http = races.run_together(arena, [CASES["tcp/control-sample"], CASES["http/control-sample"]])
    assert [(verdict.value.median, verdict.met) for verdict in tcp.verdicts] == [(25, True), (0.5, None)]
    assert [(verdict.value.median, verdict.met) for verdict in http.verdicts] == [(10, None), (1.25, None)]
    assert set(http.timings) == {"replayring, HTTP", "HTTP floor", "Reverb"}


class Cheat(Side):
    """It draws single rows evenly, whatever its kind, and stores nothing."""

    def fill(self):
        self.rng = np.random.default_rng(0)

    def draw(self, shape=256):
        numbers = self.rng.integers(self.capacity, size=shape)
        return {name: column[numbers] for name, column in self.rows.columns.items()}

    def sample(self, n):
        return {"": lambda: self.draw(n)}


def test_a_side_that_skips_its_work_is_refused(tmp_path):
    data.generate(tmp_path / "control", "control", 50_000)
    rows = data.Rows(tmp_path / "control")
    uniform, prioritized, sequence = (
        Cheat(rows, kind, ExitStack(), "") for kind in ("uniform", "prioritized", "sequence")
    )
    checks.check_sample(uniform, "", uniform.draw, 256)
    stale = uniform.draw()
    for side, call, n, complaint in [
        (uniform, lambda: stale, 256, "repeat"),
        (uniform, lambda: {**uniform.draw(), "obs": stale["obs"]}, 256, "wrong values in obs"),
        (prioritized, prioritized.draw, 256, "priorities"),
        (sequence, lambda: sequence.draw((16, data.WINDOW)), 16, "consecutive"),
    ]:
        with pytest.raises(RuntimeError, match=complaint):
            checks.check_sample(side, "", call, n)
    with pytest.raises(RuntimeError, match="not stored"):
        checks.check_write(uniform, lambda: None, rows.spare(256), 256)


def test_a_wrong_n_step_transition_is_refused(tmp_path):
    data.generate(tmp_path / "control", "control", 2000)
    rows, gamma = data.Rows(tmp_path / "control"), data.GAMMA
    first, last = np.array([10, 998]), np.array([12, 999])  # an episode ends at row 999
    right = {name: rows.columns[name][first] for name in ("obs", "action")}
    right |= {name: rows.columns[name][last] for name in ("next_obs", "terminated")}
    right |= {"_id": first, "_discount": [gamma**3, 0]}
    right["reward"] = [10 + 11 * gamma + 12 * gamma**2, 998 + 999 * gamma]
    assert rows.identify_transitions(right, 3).tolist() == [10, 998]
    one_step = {"next_obs": rows.columns["next_obs"][first], "reward": first, "_discount": [gamma, gamma]}
    for name, values in one_step.items():
        with pytest.raises(RuntimeError, match=name.strip("_")):
            rows.identify_transitions(right | {name: values}, 3)
