"""The report, which is whole on disk at every moment, and the log of every step's output beside it."""

from collections import Counter
from pathlib import Path

from step import Outcome, Result

_HEAD, _TAIL = 2500, 4500  # the characters of a long log that the report keeps


class Report:
    def __init__(self, path: Path, heading: str, names: list[str]) -> None:
        self._path, self._heading = path, heading
        self._log = path.with_name(f"{path.name}.log")
        self._results = dict.fromkeys(names, Result(Outcome.NOT_REACHED))
        self._log.write_text("")
        self._publish()
        print(heading, end="\n\n", flush=True)

    @property
    def is_good(self) -> bool:
        return all(result.outcome.is_good for result in self._results.values())

    def begin(self, name: str) -> None:
        self._results[name] = Result(Outcome.UNFINISHED, findings="The kit was stopped during this step.")
        self._publish()

    def end(self, name: str, result: Result) -> None:
        self._results[name] = result
        with self._log.open("a", encoding="utf-8") as log:
            log.writelines(f"==== {name}: {source}\n{text}\n" for source, text in result.logs.items())
        self._publish()
        print(_section(name, result), end="\n\n", flush=True)

    def summary(self) -> str:
        """Counts the outcomes, and names the steps that did not pass."""
        lines = []
        for outcome, count in Counter(result.outcome for result in self._results.values()).items():
            names = ", ".join(name for name, result in self._results.items() if result.outcome is outcome)
            lines.append(f"- {count} {outcome.value}" + ("" if outcome is Outcome.PASSED else f": {names}"))
        return "\n".join(lines)

    def _publish(self) -> None:
        reached = {name: r for name, r in self._results.items() if r.outcome is not Outcome.NOT_REACHED}
        parts = [self._heading, self.summary(), *(_section(*entry) for entry in reached.items())]
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        draft.replace(self._path)


def _section(name: str, result: Result) -> str:
    took = f" ({result.seconds:.1f} s)" if result.seconds else ""
    parts = [f"## {name}: {result.outcome.value}{took}", result.findings]
    if not result.outcome.is_good:
        parts += [f"{log}:\n\n````\n{_shorten(text.rstrip())}\n````" for log, text in result.logs.items()]
    return "\n\n".join(filter(None, parts))


def _shorten(text: str) -> str:
    if len(text) <= _HEAD + _TAIL:
        return text
    return f"{text[:_HEAD]}\n[the rest is in the log beside this report]\n{text[-_TAIL:]}"
