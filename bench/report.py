"""The results as Markdown."""

from collections.abc import Iterable, Iterator

from .results import Result, Spread, Verdict, spread

OUTCOMES = {True: "met", False: "**missed**", None: "not measured"}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _with_quartiles(value: Spread, unit: str = "") -> str:
    middle = number(value.median) + unit
    return middle if value.low == value.high else f"{middle} ({number(value.low)} to {number(value.high)})"


def _line(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def _table(headings: list[str], lines: Iterable[str]) -> list[str]:
    return [_line(*headings), _line(*["---"] * len(headings)), *lines, ""]


def verdict_lines(name: str, result: Result) -> Iterator[str]:
    for v in [Verdict(f"failed: {result.error}", "")] if result.error else result.verdicts:
        value = _with_quartiles(v.value, v.unit) if v.value else ""
        yield _line(name, v.measure, value, v.target, "" if v.value and v.met is None else OUTCOMES[v.met])


def timing_lines(name: str, result: Result) -> Iterator[str]:
    for side, t in result.timings.items():
        cpu = (number(spread(times).median) if any(times) else "" for times in (t.client, t.server))
        transport = f"{t.transport}, {t.tcp_bytes:,.0f} bytes" if t.tcp_bytes else t.transport
        yield _line(name, side, _with_quartiles(spread(t.wall)), *cpu, transport, t.way)


def markdown(setting: dict[str, str], results: dict[str, Result]) -> str:
    verdicts = (line for row in results.items() for line in verdict_lines(*row))
    timings = (line for row in results.items() for line in timing_lines(*row))
    lines = ["# Benchmark", "", *(f"- {name}: {value}" for name, value in setting.items()), ""]
    lines += ["## Targets", "", *_table(["row", "measure", "median (quartiles)", "target", ""], verdicts)]
    lines += ["## Microseconds a call", ""]
    lines += _table(
        ["row", "side", "wall (quartiles)", "client CPU", "server CPU", "transport", "how"], timings
    )
    lines += ["## Notes", "", *(f"- {name}: {note}" for name, r in results.items() for note in r.notes)]
    return "\n".join(lines) + "\n"
