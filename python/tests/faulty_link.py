"""A loopback relay to a test's server that loses requests and replies on demand."""

import collections
import contextlib
import socket
import socketserver
import struct
import threading
from functools import partial


class Delay:
    """A fault that holds a "request" or its "reply" back, from when it sets `has_come` until `go` is set."""

    def __init__(self, what):
        self.what = what
        self.has_come, self.go, self.is_answered = threading.Event(), threading.Event(), threading.Event()

    def relay(self, forward):
        reply = self._forward(forward) if self.what == "reply" else None
        self.has_come.set()
        self.go.wait()
        return reply or self._forward(forward)

    def _forward(self, forward):
        reply = forward()
        self.is_answered.set()
        return reply


class FaultyLink(socketserver.ThreadingTCPServer):
    """Each request takes the next of `faults`: "request", "reply" or "half" is lost, or a function is called
    and the reply lost, or it is a `Delay`. `requests` holds the first line of each request that came, over
    HTTP or in a session, and `framed` counts the latter. `upgrades` says how it treats a request for one."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, server, upgrades="pass"):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", server.port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults = collections.deque()
        self.requests, self.lost, self.framed = [], 0, 0
        self.upgrades, self.upgrades_asked = upgrades, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _read_message(stream):
    head, length = b"", 0
    while not head.endswith(b"\r\n\r\n"):
        line = stream.readline()
        if not line:
            raise ConnectionResetError
        if line.lower().startswith(b"content-length:"):
            length = int(line.split(b":")[1])
        head += line
    return head + stream.read(length)


def _read_frame(stream):
    """Returns the frame and its text. No slots are in use, so any data follows."""
    if len(header := stream.read(16)) < 16:
        raise ConnectionResetError
    length, size = struct.unpack("<4xIQ", header)
    return header + (text := stream.read(length)) + stream.read(size), text


class _Relay(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while True:
                request = _read_message(self.rfile)
                if request.startswith(b"POST /v1/session "):
                    self.upgrade(request)
                elif request.startswith(b"POST /v1/local ") and self.server.upgrades in ("502", "drop"):
                    self.refuse()
                else:
                    self.relay(request.split(b"\r\n")[0].decode(), partial(self.forward, request))

    @contextlib.contextmanager
    def connect(self):
        with socket.create_connection(self.server.upstream) as upstream, upstream.makefile("rb") as replies:
            yield upstream, replies

    def forward(self, request):
        with self.connect() as (upstream, replies):
            upstream.sendall(request)
            return _read_message(replies)

    def relay(self, line, forward):
        self.server.requests.append(line)
        fault = None
        with contextlib.suppress(IndexError):
            fault = self.server.faults.popleft()
        if isinstance(fault, Delay):
            self.wfile.write(fault.relay(forward))
            return
        self.server.lost += fault is not None
        if fault != "request":
            reply = forward()
            if callable(fault):
                fault()
            elif fault != "reply":
                self.wfile.write(reply[:-3] if fault == "half" else reply)
        if fault is not None:
            raise ConnectionAbortedError

    def upgrade(self, request):
        self.server.upgrades_asked += 1
        match self.server.upgrades:
            case "pass":
                self.tunnel(request)
            case "forward":
                self.tunnel(request.replace(b"\r\n", b"\r\nX-Forwarded-For: 127.0.0.1\r\n", 1))
            case "strip":
                self.tunnel(request.replace(b"\r\nUpgrade:", b"\r\nX-Was-Upgrade:"))
            case "garble":  # it passes the 101 on, but still expects HTTP
                self.wfile.write(self.forward(request))
                _read_frame(self.rfile)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n")
            case "502" | "drop":
                self.refuse()

    def refuse(self):
        if self.server.upgrades == "drop":
            raise ConnectionAbortedError
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")

    def tunnel(self, request):
        with self.connect() as (upstream, replies):

            def forward(frame):
                upstream.sendall(frame)
                return _read_frame(replies)[0]

            upstream.sendall(request)
            self.wfile.write(reply := _read_message(replies))
            if reply.startswith(b"HTTP/1.1 101"):
                self.wfile.write(forward(_read_frame(self.rfile)[0]))  # the hello
                while True:
                    frame, text = _read_frame(self.rfile)
                    self.server.framed += 1
                    self.relay(f"POST {text.decode()}", partial(forward, frame))
