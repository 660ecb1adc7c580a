"""How Stable-Baselines3's transitions are stored in a table."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

from .._data.arrays import Array, Columns
from .._data.keys import field_name, stored_name
from .._errors import InvalidError
from .._fields import Field, convert, dtype_name, numpy_dtype
from .._table import Table
from .first_release import SLOTS, RewardSlots

FLAGS = ("terminated", "truncated")
STREAM = "stream"  # a field with each row's stream, for a table whose flags must stay writable

# For each environment: its stream, and the observation that its next row must start with.
# There is no such observation after the end of an episode, which anything may follow.
Tails = dict[int, tuple[int, bytes | None]]


class _Form(NamedTuple):
    """How an existing table, such as an imported one, holds one of the buffer's fields."""

    name: str
    field: Field
    is_transposed: bool  # the table has channels last, and the model has them first
    bounds: tuple[Array, Array] | None  # of actions that the table has unscaled: the middle and the radius


class Rows:
    """The fields as the buffer's arrays have them, and the conversions to and from a table's."""

    def __init__(self, obs: spaces.Space[Any], action: spaces.Space[Any]) -> None:
        self.is_dict, self._action = isinstance(obs, spaces.Dict), action
        leaves: Mapping[str, spaces.Space[Any]] = obs.spaces if isinstance(obs, spaces.Dict) else {"": obs}
        self.suffixes = {key: field_name("obs", key).removeprefix("obs") * self.is_dict for key in leaves}
        self.fields = {
            name + self.suffixes[key]: Field(dtype_name(leaf.dtype), tuple(map(int, get_obs_shape(leaf))))
            for name in ("obs", "next_obs")
            for key, leaf in leaves.items()
        }
        action_dtype = "float32" if action.dtype == np.float64 else dtype_name(action.dtype)
        self.fields |= {"action": Field(action_dtype, (get_action_dim(action),)), "reward": Field("float32")}
        self.fields |= dict.fromkeys(FLAGS, Field("bool"))
        self.forms: dict[str, _Form] = {}  # only where the table differs
        self._is_linked = self._has_stream = False
        self._slots: RewardSlots | None = None

    @property
    def action_bounds(self) -> tuple[Array, Array] | None:
        """The middle and the radius of the actions, if a model has to scale them to [-1, 1]."""
        box = self._action
        if not (isinstance(box, spaces.Box) and box.is_bounded()):
            return None
        if ((box.low == -1) & (box.high == 1)).all():
            return None
        return (box.high + box.low).ravel() / 2, (box.high - box.low).ravel() / 2

    def fit(self, table: Table, scales_actions: bool) -> None:
        """Finds each field in a table, or says why the table cannot serve."""
        forms, stored = {}, table.fields
        for name, want in self.fields.items():
            if (field := stored.get(found := stored_name(name, stored))) is None:
                raise InvalidError(f"table {table.name!r} has no field {name!r}, only {', '.join(stored)}")
            is_transposed = not _is_alike(name, field.shape, want.shape)
            can_cast = np.can_cast(numpy_dtype(field.dtype), want.dtype, "same_kind") or name in FLAGS
            if not can_cast or (is_transposed and (*field.shape[2:], *field.shape[:2]) != want.shape):
                raise InvalidError(
                    f"table {table.name!r} has {found!r} as {field.dtype}{list(field.shape)}, "
                    f"and the environment's spaces need {want.dtype}{list(want.shape)}"
                )
            bounds = self.action_bounds if scales_actions and name == "action" else None
            if (found, field) != (name, want) or bounds:
                forms[name] = _Form(found, field, is_transposed, bounds)
        self.forms, self._has_stream = forms, STREAM in stored
        self._is_linked = table._spec.has_episodes or self._has_stream
        self._slots = RewardSlots(stored) if SLOTS in stored else None

    def stored(self, name: str) -> str:
        return self.forms[name].name if name in self.forms else name

    def to_table(self, columns: Columns) -> Columns:
        converted = dict(columns)
        for name in self.forms.keys() & columns.keys():
            form, column = self.forms[name], converted.pop(name)
            if form.bounds:
                column = form.bounds[0] + column * form.bounds[1]
            column = np.moveaxis(column, 1, -1) if form.is_transposed else column
            converted[form.name] = column.reshape(len(column), *form.field.shape)
        return converted

    def to_append(self, columns: Columns, envs: Sequence[int], tails: Tails) -> tuple[Columns, Any]:
        """Returns whole rows as the table takes them, and their streams. `envs` has each row's source."""
        streams = self._link(columns, envs, tails) if self._is_linked else envs
        if self._has_stream:
            columns = {**columns, STREAM: np.asarray(streams)}
        if self._slots:
            columns = columns | self._slots.columns(columns["reward"], envs)
        return self.to_table(columns) if self.forms else columns, streams

    def from_table(self, batch: Mapping[str, Any]) -> Columns:
        """Takes arrays or torch tensors. A reward keeps its axis of steps, if it has one."""
        converted = dict(batch)
        for name, form in self.forms.items():
            if (column := converted.pop(form.name, None)) is None:
                continue
            steps = column.shape[1 : column.ndim - len(form.field.shape)]
            column = column.swapaxes(1, 3).swapaxes(2, 3) if form.is_transposed else column
            column = column.reshape(len(column), *steps, *self.fields[name].shape)
            if form.bounds:
                middle, radius = (_like(column, bound) for bound in form.bounds)
                column = (column - middle) / radius
            converted[name] = cast(column, self.fields[name].dtype)
        return converted

    def columns(self, obs: Any, next_obs: Any, others: dict[str, Any], count: int) -> Columns:
        """Returns one step of `count` environments, in the shapes of the fields."""
        columns = dict(others)
        for key, suffix in self.suffixes.items():
            columns["obs" + suffix] = obs[key] if self.is_dict else obs
            columns["next_obs" + suffix] = next_obs[key] if self.is_dict else next_obs
        for name, column in columns.items():
            column, want = np.asarray(column), (count, *self.fields[name].shape)
            columns[name] = column if column.shape == want else _reshape(name, column, want)
        return columns

    def mend_last_obs(self, last: Any, columns: Columns, env: int, normalizer: Any) -> None:
        """Undoes or refuses the model's cast of an episode's last observation.

        The model assigns it into `next_obs` before it calls `add`, so only `infos` shows what it was.
        Under VecNormalize it is a normalized float there, which an array of integers has truncated.
        """
        last = normalizer.unnormalize_obs(last) if normalizer else last
        for key, suffix in self.suffixes.items():
            name, column = "terminal_observation" + suffix, columns["next_obs" + suffix]
            leaf = _reshape(name, np.asarray(last[key] if self.is_dict else last), column.shape[1:])
            if normalizer and column.dtype.kind in "iu":
                limits = np.iinfo(column.dtype)
                column[env] = np.rint(leaf).clip(limits.min, limits.max)
                continue
            try:
                convert(name, leaf, dtype_name(column.dtype))
            except InvalidError as error:
                raise InvalidError(f"{error}: give the environment's space a dtype that holds it") from None

    def _link(self, columns: Columns, envs: Iterable[int], tails: Tails) -> Array:
        """Returns a stream for each row, given the environment of each, and updates `tails`.

        A model does not tell its buffer when it resets an environment. So a row that does not start where
        the one before it led takes a new stream, which no n-step return can reach from the old one.
        """
        befores, afters = self._obs_bytes(columns, "obs"), self._obs_bytes(columns, "next_obs")
        ends = (columns["terminated"] | columns["truncated"]).tolist()
        streams = []
        for row, env in enumerate(envs):
            stream, expected = tails.get(env, (None, None))
            if stream is None or expected not in (None, befores[row]):
                stream = secrets.randbits(62)
            tails[env] = stream, None if ends[row] else afters[row]
            streams.append(stream)
        return np.array(streams, np.int64)

    def _obs_bytes(self, columns: Columns, name: str) -> list[bytes]:
        """Returns each row's observation as the table stores it."""
        rows = [b""] * len(columns["reward"])
        for suffix in self.suffixes.values():
            leaf = convert(name + suffix, columns[name + suffix], self.fields[name + suffix].dtype)
            rows = [start + leaf[row].tobytes() for row, start in enumerate(rows)]
        return rows

    def obs(self, batch: Columns, name: str) -> Any:
        if self.is_dict:
            return {key: batch[name + suffix] for key, suffix in self.suffixes.items()}
        return batch[name]


def cast(column: Any, dtype: str) -> Any:
    """Converts an array or a torch tensor."""
    if isinstance(column, np.ndarray):
        return column.astype(dtype, copy=False)
    import torch

    return column.to(getattr(torch, dtype))


def _like(column: Any, values: Array) -> Any:
    return values if isinstance(column, np.ndarray) else column.new_tensor(values)


def _is_alike(name: str, shape: tuple[int, ...], want: tuple[int, ...]) -> bool:
    """Reports whether shapes differ only in axes of length 1, or in the flattening of an action."""
    if name == "action":
        return math.prod(shape) == math.prod(want)
    return [axis for axis in shape if axis != 1] == [axis for axis in want if axis != 1]


def _reshape(name: str, column: Array, want: tuple[int, ...]) -> Array:
    if not _is_alike(name, column.shape, want):
        raise InvalidError(f"{name} has the shape {list(column.shape)}, want {list(want)}")
    return column.reshape(want)
