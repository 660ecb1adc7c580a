"""Counts the rows of each stream, so that a writer can give every row its `_step`."""

import threading

import numpy as np

from .._transport import fork
from .arrays import Array

KEPT_STREAMS = 1 << 17  # the most recently used that are always remembered. There are never twice as many
_FIRST_ROOM = 1 << 6
_MOST_PLANS = 64
_HINT_BITS = 4  # 16 hints for each stream that there is room for, so that few streams share one
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio

_Plan = tuple[Array | slice, Array | int]  # a batch's places, and how many earlier rows have each one


def hash_streams(streams: Array, bits: int) -> Array:
    """Hashes streams to so many bits: alike in every process, and evenly for consecutive streams too."""
    return ((streams.view(np.uint64) * _HASH_FACTOR) >> np.uint64(64 - bits)).view(np.int64)


class StepCounter:
    """Knows the next `_step` of each stream. Several writers may share one, and so hand a stream on.

    Steps count through the whole stream. If they began again with each episode, losing exactly an episode's
    worth of rows would go unnoticed. A stream that was forgotten starts at 0 again, which makes a gap.
    """

    _last_plan: tuple[bytes, _Plan]

    def __init__(self) -> None:
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._clock = 0  # counts the batches
        self._loss = -1  # the clock when a writer last reported that it may have lost rows
        self._stalls: dict[int, int] = {}  # by writer: the clock when its last send failed
        # Arrays by a stream's place. The stream 0 starts at the place 0, which is where unset hints lead.
        self._streams, self._next, self._writers, self._used = np.zeros((4, 1), np.int64)
        self._rebuild(np.arange(1), _FIRST_ROOM)

    def note_loss(self) -> None:
        """Says that a writer may have lost rows, so each stream gets a gap if it now changes writer."""
        self._loss = self._clock

    def note_stall(self, writer: int) -> None:
        """Counts as a loss until `note_progress`, since the writer may never send the rows that it holds."""
        self._stalls[writer] = self._clock

    def note_progress(self, writer: int) -> None:
        self._stalls.pop(writer, None)

    def number(self, streams: Array, given: Array | None, writer: int) -> Array:
        """Returns the rows' steps: those given, or else for each row one more than its stream's last.

        `writer` tells the writers apart, and is not 0.
        """
        if len(streams) > KEPT_STREAMS:
            halves = slice(len(streams) // 2), slice(len(streams) // 2, None)
            steps = [self.number(streams[h], None if given is None else given[h], writer) for h in halves]
            return np.concatenate(steps)
        with self._lock:
            self._clock += 1
            places, earlier = self._plan(streams)
            if given is None:
                given = self._next[places] + earlier
                loss = max([self._loss, *self._stalls.copy().values()])
                if loss >= 0 and ((last := self._writers[places]) != writer).any():
                    given += (last != writer) & (last != 0) & (self._used[places] <= loss)
                given &= 2**63 - 1  # what follows the largest step is 0
            # Where a place repeats, NumPy assigns the last value.
            self._next[places], self._writers[places], self._used[places] = given + 1, writer, self._clock
            return given

    def _plan(self, streams: Array) -> _Plan:
        """Returns `_find` and `_count_earlier`, and keeps them: batches often have the same streams again."""
        key, (last_key, plan) = streams.tobytes(), self._last_plan
        if key == last_key:  # which is quicker to compare than to hash
            return plan
        if key not in self._plans:
            places = self._find(streams)
            if len(self._plans) >= _MOST_PLANS or len(self._plans) * len(streams) > KEPT_STREAMS:
                self._plans.clear()
            self._plans[key] = _as_slice(places), self._count_earlier(places)
        self._last_plan = key, self._plans[key]
        return self._plans[key]

    def _find(self, streams: Array) -> Array:
        """Returns the place of each row's stream, and adds the new streams."""
        hashes = hash_streams(streams, self._hash_bits)
        places: Array = self._hints[hashes]
        missed = np.flatnonzero(self._streams[places] != streams)
        if len(missed):
            wanted = streams[missed].tolist()
            new = [stream for stream in dict.fromkeys(wanted) if stream not in self._places]
            if len(self._places) + len(new) > len(self._streams):
                self._make_room(streams, len(new))
                return self._find(streams)
            first = len(self._places)
            self._places.update(zip(new, range(first, first + len(new)), strict=True))
            self._streams[first : first + len(new)] = new
            places[missed] = self._hints[hashes[missed]] = [self._places[stream] for stream in wanted]
        return places

    def _count_earlier(self, places: Array) -> Array | int:
        """Returns, for each row, how many earlier rows of the batch have its stream."""
        rows = np.arange(len(places))
        self._last_rows[places] = rows
        if (self._last_rows[places] == rows).all():  # as in one step of a vector environment
            return 0
        order = np.argsort(places, kind="stable")
        in_order = places[order]
        earlier = np.empty_like(rows)
        earlier[order] = rows - np.searchsorted(in_order, in_order)
        return earlier

    def _make_room(self, batch: Array, new: int) -> None:
        """Grows the arrays or, at their largest, forgets the streams that have been idle for longest."""
        count = len(self._places)
        if count + new <= 2 * KEPT_STREAMS:
            self._rebuild(np.arange(count), min(1 << (count + new).bit_length(), 2 * KEPT_STREAMS))
            return
        used = np.where(np.isin(self._streams[:count], batch), self._clock, self._used[:count])
        self._rebuild(np.argsort(used, kind="stable")[-KEPT_STREAMS:], 2 * KEPT_STREAMS)

    def _rebuild(self, kept: Array, room: int) -> None:
        """Moves the streams at some places to the start of new arrays."""
        arrays = np.zeros((5, room), np.int64)
        arrays[:4, : len(kept)] = [
            old[kept] for old in (self._streams, self._next, self._writers, self._used)
        ]
        self._streams, self._next, self._writers, self._used, self._last_rows = arrays
        self._places: dict[int, int] = {s: at for at, s in enumerate(self._streams[: len(kept)].tolist())}
        self._plans: dict[bytes, _Plan] = {}
        self._last_plan = b"", (slice(0), 0)
        # Hints are a cache of `_places`, by a hash of the stream, that NumPy can read a batch at a time.
        self._hash_bits = min(room, KEPT_STREAMS // 2).bit_length() - 1 + _HINT_BITS
        self._hints = np.zeros(1 << self._hash_bits, np.int64)


def _as_slice(places: Array) -> Array | slice:
    """NumPy reads and writes a slice several times as fast as the same places in an array."""
    is_run = len(places) > 0 and (np.diff(places) == 1).all()
    return slice(places[0], places[-1] + 1) if is_run else places
