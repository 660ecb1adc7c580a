"""Runs the examples of docs/reference/python.md, and checks that the page names everything public."""

import re
from pathlib import Path

import replayring

PAGE = (Path(__file__).parents[2] / "docs/reference/python.md").read_text(encoding="utf-8")


def test_the_examples_run(client, server):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    exec(code.replace("http://127.0.0.1:7420", server.url), {})
    assert (client.tables(), client.graphs()) == (["replay", "rollouts", "steps"], ["score"])


def test_every_exported_name_is_on_the_page():
    words = set(re.findall(r"\w+", PAGE))
    assert set(replayring.__all__) - words == set()
