"""A loopback relay to a test's server that loses requests and replies on demand."""

import collections
import contextlib
import socket
import socketserver
import threading


class FaultyLink(socketserver.ThreadingTCPServer):
    """Each request takes the next of `faults`: "request", "reply" or "half" is lost, or a function is called
    and the reply lost. `requests` holds the first line of each request that came."""

    daemon_threads = True

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = ("127.0.0.1", server.port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults = collections.deque()
        self.requests, self.lost = [], 0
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


class _Relay(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while self.relay():
                pass

    def relay(self):
        request = _read_message(self.rfile)
        self.server.requests.append(request.split(b"\r\n")[0].decode())
        fault = None
        with contextlib.suppress(IndexError):
            fault = self.server.faults.popleft()
        self.server.lost += fault is not None
        if fault == "request":
            return False
        with socket.create_connection(self.server.upstream) as upstream, upstream.makefile("rb") as replies:
            upstream.sendall(request)
            reply = _read_message(replies)
        if callable(fault):
            fault()
        elif fault != "reply":
            self.wfile.write(reply[:-3] if fault == "half" else reply)
        return fault is None
