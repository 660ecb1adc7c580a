"""Addresses, tokens, retries, restarts, Ctrl-C, and clients that cross threads and processes."""

import http.client
import http.server
import json
import multiprocessing
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import trustme
from faulty_link import FaultyLink

import replayring
from replayring._transport import retry, wire
from replayring._transport.call import Call, read_refusal
from replayring._transport.verbs import APPEND, SCAN


def counters(client, capacity=10_000, **options):
    return client.create_table("t", capacity=capacity, fields={"x": "int64"}, **options)


@pytest.fixture
def link(client, server):
    with FaultyLink(server) as faulty:
        yield faulty


@pytest.mark.parametrize("spelling", ["127.0.0.1:{}", " http://127.0.0.1:{}/\n", "HTTP://localhost:{}"])
def test_an_address_works_as_people_type_it(client, server, spelling):
    counters(client)
    assert replayring.connect(spelling.format(server.port)).tables() == ["t"]


@pytest.mark.parametrize(
    "url", ["", [], "ftp://127.0.0.1", "127.0.0.1:port", ["127.0.0.1:1", "127.0.0.1:1/"]]
)
def test_a_bad_address_is_refused_at_once(url):
    with pytest.raises(replayring.InvalidError, match="address"):
        replayring.connect(url)


def test_an_empty_token_or_certificate_file_is_refused():
    with pytest.raises(replayring.InvalidError, match="token is empty"):
        replayring.serve(token=" ")
    with pytest.raises(replayring.InvalidError, match="ca_file is empty"):
        replayring.connect("https://127.0.0.1:1", ca_file="")


def test_a_unix_socket(start_server):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket
        start_server("--listen", f"unix:{folder}/s")
        counters(replayring.connect(f"unix:{folder}/s")).append({"x": 4})
        assert replayring.connect(f"unix://{folder}/s").table("t").scan()["x"].tolist() == [4]


def serve_https(start_server, tmp_path):
    """Starts a server whose certificate ca.pem vouches for."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return start_server("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")


def test_https_needs_a_trusted_certificate(start_server, tmp_path, remote):
    server = serve_https(start_server, tmp_path)
    table = counters(replayring.connect(server.url, ca_file=tmp_path / "ca.pem", transport=remote), 100_000)
    table.append({"x": np.arange(100_000)})
    assert pickle.loads(pickle.dumps(table)).scan(n=100_000)["x"].tolist() == list(range(100_000))
    with pytest.raises(replayring.Error, match="cannot trust"):
        replayring.connect(server.url).tables()


def test_https_to_a_plain_port_is_not_retried(server):
    with pytest.raises(replayring.Error, match="does not speak TLS"):
        replayring.connect(server.url.replace("http", "https"), retry=1e6).tables()


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        yield listening


def upload_to(listener, silence):
    server = replayring.connect(f"127.0.0.1:{listener.getsockname()[1]}", transport="http", retry=0)._servers[
        0
    ]
    call = Call("/v1/tables/t", APPEND, inputs={"x": np.zeros(8 << 20, np.uint8)})
    return server.call(call, retry.Options(silence=silence))


def test_an_upload_that_keeps_moving_is_not_silence(listener, monkeypatch):
    """The clock moves a second for each read, so the whole takes far longer than the silence."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(wire, "time", clock)
    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(upload_to, listener, 60)
        with listener.accept()[0] as peer, peer.makefile("rb") as request:
            headers = http.client.parse_headers(request) if request.readline() else {}
            for start in range(0, length := int(headers["Content-Length"]), 1 << 16):
                request.read(min(1 << 16, length - start))
                clock.now += 1
            peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
            assert uploading.result().result == {}
    assert clock.now > 120


def test_an_upload_that_stops_moving_is_silence(listener):
    with pytest.raises(replayring.UnavailableError, match=r"timed out.*may have been applied"):
        upload_to(listener, 0.2)


