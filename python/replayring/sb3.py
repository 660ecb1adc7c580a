"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms. It needs version 2.7 or later."""

import operator
import sys
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ._adapters import sb3_rows
from ._adapters.home import Home, Url, append_page, check_url, read_pages
from ._adapters.sb3_rows import Rows
from ._data.arrays import Columns
from ._errors import ConflictError, InvalidError
from ._fields import row_bytes
from ._table import Table
from ._writer import Writer

__all__ = ["ReplayBuffer"]

_DRAW_BYTES = 1 << 20  # the most to prefetch: above this, copying the rows costs more than a round trip
_UNSEEN_SHARE = 0.01  # prefetched batches are dropped once this share of the rows is newer than they are

# Pickles from version 0.1.0 name `Rows` by its old module. The alias is in place before pickle looks for it,
# because the buffer's own class is loaded first.
sys.modules["replayring._sb3_rows"] = sb3_rows


class _Connection(NamedTuple):
    home: Home
    table: Table
    writer: Writer


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. It connects when first used.

    The keywords after the star go in `replay_buffer_kwargs`. With no `url` it starts a private server. With
    no `table` it creates a temporary one. One request draws a batch and up to `prefetch` more. Set
    `frame_stack` to the length of the observations' first axis to store each frame only once.

    `model.save` writes those keywords to its file, so the token comes from REPLAYRING_TOKEN instead.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        url: Url = None,
        table: str | None = None,
        ca_file: str | None = None,
        prefetch: int = 31,
        frame_stack: int | None = None,
        **others: Any,
    ) -> None:
        _refuse(others, optimize_memory_usage)
        check_url(url)
        for name, value, least in (("n_steps", n_steps, 1), ("prefetch", prefetch, 0)):
            if operator.index(value) < least:
                raise InvalidError(f"{name} is {value}, want at least {least}")
        if n_steps > 1 and gamma is None:
            raise InvalidError(
                "n_steps needs gamma in replay_buffer_kwargs, since the model does not pass its own"
            )
        steps = max(int(buffer_size) // n_envs, 1)
        # Skip ReplayBuffer.__init__, which would allocate arrays for all the rows.
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, 1.0 if gamma is None else float(gamma)
        self.url, self.table_name, self.ca_file = url, table, ca_file
        self._prefetch, self._frame_stack = prefetch, frame_stack
        self._rows = Rows(observation_space, action_space, n_steps, frame_stack)
        self._connection: _Connection | None = None
        self._loaded: list[Columns] = []  # from a pickle, until the first use
        self._drawn: deque[Columns] = deque()
        self._steps = 0
        self._held = self._unseen = 0  # rows at the last draw, and rows added since

    def __getstate__(self) -> dict[str, Any]:
        """Holds the rows and settings as plain data: no connection, no token and no private class."""
        loaded = read_pages(self.table) if self._connection or self._joins_table() else self._loaded
        return {**vars(self), "_connection": None, "_loaded": loaded, "_drawn": deque(), "_rows": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if old_rows := state["_rows"]:  # saved by version 0.1.0
            self._frame_stack = old_rows.definition.get("frames", {}).get("stack")
        self._rows = Rows(self.observation_space, self.action_space, self.n_steps, self._frame_stack)

    @property
    def table(self) -> Table:
        """The table, with every row that was added."""
        _, table, writer = self._connect()
        writer.flush()
        return table

    def size(self) -> int:
        """Returns the steps stored, each of which is a row for every environment."""
        return self.table.size() // self.n_envs

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        count = self.n_envs
        if self.handle_timeout_termination:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        else:
            truncated = np.zeros(count, bool)
        others = {"action": action, "reward": reward, "terminated": done, "truncated": truncated}
        columns = self._rows.columns(obs, next_obs, others, count, self._steps)
        columns["terminated"] = columns["terminated"] > truncated  # done, and not by a time limit
        writer = self._connect().writer
        if count == 1:
            writer.add({name: column[0] for name, column in columns.items()})  # a fraction of extend's cost
        else:
            writer.extend(columns, streams=writer.stream + np.arange(count))
        self._steps += 1
        self._unseen += count
        self.pos, self.full = self._steps % self.buffer_size, self._steps >= self.buffer_size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Returns ReplayBufferSamples, or DictReplayBufferSamples. NumPy's global seed decides the rows."""
        is_stale = self._unseen > _UNSEEN_SHARE * self._held
        if is_stale or not self._drawn or len(self._drawn[0]["reward"]) != batch_size:
            self._draw(batch_size)
        batch = self._drawn.popleft()
        rewards, discounts = self._returns(batch, env)
        return (DictReplayBufferSamples if self._rows.is_dict else ReplayBufferSamples)(
            observations=self._tensors(self._normalize_obs(self._rows.obs(batch, "obs"), env)),
            actions=self._tensors(batch["action"]),
            next_observations=self._tensors(self._normalize_obs(self._rows.obs(batch, "next_obs"), env)),
            dones=self._tensors(batch["terminated"][:, None].astype(np.float32)),
            rewards=self._tensors(rewards),
            discounts=None if discounts is None else self._tensors(discounts),
        )

    def reset(self) -> None:
        """Empties the table, also of what others added."""
        self._loaded = []
        self.table.clear()
        self._drawn.clear()
        self._held = self._unseen = self._steps = 0
        super().reset()

    def close(self) -> None:
        """Sends the last rows, and ends a private server or a temporary table. Dropping it does too."""
        self._drawn.clear()
        if self._connection:
            self._connection.home.cleanup.close()

    def _joins_table(self) -> bool:
        """Reports whether this buffer uses a named table that others may fill, with no rows to load."""
        return self.url is not None and self.table_name is not None and not self._loaded

    def _connect(self) -> _Connection:
        if self._connection is None:
            home = Home(self.url, self.table_name, self.ca_file)
            capacity = self.buffer_size * self.n_envs
            table = home.open_table(capacity=capacity, **self._rows.definition)
            if self._loaded and (size := table.size()):
                raise ConflictError(
                    f"table {home.name!r} already holds {size} rows, so the saved ones were not loaded: "
                    "clear it, or set the buffer's table_name to another name or None"
                )
            for page in self._loaded:
                append_page(table, page)
            self._loaded, self._held, self._unseen = [], table.size(), 0
            self._connection = _Connection(home, table, home.cleanup.enter_context(table.writer()))
        return self._connection

    def _draw(self, n: int) -> None:
        """Draws several batches at once. Draws are independent, so slices of one sample are samples too."""
        if n < 1:
            raise InvalidError(f"batch_size is {n}, want at least 1")
        table = self.table
        count = max(1, min(1 + self._prefetch, _DRAW_BYTES // (n * row_bytes(table.fields))))
        rows = table.sample(
            count * n,
            seed=int(np.random.randint(2**63 - 1, dtype=np.int64)),  # noqa: NPY002 (what the model's seed sets)
            n_step=self.n_steps if self.n_steps > 1 else None,
            gamma=1.0 if self.n_steps > 1 else None,
            timeout=None if self._joins_table() else 0,  # wait only if others can add rows
        ).fields
        self._drawn = deque({name: rows[name][i * n : (i + 1) * n] for name in rows} for i in range(count))
        self._held, self._unseen = min(self._held + self._unseen, self.buffer_size * self.n_envs), 0

    def _returns(self, batch: Columns, env: VecNormalize | None) -> tuple[Any, Any]:
        """Returns the normalized n-step rewards, and their discounts if n is above 1."""
        if self.n_steps == 1:
            return self._normalize_reward(batch["reward"][:, None], env), None
        rewards, counts = self._rows.rewards(batch)
        steps = np.arange(self.n_steps, dtype=np.float32)
        terms = self._normalize_reward(rewards, env) * self.gamma**steps * (steps < counts)
        return terms.sum(axis=1, keepdims=True), self.gamma**counts

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self._tensors(array) for key, array in arrays.items()}
        return torch.from_numpy(arrays).to(self.device)


def _refuse(others: dict[str, Any], optimize_memory_usage: bool) -> None:
    if "token" in others:
        raise InvalidError("model.save would write the token to its file: set REPLAYRING_TOKEN instead")
    if others:
        raise TypeError(f"replay_buffer_kwargs holds {', '.join(others)}, which this buffer does not take")
    if optimize_memory_usage:
        raise InvalidError(
            "optimize_memory_usage is True, want False: frame_stack in replay_buffer_kwargs saves that memory"
        )
