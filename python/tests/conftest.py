"""Fixtures that start real servers on loopback. REPLAYRING_BIN picks the binary."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from on_cudasim import bytes_read, counted_server, kind, torch  # noqa: F401 (fixtures)

import replayring

BINARY = os.environ.get("REPLAYRING_BIN", str(Path(__file__).parents[2] / "bin" / "replayring"))
START_SECONDS = 60

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


class ServerProcess:
    """A server that keeps its port across restarts."""

    def __init__(self, flags, log):
        self.flags, self.log = [str(flag) for flag in flags], log
        self.port = 0
        self.process = None

    @property
    def url(self):
        return f"{'https' if '--tls-cert' in self.flags else 'http'}://127.0.0.1:{self.port}"

    def start(self):
        """Returns once the server is ready."""
        with self.log.open("w") as log:
            command = [BINARY, "serve", "--listen", f"127.0.0.1:{self.port}", *self.flags]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            logged = self.log.read_text()
            found = re.search(r"serving.*?127\.0\.0\.1:(\d+)\D", logged)
            if found and ("--data-dir" not in self.flags or "msg=ready" in logged):
                self.port = int(found[1])
                return self
            time.sleep(0.005)
        self.kill()
        raise RuntimeError(f"the server did not start: {self.log.read_text()}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Returns once the server is silent, though its connections stay open."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def restart(self):
        self.kill()
        self.start()


@pytest.fixture
def start_server(tmp_path_factory):
    """Starts a server of the test's own, with these flags."""
    started = []

    def start(*flags):
        started.append(ServerProcess(flags, tmp_path_factory.mktemp("server") / "log").start())
        return started[-1]

    yield start
    for server in started:
        server.kill()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The server that most tests share."""
    shared = ServerProcess([], tmp_path_factory.mktemp("server") / "log").start()
    yield shared
    shared.kill()


@pytest.fixture
def client(server):
    """A client of the shared server, which is emptied after the test."""
    with replayring.connect(server.url, retry=10) as connected:
        yield connected
        for name in connected.graphs():
            connected.graph(name).delete()
        for name in connected.variables():
            connected.variable(name).delete()
        for name in connected.tables():
            connected.table(name).delete()


@pytest.fixture(params=["shared", "tcp", "http", "sharded"])
def any_client(request, client, server, start_server):
    if request.param == "sharded":
        return replayring.connect([server.url, start_server().url])
    return replayring.connect(server.url, transport=request.param)


@pytest.fixture(params=["tcp", "http"])
def remote(request):
    """Each transport that can cross a network."""
    return request.param


@pytest.fixture
def servers(start_server):
    return [start_server() for _ in range(3)]


@pytest.fixture
def cluster(servers):
    """A client of three servers of the test's own."""
    return replayring.connect([server.url for server in servers])
