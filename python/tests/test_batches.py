"""table.batches, on every transport."""

import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import replayring

ROWS = 200
LIMITED = {"rate_limit": {"samples_per_insert": 1, "tolerance": 10}}


def rows(start, stop):
    ids = np.arange(start, stop)
    return {"x": np.repeat(ids[:, None], 300, axis=1).astype(np.float32), "nested": {"i": ids}}


def make(client, count=ROWS, **settings):
    like = {"x": np.zeros(300, np.float32), "nested": {"i": 0}}
    table = client.create_table("t", capacity=1000, like=like, **settings)
    table.append(rows(0, count))
    return table


def is_sound(batch):
    return bool((batch["x"] == batch["nested"]["i"][:, None]).all())


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture(params=["shared", "tcp", "http"])
def transport(request):
    return request.param


@pytest.fixture
def one(client, server, transport):
    with replayring.connect(server.url, retry=10, transport=transport) as connected:
        yield connected


def test_held_batches_never_change(any_client):
    table = make(any_client)
    batches = table.batches(32)
    held = [(batch, {name: batch[name].copy() for name in batch}) for batch in itertools.islice(batches, 100)]
    batches.close()
    any_client.close()
    del batches
    gc.collect()
    assert len({copy["_id"].tobytes() for _, copy in held}) == 100
    for batch, copy in held:
        assert is_sound(batch)
        assert all(np.array_equal(batch[name], copy[name]) for name in copy)


def test_closing_sends_the_pending_updates(any_client):
    table = make(any_client, sampler="prioritized")
    want = {}
    with table.batches(8) as batches:
        for step, batch in enumerate(itertools.islice(batches, 10)):
            priorities = np.full(8, step + 2, np.float32)
            batch.update_priorities(priorities)
            priorities[:] = 99  # they were copied
            want.update(dict.fromkeys(batch.ids.tolist(), step + 2))
    assert table.get(list(want)).priorities.tolist() == list(want.values())
    assert next(batches, None) is None
    batch.update_priorities(50)
    assert set(table.get(batch.ids).priorities) == {50}


def test_closing_does_not_set_a_priority_again(any_client):
    table = make(any_client, 1, sampler="prioritized")
    with table.batches(1) as batches:
        (batch := next(batches)).update_priorities(5)
        list(itertools.islice(batches, 3))
        until(lambda: table.scan().priorities[0] == 5)
        table.update(batch.ids, priority=9)
    assert table.scan().priorities[0] == 9


def test_updates_are_joined_only_as_far_as_a_body_holds_them(start_server, transport):
    client = replayring.connect(start_server("--max-body", "64KiB").url, transport=transport)
    table = client.create_table("t", capacity=1, fields={"x": "int64"}, sampler="prioritized")
    table.append({"x": 0})
    with table.batches(512, prefetch=2) as batches:
        for priority, batch in enumerate(list(itertools.islice(batches, 20))):
            batch.update_priorities(priority)
        list(itertools.islice(batches, 3))
        assert table.scan().priorities[0] == 19


def test_many_priorities_do_not_hold_back_a_batch_that_is_drawn(one):
    limit = {"samples_per_insert": 1, "tolerance": 100_000}
    table = one.create_table("t", capacity=1, fields={"x": "int8"}, sampler="prioritized", rate_limit=limit)
    table.append({"x": 0})
    with table.batches(60_000) as batches:
        batch = next(batches)
        until(lambda: table.info()["waiting"])
        for _ in range(8):
            batch.update_priorities(3)
        assert len(next(batches).ids) == 60_000
        assert table.info()["waiting"], "the third is still where it was"
    assert table.scan().priorities[0] == 3


def test_dropping_the_iterator_sends_the_pending_updates(one):
    table = make(one, sampler="prioritized")
    for batch in table.batches(8):
        batch.update_priorities([7.0] * 8)
        break
    assert set(table.get(batch.ids).priorities) == {7}


def test_a_seed_gives_the_same_batches_on_every_transport(client, server):
    def run(transport, **settings):
        table = make(replayring.connect(server.url, transport=transport), sampler="prioritized")
        seen = []
        with table.batches(16, **settings) as batches:
            for batch in itertools.islice(batches, 12):
                batch.update_priorities(batch["x"][:, 0])
                seen.append((batch.ids.tolist(), batch.weights.tolist()))
            assert batches.is_shared == (transport == "shared")
        table.delete()
        return seen

    first = run("shared", seed=1)
    assert first == run("http", seed=1) == run("tcp", seed=1)
    others = [first, run("shared", seed=2), run("shared", seed=1, rank=1)]
    assert len({tuple(ids) for seen in others for ids, _ in seen}) == 36


