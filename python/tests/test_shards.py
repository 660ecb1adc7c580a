"""One table over several servers."""

import multiprocessing
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import replayring
from replayring._shards import draw, members
from replayring._transport import retry

PRIORITIZED = {"kind": "prioritized", "alpha": 0.5, "epsilon": 0}
SIZES = [3, 10, 27]
ROWS = sum(SIZES)
PRIORITIES = np.random.default_rng(0).uniform(0.1, 9, ROWS) * np.repeat([9, 1, 0.2], SIZES)
STEP = {"x": "int64", "reward": "float32", "terminated": "bool", "truncated": "bool"}


def counters(client, capacity=1000, **options):
    return client.create_table("t", capacity=capacity, fields={"x": "int64"}, **options)


def unequal(client, prioritized=False, **options):
    """Fills a table with the numbers below ROWS, in shards of SIZES if the client has several servers."""
    table = counters(client, sampler=PRIORITIZED if prioritized else None, **options)
    for i, xs in enumerate(np.split(np.arange(ROWS), np.cumsum(SIZES)[:-1])):
        shard = client.shards[i % len(client.shards)].table("t")
        shard.append({"x": xs}, priority=PRIORITIES[xs] if prioritized else None)
    return table


def steps(xs):
    return {
        "x": xs,
        **{name: np.zeros(len(xs), STEP[name]) for name in ("reward", "terminated", "truncated")},
    }


def chances(prioritized):
    q = np.sqrt(PRIORITIES) if prioritized else np.ones(ROWS)
    return q / q.sum()


def fits(xs, p):
    """Each count is within five standard deviations, which a right sampler misses once in 40,000 seeds."""
    counts = np.bincount(xs, minlength=len(p))
    return bool(np.all(np.abs(counts - len(xs) * p) <= 5 * np.sqrt(len(xs) * p * (1 - p))))


def draws(table):
    return np.stack([table.sample(500, seed=seed)["x"] for seed in range(60)])


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("prioritized", [False, True])
def test_unequal_shards_pass_the_same_distribution_test_as_one_table(client, cluster, prioritized):
    for table in (unequal(client, prioritized), unequal(cluster, prioritized)):
        xs = draws(table)
        assert fits(xs.ravel(), chances(prioritized))
        assert fits(xs[:, :100].ravel(), chances(prioritized)), "the start of a batch must be a sample too"


@pytest.mark.parametrize(
    "wrong_mass", [lambda totals: 1, lambda totals: totals.ready], ids=["even", "by size"]
)
def test_a_wrong_share_fails_that_test(cluster, monkeypatch, wrong_mass):
    right = draw._pop_totals

    def wrong(probe):
        totals = right(probe)
        return totals._replace(mass=wrong_mass(totals))

    monkeypatch.setattr(draw, "_pop_totals", wrong)
    assert not fits(draws(unequal(cluster, prioritized=True)).ravel(), chances(True))


def test_probabilities_and_weights_are_those_of_the_whole(cluster):
    table, p = unequal(cluster, prioritized=True), chances(True)
    for normalize in ("batch", "table", "none"):
        batch = table.sample(6, beta=0.7, normalize=normalize, seed=3)
        drawn = p[batch["x"]]
        unit = {"batch": drawn.min(), "table": p.min(), "none": 1 / ROWS}[normalize]
        assert set(batch) == {"x", "_id", "_probability", "_weight"}
        assert batch.probabilities.dtype == batch.weights.dtype == np.float32
        assert_allclose(batch.probabilities, drawn, rtol=1e-5)
        assert_allclose(batch.weights, (drawn / unit) ** -0.7, rtol=1e-5)
    assert_array_equal(table.sample(6, seed=3).ids, batch.ids)
    assert set(table.sample(0)) == set(batch)


def test_distinct_rows_span_the_shards(cluster):
    table = unequal(cluster)
    batch = table.sample(ROWS, replace=False)
    assert sorted(batch["x"]) == list(range(ROWS))
    assert_allclose(batch.probabilities, 1 / ROWS, rtol=1e-6)
    with pytest.raises(replayring.NotReadyError, match=f"{ROWS + 1}.*{ROWS}"):
        table.sample(ROWS + 1, replace=False, timeout=0)


