"""The buffer that the public classes share."""

import copy
import operator
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from .._adapters.home import Home, Url, check_url
from .._data.arrays import Columns
from .._errors import InvalidError, NotReadyError, logger
from .._fields import row_bytes
from .._table import Table
from . import frames
from .arrays import DictOfArrays, FlagArray, TableArray
from .callers import calling_model
from .first_release import upgrade
from .opening import SCALED, OccupiedError, Saved, find_table, has_env_actions, open_table
from .ring import GoneError, Ring
from .rows import Rows, cast
from .saving import SavedRows

_DRAW_BYTES = 1 << 20  # the most to prefetch: above this, copying the rows costs more than a round trip
_UNSEEN_SHARE = 0.01  # prefetched batches are dropped once this share of the rows is newer than they are
_ATTEMPTS = 20  # of a sample by positions, whose oldest rows another writer may evict meanwhile

_Key = tuple[int, bool, int, float]  # of a draw: the batch size, whether it is on the GPU, n_steps and gamma


def _array(name: str) -> Any:
    def get(buffer: "ReplayBuffer") -> Any:
        rows, connect = buffer._rows, buffer._connect
        if name in ("dones", "timeouts"):
            return FlagArray(connect, name)
        if name in rows.fields:
            return TableArray(connect, name, rows.fields[name])
        leaves = {key: name + suffix for key, suffix in rows.suffixes.items()}
        return DictOfArrays(
            {key: TableArray(connect, leaf, rows.fields[leaf]) for key, leaf in leaves.items()}
        )

    return property(get, lambda buffer, value: get(buffer).assign(value))