@pytest.mark.parametrize("prefetch", [0, 1, 3])
def test_an_update_is_missed_by_exactly_the_prefetched_batches(one, prefetch):
    table = make(one, 2, sampler={"kind": "prioritized", "epsilon": 0})
    with table.batches(64, prefetch=prefetch, seed=0) as batches:
        first = next(batches)
        first.update_priorities(first.ids == 1)
        drew_zero = [bool((batch.ids == 0).any()) for batch in itertools.islice(batches, 6)]
    assert drew_zero == [True] * prefetch + [False] * (6 - prefetch)


def test_no_more_than_the_depth_is_drawn_ahead(one):
    table = make(one)
    with table.batches(10, prefetch=2) as batches:
        for _ in range(5):
            next(batches)
        until(lambda: table.info()["sampled"] >= 70)
    assert table.info()["sampled"] == 70


def test_a_queue_is_not_prefetched(one):
    table = make(one, sampler="fifo")
    with table.batches(10) as batches:
        taken = [next(batches) for _ in range(6)]
    assert np.concatenate([batch.ids for batch in taken]).tolist() == list(range(60))
    assert table.size() == ROWS - 60
    with pytest.raises(replayring.InvalidError, match="want 0 for a queue"):
        table.batches(10, prefetch=1)


def test_prefetch_obeys_the_limiter_and_closing_withdraws_it(one):
    table = make(one, 1, sampler="prioritized", **LIMITED)
    with table.batches(6) as batches:
        next(batches)
        last = next(batches)
        last.update_priorities(5)
        assert table.info()["sampled"] == 12
    table.append(rows(1, 20))
    assert table.info()["sampled"] == 12
    assert set(table.get(last.ids).priorities) == {5}


def test_an_update_behind_a_waiting_request_is_not_lost(one):
    table = make(one, 1, sampler="prioritized", **LIMITED)
    with table.batches(6) as batches:
        next(batches).update_priorities(5)
        next(batches)
    assert table.get([0]).priorities == [5]


def test_the_iterator_goes_on_after_a_timeout(one):
    table = make(one, 1, **LIMITED)
    batches = table.batches(6, timeout=0.01)
    next(batches), next(batches)
    with pytest.raises(replayring.NotReadyError, match="rate limit"):
        next(batches)
    table.append(rows(1, 4))
    assert is_sound(next(batches))


def test_ctrl_c_ends_a_wait_and_the_iterator_goes_on(one):
    table = make(one, 1, **LIMITED)
    batches = table.batches(6)
    next(batches), next(batches)
    interrupt = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        interrupt.start()
        next(batches)
    table.append(rows(1, 30))
    assert is_sound(next(batches))


@pytest.mark.parametrize("sampler", ["uniform", "fifo"])
def test_another_thread_can_close_a_waiting_iterator(any_client, sampler):
    batches = make(any_client, 0, sampler=sampler).batches(6)
    threading.Timer(0.05, batches.close).start()
    assert list(batches) == []


def test_a_signal_handler_can_close_a_waiting_iterator(one):
    batches = make(one, 1, **LIMITED).batches(6)
    next(batches), next(batches)
    before = signal.signal(signal.SIGUSR1, lambda *_: batches.close())
    try:
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
        assert list(batches) == []
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_bad_priorities_are_refused_at_once(one):
    table = make(one, sampler="prioritized")
    with table.batches(2) as batches:
        batch = next(batches)
        for bad in ([1, -1], [np.nan, 1], [1, np.inf], [1, 2, 3], [[1], [2]]):
            with pytest.raises(replayring.InvalidError, match="_priority"):
                batch.update_priorities(np.array(bad, np.float32))
        assert all(map(is_sound, itertools.islice(batches, 6)))
    assert set(table.scan().priorities) == {1}


def test_bad_arguments_are_refused(one):
    table = make(one)
    with pytest.raises(replayring.InvalidError, match="only a prioritized"):
        next(table.batches(2)).update_priorities(1)
    with pytest.raises(replayring.InvalidError, match="prefetch is -1"):
        table.batches(2, prefetch=-1)
    with pytest.raises(replayring.InvalidError, match="episodes"):
        next(table.batches(2, n_step=3))
    with pytest.raises(replayring.InvalidError, match="cannot use the device"):
        table.batches(2, device="abacus")


