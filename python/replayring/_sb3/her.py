"""Hindsight experience replay: the library's own relabelling, on arrays that a table backs."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import her
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from .._data.arrays import Array, Columns
from .._errors import InvalidError
from .._table import Table
from .buffer import DictReplayBuffer, ReplayBuffer
from .ring import Ring
from .rows import FLAGS, STREAM

_Library: Any = her.HerReplayBuffer
_OPTIONS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


class HerReplayBuffer(her.HerReplayBuffer, DictReplayBuffer):
    """Stands in for HerReplayBuffer, and takes ReplayBuffer's `url`, `table`, `ca_file` and `frame_stack`.

    The library finds an episode in one environment's column of its arrays. That fails for rows that this
    buffer found in its table, or that another number of environments added. So those are indexed apart, as
    one column that has their episodes end to end.
    """

    __module__ = "replayring.sb3"  # which saved files name

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space[Any],
        env: VecEnv,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        *others: Any,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        **options: Any,
    ) -> None:
        flags = (optimize_memory_usage, handle_timeout_termination)[len(others) :]
        own = {name: options.pop(name) for name in _OPTIONS if name in options}
        super().__init__(
            buffer_size, observation_space, action_space, env, device, n_envs, *others, *flags, **own
        )
        if options.get("on_gpu"):
            raise InvalidError("on_gpu is set, but HerReplayBuffer relabels its rows on the host")
        self._configure(**options)
        self.n_steps = 1  # the rewards of later steps would belong to the old goal
        self._indexed = 0  # the step up to which the library's index of episodes is right
        self._found: Columns = {}  # the index of the other rows

    def __getstate__(self) -> dict[str, Any]:
        state = ReplayBuffer.__getstate__(self)
        del state["env"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        ReplayBuffer.__setstate__(self, {**state, "env": None})

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        if self._may_change_envs and np.size(done) != self.n_envs:
            kept = np.roll(self.infos, -self.pos, 0) if self.full else self.infos[: self.pos]
            self._follow_envs(done)
            self._index()
            count = min(self._indexed, self.buffer_size) * self.n_envs
            slots = (self._indexed * self.n_envs - 1 - np.arange(min(count, kept.size))) % self.infos.size
            self.infos.reshape(-1)[slots] = kept.ravel()[::-1][: len(slots)]
        self._catch_up()
        pos = self.pos
        super().add(obs, next_obs, action, reward, done, infos)
        if self._found:
            self._found["place"][pos] = -1
        self._indexed += 1

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        self._look_for_model(self._connect())

        def sample() -> Any:
            self._catch_up()
            return _Library.sample(self, batch_size, env)

        return self._by_positions(sample)

    def reset(self) -> None:
        super().reset()
        self._index()

    def truncate_last_trajectory(self) -> None:
        self._catch_up()
        super().truncate_last_trajectory()

    def _sample_goals(self, batch_indices: Array, env_indices: Array) -> Array:
        if not self._found:
            return super()._sample_goals(batch_indices, env_indices)
        places, goals = self._found["place"][batch_indices, env_indices], self._found["goal"]
        column = SimpleNamespace(
            ep_start=self._found["start"][:, None],
            ep_length=self._found["length"][:, None],
            next_observations={"achieved_goal": goals[:, None]},
            buffer_size=len(goals),
            goal_selection_strategy=self.goal_selection_strategy,
        )
        own, chosen = places < 0, np.empty((len(places), *goals.shape[1:]), goals.dtype)
        chosen[own] = super()._sample_goals(batch_indices[own], env_indices[own])
        chosen[~own] = _Library._sample_goals(column, places[~own], np.zeros_like(places[~own]))
        return chosen

    def _catch_up(self) -> None:
        if self._count_steps() != self._indexed:
            self._index()

    def _index(self) -> None:
        """Indexes the table's whole episodes anew."""
        ring, goal = self._connect(), "next_obs" + self._rows.suffixes["achieved_goal"]
        ring.refresh()
        rows, shape = ring.scan([*FLAGS, goal]), ring.grid.shape
        if self.infos.shape != shape:
            self.infos = np.array([{} for _ in range(ring.grid.size)]).reshape(shape)
        # To the library, each of these rows is an episode by itself, so that overwriting it affects no other.
        self.ep_start, self.ep_length = ring.grid // self.n_envs, np.zeros_like(ring.grid)
        self._current_ep_start, self._found = np.full(self.n_envs, self.pos), {}
        if rows:
            order = np.argsort(rows["_stream"], kind="stable")
            streams, is_done = rows["_stream"][order], (rows[FLAGS[0]] | rows[FLAGS[1]])[order]
            ends = np.flatnonzero(is_done | np.append(streams[1:] != streams[:-1], True))
            lengths, slots = np.diff(ends, prepend=-1), rows["_slot"][order]
            self.ep_length.flat[slots] = np.repeat(is_done[ends], lengths)
            self._found = {
                "place": np.full(shape, -1),
                "start": np.repeat(ends + 1 - lengths, lengths),
                "length": np.repeat(lengths, lengths),
                "goal": rows[goal][order],
            }
            self._found["place"].flat[slots] = np.arange(len(slots))
        self._indexed = ring.steps

    def _definition(self, step: Columns | None) -> dict[str, Any]:
        definition = super()._definition(step)
        definition["fields"][STREAM] = "int64"
        return definition

    def _check_table(self, table: Table) -> None:
        if not (table._spec.has_episodes or STREAM in table.fields):
            raise InvalidError(f"table {table.name!r} has no episodes, from which hindsight takes its goals")

    def _take_up(self, ring: Ring) -> None:
        super()._take_up(ring)
        if self.ep_length.shape != (ring.length, ring.n_envs):
            self._indexed = -1
