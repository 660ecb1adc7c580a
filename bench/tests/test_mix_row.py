import json
import subprocess
import sys

import pytest
from bench.system import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_tiny_run_times_a_mix_beside_two_iterators(tmp_path):
    command = [sys.executable, "-m", "bench", "--size=smoke", f"--out={tmp_path}", "mix/prioritized"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["mix/prioritized"]
    assert {name: len(side["wall"]) for name, side in result["timings"].items()} == {
        "mix": 2,
        "two iterators, concatenated": 2,
        "two iterators": 2,
    }
    assert result["verdicts"][0]["value"][1] > 0
