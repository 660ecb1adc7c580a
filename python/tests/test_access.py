"""The client under each role, over TLS, by HTTP and by shared memory."""

import numpy as np
import pytest
import trustme

import replayring
from replayring import offline

CONFIG = """
tables:
  replay: {capacity: 100, fields: {x: {dtype: int64}}, sampler: {kind: prioritized}}
  other: {capacity: 100, fields: {x: {dtype: int64}}}
variables:
  weights: {dtype: float32, shape: [2]}
tokens:
  actor: {secret: actor-secret, role: append, tables: [replay], variables: [weights]}
  viewer: {secret: viewer-secret, role: read}
  trainer: {secret: trainer-secret, role: train, tables: [replay], variables: [weights]}
  owner: {secret: owner-secret, role: admin}
"""


def forbidden(call, *arguments, **keywords):
    with pytest.raises(replayring.ForbiddenError) as refusal:
        call(*arguments, **keywords)
    assert "secret" not in str(refusal.value)


@pytest.fixture(params=["http", "tcp", "auto"])
def connect_as(request, start_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    (tmp_path / "c.yaml").write_text(CONFIG)
    tls = tmp_path / "tls.pem"
    url = start_server("--config", tmp_path / "c.yaml", "--tls-cert", tls, "--tls-key", tls).url
    return lambda name: replayring.connect(
        url, token=f"{name}-secret", ca_file=tmp_path / "ca.pem", transport=request.param
    )


def test_each_role_can_do_its_job_and_no_more(connect_as):
    actor, viewer, trainer, owner = map(connect_as, ["actor", "viewer", "trainer", "owner"])

    table = actor.create_table("replay", capacity=100, fields={"x": "int64"}, sampler="prioritized")
    with table.writer() as writer:
        for x in range(4):
            writer.add({"x": x})
    assert actor.tables() == ["replay"]
    forbidden(table.sample, 1)
    forbidden(actor.table, "other")
    forbidden(actor.variable("weights").assign, [1, 1])

    table = viewer.table("replay")
    for _, batch in zip(range(3), table.batches(2), strict=False):
        assert batch["x"].tolist() == batch.ids.tolist()
    forbidden(table.append, {"x": 9})
    forbidden(table.update, [0], priority=[9])

    table = trainer.table("replay")
    table.update([0, 1, 2, 3], priority=[3, 3, 3, 3])
    with table.batches(64) as batches:
        next(batches).update_priorities(np.full(64, 5))
    trainer.variable("weights", np.zeros(2, np.float32)).assign([1, 2])
    assert actor.variable("weights").read().tolist() == [1, 2]
    assert viewer.table("replay").get([0, 1, 2, 3])["_priority"].max() == 5
    forbidden(table.clear)
    forbidden(trainer.create_table, "more", capacity=1, fields={"x": "int64"})

    def bump(client):
        weights = client.variable("weights")
        return client.graph("bump", lambda: {"new": weights.assign_add(1.0).new})

    forbidden(bump, trainer)
    bump(owner)
    assert bump(trainer)()["new"].tolist() == [2, 3]
    forbidden(viewer.graph, "bump")
    owner.table("replay").clear()


def test_only_a_trainer_passes_a_rate_limit_by(start_server, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    url = start_server("--config", tmp_path / "c.yaml").url
    actor, trainer, owner = (
        replayring.connect(url, token=f"{name}-secret") for name in ("actor", "trainer", "owner")
    )
    np.savez(path := tmp_path / "a.npz", x=[1, 2, 3])
    assert offline.import_file(actor, "replay", path).size() == 3
    table = owner.table("replay")
    table.tune(rate_limit={"samples_per_insert": 8, "tolerance": 1})
    owner.graph("fill", lambda x: {"id": table.append({"x": x}, offline=True)}, inputs=table.columns)

    forbidden(actor.table("replay").append, {"x": 1}, offline=True)
    forbidden(offline.import_file, actor, "replay", path)
    forbidden(actor.graph, "fill")
    offline.import_file(trainer, "replay", path)
    trainer.graph("fill")(x=[4])
    assert (table.size(), table.info()["balance"]) == (7, 0)


def test_a_readers_priorities_are_refused_aloud(connect_as):
    connect_as("actor").table("replay").append({"x": [1, 2]})
    table = connect_as("viewer").table("replay")

    def train():
        with table.batches(2) as batches:
            for _ in range(20):
                next(batches).update_priorities([5, 5])

    forbidden(train)
    assert table.get([0, 1])["_priority"].tolist() == [1, 1]
