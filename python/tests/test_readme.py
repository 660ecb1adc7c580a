"""Runs the README's examples, and checks what the manual points to."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "bench" / "README.md"]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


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


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_tests_that_the_manual_names_exist():
    sources = [*ROOT.glob("python/tests/*.py")]
    for folder in "api", "buffer", "client", "cmd", "gpu", "graph", "ingest", "internal", "tensor":
        sources += (ROOT / folder).rglob("*_test.go")
    code = "".join(source.read_text(encoding="utf-8") for source in sources)
    named = set(re.findall(r"`((?:Test|Fuzz|Benchmark)[A-Z]\w+|test_\w+)`", "".join(map(prose, PAGES))))
    assert named
    assert named - set(re.findall(r"^(?:func|def) (\w+)", code, re.MULTILINE)) == set()
