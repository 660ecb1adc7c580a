"""Ragged fields, late fields, consumers and groups in traced graphs."""

import numpy as np
import pytest
from rollouts import check, create, rows

import replayring
from replayring import Field, InvalidError, Ragged

REWARD = {"reward": Field("float32", late=True)}


@pytest.mark.device
def test_ragged_rows_go_in_pass_from_table_to_table_and_come_out(client):
    first, second = create(client), create(client, "u", REWARD)

    @client.graph("g", inputs={"given": first.columns, "flag": "bool"})
    def graph(given, flag):
        stored = first.get(first.append(given))
        chosen = replayring.cond(flag, lambda: stored.fields, lambda: first.scan(n=1).fields)
        return second.get(second.append(chosen))

    assert check(graph(rows([3, 0, 7]), True)) == [3, 0, 7]
    assert check(graph(rows([]), False)) == [3]
    assert graph(rows([1]), True).has["reward"].tolist() == [False]
    with graph.batches(given=rows([4]), flag=True, device="cpu") as results:
        assert check(next(results)) == [4]
        with pytest.raises(InvalidError, match=r"'given\.turn\.logp' is missing"):
            results.set_inputs({"given.turn.ids": [[1]]})


def test_lengths_from_two_places_must_agree(client):
    table = create(client)
    table.append(rows([1, 2]))

    @client.graph("g", inputs={"ids": Field("int32", ragged="own")})
    def graph(ids):
        return table.append({**table.scan(n=2).fields, "turn.ids": ids, "text": ["a", "é"]})

    with pytest.raises(replayring.AbortedError, match="other lengths than the rest of the axis 'tokens'"):
        graph([[1, 2], [3]])
    stored = table.get(graph([[1], [2, 3]]))
    assert (stored["turn.ids"].tolist(), stored["text"]) == ([[1], [2, 3]], ["a", "é"])


def test_traced_results_are_those_of_the_real_replies(client):
    consumers = {"c": {"needs": [], "lease": 60, "passes": 9}, "d": {"needs": [], "passes": 9}}
    table = create(client, more=REWARD, consumers=consumers, groups={"size": 1})
    table.append(rows(range(8)) | {"reward": np.ones(8)})
    uses = [
        lambda: table.sample(2),
        lambda: table.scan(fields=["text"]),
        lambda: table.get([1, 99], fields="reward"),
        lambda: table.update([1], {"reward": [2.0], "turn.ids": [[5]]}),
        lambda: table.consume("c", 2),
        lambda: table.consume("d", 2, budget={"tokens": 100}, fields="turn"),
    ]

    def kinds(batch):
        arrays = {
            name: x.values if isinstance(x, Ragged) else x for name, x in batch.items() if name != "text"
        }
        return {*batch}, {name: (str(x.dtype), x.ndim) for name, x in arrays.items()}

    for number, use in enumerate(uses):
        traced = []
        graph = client.graph(f"g{number}", lambda use=use, traced=traced: traced.append(use()) or traced[0])
        assert kinds(traced[0]) == kinds(use()) == kinds(graph())


def test_a_graph_scores_the_rows_of_a_group_that_another_opened(client):
    consumers = {"score": {"needs": [], "lease": 60}, "train": {"by": "group"}}
    table = create(client, more=REWARD, consumers=consumers, groups={"size": 4, "min": 1})

    @client.graph("fill", inputs={"given": {name: table.columns[name] for name in rows([])}})
    def fill(given):
        group = table.open(1, version=2)
        table.append(given, group=np.concatenate([group, group]))
        return table.seal(group).found

    @client.graph("score", inputs={})
    def score():
        batch = table.consume("score", 2)
        table.renew("score", batch.ids, batch.leases)
        rewards = batch["turn.ids"].lengths.astype("float32")
        return table.ack("score", batch.ids, batch.leases, {"reward": rewards}).found

    train = client.graph("train", lambda: table.consume("train", 1))
    assert (fill(rows([3, 4])).tolist(), score().tolist()) == ([True], [True, True])
    batch = train()
    assert (check(batch), batch["reward"].tolist(), batch.versions.tolist()) == ([3, 4], [3, 4], [2, 2])
    assert score.batches().prefetch == 0
    with pytest.raises(InvalidError, match="could be lost"):
        train.batches(prefetch=1)
