"""Reads robomimic's layout, which robosuite, MimicGen, LIBERO and Isaac Lab write too: data/demo_N."""

from collections.abc import Iterator, Sequence
from typing import Any

import h5py
import numpy as np

from .._errors import InvalidError
from .hdf5_arrays import count, single, sources
from .rows import Rows, natural_order
from .transitions import Steps, episode, is_usual, transitions

_ALIASES = {"actions": "action", "rewards": "reward", "dones": "terminated"}


def fits(file: Any) -> bool:
    return isinstance(file.get("data"), h5py.Group) and "observations" not in file


def read(file: Any, fields: Sequence[str] | None, filter_key: str | None) -> Rows:
    demos = sorted(_demos(file, filter_key), key=natural_order)

    def steps() -> Iterator[Steps]:
        for name in demos:
            demo = file["data"][name]
            if not isinstance(demo, h5py.Group) or "actions" not in demo:
                if demo.attrs.get("num_samples") == 0:
                    continue
                raise InvalidError(f"data/{name} lacks 'actions', want a demonstration in robomimic's layout")
            if rows := count(demo, "actions"):
                dones = single(demo, "dones", rows) if "dones" in demo else np.zeros(rows, bool)
                yield episode(f"data/{name}", sources(demo, _ALIASES, ["dones"]), dones)

    # A raw recording has only the simulator's states, from which robomimic extracts the observations.
    is_raw = not any(f"data/{name}/obs" in file for name in demos)
    return transitions(
        steps, fields, _ALIASES, usual=lambda name: is_usual(name) or (is_raw and name == "states")
    )


def _demos(file: Any, filter_key: str | None) -> set[str]:
    if filter_key is None:
        return set(file["data"])
    if filter_key not in (masks := list(file.get("mask", ()))):
        raise InvalidError(f"it has no filter key {filter_key!r}; it has {masks}")
    names = {name.decode() for name in file["mask"][filter_key][()]}
    if absent := sorted(names - set(file["data"])):
        raise InvalidError(f"mask/{filter_key} names {absent[0]!r}, which is not in data")
    return names
