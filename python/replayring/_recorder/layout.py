"""How an environment's spaces become a row's fields."""

import math
from typing import Any

import numpy as np
from gymnasium import RewardWrapper, spaces
from gymnasium.vector import VectorRewardWrapper

from .._data.arrays import Columns, as_array
from .._data.keys import field_name
from .._errors import InvalidError
from .._fields import STRING, Field

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


class Layout:
    """The leaves of a space: each one's field, and the keys that lead to it in a value."""

    def __init__(self, name: str, space: spaces.Space[Any]) -> None:
        self.fields: dict[str, Field] = {}
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._walk(name, (), space)

    def _walk(self, root: str, path: tuple[Any, ...], space: spaces.Space[Any]) -> None:
        name = field_name(root, *path)
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
            for key, part in parts:
                self._walk(root, (*path, key), part)
        elif not isinstance(space, _LEAF_SPACES):
            raise TypeError(
                f"{name} is a {type(space).__name__} space, which has no fixed shape; "
                "expected Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple"
            )
        elif name in self.fields:
            raise ValueError(f"the keys {self._paths[name]} and {path} would both be the field {name!r}")
        else:
            dtype = STRING if isinstance(space, spaces.Text) else np.dtype(space.dtype).name
            self.fields[name] = Field(dtype, tuple(map(int, space.shape or ())))
            self._paths[name] = path

    def copy(self, value: Any) -> Columns:
        """Copies value's leaves, since environments and agents reuse their arrays."""
        leaves = {}
        for name, path in self._paths.items():
            leaf = value
            try:
                for key in path:
                    leaf = leaf[key]
            except (LookupError, TypeError):
                raise InvalidError(f"{name!r} is in the space, but not in the value {value!r:.80}") from None
            is_text = self.fields[name].dtype == STRING
            leaves[name] = np.array(leaf, object) if is_text else as_array(name, leaf).copy()
        return leaves


def as_next(leaves: dict[str, Any]) -> dict[str, Any]:
    return {f"next_{name}": leaf for name, leaf in leaves.items()}


def row_fields(seen: dict[str, Field], action: Layout, reward: Field) -> dict[str, Field]:
    """Returns a transition's fields. `seen` are those that it has from before the step and from after."""
    flags = {"terminated": Field("bool"), "truncated": Field("bool")}
    return {**seen, **action.fields, "reward": reward, **as_next(seen), **flags}


def reward_field(env: Any, *agent: Any) -> Field:
    """Gives the reward the shape of the outermost `reward_space`, as MO-Gymnasium and MOMAland declare it.

    A wrapper that turns the vector into one number leaves that space in place, so the search ends there.
    """
    while env is not None:
        # Not `hasattr`, which PettingZoo's wrappers pass on to the environment inside.
        if "reward_space" in dir(env):
            space = env.reward_space(*agent) if callable(env.reward_space) else env.reward_space
            shape = tuple(map(int, getattr(space, "shape", None) or ()))
            return Field("float32", shape if math.prod(shape) > 1 else ())
        if getattr(env, "unwrapped", env) is env or _gives_one_number(env, *agent):
            break
        env = vars(env).get("env", vars(env).get("aec_env"))
    return Field("float32")


def _gives_one_number(wrapper: Any, *agent: Any) -> bool:
    # The multi-objective wrappers are known by name, so that their libraries need not be installed.
    names = {kind.__name__ for kind in type(wrapper).__mro__}
    if "LinearizeReward" in names:
        return agent[0] in wrapper.weights
    is_gymnasiums = isinstance(wrapper, RewardWrapper | VectorRewardWrapper) and "MOClipReward" not in names
    return is_gymnasiums or "LinearReward" in names
