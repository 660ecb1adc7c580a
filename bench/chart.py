"""Draws results.json as results.svg and results.png beside it: python -m bench.chart PATH."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import number
from .results import spread

COLUMNS = 3
OURS, OTHERS = "#1f6fb2", "#b4b9bf"


def _panel(axes: Any, name: str, result: Any) -> None:
    times = {side: spread(timing["wall"]) for side, timing in result["timings"].items()}
    sides = sorted(times, key=lambda side: -times[side].median)
    longest = max(time.high for time in times.values())
    for place, side in enumerate(sides):
        low, median, high = times[side]
        is_ours = side.startswith(("replayring", "appending")) or name in ("mixed", "shards")
        axes.barh(place, median, xerr=[[median - low], [high - median]], color=OURS if is_ours else OTHERS)
        axes.text(high + longest / 50, place, number(median), va="center")
    missed = any(verdict["met"] is False for verdict in result["verdicts"])
    axes.set_title(name + " (missed)" * missed, loc="left", size=10, color="#b3261e" if missed else "black")
    axes.set(yticks=range(len(sides)), yticklabels=sides, xticks=[], xlim=(0, 1.25 * longest))
    axes.set_ylim(len(sides) - max(len(sides), 4) - 0.5, len(sides) - 0.5)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)


def main(path: Path) -> None:
    report = json.loads(path.read_text())
    timed = {name: result for name, result in report["results"].items() if result["timings"]}
    bars = [len(result["timings"]) for result in timed.values()]
    heights = [max(1.6, 0.23 * max(bars[i : i + COLUMNS])) for i in range(0, len(bars), COLUMNS)] or [1.6]
    figure = Figure((13, 0.8 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), COLUMNS, height_ratios=heights)
    title = "Microseconds a call, with quartiles. Shorter is better, and each panel has its own scale."
    figure.suptitle(f"{title}\n{report['setting']['machine']}; size: {report['setting']['size']}", size=11)
    for place, (name, result) in enumerate(timed.items()):
        _panel(figure.add_subplot(grid[place]), name, result)
    for suffix in ".svg", ".png":
        figure.savefig(path.with_suffix(suffix))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
