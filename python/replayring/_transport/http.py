"""One HTTP connection, over TCP, TLS or a Unix socket."""

import http.client
import io
import re
import select
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

import numpy as np

from .._data.arrays import Array, Columns
from .._errors import InvalidError

_CONNECT_SECONDS = 5.0
_JOIN_BELOW_BYTES = 1 << 16  # below this, one copy is cheaper than a system call for each tensor
_START_BYTES = 4096  # a reply's head, and with it an append's ids
# The server's own head for tensors. http.client reads any other, but takes as long as a small sample.
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\nContent-Length: (\d+)\r\nContent-Type: application/x-safetensors\r\n"
    rb"(?:Replayring-Epoch: ([\w-]+)\r\n)?Date: [^\r\n]*\r\n\r\n"
)


class Address(NamedTuple):
    scheme: str
    host: str  # or a socket's path
    port: int | None = None
    prefix: str = ""


def with_scheme(url: str) -> str:
    return url if "://" in url or url.startswith("unix:") else f"http://{url}"


def parse_address(url: str) -> Address:
    if url.startswith("unix:"):
        return Address("unix", url.removeprefix("unix:").removeprefix("//"))
    try:
        parts = urlsplit(with_scheme(url))
        port = parts.port
    except ValueError as error:
        raise InvalidError(f"cannot read the address {url!r}: {error}") from error
    if "@" in parts.netloc:
        raise InvalidError("the address holds a user name or a password; pass token= instead")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or " " in url:
        raise InvalidError(f"the address is {url!r}, want http://HOST:PORT, https://HOST:PORT or unix:PATH")
    default_port = http.client.HTTPS_PORT if parts.scheme == "https" else http.client.HTTP_PORT
    return Address(parts.scheme, parts.hostname, port or default_port, parts.path.rstrip("/"))


class Response(NamedTuple):
    status: int
    epoch: str | None
    body: Array
    tensors: Columns | None = None  # over shared memory, in place of the body
    size: int = 0  # of those


class Connection:
    """An open connection. It serves one request at a time, and must be closed after any exception."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None) -> None:
        if address.scheme == "unix":
            self._http = http.client.HTTPConnection("localhost")
            self._http.sock = socket.socket(socket.AF_UNIX)
        elif tls:
            self._http = http.client.HTTPSConnection(address.host, address.port, context=tls)
        else:
            self._http = http.client.HTTPConnection(address.host, address.port)
        self._http.timeout = self._silence = _CONNECT_SECONDS
        try:
            if address.scheme == "unix":
                self._http.sock.settimeout(_CONNECT_SECONDS)
                self._http.sock.connect(address.host)
            else:
                self._http.connect()
        except BaseException:
            self._http.close()
            raise
        self._socket: socket.socket = self._http.sock
        self._poller = select.poll() if hasattr(select, "poll") else None  # Windows has none
        if self._poller:
            self._poller.register(self._socket, select.POLLIN)
        host = self._http.host.encode("idna").decode()
        self._host = f"[{host}]" if ":" in host else host
        if self._http.port != self._http.default_port:
            self._host += f":{self._http.port}"

    def is_usable(self) -> bool:
        """Reports whether an idle connection is still open. It becomes readable when the server closes it."""
        if self._http.sock is None:
            return False
        return not (self._poller.poll(0) if self._poller else select.select([self._socket], [], [], 0)[0])

    def exchange(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: Sequence[bytes | memoryview],
        silence: float,
    ) -> Response:
        """Makes one request, and gives up when the server says nothing for `silence` seconds."""
        if silence != self._silence:
            self._socket.settimeout(silence)
            self._silence = silence
        length = sum(map(len, body))
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\n{lines}Content-Length: {length}\r\n\r\n"
        pieces = (head.encode("ascii"), *body)
        try:
            for piece in (b"".join(pieces),) if length < _JOIN_BELOW_BYTES else _join_small(pieces):
                self._socket.sendall(piece)
        except (ConnectionError, ssl.SSLEOFError):
            pass  # a server that refuses a request may hang up before the body ends; its reply is still there
        start = self._socket.recv(_START_BYTES)
        if usual := _USUAL_HEAD.match(start):
            epoch = usual[2].decode() if usual[2] else None
            return Response(200, epoch, _read(self._socket.recv_into, int(usual[1]), start[usual.end() :]))
        with http.client.HTTPResponse(
            cast(socket.socket, _Begun(start, self._socket)), method=method
        ) as response:
            response.begin()
            if response.length is None:
                content = np.frombuffer(bytearray(response.read()), np.uint8)
            else:
                content = _read(response.readinto, response.length)
        if response.will_close:
            self.close()
        return Response(response.status, response.getheader("Replayring-Epoch"), content)

    def hang_up(self) -> None:
        """Ends the connection, even if a forked child holds it too. Any thread may call it."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe

    def close(self) -> None:
        self._http.close()


class _Begun(io.RawIOBase):
    """A socket whose first bytes have been read already, for http.client."""

    def __init__(self, start: bytes, rest: socket.socket) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        return self._start.readinto(into) or self._rest.recv_into(into)


def _join_small(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for is_small, group in groupby(pieces, lambda piece: len(piece) < _JOIN_BELOW_BYTES):
        run = list(group)
        yield from [b"".join(run)] if is_small else run


def _read(read_into: Callable[[memoryview], int], length: int, start: bytes = b"") -> Array:
    body = np.empty(length, np.uint8)
    rest = body.data
    rest[: len(start)] = start
    rest = rest[len(start) :]
    while rest:
        count = read_into(rest)
        if not count:
            raise http.client.IncompleteRead(b"", len(rest))
        rest = rest[count:]
    return body