def test_a_shard_that_is_not_ready_leaves_its_share_to_the_others(cluster):
    table = unequal(cluster, min_size=5)
    batch = table.sample(3000, seed=1)
    assert fits(batch["x"], (np.arange(ROWS) >= 3) / (ROWS - 3))
    assert_allclose(batch.probabilities, 1 / (ROWS - 3), rtol=1e-6)
    assert_allclose([table.sample(1, seed=i).probabilities for i in range(9)], 1 / (ROWS - 3), rtol=1e-6)
    table.tune(min_size=28)
    with pytest.raises(replayring.NotReadyError, match="28"):
        table.sample(1, timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(table.sample, 5)
        cluster.shards[2].table("t").append({"x": 99})
        assert (waiting.result().ids >> 48).tolist() == [2] * 5


LIMIT = {"samples_per_insert": 1, "tolerance": 1}


def test_a_rate_limit_wastes_no_draw(cluster):
    table = unequal(cluster)
    table.tune(rate_limit=LIMIT)
    cluster.shards[2].table("t").sample(1)
    batch = table.sample(200, seed=1, timeout=0)
    assert set(batch.ids >> 48) == {0, 1}
    assert_allclose(batch.probabilities, 1 / 13, rtol=1e-6)
    with pytest.raises(replayring.NotReadyError, match="rate limit"):
        table.sample(1, timeout=0)
    assert table.info()["sampled"] == 201


def test_draws_made_before_a_refusal_are_kept_while_waiting(cluster):
    table = unequal(cluster)
    cluster.table("t").tune(rate_limit=LIMIT)  # which `table` does not know of
    cluster.shards[2].table("t").sample(1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(table.sample, 200, seed=1, timeout=60)
        eventually(lambda: all(shard["sampled"] for shard in table.info()["shards"]))
        cluster.shards[2].table("t").append({"x": np.arange(500)})
        assert set(waiting.result().ids >> 48) == {0, 1, 2}
    assert table.info()["sampled"] == 201


def test_ids_lead_back_to_their_shards(cluster):
    table = unequal(cluster, prioritized=True)
    rows = table.scan()
    assert rows["x"].tolist() == list(range(ROWS))
    assert rows.ids.tolist() == [(shard << 48) + i for shard, size in enumerate(SIZES) for i in range(size)]
    assert table.scan(rows.ids[11], 4)["x"].tolist() == [11, 12, 13, 14]
    order = np.random.default_rng(0).permutation(ROWS)
    assert table.update(rows.ids[order], {"x": -order}, priority=order)["x"].tolist() == order.tolist()
    assert table.scan().priorities.tolist() == list(range(ROWS))
    found = table.get([rows.ids[20], -1, 7 << 48, rows.ids[1]])
    assert (found["x"].tolist(), found.found.tolist()) == ([-20, 0, 0, -1], [True, False, False, True])
    assert table.get(-1).found.tolist() == [False]
    assert set(table.sample(20, update=(rows.ids, np.arange(ROWS) == 5))["x"]) == {-5}


def test_a_bad_value_changes_no_shard(cluster):
    table = unequal(cluster, prioritized=True)
    ids = table.scan().ids
    with pytest.raises(replayring.InvalidError, match="_priority"):
        table.update(ids, priority=np.append(np.ones(ROWS - 1), np.nan))
    with pytest.raises(replayring.InvalidError, match="'x'"):
        table.append({"x": [*range(20), 0.5]}, stream=np.arange(21))
    with pytest.raises(replayring.InvalidError, match="beta"):
        table.sample(1, beta=-1, update=(ids, np.ones(ROWS)))
    assert_array_equal(table.scan().priorities, PRIORITIES.astype(np.float32))


def test_each_stream_stays_on_one_shard(cluster):
    table = cluster.create_table("t", capacity=1000, fields=STEP, episodes={}, sequence={"length": 3})
    streams = np.arange(30)
    ids = table.append(steps(streams * 10), stream=streams)
    assert_array_equal(table.get(ids)["x"], streams * 10)
    pickle.loads(pickle.dumps(table)).append(steps(streams * 10 + 1), stream=streams)
    with cluster.table("t").writer() as writer:
        writer.extend(steps(streams * 10 + 2), streams=streams)
    info = table.info()
    assert (info["size"], info["ready"]) == (90, 30)
    assert all(8 <= shard["ready"] <= 12 for shard in info["shards"])
    windows = table.sample(100)
    assert_array_equal(windows["x"] % 10, np.tile([0, 1, 2], (100, 1)))
    assert table.update(windows.ids, {"reward": windows["x"]}).found.all()
    assert_array_equal(table.get(windows.ids.ravel())["reward"], windows["x"].ravel())


def test_a_queue_gives_each_row_once(cluster):
    queue = counters(cluster, 8, sampler="fifo")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: [x for _ in range(30) for x in queue.sample(2, timeout=60)["x"]])
        for x in range(0, 60, 2):
            queue.append({"x": [x, x + 1]}, timeout=60)
        assert sorted(reading.result()) == list(range(60))


def test_it_carries_on_without_a_shard_and_takes_it_back(start_server, tmp_path):
    servers = [start_server(), start_server("--data-dir", tmp_path), start_server()]
    table = unequal(replayring.connect([server.url for server in servers]))
    ids, shard = table.scan().ids, np.repeat([0, 1, 2], SIZES)
    servers[1].kill()
    with pytest.warns(replayring.ShardWarning, match=servers[1].url):
        batch = table.sample(3000, seed=1)
    assert fits(batch["x"], (shard != 1) / 30)
    assert_allclose(batch.probabilities, 1 / 30, rtol=1e-6)
    assert_array_equal(table.get(ids).found, shard != 1)
    assert table.info()["shards"][1] is None
    with pytest.raises(replayring.UnavailableError):
        table.clear()
    servers[1].start()
    eventually(lambda: table.size() == ROWS)
    assert table.get(ids).found.all()
    assert fits(table.sample(3000, seed=1)["x"], chances(False))


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_a_shard_that_comes_back_empty_takes_no_old_ids(cluster, servers):
    table = unequal(cluster)
    ids = table.scan().ids
    servers[0].restart()
    eventually(lambda: table.info()["shards"][0] is not None)
    cluster.shards[0].table("t").append({"x": [100, 101, 102]})
    assert table.scan(n=3)["x"].tolist() == [100, 101, 102]
    with pytest.warns(replayring.ShardWarning, match="epoch"):
        assert table.update(ids, {"x": np.zeros(ROWS)}).found.tolist() == [False] * 3 + [True] * (ROWS - 3)
    assert table.scan(n=4)["x"].tolist() == [100, 101, 102, 0]


def test_a_shard_that_is_made_again_is_tuned_like_the_others(cluster, servers):
    table = counters(cluster, rate_limit=LIMIT)
    table.tune(min_size=7, rate_limit=None)
    servers[0].restart()
    eventually(lambda: table.info()["shards"][0] is not None)
    again = table.info()["shards"][0]
    assert (again["min_size"], again.get("rate_limit")) == (7, None)


def test_no_window_joins_rows_across_a_shards_absence(start_server, tmp_path):
    servers = [start_server("--data-dir", tmp_path / name) for name in "ab"]
    cluster = replayring.connect([server.url for server in servers])
    table = cluster.create_table("t", capacity=100, fields=STEP, episodes={}, sequence={"length": 2})
    home = table.append(steps([0, 1]), stream=5)[0] >> 48
    servers[home].kill()
    with pytest.warns(replayring.ShardWarning):
        assert table.append(steps([2, 3]), stream=5)[0] >> 48 != home
    servers[home].start()
    eventually(lambda: table.size() == 4)
    assert table.append(steps([4, 5]), stream=5)[0] >> 48 == home
    assert {tuple(window) for window in table.sample(200, seed=1)["x"].tolist()} == {(0, 1), (2, 3), (4, 5)}


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
@pytest.mark.parametrize("copy", ["pickled", "opened"])
def test_no_window_joins_rows_across_a_move_that_another_process_made(start_server, tmp_path, copy):
    servers = [start_server("--data-dir", tmp_path / name) for name in "ab"]
    cluster = replayring.connect([server.url for server in servers])
    table = cluster.create_table("t", capacity=100, fields=STEP, episodes={}, sequence={"length": 2})

    def task(xs):
        own = pickle.loads(pickle.dumps(table)) if copy == "pickled" else cluster.table("t")
        return own.append(steps(xs), stream=5)[0] >> 48

    home = task([0])
    task([1])
    for start in (2, 6):
        servers[home].kill()
        assert task([start, start + 1]) != home
        servers[home].start()
        assert task([start + 2, start + 3]) == home
    assert sorted(table.sample(table.info()["ready"], replace=False)["x"].tolist()) == [
        [x, x + 1] for x in range(0, 10, 2)
    ]
    assert set(table.scan().streams) == {5}


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_a_shard_is_taken_back_while_another_is_down_unnoticed(cluster, servers):
    table = counters(cluster)
    stream = next(stream for stream in range(99) if table.append({"x": 0}, stream=stream)[0] >> 48 == 2)
    servers[2].kill()
    assert table.append({"x": 0}, stream=stream)[0] >> 48 == 1
    servers[0].kill()
    servers[2].start()
    eventually(lambda: table.append({"x": 0}, stream=stream)[0] >> 48 == 2)


@pytest.mark.parametrize("sampler", ["uniform", "fifo"])
def test_a_silent_shard_is_left_out_of_a_sample_that_has_a_timeout(cluster, servers, monkeypatch, sampler):
    monkeypatch.setattr(retry, "SILENCE_SECONDS", 1e6)
    table = counters(cluster, sampler=sampler)
    servers[0].stop()
    with pytest.warns(replayring.ShardWarning, match="timed out"), pytest.raises(replayring.NotReadyError):
        table.sample(1, timeout=0)


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_shards_that_restart_cost_a_writer_no_row_and_repeat_none(start_server, tmp_path):
    servers = [start_server("--data-dir", tmp_path / name) for name in "ab"]
    table = counters(replayring.connect([server.url for server in servers]), 1_000_000)
    count = 0
    with ThreadPoolExecutor(1) as pool, table.writer(batch_size=8, max_pending=8) as writer:
        restarts = pool.submit(lambda: [server.restart() for server in servers * 3])
        while not restarts.done() or count < 100:
            writer.add({"x": count}, stream=count % 5)
            count += 1
        restarts.result()
    eventually(lambda: None not in table.info()["shards"])
    assert sorted(table.scan(n=2_000_000)["x"]) == list(range(count))


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_with_no_shard_left_a_call_raises(servers):
    cluster = replayring.connect([server.url for server in servers], retry=0.1)
    servers[0].kill()
    table = counters(cluster)
    assert cluster.tables() == ["t"]
    for server in servers:
        server.kill()
    with pytest.raises(replayring.UnavailableError, match="every shard"):
        table.sample(1)


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_a_deleted_table_stays_deleted(cluster, monkeypatch):
    monkeypatch.setattr(members, "_PROBE_SECONDS", 0)
    table = unequal(cluster)
    table.clear()
    assert table.size() == 0
    cluster.table("t").delete()
    for call in (lambda: table.append({"x": 1}), lambda: table.sample(1), lambda: cluster.table("t")):
        with pytest.raises(replayring.NotFoundError):
            call()
    assert cluster.tables() == []


@pytest.mark.filterwarnings("ignore::replayring.ShardWarning")
def test_shards_must_agree_and_graphs_need_one_server(cluster):
    counters(cluster.shards[0])
    counters(cluster.shards[1], sampler="prioritized")
    with pytest.raises(replayring.ConflictError, match="sampler"):
        cluster.table("t")
    with pytest.raises(replayring.InvalidError, match=r"client\.shards"):
        cluster.graph("g", lambda: None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sharded_table_survives_a_fork(cluster):
    table = unequal(cluster)
    table.sample(10)
    child = multiprocessing.get_context("fork").Process(target=lambda: table.append(table.sample(10).fields))
    child.start()
    child.join()
    assert table.size() == ROWS + 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_leaves_a_seeded_iterator_repeatable_in_both_processes(cluster):
    table = cluster.create_table("t", capacity=100, like={"x": 0})
    table.append({"x": np.arange(100)}, stream=np.arange(100))
    context = multiprocessing.get_context("fork")

    def series(forks):
        with table.batches(4, seed=1) as batches:
            next(batches), next(batches)

            def rest():
                return [next(batches)["x"].tolist() for _ in range(6)]

            if not forks:
                return rest(), None
            results = context.SimpleQueue()
            (child := context.Process(target=lambda: results.put(rest()))).start()
            child.join()
            assert child.exitcode == 0
            return rest(), results.get()

    forked = series(True)
    assert forked == series(True)
    assert forked[0] == series(False)[0]
