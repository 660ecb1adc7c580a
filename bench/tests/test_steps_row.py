import json
import sys

import pytest
from test_harness import run


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_tiny_run_times_steps_beside_a_plain_gather(tmp_path):
    done = run(tmp_path, "steps/control")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["steps/control"]
    assert {name: len(side["wall"]) for name, side in result["timings"].items()} == {
        "steps": 2,
        "plain gather": 2,
    }
    assert result["verdicts"][0]["value"][1] > 0
