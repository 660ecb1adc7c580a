"""Sessions over TCP, and plain HTTP where a proxy is in their way."""

import select
from itertools import islice

import pytest
from faulty_link import FaultyLink
from test_batches import is_sound, make, rows, until
from test_connections import serve_https

import replayring
from replayring._transport import dialer


@pytest.fixture
def distant(start_server):
    """A server that shares no memory, as if it were on another machine."""
    return start_server("--no-shared-memory")


def test_a_session_is_found_by_itself_and_http_stays_plain(distant):
    for transport, found in [("auto", "tcp"), ("tcp", "tcp"), ("http", "http")]:
        with FaultyLink(distant) as link:
            client = replayring.connect(link.url, transport=transport)
            assert all(map(is_sound, islice(make(client).batches(4), 8)))
            assert client.transport == found
            assert (link.framed > 8) == (found == "tcp")


@pytest.mark.parametrize("upgrades", ["strip", "forward", "502", "drop", "garble"])
def test_behind_a_proxy_that_refuses_the_upgrade_all_goes_on_over_http(distant, upgrades):
    with FaultyLink(distant, upgrades) as link:
        client = replayring.connect(link.url, retry=0)
        table = make(client, sampler="prioritized")
        with table.batches(4) as batches:
            for batch in islice(batches, 8):
                assert is_sound(batch)
                batch.update_priorities(7)
        assert set(table.get(batch.ids).priorities) == {7}
        assert (client.transport, link.upgrades_asked, table.size()) == ("http", 1, 200)


def test_a_proxy_that_ignores_the_upgrade_costs_one_attempt(distant, monkeypatch):
    with FaultyLink(distant, "ignore") as link:
        monkeypatch.setattr(dialer, "_HELLO_SECONDS", 0.01)
        client = replayring.connect(link.url)
        assert make(client).size() == 200
        assert (client.transport, link.upgrades_asked) == ("http", 1)


def test_insisting_on_a_session_says_why_there_is_none(distant, start_server):
    with (
        FaultyLink(distant, "forward") as link,
        pytest.raises(replayring.ConflictError, match="--proxied-sessions"),
    ):
        make(replayring.connect(link.url, transport="tcp"))
    with FaultyLink(start_server("--proxied-sessions"), "forward") as link:
        assert make(replayring.connect(link.url, transport="tcp")).size() == 200


def test_an_upgrade_that_failed_in_an_outage_is_asked_for_again(distant):
    with FaultyLink(distant, "drop") as link:
        client = replayring.connect(link.url)
        table = make(client)
        link.upgrades = "pass"
        link.faults.append("request")
        assert is_sound(table.sample(4))
        assert client.transport == "tcp"


@pytest.mark.parametrize("n", [4, 2000], ids=["from the socket", "from a thread"])
def test_batches_are_pipelined_under_tls(start_server, tmp_path, n):
    server = serve_https(start_server, tmp_path)
    client = replayring.connect(server.url, ca_file=tmp_path / "ca.pem", transport="tcp")
    table = make(client, sampler="prioritized")
    table.append(rows(200, 1000))
    with table.batches(n, prefetch=5) as batches:
        for batch in islice(batches, 12):
            assert is_sound(batch)
            batch.update_priorities(3)
        until(lambda: table.info()["sampled"] == (12 + 5) * n)
    assert set(table.get(batch.ids).priorities) == {3}


@pytest.mark.skipif(not hasattr(select, "POLLRDHUP"), reason="needs Linux")
def test_an_iterator_outlasts_the_servers_idle_timeout(start_server):
    server = start_server("--idle-timeout", "50ms")
    table = make(replayring.connect(server.url, transport="tcp"), sampler="prioritized")
    with table.batches(4, prefetch=1) as batches:
        (first := next(batches)).update_priorities(7)
        if session := batches._stream.pipeline:
            hang_up = select.poll()
            hang_up.register(session.wire.socket, select.POLLRDHUP)
            assert hang_up.poll(120_000)
        assert all(map(is_sound, islice(batches, 4)))
    assert set(table.get(first.ids).priorities) == {7}
