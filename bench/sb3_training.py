"""Trains Stable-Baselines3's DQN and SAC with their own buffer and with ours, and compares the speed."""

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from .results import at_least, ratio
from .system import BUILD, REPLAYRING

OURS, THEIRS = "replayring", "own buffer"
# A shared machine's speed drifts by a third within seconds, so turns are short.
TURNS, EVALUATIONS, EPISODES = 100, 10, 5
LEAST_RATIO = 0.97
QUICK_STEPS = 300


class Case(NamedTuple):
    algorithm: str
    env: str
    steps: int
    learned: float | None  # the return that some evaluation must reach
    settings: dict[str, Any]


DQN = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.04,
}
SAC = {"learning_rate": 3e-3, "batch_size": 128, "gamma": 0.98, "tau": 0.02}
CASES = {
    "dqn": Case("DQN", "CartPole-v1", 40_000, 195, {**DQN, "policy_kwargs": {"net_arch": [256, 256]}}),
    "sac": Case("SAC", "Pendulum-v1", 4000, -300, {**SAC, "policy_kwargs": {"net_arch": [64, 64]}}),
    # Too short to learn, but its small network leaves the buffer the largest share of a step.
    "dqn-defaults": Case("DQN", "CartPole-v1", 20_000, None, {}),
}


@dataclass
class Run:
    """One side's seconds in each turn, and its evaluation returns: untrained, then at even intervals."""

    seconds: list[float] = field(default_factory=list)
    returns: list[float] = field(default_factory=list)


def _train(case: Case, side: str, seed: int, episodes: int, judge: Connection) -> None:
    """Makes one call of learn, which stops after each turn's steps until the judge lets it go on."""
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    from replayring.sb3 import ReplayBuffer

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, case.algorithm)(
        "MlpPolicy",
        case.env,
        seed=seed,
        device="cpu",
        replay_buffer_class=ReplayBuffer if side == OURS else None,
        **case.settings,
    )
    trial = make_vec_env(case.env, episodes)

    def end_turn(seconds: float) -> float:
        scores = []
        if model.num_timesteps % (case.steps // EVALUATIONS) == 0:
            trial.seed(seed + 1)
            scores.append(float(evaluate_policy(model, trial, episodes)[0]))
        judge.send((seconds, scores))
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [judge.recv()])  # which moves this thread there
        os.sched_setaffinity(0, cores)
        return time.perf_counter()

    began = end_turn(0)

    def on_step(*_: Any) -> bool:
        nonlocal began
        if model.num_timesteps % (case.steps // TURNS) == 0:
            stored = model.replay_buffer.size()  # which waits for the rows that are on their way
            if stored != model.num_timesteps - 1:
                raise RuntimeError(f"{side} holds {stored} rows after {model.num_timesteps - 1} steps")
            began = end_turn(time.perf_counter() - began)
        return True

    model.learn(case.steps, on_step)


def _race(case: Case, sides: list[str], seed: int, episodes: int) -> dict[str, Run]:
    context, runs, pipes = multiprocessing.get_context("spawn"), {side: Run() for side in sides}, {}
    with ExitStack() as cleanup:
        for side in sides:
            pipes[side], theirs = context.Pipe()
            process = context.Process(target=_train, args=(case, side, seed, episodes, theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        for side in sides:
            runs[side].returns += pipes[side].recv()[1]
        for _ in range(TURNS):
            core = random.choice([*os.sched_getaffinity(0)])  # cores differ too, so both start on one
            for side in random.sample(sides, len(sides)):
                pipes[side].send(core)
                seconds, scores = pipes[side].recv()
                runs[side].seconds.append(seconds)
                runs[side].returns += scores
    return runs


def _report(name: str, case: Case, runs: dict[str, Run], is_judged: bool) -> str:
    def judged(target: str, met: bool | None) -> str:
        return f" ({target}: {'met' if met else 'MISSED'})" if is_judged else ""

    lines = [
        f"## {name}: {case.algorithm} on {case.env}, {case.steps:,} steps\n",
        "| buffer | steps a second | return: untrained, then at each tenth | best |",
        "| --- | --- | --- | --- |",
    ]
    for side, run in runs.items():
        returns, best = " ".join(f"{score:.0f}" for score in run.returns), max(run.returns[1:])
        verdict = "" if case.learned is None else judged(f"at least {case.learned:g}", best >= case.learned)
        lines.append(f"| {side} | {case.steps / sum(run.seconds):,.0f} | {returns} | {best:.0f}{verdict} |")
    if THEIRS in runs:
        theirs, ours = runs[THEIRS].seconds, runs[OURS].seconds
        turns = ratio(theirs, ours)
        speed = at_least("speed", turns, LEAST_RATIO)
        lines.append(
            f"\nOur speed over theirs is {turns.median:.3f}{judged(speed.target, speed.met)}, with quartiles "
            f"{turns.low:.3f} and {turns.high:.3f}. Over the whole run it is {sum(theirs) / sum(ours):.3f}."
        )
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.sb3_training", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="all by default; may be repeated")
    parser.add_argument("--size", choices=["full", "quick"], default="full", help="only full judges")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true", help="train only with our buffer")
    parser.add_argument("--out", type=Path, default=BUILD, help="for sb3_training.md and sb3_training.json")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ["REPLAYRING_BIN"] = REPLAYRING
    sides, is_full = [OURS] if options.no_peers else [THEIRS, OURS], options.size == "full"
    reports, figures = [], {}
    for name in options.case or CASES:
        case = CASES[name] if is_full else CASES[name]._replace(steps=QUICK_STEPS)
        try:
            runs = _race(case, sides, options.seed, EPISODES if is_full else 1)
        except (EOFError, ConnectionError):
            sys.exit(f"{name} could not run: a trainer ended early")
        reports.append(_report(name, case, runs, is_full))
        figures[name] = {side: asdict(run) for side, run in runs.items()}
        print(reports[-1], flush=True)
        (options.out / "sb3_training.md").write_text("\n".join(reports))
        (options.out / "sb3_training.json").write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
