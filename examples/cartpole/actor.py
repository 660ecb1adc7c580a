"""Plays CartPole with the newest policy and sends the transitions, until it is stopped."""

import time
from collections.abc import Iterator

import numpy as np

import replayring
from examples.cartpole import service
from examples.cartpole.dqn import QNetwork
from replayring import gym, kafka

ENVS = 16
STEPS_PER_ROUND = 8
EXPLORATION = np.linspace(0.02, 0.4, ENVS)  # each environment's share of random actions


def play(writer: replayring.Writer, policy: replayring.Variable, seed: int) -> Iterator[None]:
    """Plays without end, and yields after each round."""
    rng = np.random.default_rng(seed)
    envs = gym.record(service.make_envs(ENVS), writer)
    obs, _ = envs.reset(seed=int(rng.integers(2**63)))
    while True:
        weights, version = policy.get()
        network = QNetwork(weights)
        for _ in range(STEPS_PER_ROUND):
            explore = (rng.random(ENVS) < EXPLORATION) | (version == 0)
            obs, *_ = envs.step(np.where(explore, rng.integers(2, size=ENVS), network.act(obs)))
        writer.flush()  # over HTTP, this waits while the actors are ahead of the trainer
        yield


def wait_for_source(client: replayring.Client, rejected: int) -> None:
    """Waits until the server has read the topic, and raises if it has rejected more records than these.

    Kafka takes any backlog, so the table's rate limit holds back only the source. An actor that did not wait
    would fill the topic with an old policy's rows.
    """
    while True:
        status = client.source(service.NAME)
        if status["state"] == "failed" or status["rejected"] > rejected:
            raise RuntimeError(f"the server refuses the topic {service.NAME!r}: {status['last_error']}")
        if status["state"] == "running" and status["lag"] == 0:
            return
        time.sleep(0.02)


def main() -> None:
    parser = service.command_line(__doc__)
    parser.add_argument("--brokers", metavar="HOST:PORT,...", help="send the rows through Kafka")
    options = parser.parse_args()
    client = replayring.connect(options.url, token=options.token)
    table = service.open_table(client)
    rejected = client.source(service.NAME)["rejected"] if options.brokers else 0
    writer = kafka.writer(options.brokers, service.NAME, table) if options.brokers else table.writer()
    for _ in play(writer, service.open_policy(client), options.seed):
        if options.brokers:
            wait_for_source(client, rejected)


if __name__ == "__main__":
    main()
