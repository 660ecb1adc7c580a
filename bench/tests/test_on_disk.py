import json
import sys

import pytest
from test_harness import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")


def test_a_tiny_run_compares_a_table_on_disk_with_one_in_memory(tmp_path):
    done = run(tmp_path, "--no-peers", "--passes=1", "disk/cached-control")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["disk/cached-control"]
    assert set(result["timings"]) == {"replayring, on disk", "replayring"}