class _Drawn:
    """Batches that one request drew. Draws are independent, so slices of one sample are samples too."""

    def __init__(self, ring: Ring, parts: Columns, key: _Key) -> None:
        self.parts, self.key, self.changes = parts, key, ring.changes
        self.used, self.count = 0, len(parts["reward"]) // key[0]
        self.last_step = ring.steps + int(_UNSEEN_SHARE * min(ring.steps, ring.length))


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for ReplayBuffer, DictReplayBuffer and NStepReplayBuffer. It connects when first used.

    The keywords after the star go in `replay_buffer_kwargs`. With no `url` it starts a private server. With
    no `table` it creates a temporary one. One request draws a batch and up to `prefetch` more. `on_gpu` keeps
    the rows on the model's GPU. `n_steps` and `gamma` are the model's unless they are given.

    `model.save` writes those keywords to its file, so the token comes from REPLAYRING_TOKEN instead.
    """

    __module__ = "replayring.sb3"  # which saved files name

    observations, next_observations = _array("obs"), _array("next_obs")
    actions, rewards = _array("action"), _array("reward")
    dones, timeouts = _array("dones"), _array("timeouts")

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
        n_steps: int | None = None,
        gamma: float | None = None,
        **options: Any,
    ) -> None:
        model = calling_model("_setup_model")
        if model:  # which passes neither of its own to a custom buffer
            n_steps = model.n_steps if n_steps is None else n_steps
            gamma = model.gamma if gamma is None else gamma
        self.n_steps = 1 if n_steps is None else _at_least(1, "n_steps", n_steps)
        if self.n_steps > 1 and gamma is None:
            raise InvalidError("n_steps needs gamma")
        self.gamma = 1.0 if gamma is None else float(gamma)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._size, self._has_model = max(int(buffer_size), n_envs), model is not None
        self._saved: Saved = None  # from a pickle, until the first use
        self._saved_ahead: Columns = {}
        self._steps = 0  # until the first use
        self._start(observation_space, action_space)
        self._configure()
        # Skip ReplayBuffer.__init__, which would allocate arrays for all the rows.
        steps = self._size // n_envs
        buffers.BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self._configure(**options)

    def _configure(
        self,
        url: Url = None,
        table: str | None = None,
        ca_file: str | None = None,
        prefetch: int = 31,
        frame_stack: int | None = None,
        on_gpu: bool = False,
        scale_actions: bool | None = None,
        **others: Any,
    ) -> None:
        if "token" in others:
            raise InvalidError("model.save would write the token to its file: set REPLAYRING_TOKEN instead")
        if others:
            raise TypeError(
                f"replay_buffer_kwargs holds {', '.join(others)}, which this buffer does not take"
            )
        check_url(url)
        self.url, self.table_name, self.ca_file, self.on_gpu = url, table, ca_file, on_gpu
        self._prefetch = _at_least(0, "prefetch", prefetch)
        self._scale_actions = scale_actions
        self._frame_stack = None if frame_stack is None else _at_least(0, "frame_stack", frame_stack)
        frames.define(self._rows, frame_stack, False, None)  # which refuses a stack that does not fit

    def _start(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        """Sets what a pickle does not hold."""
        self._rows = Rows(observation_space, action_space)
        self._ring: Ring | None = None
        self._drawn: _Drawn | None = None
        self._awaits_model = False  # whether the actions need scaling once a model uses this buffer
        self._may_change_envs = False

    def __getstate__(self) -> dict[str, Any]:
        """Holds the settings and a checkpoint of the table: no connection and no token."""
        state = dict(vars(self))
        if self._ring or self._joins_table():
            ring = self._connect()
            ring.refresh()
            saved = SavedRows.of(ring.home.client, ring.table.name)
            ahead = ring.ahead if ring.steps < ring.length else {}
            state.update(_saved=saved, _steps=ring.steps, _saved_ahead=ahead)
        for name in "_rows", "_ring", "_drawn", "_awaits_model", "_may_change_envs":
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade(state))
        self._start(self.observation_space, self.action_space)
        self._may_change_envs = True  # the model that loads it need not be the one that saved it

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
        self._drawn = None  # the caller may change it
        try:
            return self._connect().exposed()
        except OccupiedError as error:
            logger.warning("%s", error)
            return error.table

    @property
    def pos(self) -> int:
        """Setting it forward stores what the arrays hold at the positions on the way."""
        return self._count_steps() % self.buffer_size

    @pos.setter
    def pos(self, pos: int) -> None:
        now, length = self.pos, self.buffer_size
        wraps = self.full or (pos == 0 and now == length - 1)
        if not (0 if wraps else now) <= pos <= length:
            raise InvalidError(f"pos cannot go from {now} to {pos}: to empty the buffer, call reset")
        if pos != now:
            self._connect().advance(pos - now if pos > now else pos + length - now)

    @property
    def full(self) -> bool:
        """Setting it stores what the arrays hold at the positions that have no row yet."""
        return self._count_steps() >= self.buffer_size

    @full.setter
    def full(self, full: bool) -> None:
        if self.full and not full:
            raise InvalidError("a full buffer stays full: to empty it, call reset")
        if full and not self.full:
            self._connect().advance(self.buffer_size)  # a whole lap, which leaves pos as it is

    def size(self) -> int:
        """Returns the steps stored, each of which is a row for every environment."""
        if not (self._ring or self._saved or self._joins_table()):
            return 0
        return self._connect().refresh() // self.n_envs

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        ring = self._ring
        if not (
            ring and ring.add(obs, next_obs, action, reward, done, infos, self.handle_timeout_termination)
        ):
            self._follow_envs(done)
            columns = self._columns(obs, next_obs, action, reward, done, infos)
            ring = ring or self._connect(columns)
            self._look_for_model(ring)
            ring.append(columns)
        self._may_change_envs = False

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Returns ReplayBufferSamples, or DictReplayBufferSamples. NumPy's global seed decides the rows."""
        if batch_size < 1:
            raise InvalidError(f"batch_size is {batch_size}, want at least 1")
        ring = self._ring or self._connect()
        self._look_for_model(ring)
        if getattr(self._get_samples, "__func__", None) is not ReplayBuffer._get_samples:
            return self._by_positions(lambda: self._get_samples(self._draw_positions(batch_size), env))
        drawn = self._drawn
        on_gpu = ring.home.is_on_gpu and env is None  # VecNormalize works on the host
        key = batch_size, on_gpu, self.n_steps, self.gamma
        if not (
            drawn
            and drawn.used < drawn.count
            and ring.steps <= drawn.last_step
            and (drawn.key, drawn.changes) == (key, ring.changes)
        ):
            drawn = self._drawn = self._draw(ring, key)
        part = slice(drawn.used * batch_size, (drawn.used + 1) * batch_size)
        drawn.used += 1
        return self._samples({name: column[part] for name, column in drawn.parts.items()}, env)

    def reset(self) -> None:
        """Empties the table, also of what others added."""
        self._saved, self._saved_ahead, self._steps = None, {}, 0
        if self._ring or self._joins_table():
            self._connect().clear()

    def close(self) -> None:
        """Sends the last rows, and ends a private server or a temporary table. Dropping it does too."""
        self._drawn = None
        if self._ring:
            self._ring.close()

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> Any:
        """Returns the transitions at some positions, each of a random environment."""
        ring = self._connect()
        envs = np.random.randint(0, self.n_envs, len(batch_inds))  # noqa: NPY002 (as the library draws them)
        return self._samples(
            self._parts(ring.get(ring.grid[batch_inds, envs], **self._n_step_options())), env
        )

    def _by_positions(self, sample: Callable[[], Any]) -> Any:
        """Runs a sample that reads the arrays, and runs it again if one of its rows has left the table."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(GoneError), self._connect().pinned():
                return sample()
        with self._connect().pinned():
            return sample()

    def _draw_positions(self, count: int) -> Any:
        held = self.buffer_size if self.full else self.pos
        if not held:
            raise NotReadyError("the buffer is empty")
        if self.optimize_memory_usage and held > 1:
            # A subclass may take the next observation from the next position, which the newest step lacks.
            return (self.pos - 1 - np.random.randint(1, held, count)) % self.buffer_size  # noqa: NPY002
        return np.random.randint(0, held, count)  # noqa: NPY002 (as the library draws them)

    def _follow_envs(self, done: Any) -> None:
        """Lets the first step after a load set the number of environments."""
        if self._may_change_envs and (count := np.size(done)) != self.n_envs:
            (ring := self._connect()).lay_out(count)
            self._take_up(ring)

    def _columns(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> Columns:
        if not self.handle_timeout_termination:
            truncated = np.zeros(self.n_envs, bool)
        elif isinstance(infos, dict):
            raise InvalidError(
                "infos is one dict, want one for each environment, or handle_timeout_termination=False"
            )
        else:
            truncated = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        others = {"action": action, "reward": reward, "terminated": done, "truncated": truncated}
        columns = self._rows.columns(obs, next_obs, others, self.n_envs)
        ended = np.flatnonzero(columns["terminated"])
        columns["terminated"] = columns["terminated"] > columns["truncated"]  # done, and not by a time limit
        if len(ended) and (model := calling_model("_store_transition")):
            for env in ended.tolist():
                if (last := infos[env].get("terminal_observation")) is not None:
                    self._rows.mend_last_obs(last, columns, env, model.get_vec_normalize_env())
        return columns

    def _count_steps(self) -> int:
        return self._connect().steps if self._ring or self._finds_table() else self._steps

    def _finds_table(self) -> bool:
        """Only looks: a table made before the first step would not know how the frames are stacked."""
        if not self._joins_table():
            return False
        with closing(Home(self.url, self.table_name, self.ca_file)) as home:
            return find_table(home) is not None

    def _joins_table(self) -> bool:
        """Reports whether this buffer uses a named table that others may fill, with no rows to load."""
        return self.url is not None and self.table_name is not None and not self._saved

    def _definition(self, step: Columns | None) -> dict[str, Any]:
        definition: dict[str, Any] = {
            "capacity": self.buffer_size * self.n_envs,
            "fields": {**self._rows.fields},
        }
        if self.n_steps > 1:
            definition["episodes"] = {}
            if self._rows.action_bounds:
                definition["fields"][SCALED] = {"dtype": "bool", "default": True}
        groups = frames.define(self._rows, self._frame_stack, self.optimize_memory_usage, step)
        return definition | {"frames": groups[0] if len(groups) == 1 else groups or None}

    def _connect(self, step: Columns | None = None) -> Ring:
        """`step` is the first one to be added, if that is the first use."""
        if self._ring is None:
            device = self.device if self.on_gpu and self.device.type == "cuda" else "cpu"
            home = Home(self.url, self.table_name, self.ca_file, device)
            scales = self._scale_actions
            table = open_table(
                home,
                self._rows,
                self._size,
                lambda first: self._definition(first or step),
                self._saved,
                scales if self._has_model else bool(scales),  # only a model scales its actions
            )
            self._awaits_model = scales is None and not self._has_model and has_env_actions(table)
            self._check_table(table)
            ring = Ring(home, table, self._rows, self.n_envs, self._steps)
            ring.ahead = self._saved_ahead
            self._ring, self._saved, self._saved_ahead = ring, None, {}
            self._take_up(ring)
        return self._ring

    def _look_for_model(self, ring: Ring) -> None:
        """Starts to scale the actions if a model is calling: a user may assign `model.replay_buffer`."""
        if self._awaits_model and calling_model("_store_transition", "train"):
            self._rows.fit(ring.flushed(), scales_actions=True)
            self._has_model, self._awaits_model, self._drawn = True, False, None

    def _check_table(self, table: Table) -> None:
        if self.n_steps > 1 and not table._spec.has_episodes:
            raise InvalidError(f"n_steps is {self.n_steps}, but table {table.name!r} has no episodes")

    def _take_up(self, ring: Ring) -> None:
        self.buffer_size, self.n_envs, self._drawn = ring.length, ring.n_envs, None

    def _n_step_options(self) -> dict[str, Any]:
        """VecNormalize clips each reward before they are summed, so the server gives them apart."""
        if self.n_steps == 1:
            return {}
        return {"n_step": self.n_steps, "steps": {"reward": range(self.n_steps)}}

    def _draw(self, ring: Ring, key: _Key) -> _Drawn:
        (n, on_gpu), last = key[:2], self._drawn
        count = max(1, min(1 + self._prefetch, _DRAW_BYTES // (n * row_bytes(self._rows.fields))))
        if last and last.used < last.count and not on_gpu:  # a small buffer outdates its batches soon
            count = min(count, 2 * last.used)
        timeout = None if self._joins_table() else 0  # wait only if others can add rows
        batch = ring.draw(count * n, on_gpu, timeout=timeout, **self._n_step_options())
        return _Drawn(ring, self._parts(batch), key)

    def _parts(self, batch: Columns) -> Columns:
        """Does all that can be done once for several batches, to arrays or to tensors on the GPU."""
        parts = {name: batch[name] for name in self._rows.fields if name != "truncated"}
        parts["terminated"] = cast(batch["terminated"][:, None], "float32")
        if self.n_steps == 1:
            return parts | {"reward": batch["reward"][:, None]}
        taken = cast(batch["_mask.reward"], "float32")
        counts = taken.cumsum(1)
        return parts | {
            "_weight": self.gamma ** (counts - 1) * taken,
            "_discount": self.gamma ** counts[:, -1:],
        }

    def _samples(self, parts: Columns, env: VecNormalize | None) -> Any:
        rewards, discounts = self._normalize_reward(parts["reward"], env), None
        if self.n_steps > 1:
            rewards, discounts = (
                (rewards * parts["_weight"]).sum(1)[:, None],
                self._tensors(parts["_discount"]),
            )
        return (DictReplayBufferSamples if self._rows.is_dict else ReplayBufferSamples)(
            self._tensors(self._normalize_obs(self._rows.obs(parts, "obs"), env)),
            self._tensors(parts["action"]),
            self._tensors(self._normalize_obs(self._rows.obs(parts, "next_obs"), env)),
            self._tensors(parts["terminated"]),
            self._tensors(rewards),
            discounts,
        )

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self._tensors(array) for key, array in arrays.items()}
        return self.to_torch(arrays, copy=False)


class DictReplayBuffer(ReplayBuffer, buffers.DictReplayBuffer):
    """ReplayBuffer, for code that imports or tests for this class."""

    __module__ = ReplayBuffer.__module__


class NStepReplayBuffer(ReplayBuffer, buffers.NStepReplayBuffer):
    """ReplayBuffer, with the defaults of the library's class where the model gives none."""

    __module__ = ReplayBuffer.__module__

    def __init__(self, *arguments: Any, **options: Any) -> None:
        model = calling_model("_setup_model")
        n_steps = model.n_steps if model and model.n_steps > 1 else 3
        super().__init__(
            *arguments, **{"n_steps": n_steps, "gamma": model.gamma if model else 0.99, **options}
        )


def _at_least(least: int, name: str, value: int) -> int:
    if operator.index(value) < least:
        raise InvalidError(f"{name} is {value}, want at least {least}")
    return operator.index(value)
