"""What the status page shows, in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import status_page
from playwright.sync_api import expect
from status_page import FLAGS, chart, figure, refresh

import replayring

context, page = status_page.context, status_page.page

MARKUP = '<img src="x" onerror="alert(1)"> &amp; </td><script>alert(2)</script> é'


def log_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def test_a_table_on_disk_shows_its_file(page, start_server, tmp_path):
    server = start_server("--scratch-dir", tmp_path)
    replayring.connect(server.url).create_table("cold", capacity=256, fields={"x": "int64"}, device="disk")
    page.goto(server.url)
    expect(figure(page.locator("#table-cold"), "Disk")).to_have_text(
        re.compile(r"^2(\.0+)? KiBand 0 B of memory")
    )


def test_a_table_shows_its_figures_and_charts(page, client, server):
    table = client.create_table(
        "replay", capacity=16, like={"reward": 0.0, **FLAGS}, episodes={}, sampler={"kind": "prioritized"}
    )
    ends = np.array([False, True, False, True])
    rows = {"reward": [1.0, 2.0, 3.0, 4.0], "terminated": ends, "truncated": ends}
    table.append({**rows, "_stream": [7] * 4, "_priority": [1.0, 1.0, 1.0, 8.0]})
    table.sample(10)
    page.goto(server.url)
    card = page.locator("#table-replay")

    expect(figure(card, "Fill")).to_have_text("25%4 of 16 rows")
    expect(figure(card, "Memory")).to_contain_text(re.compile(r"^\d[\d.]* (KiB|B)on "))
    expect(figure(card, "Appended")).to_contain_text("4 in all")
    expect(figure(card, "Sampled")).to_contain_text("10 in all")
    expect(figure(card, "Replay ratio")).to_contain_text("2.5 in all")
    expect(chart(card, "Episode returns").locator("figcaption")).to_contain_text("mean 5")
    expect(chart(card, "Episode returns").locator(".y span")).to_have_text(["3", "7"])
    filled = re.compile(r": [1-9]")
    expect(chart(card, "Priority").locator("title", has_text=filled)).to_have_text(
        ["1 to under 1.09: 3 of 4 rows", "7.34 to under 8: 1 of 4 rows"]
    )
    expect(chart(card, "Age when sampled").locator("title", has_text=filled)).to_contain_text("1 of 1 sample")
    expect(card.locator("tbody tr").first.locator("td")).to_have_text(["3", "7", "8", "4", "true", "true"])

    expect(chart(card, "Rows a second").locator("path")).to_have_count(2)
    table.sample(1000)
    expect(chart(card, "Rows a second").locator(".y span").last).to_have_text(re.compile(r"^\d\d"))
    expect(figure(card, "Sampled")).to_contain_text("/s1,010 in all")

    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_an_altered_table_shows_its_new_fields_and_charts(page, client, server):
    table = client.create_table("t", capacity=16, like={"x": 0})
    table.append({"x": 100})
    page.goto(server.url)
    expect(page.locator("#table-t td")).to_have_text(["0", "100"])
    table.alter(add={"screen": np.zeros((16, 16), "uint8")}, sampler="prioritized")
    refresh(page)
    expect(chart(page.locator("#table-t"), "Priority")).to_be_visible()
    expect(page.locator("#table-t .rows.images canvas")).to_have_count(1)


def test_the_newest_rows_pass_over_removed_ones(page, client, server):
    table = client.create_table("t", capacity=16, like={"x": 0})
    table.append({"x": np.arange(100, 110)})
    table.remove([5, 7, 8, 9])
    page.goto(server.url)
    expect(page.locator("td[data-label^=x]")).to_have_text(["106", "104", "103"])
    expect(figure(page, "Fill")).to_have_text("37.5%6 of 16 rows")


def test_values_of_every_kind_are_shown(page, client, server):
    values = {
        "a": ("int64", -(2**63), "-9223372036854775808"),
        "b": ("uint64", 2**64 - 1, "18446744073709551615"),
        "c": ("float16", 0.25, "0.25"),
        "d": ("bfloat16", -1.5, "-1.5"),
        "e": ("float32", float("nan"), "NaN"),
        "f": ("float64", float("-inf"), "-Infinity"),
        "g": ("int8", [1, -2, 3, 4, 5], "[1, -2, 3, 4, …]"),
        "h": ("uint8", np.zeros(3 << 20, np.uint8), "too large to show"),
    }
    fields = {name: {"dtype": dtype, "shape": np.shape(value)} for name, (dtype, value, _) in values.items()}
    table = client.create_table("values", capacity=1, fields=fields)
    table.append({name: value for name, (_, value, _) in values.items()})
    client.variable("step", dtype="int64").assign(41)
    client.weights("weights", {"a": np.zeros(2), "b": np.zeros(2)})
    page.goto(server.url)
    expect(page.locator("#table-values td")).to_have_text(["0", *(text for *_, text in values.values())])
    variables = ["step", "int64", "1", "41", "weights", "2 tensors", "0", "32 B"]
    expect(page.locator("#variables td")).to_have_text(variables)


def test_looking_is_not_sampling(page, client, server):
    tables = [
        client.create_table(name, capacity=8, like={"x": 0}, **options)
        for name, options in {
            "queue": {"sampler": {"kind": "fifo"}},
            "limited": {"rate_limit": {"samples_per_insert": 2, "tolerance": 100}},
        }.items()
    ]
    for table in tables:
        table.append({"x": [10, 11, 12]})
        table.append({"x": 13})
    before = [table.info() for table in tables]
    page.goto(server.url)
    expect(page.locator("td[data-label^=x]")).to_have_text(["13", "12", "11"] * 2)
    expect(chart(page, "Age when sampled")).to_contain_text(["nothing sampled yet"] * 2)
    assert [table.info() for table in tables] == before
    assert tables[0].sample(4)["x"].tolist() == [10, 11, 12, 13]


def test_a_table_that_evicts_the_lowest_shows_its_priorities_and_the_rows_that_it_kept(page, client, server):
    table = client.create_table("best", capacity=3, like={"x": 0}, evict="lowest")
    table.append({"x": [10, 11, 12, 13, 14, 15]}, priority=[5, 1, 7, 0, 6, 2])
    page.goto(server.url)
    card = page.locator("#table-best")
    expect(card.locator(".badge")).to_have_text(["uniform", "evicts lowest priority"])
    expect(card.locator("td[data-label^=x]")).to_have_text(["14", "12", "10"])
    expect(chart(card, "Priority")).to_be_visible()


def test_a_waiter_is_listed_with_its_reason(page, client, server):
    table = client.create_table("cold", capacity=8, like={"x": 0}, min_size=3)
    table.append({"x": 1})
    with ThreadPoolExecutor(1) as pool:
        sample = pool.submit(table.sample, 2, timeout=120)
        try:
            page.goto(server.url)
            who = f"process {os.getpid()}" if sys.platform == "linux" else "127.0.0.1:"
            expect(page.locator("#waiters td")).to_contain_text([who, "sample cold", " s", "1 of 3 rows"])
            expect(page.locator("#table-cold .badge.warn")).to_have_text(
                ["filling: 1 of 3 ready", "1 waiting"]
            )
        finally:
            table.append({"x": [2, 3]})
        sample.result()
    refresh(page)
    expect(page.locator("#waiters")).to_be_hidden()


def test_a_later_waiters_reason_follows_the_table(page, client, server):
    queue = client.create_table("q", capacity=16, like={"x": 0}, sampler={"kind": "fifo"})
    reasons = page.locator("#waiters td[data-label=Why]")
    page.goto(server.url)
    with ThreadPoolExecutor(2) as pool:
        try:
            for count, n in enumerate([4, 5], 1):
                pool.submit(queue.sample, n, timeout=120)
                expect(reasons).to_have_count(count)
            queue.append({"x": [1, 2, 3]})
            refresh(page)
            behind = "3 of 5 rows needed are ready; 1 earlier request is waiting, and goes first"
            expect(reasons).to_have_text(["3 of 4 rows needed are ready", behind])
        finally:
            queue.append({"x": np.arange(9)})


@pytest.mark.parametrize("transport", ["auto", "http"])
def test_a_wait_of_many_requests_is_shown_as_one(page, client, server, monkeypatch, transport):
    """No request waits for as long as the page must come to show."""
    monkeypatch.setattr("replayring._transport.retry._LONGEST_WAIT_SECONDS", 0.2)
    table = client.create_table("t", capacity=8, like={"x": 0})
    with replayring.connect(server.url, transport=transport) as trainer, ThreadPoolExecutor(1) as pool:
        pool.submit(trainer.table("t").sample, 1, timeout=120)
        try:
            page.goto(server.url)
            expect(page.locator("#waiters td[data-label=For]")).to_have_text(re.compile(r"^[1-9][\d.]* s"))
        finally:
            table.append({"x": 1})


def test_a_source_shows_its_lag_and_its_error_as_text(page, start_server, tmp_path):
    with socket.socket() as broker:  # which refuses connections, since it does not listen
        broker.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{broker.getsockname()[1]}"
        (tmp_path / "config.yaml").write_text(f"""
            tables: {{replay: {{capacity: 4, fields: {{x: {{dtype: int64}}}}}}}}
            sources: {{actors: {{brokers: ["{address}"], topic: rows, table: replay}}}}""")
        server = start_server("--config", tmp_path / "config.yaml")
        page.goto(server.url)
        cells = page.locator("#sources td")
        expect(cells).to_contain_text(["actors", "retrying", "rows → replay", "refused"])
        expect(page.locator("#notices")).to_have_text("1 source in trouble")

        # A broker chooses the words of its errors.
        status = page.request.get(f"{server.url}/v1/sources/actors").json()
        changed = {"sources": [{**status, "lag": 12345, "topic": MARKUP, "last_error": MARKUP}]}
        page.route("**/v1/sources", lambda route: route.fulfill(json=changed))
        refresh(page)
        expect(cells).to_contain_text([MARKUP, "12,345", MARKUP])
        expect(page.locator("main img, main script")).to_have_count(0)

        for state, tone, notices in ("paused", "warn", ""), ("rejecting", "bad", "1 source in trouble"):
            changed["sources"] = [{**status, "state": state}]
            refresh(page)
            expect(page.locator(f"#sources td .badge.{tone}")).to_have_text(state)
            expect(page.locator("#notices")).to_have_text(notices)
        server.kill()


def test_a_token_is_asked_for_and_shows_only_what_it_may(page, start_server, tmp_path):
    (tmp_path / "config.yaml").write_text("""
        tables: {mine: &t {capacity: 4, fields: {x: {dtype: int64}}}, theirs: *t}
        tokens:
          narrow: {secret: "a+b/c=", role: read, tables: [mine]}
          actor: {secret: only-appends, role: append}""")
    server = start_server("--config", tmp_path / "config.yaml", "--token", "sesame")
    names = page.locator("#tables h2")
    page.goto(server.url)
    log_in(page, "sésame ✓")
    expect(page.locator("#refusal")).to_contain_text("Refused")
    log_in(page, " sesame ")
    expect(names).to_have_text(["mine", "theirs"])
    page.reload()
    expect(page.locator("details p")).to_have_text(["The table holds no rows."] * 2)

    page.goto(f"{server.url}/#token=a+b/c=")
    expect(names).to_have_text(["mine"])
    assert page.url == f"{server.url}/"
    page.goto(f"{server.url}/#token=only-appends")
    expect(page.locator("#tables .error")).to_contain_text(["has the role append"] * 2)
    expect(page.locator("#link")).to_have_text("live")


def test_the_page_follows_a_server_from_empty_through_a_restart(page, start_server):
    server = start_server()
    page.goto(server.url)
    expect(page.locator("#example")).to_contain_text("curl")
    subprocess.run(["sh", "-ec", page.locator("#example").inner_text()], check=True, capture_output=True)
    refresh(page)
    expect(figure(page, "Replay ratio")).to_contain_text("0.667 in all")

    server.kill()
    refresh(page)
    expect(page.locator("#trouble")).to_contain_text(re.compile("Cannot reach.*figures below are from"))
    server.start()
    with replayring.connect(server.url) as client:
        client.create_table("replay", capacity=5, like={"x": 0})
    refresh(page)
    expect(figure(page, "Fill")).to_have_text("0%0 of 5 rows")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#restart")).to_contain_text("no data directory, so that emptied 1 table: replay.")
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#restart")).to_be_hidden()


def test_a_restart_names_only_the_tables_that_lost_rows(page, start_server, tmp_path):
    server = start_server("--data-dir", tmp_path / "data")
    with replayring.connect(server.url) as client:
        for name in ("kept", "rewound"):
            client.create_table(name, capacity=5, like={"x": 0}).append({"x": 1})
        server.process.terminate()
        server.process.wait()
        shutil.copytree(tmp_path / "data", tmp_path / "backup")
        server.start()
        client.table("rewound").append({"x": 2})
    page.goto(server.url)
    expect(figure(page.locator("#table-rewound"), "Fill")).to_contain_text("2 of 5 rows")
    expect(page.locator("#restart")).to_be_hidden()

    server.kill()
    server.flags[-1] = str(tmp_path / "backup")
    server.start()
    refresh(page)
    expect(page.locator("#restart")).to_contain_text("1 table came back with rows missing: rewound.")


def test_a_paused_page_says_that_its_server_is_lost(page, start_server):
    server = start_server()
    with replayring.connect(server.url) as client:
        client.create_table("t", capacity=5, like={"x": 0}).append({"x": 1})
    page.goto(server.url)
    expect(figure(page, "Fill")).to_contain_text("1 of 5 rows")
    page.get_by_role("button", name="Pause").click()
    server.kill()
    refresh(page)
    expect(page.locator("#trouble")).to_contain_text("Cannot reach")
    # Read at once, before another look can bring the banner back.
    assert page.evaluate("(pause.click(), pause.click(), trouble.checkVisibility())")

    server.start()
    refresh(page)
    expect(page.locator("#restart")).to_contain_text("emptied 1 table")
    expect(page.locator("#link")).to_have_text("paused")
    expect(figure(page, "Fill")).to_contain_text("1 of 5 rows")
