"""Holds the newest steps as bytes, so that `add` costs the training loop no more than the library's does."""

import struct
import threading
from typing import Any

import numpy as np

from .._data.arrays import Columns
from .._fields import row_bytes
from .._transport import fork
from .rows import Rows

_MOST_BYTES, _MOST_ROWS = 1 << 20, 1024


class Stage:
    """Takes only steps that need no conversion, and so can never be refused later.

    Its rows wait until it is full or the buffer is read. So it is closed if anyone else may read the table.
    """

    def __init__(self, rows: Rows, n_envs: int) -> None:
        self.steps: list[tuple[bytes, ...]] = []
        self.limit = min(_MOST_ROWS, _MOST_BYTES // row_bytes(rows.fields)) // n_envs
        self._fields, self._is_dict, self._none = rows.fields, rows.is_dict, bytes(n_envs)
        self._leaves = [
            (key, np.dtype(field.dtype), {(n_envs, *field.shape), *[(n_envs,)] * (field.shape == (1,))})
            for key, suffix in rows.suffixes.items()
            for field in [rows.fields["obs" + suffix]]
        ]
        self._names = [name + suffix for suffix in rows.suffixes.values() for name in ("obs", "next_obs")]
        action = rows.fields["action"]
        self._others = np.dtype(action.dtype), n_envs * action.shape[0], (n_envs,), np.dtype(bool), (n_envs,)
        self._pack_rewards = struct.Struct(f"={n_envs}f").pack
        self.lock = threading.RLock()  # one thread may add while another samples
        fork.watch(self)

    def _after_fork(self) -> None:
        self.steps, self.limit = [], 0  # the parent sends those steps
        self.lock = threading.RLock()

    def take(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any, timeouts: bool
    ) -> bool:
        """Reports whether it took the step. `timeouts` says whether time limits are told from true ends."""
        try:
            if (action.dtype, action.size, reward.shape, done.dtype, done.shape) != self._others:
                return False
            step = []
            for key, dtype, shapes in self._leaves:
                for leaf in (obs[key], next_obs[key]) if self._is_dict else (obs, next_obs):
                    if leaf.dtype != dtype or leaf.shape not in shapes:
                        return False
                    step.append(leaf.tobytes())
            ends, limits = done.tobytes(), self._none
            if timeouts:
                limits = bytes([bool(info.get("TimeLimit.truncated")) for info in infos])
            if len(limits) != len(ends) or (ends != self._none and not self._has_plain_ends(infos)):
                return False
            self.steps.append((*step, action.tobytes(), self._pack_rewards(*reward.tolist()), ends, limits))
        except (AttributeError, KeyError, OverflowError, struct.error):
            return False
        return True

    def _has_plain_ends(self, infos: Any) -> bool:
        """Reports whether the model had no last observation to cast or broadcast."""
        for info in () if isinstance(infos, dict) else infos:
            if (last := info.get("terminal_observation")) is not None:
                for key, dtype, shapes in self._leaves:
                    leaf = np.asarray(last[key] if self._is_dict else last)
                    if leaf.dtype != dtype or (len(self._none), *leaf.shape) not in shapes:
                        return False
        return True

    def columns(self) -> Columns:
        names, columns = [*self._names, "action", "reward", "terminated", "truncated"], {}
        for name, pieces in zip(names, zip(*self.steps, strict=True), strict=True):
            field = self._fields[name]
            columns[name] = np.frombuffer(b"".join(pieces), field.dtype).reshape(-1, *field.shape)
        columns["terminated"] = columns["terminated"] > columns["truncated"]
        return columns