def test_a_refusal_is_heard_though_nobody_reads_the_rest_of_the_body(listener):
    problem = b'{"code": "too_large", "detail": "why"}'
    with ThreadPoolExecutor(1) as pool:
        uploading = pool.submit(upload_to, listener, 120)
        with listener.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 413 No\r\nContent-Length: %d\r\n\r\n%b" % (len(problem), problem))
            assert isinstance(uploading.exception(), replayring.TooLargeError)


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
@pytest.mark.parametrize("transport", ["shared", "tcp", "http"])
def test_signals_do_not_prolong_the_wait_for_a_silent_server(start_server, transport):
    server = start_server()
    table = counters(replayring.connect(server.url, transport=transport, retry=0))
    table.scan()
    done, main = threading.Event(), threading.get_ident()

    def keep_signalling():
        while not done.wait(0.005):
            signal.pthread_kill(main, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    server.stop()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(keep_signalling)
            with pytest.raises(replayring.UnavailableError, match="timed out"):
                table._target.call(Call("/v1/tables/t", SCAN), retry.Options(silence=0.2))
        finally:
            done.set()
    signal.signal(signal.SIGUSR1, before)


def test_a_token_is_sent_and_never_shown(start_server):
    url = start_server("--token", "a-token-for-this-test").url
    client = replayring.connect(url, token="a-token-for-this-test\n")
    assert client.tables() == []
    assert "a-token" not in repr(client)
    with pytest.raises(replayring.UnauthorizedError):
        replayring.connect(url, token="wrong").tables()
    with pytest.raises(replayring.InvalidError) as refusal:
        replayring.connect(url, token="half\nsecret")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("transport", ["auto", "tcp", "http"])
def test_a_body_refused_before_its_end_gets_the_servers_answer(start_server, transport):
    table = counters(replayring.connect(start_server("--max-body", "64KiB").url, transport=transport))
    with pytest.raises(replayring.TooLargeError):
        table.append({"x": np.zeros(4_000_000, np.int64)})
    assert table.append({"x": 1}).tolist() == [0]


def test_each_code_has_a_class_that_survives_pickle():
    codes = "malformed unauthorized forbidden not_found conflict aborted already_applied too_large invalid"
    for code in [*codes.split(), "not_ready", "out_of_space", "internal", "unavailable"]:
        error = read_refusal(400, json.dumps({"code": code, "detail": "why"}).encode()).error
        copy = pickle.loads(pickle.dumps(error))
        assert type(copy) is getattr(replayring, code.title().replace("_", "") + "Error")
        assert (copy.code, str(copy)) == (code, "why")


@pytest.mark.parametrize("fault", ["request", "reply", "half"])
def test_a_change_applies_once_over_a_dropped_connection(link, fault, remote):
    client = replayring.connect(link.url, transport=remote)
    queue = counters(client, sampler="fifo")
    total = client.variable("total", 0)
    bump = client.graph("bump", lambda: total.assign_add(1).new)

    def twice_dropped(call, *args):
        link.faults.extend([fault, fault])
        result = call(*args)
        assert not link.faults
        return result

    assert twice_dropped(queue.append, {"x": [1, 2, 3]}).tolist() == [0, 1, 2]
    assert twice_dropped(queue.sample, 2)["x"].tolist() == [1, 2]
    assert twice_dropped(queue.update, [2], {"x": [4]})["x"].tolist() == [3]
    assert twice_dropped(bump) == 1
    assert (twice_dropped(queue.scan)["x"].tolist(), total.read()) == ([4], 1)


def test_retries_end_and_say_what_is_known(link, start_server, remote):
    table = counters(replayring.connect(link.url, transport=remote, retry=0.05))
    link.faults.extend(["reply"] * 100)
    with pytest.raises(replayring.UnavailableError, match="may have been applied"):
        table.append({"x": 1})
    link.faults.clear()
    assert table.append({"x": 2}).tolist() == [1]

    doomed = start_server()
    table = counters(replayring.connect(doomed.url, retry=0.05))
    doomed.kill()
    with pytest.raises(replayring.UnavailableError, match=f"{doomed.url}.*nothing was changed"):
        table.append({"x": 1})


def test_a_server_that_is_restoring_or_overloaded_is_waited_for():
    replies = [
        (503, '{"code": "unavailable", "detail": "restoring"}'),
        (502, "<html>"),
        (429, '{"code": "not_ready", "detail": "all connections are busy"}'),
        (200, '{"tables": []}'),
    ]

    class Restoring(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Restoring) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        assert replayring.connect(f"127.0.0.1:{mock.server_port}").tables() == []
        mock.shutdown()


def test_a_long_wait_is_made_of_several_requests(client, link, monkeypatch, remote):
    monkeypatch.setattr(retry, "_LONGEST_WAIT_SECONDS", 0.01)
    table = counters(replayring.connect(link.url, transport=remote))
    link.faults.extend([None, None, None, lambda: client.table("t").append({"x": 5})])
    assert table.sample(1)["x"].tolist() == [5]
    assert sum("timeout=10ms" in line for line in link.requests) == 5


def test_waits_that_a_proxy_cuts_short_are_no_outage(link, monkeypatch, remote):
    table = counters(replayring.connect(link.url, transport=remote, retry=60))
    table.append({"x": 5})
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now, sleep=lambda _: None)

    def half_a_minute_passes():
        clock.now += 30

    monkeypatch.setattr(retry, "time", clock)
    link.faults.extend([half_a_minute_passes] * 5)
    assert table.sample(1)["x"].tolist() == [5]
    link.faults.extend([half_a_minute_passes] * 3)
    with pytest.raises(replayring.UnavailableError):
        table.sample(1, timeout=0)


