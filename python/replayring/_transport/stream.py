"""A session that carries one large file to or from a local server, through a ring of shared memory."""

import json
from collections.abc import Callable

import numpy as np

from .._data.arrays import Array
from . import libc
from .call import Body, Call, Refusal, Reply, Streamed, read_refusal
from .session import CALL, OK, REQUEST, parse_layout
from .shared import SharedSession

_PROGRESS = 4  # an operation
_STREAM = 8  # a flag
_RING_SLOT, _RING_BYTES, _STEP_BYTES = 1, 4 << 20, 1 << 20


class StreamSession(SharedSession):
    """Each end reports the bytes that it has written or read, which lets the other move as many more.

    It closes after one call.
    """

    def map_ring(self) -> None:
        def make(descriptor: int, size: int, _pattern: bytes) -> Array:
            return np.ndarray(size, np.uint8, libc.map_file(descriptor, size))

        self._ring: Array = self.map_slot(_RING_SLOT, _RING_BYTES, make, "")
        self._at = self._credit = self._unreported = 0
        self._answer: tuple[int, bytes, int] | None = None

    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        target, self._body, _ = self._encode(call, begin_attempt)
        text, size = target.encode(), sum(map(len, self._body))
        self.wire.send((REQUEST.pack(CALL, _STREAM, _RING_SLOT, 0, len(text), size), text), 0)

    def receive(self) -> Reply | Refusal:
        try:
            self._write(self._body)
            while not self._answer:
                self._hear()
            status, text, size = self._answer
            if status != OK:
                return read_refusal(status, text)
            if self._body:
                self._layout = parse_layout(text)
                return Reply(Streamed(int(self._read_results(size)["_version"])), self._layout.epoch)
            fetched = json.loads(text)
            return Reply(Streamed(fetched["version"], self._read_file(size)), fetched["timeline"])
        finally:
            self.close()

    def close(self) -> None:
        super().close()
        self._ring = np.empty(0, np.uint8)
        self._body = ()

    def _write(self, body: Body) -> None:
        """Stops early at the server's answer."""
        self._credit = self._ring.size if body else 0
        for piece in body:
            rest = np.frombuffer(piece, np.uint8)
            while rest.size:
                shared = self._claim(rest.size)
                if self._answer:
                    return
                shared[:], rest = rest[: shared.size], rest[shared.size :]
        self._report()

    def _read_file(self, size: int) -> Array:
        file = rest = np.empty(size, np.uint8)
        self._answer = None
        while rest.size:
            shared = self._claim(rest.size)
            rest[: shared.size], rest = shared, rest[shared.size :]
        return file

    def _claim(self, most: int) -> Array:
        """Returns the next bytes of the ring, which are this end's until the next claim or report."""
        if self._unreported >= _STEP_BYTES or not self._credit:
            self._report()
        if not self._credit:
            self._hear()
        count = min(most, self._credit, self._ring.size - self._at, _STEP_BYTES - self._unreported)
        start, self._at = self._at, (self._at + count) % self._ring.size
        self._credit, self._unreported = self._credit - count, self._unreported + count
        return self._ring[start : start + count]

    def _report(self) -> None:
        if self._unreported:
            self._send_control(_PROGRESS, 0, self._unreported)
            self._unreported = 0

    def _hear(self) -> None:
        operation, _, status, text, size = self._next_reply()
        if operation == _PROGRESS:
            self._credit += size
        else:
            self._answer = status, text, size
