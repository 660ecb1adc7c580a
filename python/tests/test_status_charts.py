"""The status page's charts and images, in Chromium."""

import numpy as np
import pytest
import status_page
from playwright.sync_api import expect
from status_page import FLAGS, PIXELS, chart

context, page = status_page.context, status_page.page


def episodic(client, capacity=16):
    return client.create_table("t", capacity=capacity, like={"reward": 0.0, **FLAGS}, episodes={})


def play(table, rewards, ends=True, stream=0):
    ends = np.broadcast_to(ends, len(rewards))
    table.append({"reward": rewards, "terminated": ends, "truncated": np.zeros_like(ends)}, stream=stream)


def test_long_episodes_from_before_the_page_was_opened_count(page, client, server):
    table = episodic(client)
    play(table, np.ones(2999), ends=False, stream=1)
    play(table, [1.0, 1.0], stream=2)
    play(table, [1.0], stream=1)
    page.goto(server.url)
    expect(chart(page, "Episode returns").locator("figcaption span")).to_have_text("mean 1K")
    expect(chart(page, "Episode returns").locator(".y span")).to_have_text(["1", "3K"])
    expect(page.locator(".footnote")).to_have_text("0 of 3 missed")


def test_part_of_an_episode_is_counted_as_missed(page, client, server):
    table = episodic(client)
    play(table, [5.0, 5.0], ends=False)
    table.clear()
    play(table, [1.0, 20.0])
    page.goto(server.url)
    expect(chart(page, "Episode returns").locator("figcaption span")).to_have_text("mean 20")
    expect(page.locator(".footnote .warn")).to_have_text("1 of 2 missed")


def test_the_mean_covers_the_episodes_that_the_chart_names(page, client, server):
    play(episodic(client), [0.0] * 100 + [60.0] * 20)
    page.goto(server.url)
    expect(chart(page, "Episode returns").locator("figcaption span")).to_have_text("mean 10")
    expect(chart(page, "Episode returns").locator(".x span")).to_have_text(
        ["last 120 episodes", "line: mean of 20"]
    )


@pytest.mark.parametrize(
    ("returns", "axis", "mean"),
    [
        ([-1001.5, -999.5], ["-1,001.5", "-999.5"], "-1,000.5"),
        ([-1000.5, -1000.5], ["", "-1,000.5", ""], "-1,000.5"),
        ([2_000_000.0, 2_000_010.0], ["2,000,000", "2,000,010"], "2,000,005"),
        ([0.0005, 0.000501], ["5.0000e-4", "5.0100e-4"], "5.0050e-4"),
    ],
)
def test_returns_that_lie_close_together_are_told_apart(page, client, server, returns, axis, mean):
    play(episodic(client), returns)
    page.goto(server.url)
    expect(chart(page, "Episode returns").locator(".y span")).to_have_text(axis)
    expect(chart(page, "Episode returns").locator("figcaption span")).to_have_text(f"mean {mean}")


def test_zero_priorities_are_kept_off_the_log_scale(page, client, server):
    for name, priorities in {"some": [0.0, 1.0, 10.0, 100.0], "all": [0.0] * 4}.items():
        table = client.create_table(name, capacity=4, like={"x": 0}, sampler={"kind": "prioritized"})
        table.append({"x": np.arange(4), "_priority": priorities})
    page.goto(server.url)
    some = chart(page.locator("#table-some"), "Priority")
    expect(some.locator(".x span")).to_have_text(["1", "10", "100"])
    expect(some.locator("figcaption")).to_contain_text("25% are 0")
    expect(chart(page.locator("#table-all"), "Priority")).to_contain_text("every priority looked at is 0")


def test_images_are_drawn_pixel_for_pixel(page, client, server):
    colour = np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)
    planes = colour.transpose(2, 0, 1)
    greys = [np.dstack([plane] * 3) for plane in planes]
    fields = {  # what is sent, and the pictures that it holds
        "last": (colour, [colour]),
        "first": (planes, [colour]),
        "grey": (planes[0], greys[:1]),
        "unit": (colour.astype(np.float32) / 255, [colour]),
        "two": (np.stack([colour, 255 - colour]), [colour, 255 - colour]),
        "stack": (planes, greys),
        "front": (np.concatenate([planes, 255 - planes]), [colour, 255 - colour]),
        "wrist": (np.dstack([colour, 255 - colour]), [colour, 255 - colour]),
        "depth": (colour, greys),
        "thin": (colour[:2], []),
    }
    row = {name: sent for name, (sent, _) in fields.items()}
    groups = [("stack", 3, 0), ("front", 2, 0), ("wrist", 2, -1), ("depth", 3, -1)]
    frames = [{"fields": [name], "stack": stack, "axis": axis} for name, stack, axis in groups]
    client.create_table("pixels", capacity=2, like=row, frames=frames).append(row)
    page.goto(server.url)
    expect(page.locator("canvas")).to_have_count(16)
    for name, (_, pictures) in fields.items():
        drawn = page.locator(f"td[data-label^={name}] canvas").evaluate_all(f"all => all.map({PIXELS})")
        assert [np.reshape(d, (8, 12, 4))[..., :3].tolist() for d in drawn] == [p.tolist() for p in pictures]


def test_rows_that_were_evicted_early_get_a_badge(page, client, server):
    frames = {"fields": ["x"], "stack": 1, "capacity": 4}
    client.create_table("t", capacity=10, fields={"x": "int32"}, frames=frames).append({"x": np.arange(7)})
    page.goto(server.url)
    expect(page.locator("#table-t .badge.warn")).to_have_text("3 rows evicted early")


def test_an_image_of_little_contrast_is_stretched_and_says_so(page, client, server):
    ramp = np.resize([0, 1, 5], (8, 9))
    fields = {  # what is sent, the greys that are drawn, and the note
        "bright": (0.98 + 0.004 * ramp, [0, 51, 255], "0.98 to 1"),
        "bytes": ((250 + ramp).astype(np.uint8), [0, 51, 255], "250 to 255"),
        "far": (1000.0 + ramp, [0, 51, 255], "1,000 to 1,005"),
        "mask": (ramp >= 0, [255, 255, 255], ""),
        "plain": (0.2 + 0.12 * ramp, [51, 82, 204], ""),
    }
    row = {name: sent for name, (sent, *_) in fields.items()}
    client.create_table("pixels", capacity=1, like=row).append(row)
    page.goto(server.url)
    for name, (_, greys, note) in fields.items():
        cell = page.locator(f"td[data-label^={name}]")
        assert cell.locator("canvas").evaluate(PIXELS)[:12:4] == greys, name
        expect(cell).to_have_text(note)