def test_restarts_cost_an_actor_no_row_and_repeat_none(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    table = counters(replayring.connect(server.url), 1_000_000)
    done, progress = threading.Event(), threading.Semaphore(0)

    def act():
        count = 0
        while not done.is_set():
            assert table.append({"x": count}).tolist() == [count]
            count += 1
            progress.release()
        return count

    with ThreadPoolExecutor(1) as pool:
        actor = pool.submit(act)
        try:
            for _ in range(5):
                assert all(progress.acquire(timeout=60) for _ in range(50))
                server.restart()
                while progress.acquire(blocking=False):
                    pass
        finally:
            done.set()
    assert table.scan(n=1_000_000)["x"].tolist() == list(range(actor.result()))


def test_a_crash_between_the_commit_and_the_reply(start_server, tmp_path, remote):
    server = start_server("--data-dir", tmp_path)
    with FaultyLink(server) as link:
        table = counters(replayring.connect(link.url, transport=remote), sampler="prioritized")
        link.faults.append(server.restart)
        ids = table.append({"x": [1, 2]})
        link.faults.append(server.restart)
        old = table.update(ids, priority=[3, 4])
        link.faults.append(server.restart)
        assert len(table.sample(5, update=(ids[:1], [6])).ids) == 5
        rows = table.scan()
    assert (ids.tolist(), rows["x"].tolist(), rows.priorities.tolist()) == ([0, 1], [1, 2], [6, 4])
    with pytest.raises(replayring.AlreadyAppliedError, match="was applied"):
        old["_priority"]


INTERRUPTED = """
import signal, sys, replayring
table = replayring.connect(sys.argv[1]).table("t")
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    table.sample(2)
except KeyboardInterrupt:
    print(table.append({"x": 1}).tolist())
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
def test_ctrl_c_ends_a_wait_and_leaves_the_client_usable(client, server):
    queue = counters(client, sampler="fifo")
    assert subprocess.check_output([sys.executable, "-c", INTERRUPTED, server.url], text=True) == "[0]\n"
    assert queue.sample(1, timeout=60)["x"].tolist() == [1]


def append_many(table, first):
    for x in range(first, first + 100):
        (row_id,) = table.append({"x": x})
        assert table.get([row_id])["x"].tolist() == [x]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_client_survives_fork_pickle_and_threads(client):
    table = counters(client)
    append_many(table, 0)
    child = multiprocessing.get_context("fork").Process(target=append_many, args=(table, 100))
    child.start()
    tables = [table, table, pickle.loads(pickle.dumps(table)), pickle.loads(pickle.dumps(client)).table("t")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append_many, tables, range(200, 600, 100)))
    child.join()
    assert child.exitcode == 0
    assert sorted(table.scan()["x"]) == list(range(600))


def test_importing_needs_only_numpy():
    code = "import sys; known = set(sys.modules); import replayring; print(*set(sys.modules) - known)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.split(".")[0] for name in loaded if not name.startswith(("_", "cython_"))}
    assert packages - sys.stdlib_module_names == {"numpy", "replayring"}


USES_EVERY_TRANSPORT = """
import sys, replayring
known = set(sys.modules)
for transport in ("auto", "tcp", "http"):
    for urls in (sys.argv[1], sys.argv[1:]):
        fields = {"x": ("uint8", [2, 2000]), "reward": "float32", "terminated": "bool", "truncated": "bool"}
        table = replayring.connect(urls, transport=transport).create_table(
            "t", capacity=99, fields=fields, sampler="prioritized", episodes={},
            frames={"fields": ["x"], "stack": 2},
        )
        row = {"x": [[1] * 2000] * 2, "reward": 1, "terminated": False, "truncated": False}
        with table.writer() as writer:
            writer.add(row)
            writer.extend({name: [value] * 4 for name, value in row.items()}, streams=[1, 2, 3, 3])
        with table.batches(4, seed=0) as batches:
            for _ in range(8):
                (batch := next(batches)).update_priorities(2)
        table.update(batch.ids.tolist(), priority=1), table.get(batch.ids), table.scan(), table.sample(1)
        table.remove(batch.ids), table.info(), table.delete()
print(*set(sys.modules) - known)
"""


def test_no_call_imports_a_module(servers):
    """A fork during another thread's import would hang the child."""
    command = [sys.executable, "-c", USES_EVERY_TRANSPORT, *(server.url for server in servers)]
    assert subprocess.check_output(command, text=True).split() == []
