"""Records Gymnasium environments into a table. Importing this module needs Gymnasium 1.1 or later."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, overload

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from ._data.arrays import Columns, as_array
from ._data.keys import escape
from ._fields import Field, check_shape, conform, dtype_name

__all__ = ["fields", "record"]

_Mask = NDArray[np.bool_]
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class _Sink(Protocol):
    def extend(self, columns: Mapping[str, Any], /, *, streams: Any) -> object: ...


def fields(env: Env[Any, Any] | VectorEnv) -> dict[str, Field]:
    """Returns the fields of the rows that `record` writes for env.

    They are obs, action, reward, next_obs, terminated and truncated. A Dict or Tuple space has a field for
    each leaf, such as `obs.image` or `action.0`.
    """
    obs, action = _spaces(env)
    return {
        **_Layout("obs", obs).fields,
        **_Layout("action", action).fields,
        "reward": Field("float32", ()),
        **_Layout("next_obs", obs).fields,
        "terminated": Field("bool", ()),
        "truncated": Field("bool", ()),
    }


@overload
def record(env: VectorEnv, writer: _Sink) -> VectorEnv: ...
@overload
def record(env: Env[Any, Any], writer: _Sink) -> Env[Any, Any]: ...
def record(env: Env[Any, Any] | VectorEnv, writer: _Sink) -> Env[Any, Any] | VectorEnv:
    """Wraps env so that each transition goes to writer. What step and reset return does not change.

    Every sub-environment has a stream of its own, and takes a new one when an episode is cut off by a reset
    or an error. The caller flushes and closes writer, which is a `table.writer()` or anything else with
    `extend(columns, streams=)`. If that also has a parameter `steps`, it gets each row's place in its stream.
    """
    if not hasattr(writer, "extend"):
        raise TypeError(f"record takes a writer, such as table.writer(), but got {type(writer).__name__}")
    if hasattr(writer, "__aenter__") and not hasattr(writer, "__enter__"):
        raise TypeError("record cannot await a writer of replayring.aio: give it one from replayring.connect")
    return _VectorRecorder(env, writer) if isinstance(env, VectorEnv) else _Recorder(env, writer)


def _spaces(env: Env[Any, Any] | VectorEnv) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


class _Layout:
    """The leaves of a space: each one's field, and the keys that lead to it in a value."""

    def __init__(self, name: str, space: spaces.Space[Any]) -> None:
        self.fields: dict[str, Field] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._walk(name, (), space)

    def _walk(self, name: str, path: tuple[Any, ...], space: spaces.Space[Any]) -> None:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            for key, part in parts:
                self._walk(".".join([name, *map(escape, str(key).split("."))]), (*path, key), part)
        elif not isinstance(space, _ARRAY_SPACES):
            raise TypeError(
                f"{name} is a {type(space).__name__} space, which has no fixed shape; "
                "expected Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
            )
        elif name in self.fields:
            raise ValueError(f"the keys {self._paths[name]} and {path} would both be the field {name!r}")
        else:
            self.fields[name] = Field(np.dtype(space.dtype).name, tuple(map(int, space.shape or ())))
            self._paths[name] = path

    def copy(self, value: Any) -> Columns:
        """Copies value's leaves, since environments and agents reuse their arrays."""
        leaves = {}
        for name, path in self._paths.items():
            leaf = value
            for key in path:
                leaf = leaf[key]
            leaves[name] = as_array(name, leaf).copy()
        return leaves


def _new_streams(count: int) -> NDArray[np.int64]:
    # Not NumPy's generator: actors that are seeded alike must not share a stream.
    return np.frombuffer(os.urandom(8 * count), np.int64) & (2**62 - 1)


class _Episodes:
    """Pairs each step of some environments with the observations before it, and writes the rows."""

    def __init__(self, count: int, writer: _Sink) -> None:
        self.obs: Columns = {}
        self._extend: Callable[..., object] = writer.extend
        self._takes_steps = "steps" in inspect.signature(writer.extend).parameters
        self._streams = _new_streams(count)
        self._steps = np.zeros(count, np.int64)  # of each stream's next row. Only an episode's start is 0
        self._unfinished = np.ones(count, bool)  # the stream may stop in the middle of an episode
        self._ended = np.zeros(count, bool)  # the last step ended an episode
        self._skip = np.ones(count, bool)  # the next step does not follow self.obs, so it gives no row
        self._is_busy = False  # a step or a reset has begun, and has not been recorded
        self._pid = os.getpid()

    def begin(self) -> None:
        """Comes before each step or reset, which `write` or `start` then completes.

        If the last one never completed, because of an error or Ctrl-C at any point, nothing is known of the
        environments: no later row continues an earlier one, and the next step gives none.
        """
        if self._is_busy:
            self._skip, self._ended = np.ones_like(self._skip), np.ones_like(self._ended)
            self._steps, self._unfinished = self._steps + 1, np.ones_like(self._unfinished)
        if self._is_busy or self._pid != os.getpid():  # a fork must not write to its parent's streams
            self._streams, self._pid = _new_streams(len(self._streams)), os.getpid()
        self._is_busy = True

    def cut(self, mask: _Mask) -> None:
        """Makes sure that no later row continues these environments' episodes."""
        cut = mask & self._unfinished
        self._streams[cut], self._steps[cut] = _new_streams(int(cut.sum())), 0
        self._unfinished &= ~mask

    def start(self, obs: Columns, mask: _Mask, cancels_autoreset: bool = True) -> None:
        """Notes a manual reset of the environments in mask."""
        self.cut(mask)
        # Their next step counts, unless it will be an autoreset that the manual reset did not cancel.
        self._skip &= ~mask | (self._ended & (not cancels_autoreset))
        self.obs, self._is_busy = obs, False

    def write(self, row: Columns, after: Columns, obs: Columns, restarted: bool) -> None:
        """Writes one step, with `after` as its next_obs. The following step starts from `obs`.

        `restarted` means that the environments that ended have already been reset, within this step.
        """
        ended = row["terminated"] | row["truncated"]
        keep = ~self._skip
        columns = {**self.obs, **row, **{f"next_{name}": leaf for name, leaf in after.items()}}
        if keep.any():
            rows = {name: column[keep] for name, column in columns.items()}
            steps = {"steps": self._steps[keep]} if self._takes_steps else {}
            self._extend(rows, streams=self._streams[keep], **steps)
            self._steps += keep
        self._ended = ended
        self._unfinished = keep & ~ended
        self._skip = ended & (not restarted)
        self.obs, self._is_busy = obs, False


