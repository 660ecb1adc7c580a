"""One HTTP connection, over TCP, TLS or a Unix socket."""

import http.client
import io
import json
import re
import socket
import ssl
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast
from urllib.parse import urlsplit

import numpy as np

from .._data.arrays import Array
from .._data.safetensors import CONTENT_TYPE, decode
from .._errors import InvalidError
from .call import Body, Call, Refusal, Reply, read_refusal
from .channel import Channel, read_exactly, send_all

CONNECTION_ERRORS = (OSError, http.client.HTTPException)

_CONNECT_SECONDS = 5.0
_SMALL_BODY_BYTES = 1 << 17  # the sockets' buffers take this much, even if nobody reads
_LISTEN_EVERY_SECONDS = 0.05
_START_BYTES = 4096  # enough for a reply's head and, after an append, its ids
_JSON_HEADERS = "Content-Type: application/json\r\n"
_TENSOR_HEADERS = f"Content-Type: {CONTENT_TYPE}\r\nAccept: {CONTENT_TYPE}\r\n"
# The head that the server puts before tensors. Matching it is a fast path: http.client parses any other
# head, but that takes as long as a whole small sample.
_USUAL_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\nContent-Length: (\d+)\r\nContent-Type: application/x-safetensors\r\n"
    rb"(?:Replayring-Epoch: \w+\r\n)?(?:Replayring-Timeline: ([!-~]+)\r\n)?Date: [^\r\n]*\r\n\r\n"
)

_T = TypeVar("_T")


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


class Connection(Channel):
    """Carries one call at a time."""

    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, token: str | None, silence: float
    ) -> None:
        if address.scheme == "unix":
            opener = http.client.HTTPConnection("localhost")
            opener.sock = socket.socket(socket.AF_UNIX)
        elif tls:
            opener = http.client.HTTPSConnection(address.host, address.port, context=tls)
        else:
            opener = http.client.HTTPConnection(address.host, address.port)
        opener.timeout = min(_CONNECT_SECONDS, silence)
        try:
            if address.scheme == "unix":
                opener.sock.settimeout(opener.timeout)
                opener.sock.connect(address.host)
            else:
                opener.connect()
        except BaseException:
            opener.close()
            raise
        super().__init__(opener.sock)
        host = opener.host.encode("idna").decode()
        host = f"[{host}]" if ":" in host else host
        port = "" if opener.port == opener.default_port else f":{opener.port}"
        self._headers = f"Host: {host}{port}\r\n" + (f"Authorization: Bearer {token}\r\n" if token else "")
        self._prefix, self._is_json = address.prefix, False
        self._is_cut_short = False  # the request was not sent whole
        self._early = b""  # the start of a reply, if it came during the upload

    def _set_silence(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        target, body, _ = self._encode(call, begin_attempt)
        self._is_json, length = call.verb.is_json, sum(map(len, body))
        headers = self._headers + (_JSON_HEADERS if self._is_json else _TENSOR_HEADERS)
        head = (
            f"{call.verb.method} {self._prefix}{target} HTTP/1.1\r\n{headers}Content-Length: {length}\r\n\r\n"
        )
        pieces = (head.encode("ascii"), *body)
        try:
            if length < _SMALL_BODY_BYTES:
                send_all(self._socket.send, pieces, length)
            else:
                self._upload(pieces, length)
        except (ConnectionError, ssl.SSLEOFError):  # a server may refuse a request before its body ends
            self._is_cut_short = True

    def _upload(self, pieces: Body, length: int) -> None:
        """Sends a large body, however slowly it moves, unless the reply comes first."""
        try:
            self._socket.settimeout(_LISTEN_EVERY_SECONDS)
            send_all(lambda data: self._while_moving(partial(self._send_or_listen, data)), pieces, length)
            if self._queued():  # the kernel may take long to send the rest
                self._early = self._while_moving(self._recv_unless_queued)
        finally:
            self._socket.settimeout(self._silence)

    def _while_moving(self, step: Callable[[], _T]) -> _T:
        """Repeats a step that times out, until no byte has left the kernel's queue for the whole silence."""
        queued, deadline = None, 0.0
        while True:
            try:
                return step()
            except TimeoutError:
                if queued != (queued := self._queued()):
                    deadline = time.monotonic() + self._silence
                elif time.monotonic() >= deadline:
                    raise

    def _send_or_listen(self, data: memoryview) -> int:
        """Raises BrokenPipeError if the reply has come: a proxy may then neither read nor hang up."""
        try:
            return self._socket.send(data)
        except TimeoutError:
            self._early = self._socket.recv(_START_BYTES)
            raise BrokenPipeError from None

    def _recv_unless_queued(self) -> bytes:
        return self._socket.recv(_START_BYTES) if self._queued() else b""

    def _queued(self) -> int:
        """Returns the bytes that the peer has yet to acknowledge. Only Linux tells."""
        if sys.platform != "linux":
            return 0
        import fcntl
        import termios

        return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def receive(self) -> Reply | Refusal:
        status, epoch, body = self._read_response()
        if self._is_cut_short:
            self.close()
        if not 200 <= status < 300:
            return read_refusal(status, body.tobytes())
        if self._is_json:
            return Reply(json.loads(body.tobytes()) if body.size else None, epoch)
        return Reply(decode(body) if body.size else {}, epoch)

    def _read_response(self) -> tuple[int, str | None, Array]:
        start, self._early = self._early or self._socket.recv(_START_BYTES), b""
        if usual := _USUAL_HEAD.match(start):
            epoch = usual[2].decode() if usual[2] else None
            return 200, epoch, read_exactly(self._socket.recv_into, int(usual[1]), start[usual.end() :])
        with http.client.HTTPResponse(cast(socket.socket, _PartlyRead(start, self._socket))) as response:
            response.begin()
            if response.length is None:
                body = np.frombuffer(bytearray(response.read()), np.uint8)
            else:
                body = read_exactly(response.readinto, response.length)
        if response.will_close:
            self.close()
        return response.status, response.getheader("Replayring-Timeline"), body


class _PartlyRead(io.RawIOBase):
    """A socket whose first bytes have been read already, for http.client."""

    def __init__(self, start: bytes, rest: socket.socket) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        return self._start.readinto(into) or self._rest.recv_into(into)
