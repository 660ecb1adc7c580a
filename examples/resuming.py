"""Distributed actors, and a learner that resumes from a checkpoint of its model and its buffer.

With no role, this runs a private server, two actors and a learner. It kills the learner after its second
checkpoint, and starts another. The actors never notice.
"""

import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import islice
from os import environ, fsync
from pathlib import Path

import numpy as np

import replayring
from examples.cartpole import service
from examples.cartpole.dqn import Learner, QNetwork
from examples.cartpole.trainer import mean_return
from replayring import gym

ACTORS, ENVS, STEPS_PER_ROUND = 2, 16, 8
BATCH, PUBLISH_EVERY = 128, 50
POLICY = "resuming-policy"


def open_policy(client: replayring.Client) -> replayring.Weights:
    return client.weights(POLICY, {"q": QNetwork.random(np.random.default_rng(0)).weights})


def act(client: replayring.Client, rng: np.random.Generator) -> None:
    """Plays without end. The table's rate limit holds it back while there is no learner."""
    writer, policy = service.open_table(client).writer(), open_policy(client)
    envs = gym.record(service.make_envs(ENVS), writer)
    obs, _ = envs.reset(seed=int(rng.integers(2**63)))
    while True:
        network = QNetwork(policy.fetch()[1]["q"])
        for _ in range(STEPS_PER_ROUND):
            explore = rng.random(ENVS) < np.linspace(0.02, 0.4, ENVS)
            obs, *_ = envs.step(np.where(explore, rng.integers(2, size=ENVS), network.act(obs)))
        writer.flush()


def save(client: replayring.Client, learner: Learner, step: int, folder: Path) -> None:
    """Writes the model last, so that a model's file means that the whole pair is there."""
    older = list(folder.glob("step-*"))
    client.checkpoint(folder / f"step-{step}.rr", tables=[service.NAME], variables=[POLICY])
    with (folder / "model.part").open("wb") as file:
        pickle.dump(learner, file)
        file.flush()
        fsync(file.fileno())
    (folder / "model.part").replace(folder / f"step-{step}.model")
    for path in older:
        if path.stem != f"step-{step}":
            path.unlink()


def resume(client: replayring.Client, folder: Path, rng: np.random.Generator) -> tuple[Learner, int]:
    """Returns the newest saved learner and its step, and takes the server back to that step."""
    step = max((int(path.stem.removeprefix("step-")) for path in folder.glob("step-*.model")), default=0)
    if step == 0:
        return Learner(rng), 0
    client.restore(folder / f"step-{step}.rr", replace=True)
    print(f"resumed at step {step}", flush=True)
    return pickle.loads((folder / f"step-{step}.model").read_bytes()), step


def learn(client: replayring.Client, rng: np.random.Generator, folder: Path, steps: int, every: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    learner, done = resume(client, folder, rng)
    table, policy = service.open_table(client), open_policy(client)
    while done < steps:
        # Closing the iterator sends its last priorities, so that the checkpoint has them.
        with table.batches(BATCH, n_step=3, gamma=0.99, beta=0.4) as batches:
            for batch in islice(batches, min(every, steps - done)):
                batch.update_priorities(learner.learn(batch))
                if (done := done + 1) % PUBLISH_EVERY == 0:
                    policy.publish({"q": learner.online.weights})
        save(client, learner, done, folder)
        rows, score = table.info()["appended"], mean_return(learner.online, 10, rng)
        print(f"saved step {done}: {rows} rows, return {score:.1f}", flush=True)


def demonstrate(steps: int, every: int) -> int:
    for number in signal.SIGINT, signal.SIGTERM:  # so that the blocks below clean up
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with replayring.serve() as client, tempfile.TemporaryDirectory() as folder, ExitStack() as children:

        def start(*words: str) -> "subprocess.Popen[str]":
            command = [sys.executable, "-m", "examples.resuming", *words, f"--url={client.url}"]
            variables = {**environ, "REPLAYRING_TOKEN": client.token, "OPENBLAS_NUM_THREADS": "1"}
            child = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)
            children.enter_context(child)
            children.callback(child.kill)
            return child

        actors = [start("actor", f"--seed={seed}") for seed in range(ACTORS)]
        words = "learner", f"--folder={folder}", f"--every={every}"
        first = start(*words, f"--steps={steps - every}")
        print(*islice(first.stdout or (), 2), sep="", end="")
        first.kill()
        first.wait()
        print("killed the learner", flush=True)
        second = start(*words, f"--steps={steps}")
        for line in second.stdout or ():
            print(line, end="", flush=True)
        print(f"{sum(actor.poll() is None for actor in actors)} actors are still playing")
        return second.wait()


def main() -> None:
    parser = service.command_line(__doc__)
    parser.add_argument("role", nargs="?", choices=["actor", "learner"])
    parser.add_argument("--folder", type=Path, default="checkpoints", help="the learner's")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--every", type=int, default=1000, help="steps between checkpoints")
    options = parser.parse_args()
    if options.role is None:
        sys.exit(demonstrate(options.steps, options.every))
    client, rng = replayring.connect(options.url, token=options.token), np.random.default_rng(options.seed)
    if options.role == "actor":
        act(client, rng)
    else:
        learn(client, rng, options.folder, options.steps, options.every)


if __name__ == "__main__":
    main()
