"""How Stable-Baselines3's transitions are stored in a table."""

import math
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from .._data.arrays import Array, Columns
from .._data.keys import escape
from .._errors import InvalidError
from .._fields import Field, convert, dtype_name

# For each environment: its stream, and the slot and observation that its next row must start with.
# There are none of those after the end of an episode, which anything may follow.
Tails = dict[int, tuple[int, tuple[int, bytes] | None]]


class Rows:
    """The table's definition, and the conversions to and from its rows.

    An n-step return needs its n rewards separately: VecNormalize clips each one before they are summed, using
    statistics that are known only when sampling. But the server returns only a sum. So each row also has a
    vector `reward_slots`, with its reward at index `step % n_steps`, a 1 at the end, and zeros elsewhere.
    The undiscounted sum of up to n such vectors holds each step's reward, and then the number of steps.
    The field `slot` gives the index of the first step's reward.
    """

    def __init__(
        self, obs: spaces.Space[Any], action: spaces.Space[Any], n_steps: int, frame_stack: int | None
    ) -> None:
        self.n_steps = n_steps
        self.is_dict = isinstance(obs, spaces.Dict)
        leaves: Mapping[str, spaces.Space[Any]] = obs.spaces if isinstance(obs, spaces.Dict) else {"": obs}
        self._suffixes = {key: f".{escape(key)}" if self.is_dict else "" for key in leaves}
        action_dtype = "float32" if action.dtype == np.float64 else dtype_name(action.dtype)
        self.fields = {
            **self._obs_fields("obs", leaves),
            **self._obs_fields("next_obs", leaves),
            "action": Field(action_dtype, (get_action_dim(action),)),
            "reward": Field("float32"),
            "terminated": Field("bool"),
            "truncated": Field("bool"),
        }
        self.definition: dict[str, Any] = {"fields": self.fields}
        if n_steps > 1:
            self.fields.update(reward_slots=Field("float32", (n_steps + 1,)), slot=Field("int32"))
            self.definition["episodes"] = {"reward": "reward_slots"}
        if frame_stack is not None:
            if self.is_dict:
                raise InvalidError("frame_stack is given for Dict observations, want a single array")
            self.definition["frames"] = {"fields": ["obs", "next_obs"], "stack": frame_stack}

    def _obs_fields(self, name: str, leaves: Mapping[str, spaces.Space[Any]]) -> dict[str, Field]:
        return {
            name + self._suffixes[key]: Field(dtype_name(leaf.dtype), tuple(map(int, get_obs_shape(leaf))))
            for key, leaf in leaves.items()
        }

    def columns(self, obs: Any, next_obs: Any, others: dict[str, Any], count: int, step: int) -> Columns:
        """Returns one step of `count` environments, in the shapes of the fields."""
        columns = dict(others)
        for key, suffix in self._suffixes.items():
            columns["obs" + suffix] = obs[key] if self.is_dict else obs
            columns["next_obs" + suffix] = next_obs[key] if self.is_dict else next_obs
        for name, column in columns.items():
            column, want = np.asarray(column), (count, *self.fields[name].shape)
            columns[name] = column if column.shape == want else _reshape(name, column, want)
        if self.n_steps > 1:
            slot = step % self.n_steps
            slots = np.zeros((count, self.n_steps + 1))
            slots[:, slot], slots[:, -1] = columns["reward"], 1
            columns.update(reward_slots=slots, slot=np.full(count, slot, np.int32))
        return columns

    def check_last_obs(self, last: Any, columns: Columns, env: int) -> None:
        """Refuses an episode's last observation if Stable-Baselines3 had to cast or broadcast it.

        The model assigns it into `next_obs` before it calls `add`, so only `infos` shows what it was.
        """
        for key, suffix in self._suffixes.items():
            name, field = "terminal_observation" + suffix, self.fields["obs" + suffix]
            leaf = _reshape(name, np.asarray(last[key] if self.is_dict else last), field.shape)
            try:
                convert(name, leaf, field.dtype)
                # VecNormalize declares images as floats but keeps them as bytes, so the model casts each last
                # one. That is allowed after a true end, from which no target bootstraps.
                if not columns["terminated"][env]:
                    convert(name, leaf, dtype_name(columns["next_obs" + suffix].dtype))
            except InvalidError as error:
                advice = (
                    "give the environment's space a dtype that holds it, and a float one under VecNormalize"
                )
                raise InvalidError(f"{error}: {advice}") from None

    def link(self, columns: Columns, envs: Iterable[int], tails: Tails) -> Array:
        """Returns a stream for each row, given the environment of each, and updates `tails`.

        A model does not tell its buffer when it resets an environment. So a row that does not start where
        the one before it led takes a new stream, which no n-step return can reach from the old one.
        """
        befores, afters = self._obs_bytes(columns, "obs"), self._obs_bytes(columns, "next_obs")
        slots, ends = columns["slot"].tolist(), (columns["terminated"] | columns["truncated"]).tolist()
        streams = []
        for row, env in enumerate(envs):
            stream, expected = tails.get(env, (None, None))
            if stream is None or expected not in (None, (slots[row], befores[row])):
                stream = secrets.randbits(62)
            tails[env] = stream, None if ends[row] else ((slots[row] + 1) % self.n_steps, afters[row])
            streams.append(stream)
        return np.array(streams, np.int64)

    def _obs_bytes(self, columns: Columns, name: str) -> list[bytes]:
        """Returns each row's observation as the table stores it."""
        rows = [b""] * len(columns["slot"])
        for suffix in self._suffixes.values():
            leaf = convert(name + suffix, columns[name + suffix], self.fields[name + suffix].dtype)
            rows = [start + leaf[row].tobytes() for row, start in enumerate(rows)]
        return rows

    def obs(self, batch: Columns, name: str) -> Any:
        if self.is_dict:
            return {key: batch[name + suffix] for key, suffix in self._suffixes.items()}
        return batch[name]

    def rewards(self, batch: Columns) -> tuple[Array, Array]:
        """Returns each transition's n rewards in order, with zeros after its last, and how many it has."""
        slots = batch["reward_slots"]
        order = (batch["slot"][:, None] + np.arange(self.n_steps)) % self.n_steps
        return np.take_along_axis(slots, order, axis=1), slots[:, -1:]


def _reshape(name: str, column: Array, want: tuple[int, ...]) -> Array:
    """Adds or drops axes of length 1, and flattens an action. Any other mismatch is an error."""
    is_flattened = name == "action" and column.size == math.prod(want)
    if not is_flattened and column.squeeze().shape != tuple(axis for axis in want if axis != 1):
        raise InvalidError(f"{name} has the shape {list(column.shape)}, want {list(want)}")
    return column.reshape(want)