def test_a_window_takes_one_priority(one):
    fields = {"x": "int64", "terminated": "bool", "truncated": "bool"}
    settings = {"episodes": {}, "sequence": {"length": 4}, "sampler": "prioritized"}
    table = one.create_table("t", capacity=50, fields=fields, **settings)
    table.append({"x": np.arange(20), "terminated": [False] * 20, "truncated": [False] * 20}, stream=1)
    with table.batches(3) as batches:
        batch = list(itertools.islice(batches, 3))[-1]
        batch.update_priorities([9, 9, 9])
    assert set(np.flatnonzero(table.scan().priorities == 9)) == set(batch["x"][:, 0])


def test_a_new_beta_reaches_the_batches_not_yet_drawn(one):
    table = make(one, 2, sampler="prioritized")
    table.update([0], priority=[9])
    with table.batches(64, prefetch=2, seed=0) as batches:
        next(batches)
        batches.beta = 0
        assert [bool((next(batches).weights == 1).all()) for _ in range(4)] == [False, False, True, True]


def test_torch_tensors_stay_as_they_are(one):
    torch = pytest.importorskip("torch")
    table = one.create_table("t", capacity=100, fields={"x": "bfloat16"}, sampler="prioritized")
    table.append({"x": np.arange(100)})
    with table.batches(16, device="cpu") as batches:
        held = [(b.ids[1:], b.ids[1:].clone(), b["x"]) for b in itertools.islice(batches, 20)]
        batch = next(batches)
        batch.update_priorities(torch.full((16,), 3.0, requires_grad=True))
    assert set(table.get(batch.ids).priorities) == {3}
    for view, copy, x in held:
        assert x.dtype == torch.bfloat16
        assert view.tolist() == copy.tolist() == x[1:].tolist()


def test_a_batch_pickles_with_its_epoch(one):
    batch = list(itertools.islice(make(one).batches(4), 2))[1]
    copy = pickle.loads(pickle.dumps(batch))
    assert (copy.ids.tolist(), copy.ids.epoch) == (batch.ids.tolist(), one.table("t").info()["timeline"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_parent_and_child_both_go_on_after_a_fork(one):
    batches = make(one).batches(8)
    next(batches)
    batch = next(batches)
    ids, (heard, say) = batch.ids.tolist(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(say)
            os.read(heard, 1)
            kept = batch.ids.tolist() == ids and is_sound(batch)
            os._exit(0 if kept and all(map(is_sound, itertools.islice(batches, 10))) else 1)
        finally:
            os._exit(2)
    del batch
    try:
        assert all(map(is_sound, itertools.islice(batches, 30)))
    finally:
        os.close(say), os.close(heard)
    assert os.waitpid(child, 0)[1] == 0


def test_a_killed_server_raises_and_a_restart_is_survived(start_server, tmp_path, transport):
    server = start_server("--data-dir", tmp_path)
    table = make(replayring.connect(server.url, retry=0, transport=transport), sampler="prioritized")
    batches = table.batches(8)
    next(batches)
    held = next(batches)
    server.kill()
    held.update_priorities(4)
    with pytest.raises(replayring.UnavailableError):
        list(itertools.islice(batches, 5))
    server.start()
    assert all(map(is_sound, [held, *itertools.islice(batches, 10)]))
    assert set(table.get(held.ids).priorities) == {4}
    assert batches.is_shared == (transport == "shared")


def test_priorities_from_an_earlier_life_touch_nothing(one, caplog):
    table = make(one, sampler="prioritized")
    with table.batches(8, prefetch=0) as batches:
        next(batches).update_priorities(4)
        table.delete()
        table = make(one, sampler="prioritized")
        assert is_sound(next(batches))
    assert set(table.scan().priorities) == {1}
    assert "rows that are gone" in caplog.text


def test_the_example_in_the_manual_runs(client, server):
    page = (Path(__file__).parents[2] / "docs/guide/batches.md").read_text(encoding="utf-8")
    code = page.split("```python\n")[1].split("```")[0]
    exec(code.replace("http://127.0.0.1:7420", server.url), {})
    assert client.table("replay").scan().priorities.tolist() == [0.5, 0.5, 0]


def test_a_device_without_torch_says_what_to_install(client, monkeypatch):
    table = client.create_table("t", capacity=1, fields={"x": "int8"})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"extra \[torch\]"):
        table.batches(1, device="cuda")
