import json
import sys

import pytest
from test_harness import run


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_tiny_run_times_ragged_rows_and_consumers(tmp_path):
    done = run(tmp_path, "ragged", "consumers")
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {name: list(result["timings"]) for name, result in results.items()} == {
        "ragged/append": ["Ragged", "lists of arrays", "one length"],
        "ragged/consume": ["Ragged", "one length"],
        "consumers/rows": ["5,000 rows", "50,000 rows"],
        "consumers/groups": ["0 open groups", "10,000 open groups"],
    }
    assert all(verdict["value"][1] > 0 for result in results.values() for verdict in result["verdicts"])
