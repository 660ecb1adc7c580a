"""Runs the README's examples."""

import json
import re
import subprocess
from pathlib import Path

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def test_the_python_examples_run():
    names = {}
    exec("\n".join(blocks("python")), names)
    assert names["batch"]["obs"].shape == (256, 4)
    assert names["model"].replay_buffer.size() == 200
    names["model"].replay_buffer.close()


def test_the_curl_example_runs(client, server):
    script = blocks("sh")[1].replace("http://127.0.0.1:7420", server.url)
    replies = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
    rewards = json.loads(replies.splitlines()[-1])["reward"]
    assert len(rewards) == 4
    assert set(rewards) <= {0.5, 1}
