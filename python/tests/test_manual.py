"""Runs the examples of pages that have no test of their own, and checks that the reference is whole."""

import re
from pathlib import Path

import pytest

import replayring

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "tables"),
    [
        ("reference/python.md", ["replay"]),
        ("guide/tables.md", ["best", "queue", "replay", "valued"]),
        ("guide/actors.md", ["steps"]),
        ("guide/rollouts.md", ["rollouts"]),
        ("guide/altering.md", ["experiment-2", "replay"]),
        ("guide/checkpoints.md", ["replay"]),
        ("guide/shards.md", []),  # on servers of its own
    ],
)
def test_the_examples_run(client, server, page, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples).replace("http://127.0.0.1:7420", server.url), {})
    assert client.tables() == tables


def test_every_exported_name_is_in_the_reference():
    words = set(re.findall(r"\w+", (DOCS / "reference/python.md").read_text(encoding="utf-8")))
    assert set(replayring.__all__) - words == set()
