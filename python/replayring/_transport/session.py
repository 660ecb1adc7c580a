"""A session: framed calls on any connection, several of which may be unanswered at once."""

import json
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

import numpy as np

from .._data.arrays import Columns
from .._data.layout import Layout
from .call import Call, Refusal, Reply, read_refusal
from .channel import Channel
from .wire import Wire

HELLO, MAP, CALL = 1, 2, 3  # operations
OK = 200
REQUEST = struct.Struct("<BBBBIQ")  # operation, flags, slot, the body's slot, length of the text, size
READ_BYTES = 4096
_CHAINED = 1  # a flag
_REPLY = struct.Struct("<BBHIQ")  # operation, slot, status, length of the text, size
_HEADER_BYTES = _REPLY.size

SlotMemory = Literal["none", "host", "gpu"]


@lru_cache(maxsize=1024)  # each shard has one for each size that its share takes
def parse_layout(text: bytes) -> Layout:
    described = json.loads(text)
    return Layout(described["tensors"], described.get("timeline") or None, bool(described.get("ids_on_host")))


class Session(Channel):
    """Answers come in the order of the calls. It must be greeted first."""

    transport = "tcp"
    slot_memory: SlotMemory = "none"
    _look_ahead = _HEADER_BYTES  # reading the next header with the results saves a system call

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._flags = 0
        self._inbox = b""  # received, and not yet read
        self._layout = Layout([])

    def greet(self, credential: str) -> None:
        """Raises an OSError unless the server accepts it."""
        self._send_control(HELLO, 0, 0, credential)
        operation, _, status, length, _ = _REPLY.unpack(self._read(_HEADER_BYTES))
        if operation != HELLO:
            raise ConnectionRefusedError("the answer is not that of a session")
        if status != OK:
            raise ConnectionRefusedError(str(read_refusal(status, self._read(length)).error))

    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        target, body, _ = self._encode(call, begin_attempt)
        text, size = target.encode(), sum(map(len, body))
        self.wire.send((REQUEST.pack(CALL, self._flags, 0, 0, len(text), size), text, *body), size)

    def receive(self) -> Reply | Refusal:
        _, _, status, text, size = self._next_reply()
        if status != OK:
            return self._refusal(status, text)
        if text:  # the server describes a layout only when it differs from the last
            self._layout = parse_layout(text)
        return Reply(self._read_results(size), self._layout.epoch)

    def start_pipeline(self, wait: float, silence: float) -> None:
        """From now on calls may be sent ahead. Once one is refused, the server runs no later one."""
        self.set_wait(wait, silence)
        self._flags = _CHAINED

    def interrupt(self) -> None:
        self.wire.hang_up()

    def finish(self) -> None:
        self.abandon()

    def _send_control(self, operation: int, number: int, size: int, text: str = "") -> None:
        data = text.encode()
        self.wire.send((REQUEST.pack(operation, 0, number, 0, len(data), size), data), 0)

    def _refusal(self, status: int, text: bytes) -> Refusal:
        if not self.wire.has_sent_all:  # it came before the end of the body
            self.abandon()
        return read_refusal(status, text)

    def _next_reply(self) -> tuple[int, int, int, bytes, int]:
        operation, number, status, length, size = _REPLY.unpack(self._read(_HEADER_BYTES))
        return operation, number, status, self._read(length) if length else b"", size

    def _read(self, count: int) -> bytes:
        inbox = self._inbox
        while len(inbox) < count:
            if not (data := self._read_some()):
                raise ConnectionResetError("the server ended the session")
            inbox += data
        self._inbox = inbox[count:]
        return inbox[:count]

    def _read_some(self) -> bytes:
        return self.wire.read(self.wire.socket.recv, READ_BYTES)

    def _read_results(self, size: int) -> Columns:
        """Reads results that come through the socket."""
        content, wire, start = np.empty(size + self._look_ahead, np.uint8), self.wire, self._inbox[:size]
        into, end = content.data, len(start)
        into[:end], self._inbox = start, self._inbox[size:]
        while end < size:
            if not (count := wire.read(wire.socket.recv_into, into[end:])):
                raise ConnectionResetError(f"the session ended {size - end} bytes before the end of a reply")
            end += count
        self._inbox += into[size:end]
        return self._layout.name(self._layout.views(content))
