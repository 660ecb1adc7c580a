"""What an HTTP connection and a session have in common. Every call is encoded here."""

import math
import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any
from urllib.parse import quote

import numpy as np

from .._data import safetensors
from .._data.arrays import Array, to_json
from . import fork
from .call import Body, Call, Refusal, Reply

_JOIN_BELOW_BYTES = 1 << 16
_NOTHING_ENCODED: tuple[object, object, object, str] = (None, None, None, "")


class Channel(ABC):
    """An open socket to a server, for one thread at a time. It must be closed after any exception."""

    def __init__(self, opened: socket.socket) -> None:
        self._socket = opened
        self._poller = select.poll() if hasattr(select, "poll") else None  # Windows has none
        if self._poller:
            self._poller.register(opened, select.POLLIN)
        self._wait = self._silence = -1.0
        self._wait_query = ""
        self._last = _NOTHING_ENCODED
        fork.watch(self)

    def _after_fork(self) -> None:
        self.close()  # while a child holds the socket, the server would not see the parent die

    @abstractmethod
    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        """Calls `begin_attempt` once the inputs are encoded, and adds its result to the query."""

    @abstractmethod
    def receive(self) -> Reply | Refusal:
        """Returns the answer to the oldest call."""

    @abstractmethod
    def _set_silence(self, seconds: float) -> None:
        """Makes a send or a receive raise TimeoutError when no byte has moved for that long."""

    def set_wait(self, seconds: float, silence: float) -> None:
        """Sets how long the server may keep each later call waiting for its table, and then be silent."""
        if seconds != self._wait:
            self._wait, self._last = seconds, _NOTHING_ENCODED
            self._wait_query = f"&timeout={math.ceil(seconds * 1000)}ms" if seconds else ""
        if (silence := math.ceil(seconds) + silence) != self._silence:
            self._silence = silence
            self._set_silence(silence)

    def is_usable(self) -> bool:
        """Reports whether an idle channel is still open. It becomes readable when the server closes it."""
        if self._socket.fileno() < 0:
            return False
        return not (self._poller.poll(0) if self._poller else select.select([self._socket], [], [], 0)[0])

    def hang_up(self) -> None:
        """Ends the connection, which withdraws a call that is waiting. Any thread may call it."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe

    def close(self) -> None:
        self._socket.close()

    def _encode(self, call: Call, begin_attempt: Callable[[], str] | None) -> tuple[str, Body, str]:
        """Returns the route with its query, the body, and the places of any inputs on a GPU."""
        path, verb, params, target = self._last
        if call.params is not params or call.verb is not verb or call.path is not path:
            pairs = [f"&{key}={_spell(value)}" for key, value in call.params.items() if value is not None]
            target = call.route + "".join(pairs) + self._wait_query
            self._last = call.path, call.verb, call.params, target
        body: Body = ()
        places = ""
        if (inputs := call.inputs) is not None:
            if call.verb.is_json:
                body = [to_json(inputs)]
            elif type(inputs) is dict:
                body = safetensors.encode(inputs) if inputs else ()
            else:
                body, places = inputs.encode(self)
        if (seed := call.seed) is not None:
            target += f"&seed={seed if type(seed) is int else _spell(seed)}"
        if call.epoch:
            target += f"&epoch={_quote(call.epoch)}"
        if stamp := call.stamp:
            target += f"&writer={stamp[0]}&seq={stamp[1]}&keep=false"
        elif begin_attempt:
            target += begin_attempt()  # last, so that inputs that cannot be encoded leave no doubt
        return target.replace("&", "?", 1), body, places


def _spell(value: Any) -> str:
    if type(value) is int:
        return str(value)
    if hasattr(value, "item"):  # a NumPy or torch scalar
        value = value.item()
    return str(value).lower() if isinstance(value, bool) else _quote(str(value))


@lru_cache(maxsize=256)
def _quote(text: str) -> str:
    return quote(text, safe=",")


def send_all(send: Callable[[memoryview], int], pieces: Body, size: int) -> None:
    """Joins small pieces, for which one copy is cheaper than a system call each.

    It does not use `sendall`, whose timeout is for the whole and would end a slow upload.
    """
    if size < _JOIN_BELOW_BYTES:
        pieces = (b"".join(pieces),)
    else:
        runs = groupby(pieces, lambda piece: len(piece) < _JOIN_BELOW_BYTES)
        pieces = [piece for is_small, run in runs for piece in ([b"".join(run)] if is_small else run)]
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            rest = rest[send(rest) :]


def read_exactly(read_into: Callable[[memoryview], int], length: int, start: bytes = b"") -> Array:
    """Returns `length` bytes, of which `start` has been read already."""
    content = np.empty(length, np.uint8)
    rest = content.data
    rest[: len(start)] = start
    rest = rest[len(start) :]
    while rest:
        count = read_into(rest)
        if not count:
            raise ConnectionResetError(f"the connection ended {len(rest)} bytes before the end of the reply")
        rest = rest[count:]
    return content
