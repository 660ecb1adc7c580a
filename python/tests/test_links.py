"""Checks that the pages, anchors and tests that the manual and the source refer to exist."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).splitlines()


MARKDOWN = [ROOT / name for name in git("ls-files", "*.md")]
MANUAL = [ROOT / "CHANGELOG.md", ROOT / "bench" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page))
    return [link for link in links if not leads_somewhere(link, page)]


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text("# Kafka's `seq` header\n```sh\n# a comment\n```\n")
    sound = ["other.md", "other.md#kafkas-seq-header", "#top"]
    broken = ["gone.md", "gone.md#top", "other.md#top", "other.md#a-comment", "#bottom"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n" + " ".join(f"[text]({link})" for link in sound + broken))
    assert broken_links(page) == broken


def test_the_pages_that_the_source_names_exist():
    mentions = git("grep", "-IoE", r"docs/[a-z/-]+\.(md|png)(#[a-z0-9-]+)?")  # each as FILE:PATH
    assert mentions
    assert [m for m in mentions if not leads_somewhere(m.partition(":")[2], ROOT / "README.md")] == []


def test_the_readme_leads_to_every_page():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_tests_that_the_manual_names_exist():
    sources = [ROOT / name for name in git("ls-files", "python/tests/*.py", "*_test.go")]
    code = "".join(source.read_text(encoding="utf-8") for source in sources)
    named = set(re.findall(r"`((?:Test|Fuzz|Benchmark)[A-Z]\w+|test_\w+)`", "".join(map(prose, MARKDOWN))))
    assert named
    assert named - set(re.findall(r"^(?:func|def) (\w+)", code, re.MULTILINE)) == set()
