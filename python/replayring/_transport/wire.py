"""Moves bytes on a connected socket, with or without TLS."""

import math
import select
import socket
import ssl
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeVar

from . import fork, interrupts
from .call import Body

if sys.platform == "linux":
    import fcntl
    import termios

_T = TypeVar("_T")

_JOIN_BELOW_BYTES = 1 << 16  # for smaller pieces, one copy is cheaper than a system call each
_WATCH_SECONDS = 0.25  # how often a wait looks for progress in the kernel's queue
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """A send never blocks. What the socket has no room for goes out while a read waits.

    So a refusal is heard even if nobody reads the rest of its request, and calls that are sent ahead cannot
    deadlock with their replies.
    """

    def __init__(self, opened: socket.socket, silence: float) -> None:
        self.socket = opened
        self.silence = silence  # a read raises TimeoutError once no byte has moved for this many seconds
        self._unsent: deque[bytes | memoryview] = deque()
        self._rest: Iterator[bytes] | None = None  # pieces that are made only once there is room for them
        self._is_broken = False  # the peer takes no more
        self._flags = 0 if isinstance(opened, ssl.SSLSocket) else int(getattr(socket, "MSG_NOSIGNAL", 0))
        self._poller = select.poll() if hasattr(select, "poll") else None  # Windows has none
        opened.setblocking(False)
        fork.watch(self)

    def _after_fork(self) -> None:
        self.close()  # while a child holds the socket, the server would not see the parent die

    @property
    def has_sent_all(self) -> bool:
        return not (self._unsent or self._is_broken)

    def send(self, pieces: Body, size: int) -> None:
        """Takes pieces of about that many bytes, which must not change until they have been answered."""
        if size < _JOIN_BELOW_BYTES:
            self._unsent.append(b"".join(pieces))
        else:
            runs = groupby(pieces, lambda piece: len(piece) < _JOIN_BELOW_BYTES)
            self._unsent += [piece for small, run in runs for piece in ([b"".join(run)] if small else run)]
        self._push()

    def send_lazily(self, head: bytes, rest: Iterator[bytes]) -> None:
        """Is `send` for more bytes than should be in memory at once."""
        self._rest = rest
        self.send((head,), len(head))

    def read(self, receive: Callable[[Any], _T], argument: Any) -> _T:
        """Repeats one of the socket's ways to receive, until it would not block."""
        while True:
            if self._unsent:
                self._push()
            try:
                return receive(argument)
            except _WOULD_BLOCK:
                pass
            if interrupts.current():
                with interrupts.woken_by(self.hang_up):
                    self._await()
                interrupts.check()
            else:
                self._await()

    def is_quiet(self) -> bool:
        """Reports whether the socket is open, with nothing to read. A close by the peer is readable."""
        return self.socket.fileno() >= 0 and not self._poll(0, writes=False)

    def hang_up(self) -> None:
        """Ends the connection, which withdraws a call that is waiting. Any thread may call it."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe

    def close(self) -> None:
        self.socket.close()
        self._unsent = deque()

    def _push(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                if (sent := self.socket.send(unsent[0], self._flags)) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    del unsent[0]
            if self._rest:  # one piece for each read, so that an early refusal is heard
                if piece := next(self._rest, b""):
                    unsent.append(piece)
                else:
                    self._rest = None
        except _WOULD_BLOCK:
            pass
        except (ConnectionError, ssl.SSLEOFError):  # the peer's last answers may still be there to read
            self._is_broken = True
            unsent.clear()

    def _await(self) -> None:
        """Waits by the clock, whatever signals come. It is no silence while the kernel is sending."""
        queued, deadline, seconds = None, math.inf, min(self.silence, _WATCH_SECONDS)
        while not self._poll(seconds, writes=bool(self._unsent)):
            if queued != (queued := self._queued()):
                deadline = time.monotonic() + self.silence - seconds
            elif time.monotonic() >= deadline:
                raise TimeoutError("timed out")

    def _poll(self, seconds: float, writes: bool) -> bool:
        if poller := self._poller:
            poller.register(self.socket, select.POLLIN | select.POLLOUT if writes else select.POLLIN)
            return bool(poller.poll(seconds * 1000))
        return any(select.select([self.socket], [self.socket] if writes else [], [], seconds))

    def _queued(self) -> int:
        """Returns the bytes that the peer has yet to acknowledge. Only Linux tells."""
        if sys.platform != "linux":
            return 0
        return int.from_bytes(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
