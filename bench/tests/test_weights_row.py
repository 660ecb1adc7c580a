import json

from test_harness import pytestmark, run  # noqa: F401 (a mark)


def test_weights_are_timed_against_a_copy(tmp_path):
    done = run(tmp_path, "--no-peers", "--passes=1", "weights")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "results.json").read_text())["results"]["weights"]
    assert set(result["timings"]) == {"copy", "publish", "fetch"}
    assert [verdict["value"][1] > 0 for verdict in result["verdicts"]] == [True, True]
