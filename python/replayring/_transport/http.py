"""One HTTP connection, over TCP, TLS or a Unix socket."""

import http.client
import io
import json
import socket
import ssl
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from .._data.arrays import Array
from .._data.safetensors import CONTENT_TYPE, decode
from .._errors import InvalidError
from .call import Body, Call, Refusal, Reply, Streamed, read_refusal
from .channel import Channel
from .transfer import Download, Upload
from .wire import Wire

CONNECTION_ERRORS = (OSError, http.client.HTTPException)

_CONNECT_SECONDS = 5.0
_JSON_HEADERS = {"Content-Type": "application/json"}
_FILE_HEADERS = {"Content-Type": "application/octet-stream"}
_TENSOR_HEADERS = {"Content-Type": CONTENT_TYPE, "Accept": CONTENT_TYPE}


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

    transport = "http"

    def __init__(
        self, address: Address, tls: ssl.SSLContext | None, token: str | None, silence: float
    ) -> None:
        self._http = _connect(address, tls, min(_CONNECT_SECONDS, silence))
        super().__init__(Wire(self._http.sock, silence))
        self._http.sock = self._adapter = _AsSocket(self.wire)
        self._http.auto_open = False
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._prefix, self._is_json, self._streams = address.prefix, False, False
        self._download: Download | None = None

    def send(self, call: Call, begin_attempt: Callable[[], str] | None = None) -> None:
        target, body, _ = self._encode(call, begin_attempt)
        self._is_json, self._streams = call.verb.is_json, call.verb.streams
        self._download = call.transfer if isinstance(call.transfer, Download) else None
        if isinstance(upload := call.transfer, Upload):
            head = self._head(call.verb.method, target, _FILE_HEADERS, upload.size)
            self.wire.send_lazily(head, upload.pieces())
        else:
            self._request(call.verb.method, target, _JSON_HEADERS if self._is_json else _TENSOR_HEADERS, body)

    def receive(self) -> Reply | Refusal:
        response, download, self._download = self._http.getresponse(), self._download, None
        if download and response.status == HTTPStatus.OK:
            with response:
                refusal = download.receive(response)
            self.close()
            return refusal or Reply(None, None)
        body = self._read_body(response)
        if not 200 <= response.status < 300:
            return read_refusal(response.status, body.tobytes())
        epoch = response.getheader("Replayring-Timeline")
        if self._is_json:
            return Reply(json.loads(body.tobytes()) if body.size else None, epoch)
        if self._streams and (version := response.getheader("Replayring-Version")):
            return Reply(Streamed(int(version), body), epoch)
        if self._streams:
            return Reply(Streamed(int(decode(body)["_version"])), epoch)
        return Reply(decode(body) if body.size else {}, epoch)

    def upgrade(self, path: str, protocol: str) -> Refusal | None:
        """Unless it is refused, the wire then carries that protocol, in which the client speaks first."""
        self._request("POST", path, {"Connection": "Upgrade", "Upgrade": protocol}, ())
        response = self._http.getresponse()
        body = self._read_body(response)
        if response.status == HTTPStatus.SWITCHING_PROTOCOLS:
            return None
        return read_refusal(response.status, body.tobytes())

    def _request(self, method: str, target: str, headers: Mapping[str, str], body: Body) -> None:
        size = sum(map(len, body))
        self.wire.send((self._head(method, target, headers, size), *body), size)

    def _head(self, method: str, target: str, headers: Mapping[str, str], size: int) -> bytes:
        headers = {**self._headers, **headers, "Content-Length": str(size)}
        self._http.request(method, self._prefix + target, headers=headers)
        return self._adapter.head

    def _read_body(self, response: http.client.HTTPResponse) -> Array:
        with response:
            if response.length is None:
                body = np.frombuffer(bytearray(response.read()), np.uint8)
            else:
                body = np.empty(response.length, np.uint8)
                if (missing := body.size - response.readinto(body.data)) > 0:
                    raise ConnectionResetError(f"the connection ended {missing} bytes before the reply did")
        if response.will_close or not self.wire.has_sent_all:  # a refusal may come before the body ends
            self.close()
        return body


def _connect(address: Address, tls: ssl.SSLContext | None, timeout: float) -> http.client.HTTPConnection:
    if address.scheme == "unix":
        opened = http.client.HTTPConnection("localhost")
        opened.sock = socket.socket(socket.AF_UNIX)
    elif tls:
        opened = http.client.HTTPSConnection(address.host, address.port, timeout=timeout, context=tls)
    else:
        opened = http.client.HTTPConnection(address.host, address.port, timeout=timeout)
    try:
        if address.scheme == "unix":
            opened.sock.settimeout(timeout)
            opened.sock.connect(address.host)
        else:
            opened.connect()
    except BaseException:
        opened.close()
        raise
    return opened


class _AsSocket:
    """What http.client writes to and reads from. It keeps a request's head, to be sent with the body."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self.head = wire, b""

    def sendall(self, head: bytes) -> None:
        self.head = head

    def makefile(self, _mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self._wire))

    def close(self) -> None:
        """Does nothing, since http.client closes before it has read a last reply."""


class _Reader(io.RawIOBase):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        return self._wire.read(self._wire.socket.recv_into, into)
