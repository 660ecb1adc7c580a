import json
import sys

import pytest
from test_harness import run


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_tiny_run_times_a_mix_beside_two_iterators(tmp_path):
    done = run(tmp_path, "mix/prioritized")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["mix/prioritized"]
    assert {name: len(side["wall"]) for name, side in result["timings"].items()} == {
        "mix": 2,
        "two iterators, concatenated": 2,
        "two iterators": 2,
    }
    assert result["verdicts"][0]["value"][1] > 0
