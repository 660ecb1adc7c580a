"""Records Gymnasium's environments, single or vector."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Wrapper, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from .._data.arrays import Columns, as_array
from .._fields import Field, conform, dtype_name
from .layout import Layout, as_next
from .streams import Streams, Writer, has_ended, outcome, sender

_Mask = NDArray[np.bool_]


def single_spaces(env: Env[Any, Any] | VectorEnv) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


class _Episodes:
    """Pairs each step of some environments with the observations before it, and writes the rows."""

    def __init__(self, count: int, writer: Writer) -> None:
        self.obs: Columns = {}
        self.streams, self._send = Streams(count), sender(writer)
        self._ended = np.zeros(count, bool)  # the last step ended an episode
        self._skip = np.ones(count, bool)  # the next step does not follow self.obs, so it gives no row

    def begin(self) -> None:
        """Comes before each step or reset, which `write` or `start` then completes."""
        if not self.streams.begin():
            self._skip, self._ended = np.ones_like(self._skip), np.ones_like(self._ended)

    def start(self, obs: Columns, mask: _Mask, cancels_autoreset: bool = True) -> None:
        """Notes a manual reset of the environments in mask."""
        self.streams.cut(mask)
        # Their next step counts, unless it will be an autoreset that the manual reset did not cancel.
        self._skip &= ~mask | (self._ended & (not cancels_autoreset))
        self.obs = obs
        self.streams.finish()

    def write(self, row: Columns, after: Columns, obs: Columns, restarted: bool) -> None:
        """Writes one step, with `after` as its next_obs. The following step starts from `obs`.

        `restarted` means that the environments that ended have already been reset, within this step.
        """
        keep = ~self._skip
        if keep.any():
            columns = {**self.obs, **row, **as_next(after)}
            self.streams.write(self._send, keep, {name: column[keep] for name, column in columns.items()})
        self._ended = has_ended(row)
        self._skip = self._ended & (not restarted)
        self.obs = obs
        self.streams.finish()


def _one_row(leaves: Columns) -> Columns:
    return {name: leaf[np.newaxis] for name, leaf in leaves.items()}


class Recorder(Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env[Any, Any], writer: Writer) -> None:
        super().__init__(env)
        self._obs, self._action = Layout("obs", env.observation_space), Layout("action", env.action_space)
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
        row |= outcome(1, as_array("reward", result[1])[np.newaxis], *result[2:4])
        self._episodes.write(row, obs, obs, restarted=False)
        return result


class VectorRecorder(VectorWrapper):
    def __init__(self, env: VectorEnv, writer: Writer) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "batch_size", env.num_envs) != env.num_envs:
            raise ValueError(f"{env} steps only some of its environments at once; expected all of them")
        obs, action = single_spaces(env)
        self._obs, self._action = Layout("obs", obs), Layout("action", action)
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
            self._episodes.streams.cut((before != obs[name]).reshape(self.num_envs, -1).any(axis=1))
        self._episodes.start(obs, mask, self._reset_cancels_autoreset)
        return result

    def step(self, actions: Any) -> Any:
        row = self._action.copy(actions)
        self._episodes.begin()
        result = self.env.step(actions)
        row |= outcome(self.num_envs, *result[1:4])
        after = obs = self._obs.copy(result[0])
        restarted = self._mode is AutoresetMode.SAME_STEP
        if restarted and (ended := has_ended(row)).any():
            after = self._with_final_obs(obs, result[4], ended)
        self._episodes.write(row, after, obs, restarted)
        return result

    def _with_final_obs(self, obs: Columns, info: Any, ended: _Mask) -> Columns:
        """Returns a copy of obs in which each ended environment has its observation before the reset."""
        after = {name: leaf.copy() for name, leaf in obs.items()}
        for index in np.flatnonzero(ended).tolist():
            for name, leaf in self._final_obs(info, index).items():
                if leaf.dtype != object:  # assignment alone would cast and broadcast numbers
                    field = Field(dtype_name(obs[name].dtype), obs[name].shape[1:])
                    leaf = conform(f"final_{name}", leaf, field)
                after[name][index, ...] = leaf
        return after

    def _final_obs(self, info: Any, index: int) -> Columns:
        """Finds one environment's observation in a list of infos, an array of observations, or a batch."""
        final = None
        if isinstance(info, list):  # from DictInfoToList
            final = info[index].get("final_obs")
        elif "final_obs" in info and ("_final_obs" not in info or info["_final_obs"][index]):
            finals, is_nested = info["final_obs"], "obs" not in self._obs.fields
            if is_nested and isinstance(finals, Mapping | tuple):  # batched as the observations are
                return {name: batch[index, ...] for name, batch in self._obs.copy(finals).items()}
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
