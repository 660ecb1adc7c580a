"""What the tests of the status page share."""

import os

import chromium
import pytest
from playwright.sync_api import expect

expect.set_options(timeout=60_000)

FLAGS = {"terminated": False, "truncated": False}
PIXELS = "c => Array.from(c.getContext('2d').getImageData(0, 0, c.width, c.height).data)"


@pytest.fixture(scope="module")
def context():
    if not chromium.PROGRAM:
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("needs chromium on the PATH")
    with chromium.launch() as browser:
        yield browser.new_context(viewport={"width": 1200, "height": 1600})


@pytest.fixture
def page(context):
    """A page that fails its test if it throws, breaks its own policy, or asks a second server."""
    page, faults, hosts = context.new_page(), [], set()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message))
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert (faults, len(hosts)) == ([], 1)


def refresh(page):
    """Spares the wait for the page's own next look."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def figure(card, label):
    return card.locator(".figures > div", has_text=label).locator("dd")


def chart(card, title):
    return card.locator("figure", has_text=title)
