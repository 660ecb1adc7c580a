"""Records Gymnasium's environments, and PettingZoo's parallel ones. It needs Gymnasium 1.1 or later."""

import sys
from typing import TYPE_CHECKING, Any, overload

from gymnasium import Env
from gymnasium.vector import VectorEnv

from ._fields import Field
from ._recorder.envs import Recorder, VectorRecorder, single_spaces
from ._recorder.layout import Layout, reward_field, row_fields
from ._recorder.streams import Writer

if TYPE_CHECKING:
    from pettingzoo import ParallelEnv

    from ._recorder.agents import Writers

__all__ = ["fields", "record"]


def fields(
    env: "Env[Any, Any] | VectorEnv | ParallelEnv[Any, Any, Any]",
    *,
    agent: Any = None,
    action_mask: bool = False,
    state: bool = False,
) -> dict[str, Field]:
    """Returns the fields of the rows that `record` writes for env.

    They are obs, action, reward, next_obs, terminated and truncated. A Dict or Tuple space has a field for
    each leaf, such as `obs.image` or `action.0`. The reward has the shape of a `reward_space`.

    The keywords are for PettingZoo, whose rows also have `agent`, an index into `possible_agents`. If the
    agents' spaces differ, name one `agent`. The other two are as in `record`.
    """
    return _fields(env, agent, action_mask, state)


def _fields(env: Any, agent: Any, action_mask: bool, state: bool) -> dict[str, Field]:
    if _is_parallel(env, agent=agent is not None, action_mask=action_mask, state=state):
        from ._recorder.agents import agent_fields

        return agent_fields(env, agent, action_mask, state)
    obs, action = single_spaces(env)
    return row_fields(Layout("obs", obs).fields, Layout("action", action), reward_field(env))


@overload
def record(env: VectorEnv, writer: Writer) -> VectorEnv: ...
@overload
def record(env: Env[Any, Any], writer: Writer) -> Env[Any, Any]: ...
@overload
def record(
    env: "ParallelEnv[Any, Any, Any]", writer: "Writers", *, action_mask: bool = False, state: bool = False
) -> "ParallelEnv[Any, Any, Any]": ...
def record(env: Any, writer: Any, *, action_mask: bool = False, state: bool = False) -> Any:
    """Wraps env so that each transition goes to writer. What step and reset return does not change.

    Every sub-environment or agent has a stream of its own, and takes a new one when an episode is cut off by
    a reset or an error. The caller flushes and closes writer, which is a `table.writer()` or anything else
    with `extend(columns, streams=)`. If that also has a parameter `steps`, it gets each row's place in its
    stream.

    For PettingZoo, writer may be a dict or a function that gives each agent's writer, or None to leave it
    out. `action_mask` also stores the masks in the agents' infos, and `state` stores `env.state()`.
    """
    if _is_parallel(env, action_mask=action_mask, state=state):
        from ._recorder.agents import AgentRecorder

        return AgentRecorder(env, writer, action_mask, state)
    return VectorRecorder(env, writer) if isinstance(env, VectorEnv) else Recorder(env, writer)


def _is_parallel(env: Any, **is_given: bool) -> bool:
    """Reports whether env is PettingZoo's. If not, it refuses the keywords that are only for those."""
    pettingzoo = sys.modules.get("pettingzoo")  # whoever has such an environment has imported it
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise TypeError(f"{env} takes turns: record its parallel_env(), or convert it with aec_to_parallel")
    if pettingzoo and isinstance(env, pettingzoo.ParallelEnv):
        return True
    if given := [name for name in is_given if is_given[name]]:
        raise TypeError(f"{given[0]} is for a ParallelEnv of PettingZoo, but got {type(env).__name__}")
    return False
