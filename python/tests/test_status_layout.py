"""Finding things on a crowded status page, at the widths of a laptop and a phone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import status_page
from playwright.sync_api import expect
from status_page import FLAGS, refresh

context, page = status_page.context, status_page.page

HEIGHTS = "cards => cards.map(card => card.offsetHeight)"


@pytest.fixture(autouse=True, params=[1280, 390])
def width(page, request):
    page.set_viewport_size({"width": request.param, "height": 800})
    return request.param


@pytest.fixture
def crowd(client):
    """Makes 30 tables, of each kind that has a card of its own shape."""
    kinds = [
        ({"x": 0}, {}),
        ({"x": np.zeros((8, 8))}, {"sampler": {"kind": "prioritized"}}),
        ({"reward": 1.0, **FLAGS, "terminated": True}, {"episodes": {}}),
    ]
    for i in range(30):
        row, options = kinds[i % 3]
        table = client.create_table(f"run-{i:02}", capacity=8, like=row, **options)
        for _ in range(i % 4):
            table.append(row, **({"stream": 0} if "episodes" in options else {}))


def test_cards_keep_their_height_when_their_details_arrive(page, server, crowd):
    page.goto(server.url)
    cards = page.locator("#tables > .card")
    expect(cards.last).to_contain_text("not loaded yet")
    before = cards.evaluate_all(HEIGHTS)
    for card in cards.all()[18:]:
        card.scroll_into_view_if_needed()
        expect(card).not_to_contain_text("not loaded yet")
        assert card.locator(".rows > *").evaluate("rows => rows.scrollHeight <= rows.clientHeight")
    assert cards.evaluate_all(HEIGHTS) == before


def test_a_link_opens_the_page_at_its_table(page, server, crowd):
    page.goto(f"{server.url}/#table-run-17")
    card = page.locator("#table-run-17")
    expect(card).not_to_contain_text("not loaded yet")
    assert 0 <= card.bounding_box()["y"] < 20


def test_the_filter_hides_other_tables_until_a_link_needs_one(page, server, crowd):
    page.goto(server.url)
    page.get_by_label("Filter tables").fill("N-2")
    names = page.locator("#tables h2:visible")
    expect(names).to_have_text([f"run-{i}" for i in range(20, 30)])
    expect(page.locator("#filtered")).to_have_text("10 of 30 tables shown")
    expect(page.locator("#table-run-20")).not_to_contain_text("not loaded yet")

    page.goto(f"{server.url}/#table-run-05")
    expect(names).to_have_count(30)
    expect(page.locator("#table-run-05 h2")).to_be_in_viewport()


def test_a_long_name_leaves_room_for_the_reason(page, client, server, width):
    table = client.create_table("W" * 128, capacity=8, like={"x": 0})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(table.sample, 1, timeout=120)
        try:
            page.goto(f"{server.url}/#waiters")
            refresh(page)
            reason = page.locator("#waiters td[data-label=Why] span")
            expect(reason).to_have_text("0 of 1 rows needed are ready")
            expect(reason).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") == width
        finally:
            table.append({"x": 1})
