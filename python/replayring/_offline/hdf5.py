"""Opens an HDF5 file, and hands it to the reader of its layout: robomimic's, d3rlpy's or D4RL's."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import h5py

from .._errors import InvalidError, MalformedError
from . import d3rlpy, d4rl, robomimic
from .rows import Rows


@contextmanager
def read(
    path: Any, fields: Sequence[str] | None, episode_steps: int | None = None, filter_key: str | None = None
) -> Iterator[Rows]:
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise InvalidError("there is no such file")
    if not h5py.is_hdf5(path):
        with open(path, "rb") as other:
            raise MalformedError(f"want HDF5, but the file starts with {other.read(40)!r}")
    with h5py.File(path, "r") as file:
        if "episode_0" in file:
            raise InvalidError("it is part of a Minari dataset: import that, by its folder")
        layout = next((each for each in (robomimic, d3rlpy) if each.fits(file)), d4rl)
        # d3rlpy's flat layout is a kind of D4RL's, as long as each reward is in its action's row.
        is_flat = "discrete_action" in file and "version" in file
        if d4rl.says_more_than_d3rlpy(file) or (is_flat and episode_steps is not None):
            layout = d4rl
        if filter_key is not None and layout is not robomimic:
            raise InvalidError("it is not in robomimic's layout, so leave out --filter-key")
        if episode_steps is not None and layout is not d4rl:
            raise InvalidError("it marks its own episodes, so leave out --episode-steps")
        if layout is robomimic:
            yield robomimic.read(file, fields, filter_key)
        else:
            yield d4rl.read(file, fields, episode_steps) if layout is d4rl else d3rlpy.read(file, fields)
