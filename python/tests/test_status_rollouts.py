"""What the status page shows of ragged fields, strings, late fields, consumers and groups."""

import re

import numpy as np
import status_page
from playwright.sync_api import expect
from status_page import figure, refresh

context, page = status_page.context, status_page.page

FIELDS = {
    "ids": {"dtype": "int32", "ragged": "tokens"},
    "answer": "string",
    "reward": {"dtype": "float32", "late": True},
}


def column(page, name):
    return page.locator(f".rows td[data-label^={name}]")


def test_consumers_and_groups_show_what_they_wait_for(page, client, server):
    table = client.create_table(
        "t",
        capacity=16,
        ragged={"tokens": {"capacity": 100}},
        fields=FIELDS,
        groups={"size": 2, "timeout": "20m", "max_open": 9},
        consumers={"score": {"needs": [], "lease": "1h"}, "train": {"by": "group", "passes": 2}},
    )
    table.append({"ids": [[1], [2]], "answer": ["", ""]}, version=1)
    table.append({"ids": [[1, 2, 3, 4, 5, 6], []], "answer": ["4", ""]}, version=3)
    table.expire(below=2)
    table.open(version=3)
    with table.consume("score", 1) as batch:
        batch.ack({"reward": [0.0]})
    page.goto(server.url)

    expect(figure(page, "Axis tokens")).to_have_text(re.compile(r"^([68])%\1 of 100 steps$"))
    expect(figure(page, "Open groups")).to_have_text(re.compile(r"^1the oldest for [\d.]+ s; timeout 20m$"))
    expect(figure(page, "Live groups")).to_have_text("2 of 91 sealed, 1 dropped; none below version 2")
    expect(figure(page, "Dropped rows")).to_have_text("2stale 2")
    score, train = (page.locator(".consumers tbody tr").nth(i).locator("td") for i in range(2))
    expect(score).to_have_text(
        ["scorerows, oldest first · lease 1h", "1", "0", "1", "0", re.compile("1 group is open")]
    )
    expect(train.first).to_have_text("traingroups, oldest first · with reward · 2 passes")
    expect(train.last).to_contain_text(re.compile("open.*reward"))
    expect(column(page, "ids")).to_have_text(["[] 0 steps", "[1, 2, 3, 4, …] 6 steps"])
    expect(column(page, "reward")).to_have_text(["lacking", "0"])
    expect(column(page, "_version")).to_have_text(["3", "3"])
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_strings_stay_text_and_long_rows_stay_on_the_server(page, client, server):
    axes = {"tokens": {"capacity": 2**20}, "answer": {"capacity": 2**22}}
    table = client.create_table("t", capacity=4, ragged=axes, fields=FIELDS)
    markup = '<img src="x" onerror="alert(1)"></td>&amp;'
    table.append({"ids": [[1], [2], [3]], "answer": [markup, "\ufeffa\u202eb\0\n\\n", "😀" * 50_000]})
    page.goto(server.url)
    expect(column(page, "answer")).to_have_text(
        ["😀" * 60 + "… 200,000 bytes", r"\u{feff}a\u{202e}b\u{0}\n\\n", markup]
    )
    expect(page.locator(".rows img")).to_have_count(0)
    assert page.locator(".string").first.get_attribute("title") == "😀" * 1000 + "…"

    sizes = []
    page.on("requestfinished", lambda request: sizes.append(request.sizes()["responseBodySize"]))
    table.append({"ids": [np.zeros(600_000, "int32")], "answer": ["short"]})
    refresh(page)
    expect(column(page, "ids").first).to_have_text("600,000 steps, too large to show")
    expect(column(page, "answer").first).to_have_text("short")
    assert 0 < max(sizes) < 2**21
