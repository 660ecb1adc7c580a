"""Consumes, acks and opens that are interrupted, or whose requests or replies are lost."""

import itertools

import pytest
from consuming import FRAGILE, figures, make, make_ragged, token_rows, xs
from faulty_link import FaultyLink
from test_interrupts import ctrl_c, signal_at

import replayring
from replayring import NotReadyError, UnavailableError

pytestmark = pytest.mark.filterwarnings("error::replayring.LeaseWarning")

SCORER = {**FRAGILE, "needs": []}
REWARD = {"reward": {"dtype": "float32", "late": True}}
STRIDE = 5  # between the moments that are tried. With 1, these tests take five times as long


@pytest.fixture
def link(server):
    with FaultyLink(server) as link:
        yield link


def impatient(link):
    return replayring.connect(link.url, transport="http", retry=0).table("t")


def moments(trial):
    assert next(moment for moment in itertools.count(0, STRIDE) if not trial(moment)) > 50


@pytest.mark.parametrize("fault", ["request", "reply"])
def test_rows_without_a_lease_go_to_the_next_calls_whatever_their_amounts(client, link, fault):
    make_ragged(client, {"by": "group"}, groups={"size": 2}).append(token_rows(range(10)), version=0)
    table = impatient(link)
    link.faults.append(fault)
    with pytest.raises(UnavailableError, match="may have been applied"):
        table.consume("c", 3)
    assert xs(table.consume("c", 1)) == [0, 1]
    assert xs(table.consume("c", 4, budget={"tokens": 11})) == [2, 3]
    with pytest.raises(NotReadyError):
        table.consume("c", 4, timeout=0)
    assert xs(table.consume("c", 3)) == [4, 5, 6, 7, 8, 9]


def test_leased_rows_whose_reply_is_lost_come_back_with_no_further_call(client, link):
    watcher, table = make(client, FRAGILE, 2), impatient(link)
    link.faults.append("reply")
    with pytest.raises(UnavailableError):
        table.consume("c", 2)
    assert xs(watcher.consume("c", 2, timeout=60)) == [0, 1]


def test_a_group_whose_reply_is_lost_does_not_stay_open(client, link):
    watcher, table = make(client, {}, groups={"size": 2, "max_open": 1}), impatient(link)
    link.faults.append("reply")
    with pytest.raises(UnavailableError):
        table.open()
    assert watcher.open(timeout=60) == 1


@pytest.mark.parametrize("fault", ["request", "reply"])
@pytest.mark.parametrize("again", ["ack", "end of block"])
def test_an_ack_in_doubt_is_settled_by_the_next(client, link, fault, again):
    watcher = make(client, SCORER, 2, fields=REWARD)
    with impatient(link).consume("c", 2) as batch:
        link.faults.append(fault)
        with pytest.raises(UnavailableError):
            batch.ack({"reward": [1, 2]})
        if again == "ack":
            assert batch.ack({"reward": [1, 2]}).tolist() == [True, True]
    assert (watcher.scan()["reward"].tolist(), figures(watcher)) == ([1, 2], (0, 0, 2, 0))


@pytest.mark.parametrize("first", ["ack", "release"])
def test_another_change_in_doubt_does_not_pass_for_an_ack_with_values(client, link, first):
    make(client, SCORER, 1, fields=REWARD)
    batch = impatient(link).consume("c", 1)
    link.faults.append("reply")
    with pytest.raises(UnavailableError):
        getattr(batch, first)()
    with pytest.warns(replayring.LeaseWarning, match="wrote nothing"):
        assert not batch.ack({"reward": [1]}).any()


def test_a_crash_between_a_change_and_its_reply_is_survived(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    with FaultyLink(server) as link:
        consumers = {"c": SCORER, "once": {}}
        table = replayring.connect(link.url, transport="tcp").create_table(
            "t", capacity=8, fields={"x": "int64", **REWARD}, consumers=consumers, groups={"size": 2}
        )
        link.faults.append(server.restart)
        table.append({"x": [0, 1]}, group=table.open())
        batch = table.consume("c", 2)
        link.faults.append(server.restart)
        assert batch.ack({"reward": [3, 4]}).tolist() == [True, True]
        link.faults.append(server.restart)
        assert table.consume("once", 2)["reward"].tolist() == [3, 4]
        assert (link.lost, table.info()["groups"]["open"]) == (3, 0)


def test_leases_whose_reply_a_crash_has_lost_come_again_when_they_end(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    with FaultyLink(server) as link:
        table = make(replayring.connect(link.url, transport="tcp"), {"lease": "50ms"}, 2)
        link.faults.append(server.restart)
        batch = table.consume("c", 2)
        assert (xs(batch), batch.ack().all()) == ([0, 1], True)


@pytest.mark.parametrize("consumer", [{}, FRAGILE], ids=["no lease", "lease"])
@pytest.mark.parametrize("how", ["consume", "next"])
def test_ctrl_c_at_any_moment_of_a_consume_loses_no_row(client, consumer, how):
    table = make(client, consumer)
    batches = table.consumer("c").batches(1, timeout=60)
    take = batches.__next__ if how == "next" else lambda: table.consume("c", 1, timeout=60)

    def trial(moment):
        table.append({"x": moment})
        batch = None
        with signal_at(moment, ctrl_c) as fired:
            batch = take()
        batch = take() if batch is None else batch
        assert xs(batch) == [moment], fired
        if how == "consume":
            batch.__exit__(None)
        return fired

    moments(trial)
    assert figures(table)[3] == 0


def test_ctrl_c_at_any_moment_of_an_ack_writes_once_and_the_retry_says_so(client):
    table = make(client, SCORER, fields=REWARD)

    def trial(moment):
        ids, batch, found = table.append({"x": moment}), table.consume("c", 1), None
        with signal_at(moment, ctrl_c) as fired:
            found = batch.ack({"reward": [moment]})
        assert (batch.ack({"reward": [moment]}) if found is None else found).all(), fired
        assert table.get(ids)["reward"].tolist() == [moment]
        return fired

    moments(trial)


def test_ctrl_c_at_any_moment_of_an_open_leaves_no_group_open(client):
    table = make(client, {}, groups={"size": 1, "max_open": 1})

    def trial(moment):
        group = None
        with signal_at(moment, ctrl_c) as fired:
            group = table.open(timeout=60)
        if group is not None:
            table.seal(group)
        return fired

    moments(trial)


def test_other_values_after_an_ack_in_doubt_do_not_pass_for_written(client, link):
    watcher = make(client, SCORER, 1, fields=REWARD)
    batch = impatient(link).consume("c", 1)
    link.faults.append("reply")
    with pytest.raises(UnavailableError):
        batch.ack({"reward": [1]})
    with pytest.warns(replayring.LeaseWarning, match="wrote nothing"):
        assert batch.ack({"reward": [2]}).tolist() == [False]
    assert watcher.scan()["reward"].tolist() == [1]
