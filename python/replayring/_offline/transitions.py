"""Turns the steps of a dataset's episodes into the rows that the recorder writes."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array
from .._errors import InvalidError
from .._fields import convert
from . import rows
from .rows import END_FLAGS, Rows, pick


class Source(NamedTuple):
    """An array with a row for each step, which is read a slice at a time."""

    name: str  # in the file
    array: Any
    dtype: str | None = None  # to convert it to. A row of one value then has no axes
    ahead: bool = False  # a step's value is in the next row

    @property
    def is_text(self) -> bool:
        return self.array.dtype.kind in "OS" and len(self.array.shape) == 1

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.array.shape[1:])
        return () if self.dtype and math.prod(shape) == 1 else shape

    def read(self, start: int, end: int) -> Array:
        values: Array = self.array[start + self.ahead : end + self.ahead]
        if len(values) < end - start:  # the last row has no next one
            values = np.concatenate([values, self.array[-1:]])
        if self.dtype:
            values = convert(self.name, values, self.dtype).reshape(len(values), *self.shape)
        return values

    def check(self, steps: int, *, single: bool = False) -> None:
        """Refuses an array that is not one row for each step. A `single` value may have axes of length 1."""
        shape = getattr(self.array, "shape", None)
        if not shape or (self.array.dtype.kind not in "biuf" and (self.dtype or not self.is_text)):
            raise InvalidError(f"{self.name!r} is not an array of numbers")
        if 0 in shape[1:] or (single and math.prod(shape[1:]) != 1):
            raise InvalidError(
                f"{self.name!r} has the shape {shape}, want {'one value' if single else 'values'} a row"
            )
        if shape[0] != steps:
            raise InvalidError(f"{self.name!r} has {shape[0]} rows, want {steps}, one for each step")


class Steps(NamedTuple):
    """One or more episodes, end to end. Only their flags, a few bytes a step, are in memory."""

    name: str  # for errors
    sources: Mapping[str, Source]  # by field
    terminated: Array
    truncated: Array
    ends: Array  # of streams. The last step is one
    kept: Array | None = None  # if some rows are no steps


def episode(name: str, sources: Mapping[str, Source], terminated: Array) -> Steps:
    """Returns one stream, whose last step is truncated unless it is terminated."""
    ends = only_last(len(terminated), True)
    return Steps(name, sources, terminated, ends & ~terminated, ends)


def only_last(steps: int, flag: object) -> Array:
    flags = np.zeros(steps, bool)
    flags[-1:] = flag
    return flags


def is_usual(field: str) -> bool:
    return field.partition(".")[0] in ("obs", "next_obs", "action", "reward")


def transitions(
    read: Callable[[], Iterator[Steps]],
    fields: Sequence[str] | None,
    aliases: Mapping[str, str],
    *,
    usual: Callable[[str], bool] = is_usual,
) -> Rows:
    """Reads the steps twice: first to check and count them.

    `aliases` gives the field of each of the file's own names, which `fields` may use too.
    """
    if (first := next(read(), None)) is None:
        raise InvalidError("it holds no rows")
    derived = _derived(first.sources)
    known = [*first.sources, *derived, *END_FLAGS]
    # A file without rewards is for imitation, which has no use for a second copy of the observations.
    chosen = [name for name in known if name in END_FLAGS or usual(name)]
    chosen = [name for name in chosen if name not in derived or "reward" in first.sources]
    others = [name for name in known if name not in chosen]
    picked = pick(fields and [_aliased(name, aliases, known) for name in fields], chosen, others)
    derived = {name: obs for name, obs in derived.items() if name in picked}
    stored = [derived.get(name, name) for name in picked if name not in END_FLAGS]
    dtypes, total, lost = _survey(read(), first, stored, usual if fields is None else None, bool(derived))
    if fields is None and (left_out := [name for name in others if name in first.sources]):
        warnings.warn(f"left out {', '.join(left_out)}: name them in fields to import them", stacklevel=1)
    if lost:
        why = "the file does not hold the observation after a truncated step"
        warnings.warn(f"left out {lost} of {total + lost} steps: {why}", stacklevel=1)
    return Rows(total, _chunks(read(), picked, derived, dtypes), episodes=True)


def _derived(sources: Collection[str]) -> dict[str, str]:
    """Returns the next observations that the file lacks, each with the field whose next row it is."""
    if any(name.partition(".")[0] == "next_obs" for name in sources):
        return {}
    return {f"next_{name}": name for name in sources if name.partition(".")[0] == "obs"}


def _aliased(name: str, aliases: Mapping[str, str], known: Collection[str]) -> str:
    head, dot, rest = name.replace("/", ".").partition(".")
    return name if name in known else aliases.get(head, head) + dot + rest


def _survey(
    all_steps: Iterator[Steps],
    first: Steps,
    stored: Sequence[str],
    wanted: Callable[[str], bool] | None,
    derives: bool,
) -> tuple[dict[str, np.dtype[Any]], int, int]:
    """Checks the arrays. Returns a dtype that holds each in every episode, and the steps kept and lost.

    A later episode must not have a `wanted` field that the first lacks.
    """
    dtypes: dict[str, np.dtype[Any]] = {}
    total = lost = 0
    for steps in all_steps:
        for name in filter(wanted, steps.sources.keys() - first.sources.keys()) if wanted else ():
            _checked(name, first, steps)
        for name in stored:
            source = _checked(name, steps, first)
            dtype = np.dtype(object if source.is_text else source.dtype or source.array.dtype)
            dtypes[name] = np.promote_types(dtypes.get(name, dtype), dtype)
        kept = int(_kept(steps, derives).sum())
        total, lost = total + kept, lost + int(_kept(steps, derives=False).sum()) - kept
    return dtypes, total, lost


def _checked(name: str, steps: Steps, first: Steps) -> Source:
    try:
        if (source := steps.sources.get(name)) is None:
            raise InvalidError(f"{steps.name} lacks {name!r}, which {first.name} has")
        source.check(len(steps.ends))
        if source.shape != (like := first.sources[name]).shape:
            raise InvalidError(
                f"{source.name!r} has rows of the shape {source.shape}, and {like.name!r} of {like.shape}"
            )
    except InvalidError as error:
        raise InvalidError(f"{error}; name the arrays to import with fields") from error
    return source


def _kept(steps: Steps, derives: bool) -> Array:
    """If next_obs comes from the next row, a truncated step has none."""
    kept = np.ones_like(steps.ends) if steps.kept is None else steps.kept
    return kept & (steps.terminated | ~steps.ends) if derives else kept


def ranges(sources: Collection[Source], steps: int) -> Iterator[tuple[int, int]]:
    """Returns the start and the end of each chunk of rows."""
    width = sum(math.prod(s.shape) * s.array.dtype.itemsize for s in sources)
    size = max(1, rows.CHUNK_BYTES // max(width, 8))
    return ((start, min(start + size, steps)) for start in range(0, steps, size))


def _chunks(
    all_steps: Iterator[Steps],
    picked: Sequence[str],
    derived: Mapping[str, str],
    dtypes: Mapping[str, np.dtype[Any]],
) -> Iterator[dict[str, Any]]:
    streams = 0
    for steps in all_steps:
        kept = _kept(steps, bool(derived))
        # The step before one that is left out becomes the last of its episode.
        cut = np.append(~kept[1:], False) & ~steps.ends
        flags = {"terminated": steps.terminated, "truncated": steps.truncated | (cut & ~steps.terminated)}
        ends = (steps.ends | cut) & kept
        sources = {name: steps.sources[derived.get(name, name)] for name in picked if name not in flags}
        for start, end in ranges(sources.values(), len(kept)):
            chunk = {name: flag[start:end] for name, flag in flags.items() if name in picked}
            for name, source in sources.items():
                values = source._replace(ahead=source.ahead or name in derived).read(start, end)
                if name in derived:  # learning ignores a terminal step's outcome, so repeat its observation
                    for row in np.flatnonzero(steps.ends[start:end] & kept[start:end]):
                        values[row] = source.array[start + row]
                chunk[name] = values.astype(dtypes[derived.get(name, name)], copy=False)
            chunk["_stream"] = streams + np.cumsum(ends[start:end], dtype=np.int64) - ends[start:end]
            streams += int(ends[start:end].sum())
            if kept[start:end].any():
                yield {name: _plain(values[kept[start:end]]) for name, values in chunk.items()}


def _plain(values: Array) -> Any:
    return rows.texts(values) if values.dtype == object else values