def _outcome(count: int, reward: Any, terminated: Any, truncated: Any) -> Columns:
    """Returns a step's reward and flags, with an item for each of `count` environments."""
    rewards = as_array("reward", reward)
    if rewards.size == count:
        rewards = rewards.ravel()
    check_shape("reward", rewards.shape[:1], (count,))  # the writer checks the shape of a vector reward
    row = {"reward": rewards}
    for name, flags in ("terminated", terminated), ("truncated", truncated):
        row[name] = as_array(name, flags).ravel().astype(bool)
        check_shape(name, row[name].shape, (count,))
    return row


def _one_row(leaves: Columns) -> Columns:
    return {name: leaf[np.newaxis] for name, leaf in leaves.items()}


class _Recorder(Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env[Any, Any], writer: _Sink) -> None:
        super().__init__(env)
        self._obs, self._action = _Layout("obs", env.observation_space), _Layout("action", env.action_space)
        self._episodes = _Episodes(1, writer)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._episodes.begin()
        obs, info = self.env.reset(seed=seed, options=options)
        self._episodes.start(_one_row(self._obs.copy(obs)), np.ones(1, bool))
        return obs, info

    def step(self, action: Any) -> Any:
        row = _one_row(self._action.copy(action))
        self._episodes.begin()
        result = self.env.step(action)
        obs = _one_row(self._obs.copy(result[0]))
        row |= _outcome(1, as_array("reward", result[1])[np.newaxis], *result[2:4])
        self._episodes.write(row, obs, obs, restarted=False)
        return result


class _VectorRecorder(VectorWrapper):
    def __init__(self, env: VectorEnv, writer: _Sink) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError(f"{env} steps only some of its environments at once; expected all of them")
        obs, action = _spaces(env)
        self._obs, self._action = _Layout("obs", obs), _Layout("action", action)
        self._episodes = _Episodes(env.num_envs, writer)
        self._mode = _autoreset_mode(env)
        # Without shared memory, AsyncVectorEnv goes through with a due autoreset even after a manual reset.
        piped = isinstance(env.unwrapped, AsyncVectorEnv) and not env.unwrapped.shared_memory
        self._reset_cancels_autoreset = not (piped and self._mode is AutoresetMode.NEXT_STEP)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        # Read before the call: Gymnasium takes the mask out of options.
        mask = np.array((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        self._episodes.begin()
        result = self.env.reset(seed=seed, options=options)
        obs = self._obs.copy(result[0])
        # Some environments, CartPole's own vector among them, ignore the mask and reset everything.
        for name, before in self._episodes.obs.items():
            self._episodes.cut((before != obs[name]).reshape(self.num_envs, -1).any(axis=1))
        self._episodes.start(obs, mask, self._reset_cancels_autoreset)
        return result

    def step(self, actions: Any) -> Any:
        row = self._action.copy(actions)
        self._episodes.begin()
        result = self.env.step(actions)
        row |= _outcome(self.num_envs, *result[1:4])
        after = obs = self._obs.copy(result[0])
        restarted = self._mode is AutoresetMode.SAME_STEP
        if restarted and (ended := row["terminated"] | row["truncated"]).any():
            after = self._with_final_obs(obs, result[4], ended)
        self._episodes.write(row, after, obs, restarted)
        return result

    def _with_final_obs(self, obs: Columns, info: Any, ended: _Mask) -> Columns:
        """Returns a copy of obs in which each ended environment has its observation before the reset."""
        after = {name: leaf.copy() for name, leaf in obs.items()}
        for index in np.flatnonzero(ended).tolist():
            for name, leaf in self._final_obs(info, index).items():
                # Assignment alone would cast and broadcast.
                field = Field(dtype_name(obs[name].dtype), obs[name].shape[1:])
                after[name][index] = conform(f"final_{name}", leaf, field)
        return after

    def _final_obs(self, info: Any, index: int) -> Columns:
        """Finds one environment's observation in a list of infos, an array of observations, or a batch."""
        final = None
        if isinstance(info, list):  # from DictInfoToList
            final = info[index].get("final_obs")
        elif "final_obs" in info and ("_final_obs" not in info or info["_final_obs"][index]):
            finals, is_nested = info["final_obs"], "obs" not in self._obs.fields
            if is_nested and isinstance(finals, Mapping | tuple):  # batched as the observations are
                return {name: batch[index] for name, batch in self._obs.copy(finals).items()}
            final = None if finals is None else finals[index]
        if final is None:
            raise ValueError(f"an episode of {self.env} ended in same-step mode with no final_obs in info")
        return self._obs.copy(final)


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    # Prefer the attribute: ale-py's environments all write their mode to one shared metadata dict.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if mode is None:
        raise ValueError(f"{env} does not say how it resets; set its metadata['autoreset_mode']")
    return AutoresetMode(mode)
