"""The `_step` that the writer and the recorder give to rows, seen in the returns that the server joins."""

import json
import multiprocessing
import urllib.request
from collections import Counter

import gymnasium
import numpy as np
import pytest
from faulty_link import FaultyLink
from test_interrupts import ctrl_c, every_moment, signal_at

import replayring
from replayring import gym
from replayring._data import safetensors, steps

NEVER = float("inf")
FIELDS = {"x": "int64", "next_x": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}


def row(x, **changes):
    return {"x": x, "next_x": x + 1, "reward": 1.0, "terminated": False, "truncated": False, **changes}


def rows(xs):
    return {name: np.array([row(x)[name] for x in xs]) for name in FIELDS}


def segments(table):
    """Returns the first x and the last next_x of each run of rows that returns join."""
    batch = table.sample(table.size(), replace=False, n_step=1000, gamma=1)
    order = np.argsort(-batch["x"])
    firsts = dict(zip(batch["next_x"][order].tolist(), batch["x"][order].tolist(), strict=True))
    return sorted((first, end) for end, first in firsts.items())


def episodes_seen(server):
    with urllib.request.urlopen(f"{server.url}/v1/tables/t/statistics") as reply:
        stats = json.load(reply)
    return stats["whole_episodes"], stats["missed_episodes"]


@pytest.fixture
def table(client):
    return client.create_table("t", capacity=1000, fields=FIELDS, episodes={})


def write(table, xs, **options):
    with table.writer(stream=7) as writer:
        writer.extend(rows(xs), **options)


