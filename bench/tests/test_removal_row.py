import json
import sys

import pytest
from test_harness import run


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_tiny_run_times_draws_with_and_without_removed_rows(tmp_path):
    done = run(tmp_path, "removal/control")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["removal/control"]
    passes = {name: len(side["wall"]) for name, side in result["timings"].items()}
    assert passes == {"90% removed": 2, "none removed": 2}
    assert result["verdicts"][0]["value"][1] > 0
