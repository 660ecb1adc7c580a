"""Gives each sub-environment or agent a stream, and a new one whenever its rows stop following each other."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .._data.arrays import Array, Columns, as_array
from .._fields import check_shape


class Writer(Protocol):
    def extend(self, columns: Mapping[str, Any], /, *, streams: Any) -> object: ...


Send = Callable[[Columns, Array, Array], object]  # takes rows, their streams and their steps


def sender(writer: Writer) -> Send:
    """Checks a user's writer. It is given the rows' steps only if it has a parameter for them."""
    if not hasattr(writer, "extend"):
        raise TypeError(f"record takes a writer, such as table.writer(), but got {type(writer).__name__}")
    if hasattr(writer, "__aenter__") and not hasattr(writer, "__enter__"):
        raise TypeError("record cannot await a writer of replayring.aio: give it one from replayring.connect")
    extend: Callable[..., object] = writer.extend
    return partial(_send, extend, "steps" in inspect.signature(extend).parameters)


def _send(extend: Callable[..., object], takes_steps: bool, rows: Columns, streams: Any, steps: Any) -> None:
    extend(rows, streams=streams, **({"steps": steps} if takes_steps else {}))


class Streams:
    """The streams of some sources of rows. `which` picks sources, by a mask or by their indexes."""

    def __init__(self, count: int) -> None:
        self._sources = _new_sources(count)
        self._is_busy = False  # a step or a reset has begun, and has not been recorded
        self._pid = os.getpid()

    def add(self) -> int:
        """Adds a source, and returns its index."""
        self._sources = np.concatenate([self._sources, _new_sources(1)], axis=1)
        return len(self._sources[0]) - 1

    def begin(self) -> bool:
        """Comes before each step or reset, and `finish` after it. Reports whether the last one finished.

        If not, because of an error or Ctrl-C at any point, no later row continues an earlier one, and the
        caller must forget its observations.
        """
        was_finished = not self._is_busy
        streams, steps, unfinished = self._sources
        if not was_finished:
            steps += 1
            unfinished[:] = True
        if not was_finished or self._pid != os.getpid():  # a fork must not write to its parent's streams
            streams[:], self._pid = _new_streams(len(streams)), os.getpid()
        self._is_busy = True
        return was_finished

    def finish(self) -> None:
        self._is_busy = False

    def renew(self, which: Any) -> None:
        self._sources[:, which] = _new_sources(len(self._sources[0, which]))

    def cut(self, which: Any) -> None:
        """Makes sure that no later row continues these sources' episodes."""
        indexes = np.arange(self._sources.shape[1])[which]
        self.renew(indexes[self._sources[2, indexes] != 0])

    def write(self, send: Send, which: Any, rows: Columns) -> None:
        """Sends one row from each of these sources."""
        streams, steps, unfinished = self._sources
        send(rows, streams[which], steps[which])
        steps[which] += 1
        unfinished[which] = ~has_ended(rows)


def _new_sources(count: int) -> NDArray[np.int64]:
    """Returns each source's stream, its next row's step, and whether it is in the middle of an episode.

    They are one array, so that Ctrl-C cannot come between its parts as it grows. Only the start of an episode
    has the step 0.
    """
    sources = np.zeros((3, count), np.int64)
    sources[0] = _new_streams(count)
    return sources


def _new_streams(count: int) -> NDArray[np.int64]:
    # Not NumPy's generator: actors that are seeded alike must not share a stream.
    return np.frombuffer(os.urandom(8 * count), np.int64) & (2**62 - 1)


def outcome(count: int, reward: Any, terminated: Any, truncated: Any) -> Columns:
    """Returns a step's reward and flags, with an item for each of `count` sources."""
    rewards = as_array("reward", reward)
    if rewards.size == count:
        rewards = rewards.ravel()
    check_shape("reward", rewards.shape[:1], (count,))  # the writer checks the shape of a vector reward
    row = {"reward": rewards}
    for name, flags in ("terminated", terminated), ("truncated", truncated):
        row[name] = as_array(name, flags).ravel().astype(bool)
        check_shape(name, row[name].shape, (count,))
    return row


def has_ended(rows: Columns) -> NDArray[np.bool_]:
    return rows["terminated"] | rows["truncated"]
