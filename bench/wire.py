"""Watches how this process's calls really travel."""

import os
import socket
import stat
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

SHARED, TCP, HTTP = "shared memory", "TCP", "HTTP"

_TCP_BYTES = struct.Struct("120x2Q")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's tcp_info


@dataclass
class Traffic:
    tcp_bytes: int = 0  # sent and received
    http_requests: int = 0

    def transport(self, least_bytes: float) -> str:
        """Names the transport of calls whose rows would have put at least `least_bytes` on the network."""
        if self.tcp_bytes < least_bytes:
            return SHARED
        return HTTP if self.http_requests else TCP


@contextmanager
def watch() -> Iterator[Traffic]:
    """Counts the traffic of a block. It slows every send, so nothing inside is timed."""
    traffic, before = Traffic(), _tcp_bytes()

    def spy_on(method: Any) -> Any:
        def spy(self: socket.socket, data: Any, *rest: Any) -> Any:
            traffic.http_requests += _is_http_call(data[0] if isinstance(data, list | tuple) else data)
            return method(self, data, *rest)

        return spy

    with ExitStack() as patches:
        for name in "send", "sendall", "sendmsg":
            spy = spy_on(getattr(socket.socket, name))
            patches.enter_context(mock.patch.object(socket.socket, name, spy))
        yield traffic
    traffic.tcp_bytes = sum(count - before.get(inode, 0) for inode, count in _tcp_bytes().items())


def _is_http_call(sent: Any) -> bool:
    """Whether these bytes start an HTTP request, other than the upgrade that opens a session."""
    head = bytes(sent)[:4096].partition(b"\r\n\r\n")[0].lower()
    return head.partition(b"\r\n")[0].endswith(b" http/1.1") and b"\r\nupgrade:" not in head


def _tcp_bytes() -> dict[int, int]:
    """Returns the kernel's count for each open TCP connection, by its inode."""
    counts = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # it has been closed, or is a socket of another kind
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
                counts[status.st_ino] = sum(_TCP_BYTES.unpack(info))
    return counts
