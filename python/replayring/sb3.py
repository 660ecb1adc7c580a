"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms. It needs version 2.7 or later."""

import copy
import operator
import sys
from collections import deque
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from ._adapters import sb3_rows
from ._adapters.home import Home, Url, check_url
from ._adapters.pages import check_room, read_pages, write_pages
from ._adapters.sb3_rows import Rows, Tails
from ._data.arrays import Columns
from ._errors import ConflictError, InvalidError, logger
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


class _OccupiedError(ConflictError):
    """Saved rows were not loaded, because `table` holds others."""

    table: Table


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. It connects when first used.

    The keywords after the star go in `replay_buffer_kwargs`. With no `url` it starts a private server. With
    no `table` it creates a temporary one. One request draws a batch and up to `prefetch` more. Set
    `frame_stack` to the number of frames on the observations' first axis to store each of them only once.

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
        if type(self)._get_samples is not ReplayBuffer._get_samples:
            raise TypeError(
                f"{type(self).__name__} overrides _get_samples, which is never called: override sample"
            )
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
        self._tails: Tails = {}
        self._steps = 0
        self._held = self._unseen = 0  # rows at the last draw, and rows added since

    def __getstate__(self) -> dict[str, Any]:
        """Holds the rows and settings as plain data: no connection, no token and no private class."""
        loaded = (
            read_pages(self._flushed_table()) if self._connection or self._joins_table() else self._loaded
        )
        transient: dict[str, Any] = {"_connection": None, "_drawn": deque(), "_rows": None, "_tails": {}}
        return {**vars(self), **transient, "_loaded": loaded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _tails={})
        if old_rows := state["_rows"]:  # saved by version 0.1.0
            self._frame_stack = old_rows.definition.get("frames", {}).get("stack")
        self._rows = Rows(self.observation_space, self.action_space, self.n_steps, self._frame_stack)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReplayBuffer":
        """The copy gets a temporary table, even if this buffer's has a name."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy({**self.__getstate__(), "table_name": None}, memo))
        return twin

    @property
    def table(self) -> Table:
        """The table, with every row that was added.

        If its rows keep saved ones from being loaded, it is returned as it is, so that it can be cleared.
        """
        try:
            return self._flushed_table()
        except _OccupiedError as error:
            logger.warning("%s", error)
            return error.table

    def size(self) -> int:
        """Returns the steps stored, each of which is a row for every environment."""
        return self._flushed_table().size() // self.n_envs

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        # The tails are put back last, so after an error or Ctrl-C every environment takes a new stream.
        tails, self._tails = self._tails, {}
        count = self.n_envs
        columns = self._columns(obs, next_obs, action, reward, done, infos)
        writer = self._connect().writer
        envs = range(writer.stream, writer.stream + count)  # a forked writer has other numbers
        streams = self._rows.link(columns, envs, tails) if self.n_steps > 1 else envs
        if count == 1:  # `add` has a fraction of extend's cost
            writer.add({name: column[0] for name, column in columns.items()}, stream=int(streams[0]))
        else:
            writer.extend(columns, streams=np.asarray(streams))
        self._steps += 1
        self._unseen += count
        self.pos, self.full = self._steps % self.buffer_size, self._steps >= self.buffer_size
        self._tails = tails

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
        self._flushed_table().clear()
        self._drawn.clear()
        self._held = self._unseen = self._steps = 0
        super().reset()

    def close(self) -> None:
        """Sends the last rows, and ends a private server or a temporary table. Dropping it does too."""
        self._drawn.clear()
        if self._connection:
            self._connection.home.close()

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> NoReturn:
        raise TypeError("this buffer's rows have ids, not positions: call sample, or buffer.table.get")

    def _columns(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> Columns:
        if self.handle_timeout_termination:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        else:
            truncated = np.zeros(self.n_envs, bool)
        others = {"action": action, "reward": reward, "terminated": done, "truncated": truncated}
        columns = self._rows.columns(obs, next_obs, others, self.n_envs, self._steps)
        columns["terminated"] = columns["terminated"] > truncated  # done, and not by a time limit
        for env, info in enumerate(infos if isinstance(infos, list | tuple) else ()):  # CleanRL's is a dict
            if (last := info.get("terminal_observation")) is not None:
                self._rows.check_last_obs(last, columns, env)
        return columns

    def _flushed_table(self) -> Table:
        _, table, writer = self._connect()
        writer.flush()
        return table

    def _joins_table(self) -> bool:
        """Reports whether this buffer uses a named table that others may fill, with no rows to load."""
        return self.url is not None and self.table_name is not None and not self._loaded

    def _connect(self) -> _Connection:
        if self._connection is None:
            home = Home(self.url, self.table_name, self.ca_file)
            table = home.open_table(capacity=self.buffer_size * self.n_envs, **self._rows.definition)
            if self._loaded:
                self._load(home, table)
            self._held, self._unseen = table.size(), 0
            writer = home.cleanup.enter_context(table.writer())
            self._connection, self._loaded = _Connection(home, table, writer), []
        return self._connection

    def _load(self, home: Home, table: Table) -> None:
        if size := table.size():
            error = _OccupiedError(
                f"table {home.name!r} already holds {size} rows, so the saved ones were not loaded: "
                "call buffer.table.clear(), or set buffer.table_name to another name or None"
            )
            error.table = table
            raise error
        pages = self._loaded
        check_room(pages, home.client, self.buffer_size * self.n_envs)
        if self.n_steps > 1:  # pages do not record gaps, such as those that removed rows leave
            tails: Tails = {}
            pages = [
                page | {"_stream": self._rows.link(page, page["_stream"].tolist(), tails)} for page in pages
            ]
        write_pages(pages, home.client, home.name)

    def _draw(self, n: int) -> None:
        """Draws several batches at once. Draws are independent, so slices of one sample are samples too."""
        if n < 1:
            raise InvalidError(f"batch_size is {n}, want at least 1")
        table = self._flushed_table()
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
        return self.to_torch(arrays, copy=False)


def _refuse(others: dict[str, Any], optimize_memory_usage: bool) -> None:
    if "token" in others:
        raise InvalidError("model.save would write the token to its file: set REPLAYRING_TOKEN instead")
    if others:
        raise TypeError(f"replay_buffer_kwargs holds {', '.join(others)}, which this buffer does not take")
    if optimize_memory_usage:
        raise InvalidError(
            "optimize_memory_usage is True, want False: frame_stack in replay_buffer_kwargs saves that memory"
        )