def test_a_restarted_actor_does_not_continue_its_old_stream(table, server):
    write(table, range(3))
    write(replayring.connect(server.url).table("t"), range(10, 13))
    assert segments(table) == [(0, 3), (10, 13)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_continue_its_parents_stream(table):
    write(table, range(3))
    child = multiprocessing.get_context("fork").Process(target=write, args=(table, range(10, 13)))
    child.start()
    child.join()
    assert segments(table) == [(0, 3), (10, 13)]


def test_the_writers_of_one_client_hand_a_stream_on(table, client):
    write(table, range(3))
    write(client.table("t"), range(3, 6))
    with table.writer(stream=7) as one, table.writer(stream=7) as other:
        for x, writer in enumerate([one, other, one, other], 6):
            writer.add(row(x))
            writer.flush()
    assert segments(table) == [(0, 10)]


def test_given_steps_carry_a_stream_to_another_client(table, server):
    write(table, range(3))
    with replayring.connect(server.url).table("t").writer(stream=7) as writer:
        writer.add(row(3), step=3)
        writer.add(row(4))
        writer.add(row(5, _step=5))
        writer.extend(rows([6, 10]), steps=[6, 0])
        writer.extend(rows([11, 12]))
        writer.add(row(20), step=2**63 - 1)
        writer.add(row(30))
    assert segments(table) == [(0, 7), (10, 13), (20, 21), (30, 31)]


def test_an_exception_that_ends_a_writer_ends_its_streams_and_no_others(table):
    with table.writer(stream=8) as bystander:
        bystander.add(row(20))
        bystander.flush()
        with pytest.raises(ZeroDivisionError), table.writer(stream=7) as writer:
            writer.add(row(0)), 1 / 0
        write(table, [10, 11])
        bystander.add(row(21))
    assert segments(table) == [(0, 1), (10, 12), (20, 22)]


@pytest.mark.parametrize("then", ["the same writer", "another writer"])
@pytest.mark.parametrize(
    "refused",
    [
        lambda writer: writer.add(row(2, reward=[1, 2])),
        lambda writer: writer.add(row(2), step=-1),
        lambda writer: writer.extend(rows([2, 3]), steps=2),
        lambda writer: writer.extend(rows([2]) | {"_step": [2]}, steps=[2]),
    ],
)
def test_a_refused_row_leaves_a_gap(table, refused, then):
    with table.writer(stream=7, interval=NEVER) as writer:
        writer.extend(rows([0, 1]))
        with pytest.raises(replayring.InvalidError):
            refused(writer)
        if then == "the same writer":
            writer.add(row(4)), writer.add(row(5))
    if then == "another writer":
        write(table, [4, 5])
    assert segments(table) == [(0, 2), (4, 6)]


@pytest.mark.parametrize(("offered", "want"), [([2, 3], [(0, 4)]), ([3], [(0, 2), (3, 4)])])
def test_a_row_that_met_a_failed_send_leaves_a_gap_unless_it_is_offered_again(table, server, offered, want):
    with FaultyLink(server) as link:
        remote = replayring.connect(link.url, transport="http", retry=0).table("t")
        link.faults.append("request")
        with remote.writer(max_pending=2) as writer:
            writer.extend(rows([0, 1]))
            with pytest.raises(replayring.UnavailableError):
                writer.add(row(2))
            for x in offered:
                writer.add(row(x))
    assert segments(table) == want


def test_a_send_that_failed_and_then_succeeded_leaves_no_gap_for_the_next_writer(table, server):
    with FaultyLink(server) as link:
        remote = replayring.connect(link.url, transport="http", retry=0).table("t")
        with remote.writer(stream=7, interval=NEVER) as writer:
            writer.extend(rows([0, 1]))
            link.faults.append("request")
            with pytest.raises(replayring.UnavailableError):
                writer.flush()
        write(remote, [2, 3])
    assert segments(table) == [(0, 4)]


def test_rows_that_a_writer_could_not_send_leave_a_gap(table, server):
    with FaultyLink(server) as link:
        remote = replayring.connect(link.url, transport="http", retry=0).table("t")
        write(remote, [0, 1])
        link.faults.append("request")
        writer = remote.writer(interval=NEVER, batch_size=1)
        with pytest.raises(replayring.UnavailableError):  # noqa: PT012 (either call may raise it)
            writer.extend(rows([50, 2]), streams=[8, 7])
            writer.flush()
        write(remote, [3, 4])
        assert segments(table) == [(0, 2), (3, 5)]
        writer.close()


def test_ctrl_c_in_add_never_joins_the_rows_around_a_lost_one(table):
    entry = f"add:{replayring.Writer.add.__code__.co_firstlineno}"  # where the call has not begun

    def trial(moment):
        table.clear()
        with table.writer(interval=NEVER) as writer:
            writer.add(row(0))
            with signal_at(moment, ctrl_c) as fired:
                writer.add(row(1))
            writer.add(row(2))
        assert fired == [entry] or table.size() == 3 or segments(table) == [(0, 1), (2, 3)], fired
        return fired

    every_moment(trial)


def test_half_an_episode_does_not_count_as_whole_on_a_server_that_lost_the_rest(start_server):
    server = start_server()
    client = replayring.connect(server.url)
    with client.create_table("t", capacity=10, fields=FIELDS, episodes={}).writer() as writer:
        writer.add(row(0))
        writer.flush()
        server.restart()
        client.create_table("t", capacity=10, fields=FIELDS, episodes={})
        writer.add(row(1, terminated=True))
        writer.add(row(2, terminated=True))
    assert episodes_seen(server) == (1, 1)


def test_every_episode_of_many_streams_counts_as_whole(table, server):
    with table.writer() as writer:
        for turn in range(1, 5):
            writer.extend(
                rows(range(300 * turn)) | {"terminated": [True] * 300 * turn}, streams=np.arange(300 * turn)
            )
    assert episodes_seen(server) == (3000, 0)


@pytest.mark.parametrize("seed", range(3))
def test_the_counter_is_bounded_and_counts_the_recent_streams_as_a_dict_does(seed, monkeypatch):
    monkeypatch.setattr(steps, "KEPT_STREAMS", 64)
    rng, counter, model = np.random.default_rng(seed), steps.StepCounter(), Counter()
    live = rng.integers(-(2**63), 2**63, 12)
    live[0], batch = 0, live.copy()
    for _ in range(600):
        if rng.random() < 0.7:  # or else the same streams again
            live[rng.integers(1, len(live), 2)] = rng.integers(-(2**63), 2**63, 2)  # two episodes end
            batch = rng.permutation(np.concatenate([live, rng.choice(live, rng.choice([0, 5, 150]))]))
        want = []
        for stream in batch.tolist():
            want.append(model[stream])
            model[stream] += 1
        assert counter.number(batch, None, 1).tolist() == want
        assert len(counter._places) <= len(counter._streams) <= 128
    assert len(model) > 500


class Dropping:
    """A sink that loses its third batch."""

    def __init__(self, table):
        self.table, self.calls = table, 0

    def extend(self, columns, *, streams, steps):
        self.calls += 1
        if self.calls != 3:
            self.table.append(columns, stream=streams, step=steps)


class Counting(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(100), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.x = 0
        return self.x, {}

    def step(self, action):
        self.x += 1
        if action:
            raise KeyboardInterrupt
        return self.x, 1.0, self.x == 6, False, {}


def test_the_recorder_gives_steps_to_a_sink_that_takes_them(client):
    table = client.create_table("t", capacity=10, fields=gym.fields(Counting()), episodes={})
    env = gym.record(Counting(), Dropping(table))
    env.reset()
    for _ in range(6):
        env.step(0)
    batch = table.sample(5, replace=False, n_step=9)
    assert sorted(zip(batch["obs"], batch["next_obs"], strict=True)) == [
        (0, 2),
        (1, 2),
        (3, 6),
        (4, 6),
        (5, 6),
    ]


def test_the_rest_of_an_interrupted_episode_does_not_count_as_whole(client, server):
    table = client.create_table("t", capacity=100, fields=gym.fields(Counting()), episodes={})
    with table.writer() as writer:
        env = gym.record(Counting(), writer)
        for after in "go on", "reset":
            env.reset()
            with pytest.raises(KeyboardInterrupt):
                env.step(1)
            if after == "reset":
                env.reset()
            while not env.step(0)[2]:
                pass
    assert episodes_seen(server) == (1, 1)


def test_encode_takes_a_step_for_each_row():
    value = replayring.encode(rows([0, 1]), stream=[7, 7], step=[4, 5])
    assert safetensors.decode(np.frombuffer(value, np.uint8))["_step"].tolist() == [4, 5]
    with pytest.raises(replayring.InvalidError, match="one step"):
        replayring.encode(rows([0, 1]), step=4)
