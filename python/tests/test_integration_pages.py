"""Runs the examples of the pages about other libraries."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

INTRODUCTION, PORT_FROM = {}, {}
for name in "libraries", "migrating", "stable-baselines3", "torchrl":
    page = (Path(__file__).parents[2] / f"docs/guide/{name}.md").read_text(encoding="utf-8")
    INTRODUCTION[name], *ports = re.split(r"^## Coming from ", page, flags=re.MULTILINE)
    PORT_FROM |= {section.split()[0].lower(): section for section in ports}


def examples(section, server):
    text = section.replace("http://127.0.0.1:7420", server.url)
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run(code):
    """Returns the names that the code made, with any buffer among them closed."""
    names = {}
    exec(code, names)
    for buffer in names.get("buffer"), getattr(names.get("model"), "replay_buffer", None):
        if hasattr(buffer, "close"):
            buffer.close()
    return names


def test_the_examples_of_the_integrations_run(client, server):
    *others, jax = examples(INTRODUCTION["libraries"], server)
    run("\n".join(others))
    table = client.table("replay")
    updated = table.scan().priorities
    assert (updated != 1).any()
    # JAX starts threads that would make the forks of later tests unsafe.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(exec, jax, {"table": table}).result()
    assert (table.scan().priorities != updated).any()


def test_the_example_of_stable_baselines3_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = examples(INTRODUCTION["stable-baselines3"], server)
    assert run(example)["model"].num_timesteps == 200


def test_both_sides_of_torchrl_give_the_same_kind_of_result(client, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run("\n".join(examples(INTRODUCTION["torchrl"], server)))
    theirs, ours = (run(code)["sample"] for code in examples(PORT_FROM["torchrl"], server))
    assert (type(ours), ours.shape) == (type(theirs), theirs.shape)


@pytest.mark.parametrize("library", ["cpprb", "reverb"])
def test_our_side_runs(server, library):
    _, ours = examples(PORT_FROM[library], server)
    assert len(run(ours)["batch"].weights) == 32
