"""Reads the .npz of the imitation library, whose trajectories each have one more observation than steps."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from .._errors import InvalidError
from .rows import Rows
from .transitions import Source, Steps, episode, only_last, transitions

_ALIASES = {"acts": "action", "rews": "reward", "terminal": "terminated"}


@contextmanager
def read(path: Any, fields: Sequence[str] | None) -> Iterator[Rows]:
    with np.load(os.path.expanduser(path)) as file:  # its infos are pickles, and are never loaded
        obs, acts, terminal, rews = file["obs"], file["acts"], file["terminal"], file.get("rews")
        left_out = sorted(file.keys() - {"obs", "indices", *_ALIASES})
        bounds = [0, *file["indices"].tolist(), len(acts)]  # `indices` has the start of all but the first
    if bounds != sorted(bounds) or len(terminal) != len(bounds) - 1 or len(obs) != len(acts) + len(terminal):
        raise InvalidError(
            f"its {len(obs)} obs, {len(acts)} acts, {len(terminal)} terminal and {len(bounds) - 2} indices "
            "do not make trajectories as the imitation library saves them"
        )
    if rews is not None:
        Source("rews", rews).check(len(acts))

    def steps() -> Iterator[Steps]:
        for i, (start, end) in enumerate(pairwise(bounds)):
            found = {
                "obs": Source("obs", obs[start + i : end + i]),
                "next_obs": Source("obs", obs[start + i + 1 : end + i + 1]),
                "action": Source("acts", acts[start:end]),
            }
            if rews is not None:
                found["reward"] = Source("rews", rews[start:end], "float32")
            if end > start:
                yield episode(f"trajectory {i}", found, only_last(end - start, terminal[i]))

    if left_out and fields is None:
        warnings.warn(f"left out {', '.join(left_out)}: only transitions are imported", stacklevel=1)
    yield transitions(steps, fields, _ALIASES)
