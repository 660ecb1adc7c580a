"""Records PettingZoo's parallel environments. Importing this module needs PettingZoo."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from .._data.arrays import Array, Columns, as_array
from .._fields import Field
from .layout import Layout, as_next, reward_field, row_fields
from .streams import Send, Streams, Writer, outcome, sender

Writers = Writer | Mapping[Any, Writer | None] | Callable[[Any], Writer | None]
_Env: TypeAlias = ParallelEnv[Any, Any, Any]


class _Rows:
    """What one agent's rows hold."""

    def __init__(self, env: _Env, agent: Any, action_mask: bool, state: Layout | None) -> None:
        self.obs = Layout("obs", env.observation_space(agent))
        self.action = Layout("action", env.action_space(agent))
        self.mask = Layout("action_mask", _mask_space(env.action_space(agent))) if action_mask else None
        seen = {n: f for layout in (self.obs, self.mask, state) if layout for n, f in layout.fields.items()}
        self.fields = row_fields(seen, self.action, reward_field(env, agent))
        if len(getattr(env, "possible_agents", ())):
            self.fields["agent"] = Field("int32")


def _mask_space(action: spaces.Space[Any]) -> spaces.Space[Any]:
    """Returns the space of the masks that `action.sample` takes."""
    if isinstance(action, spaces.Discrete):
        return spaces.MultiBinary(int(action.n))
    if isinstance(action, spaces.Dict):
        return spaces.Dict({key: _mask_space(part) for key, part in action.items()})
    if isinstance(action, spaces.Tuple | spaces.MultiDiscrete):
        return spaces.Tuple(_mask_space(action[index]) for index in range(len(action)))
    if isinstance(action, spaces.MultiBinary):
        return action
    raise TypeError(f"action_mask is set, but a {type(action).__name__} space of actions has no masks")


def _state_layout(env: _Env, state: bool) -> Layout | None:
    if not state:
        return None
    if not hasattr(env, "state_space"):
        raise ValueError(f"state is set, but {env} has no state_space")
    return Layout("state", env.state_space)


def _check_alike(first: Any, want: dict[str, Field], agent: Any, got: dict[str, Field]) -> None:
    for name in want | got:
        if want.get(name) != got.get(name):
            raise ValueError(
                f"{name!r} is {want.get(name)} for agent {first!r}, but {got.get(name)} for {agent!r}: "
                "each kind of agent needs its own table, from fields(env, agent=...), and its own writer"
            )


def agent_fields(env: _Env, agent: Any, action_mask: bool, state: bool) -> dict[str, Field]:
    """Returns one agent's fields or, if that is None, those that all the agents have."""
    known = list(getattr(env, "possible_agents", ()))
    if agent is None and not known:
        raise ValueError(f"{env} lists no possible_agents, so name one: fields(env, agent=...)")
    if agent is not None and known:
        _check_known([agent], known)
    agents, layout = known if agent is None else [agent], _state_layout(env, state)
    fields = [_Rows(env, each, action_mask, layout).fields for each in agents]
    for each, own in zip(agents, fields, strict=True):
        _check_alike(agents[0], fields[0], each, own)
    return fields[0]


def _check_known(agents: Any, known: list[Any]) -> None:
    if unknown := set(agents).difference(known):
        raise ValueError(f"{unknown.pop()!r} is not among the possible_agents, {known!r:.200}")


class _Team(NamedTuple):
    """The agents that share a writer, and so must have the fields of the first."""

    send: Send
    first: Any
    fields: dict[str, Field]


class _Seat(NamedTuple):
    """Where a recorded agent's rows go."""

    rows: _Rows
    team: int  # the id of its writer
    source: int  # its index in the streams
    label: Columns  # the field `agent`, if there is one


class AgentRecorder(BaseParallelWrapper[Any, Any, Any]):
    """Writes a row for each agent that acts, with one call to each writer for a step."""

    def __init__(self, env: _Env, writers: Writers, action_mask: bool, state: bool) -> None:
        super().__init__(env)
        self._writers, self._has_masks, self._state = writers, action_mask, _state_layout(env, state)
        self._streams = Streams(0)
        self._teams: dict[int, _Team] = {}
        self._seats: dict[Any, _Seat | None] = {}  # None for an agent that is not recorded
        self._free: list[int] = []  # sources whose agents are gone for good
        self._seen: dict[Any, Columns] = {}  # what each live agent's next row starts from
        known = list(getattr(env, "possible_agents", ()))
        self._numbers = {agent: number for number, agent in enumerate(known)}
        if isinstance(writers, Mapping) and known:
            _check_known(writers, known)
        elif not isinstance(writers, Mapping) and not callable(writers):
            sender(writers)
        for agent in known:  # refuse what does not fit before the first step
            self._seat(agent)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._streams.begin()
        obs, infos = result = self.env.reset(seed=seed, options=options)
        self._leave(list(self._seats))
        state = self._look_at_state()
        self._seen = {a: self._look(a, obs, infos) | state for a in self.env.agents if self._joins(a, obs)}
        self._streams.finish()
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        if not self._streams.begin():
            self._seen = {}
        rows = {agent: seen | self._action(agent, actions) for agent, seen in self._seen.items()}
        obs, rewards, terminations, truncations, infos = result = self.env.step(actions)
        state = self._look_at_state()
        seen, teams = {}, dict[int, list[Any]]()
        for agent, row in rows.items():
            # Nothing bootstraps from a terminated step, so the environment need not show what follows it.
            last = self._seen[agent] if _item("termination", terminations, agent) else None
            seen[agent] = self._look(agent, obs, infos, last) | state
            row |= as_next(seen[agent])
            teams.setdefault(self._seated(agent).team, []).append(agent)
        for team, agents in teams.items():
            self._write(
                self._teams[team].send, {a: rows[a] for a in agents}, rewards, terminations, truncations
            )
        live = (a for a in self.env.agents if not (terminations.get(a) or truncations.get(a)))
        self._seen = {
            a: seen.get(a) or self._look(a, obs, infos) | state for a in live if self._joins(a, obs)
        }
        self._leave([a for a in (rows if self._numbers else self._seats) if a not in self._seen])
        self._streams.finish()
        return result

    def _write(self, send: Send, rows: dict[Any, Columns], *results: Mapping[Any, Any]) -> None:
        seats = [self._seated(agent) for agent in rows]
        whole = [row | seat.label for row, seat in zip(rows.values(), seats, strict=True)]
        columns = {name: _stack(name, [row[name] for row in whole]) for name in whole[0]}
        named = zip(("reward", "termination", "truncation"), results, strict=True)
        columns |= outcome(len(rows), *([_item(name, each, agent) for agent in rows] for name, each in named))
        self._streams.write(send, [seat.source for seat in seats], columns)

    def _action(self, agent: Any, actions: Mapping[Any, Any]) -> Columns:
        if actions.get(agent) is None:
            raise ValueError(
                f"agent {agent!r} is live, but has no action: every live agent acts in each step"
            )
        return self._seated(agent).rows.action.copy(actions[agent])

    def _look(self, agent: Any, obs: Any, infos: Any, last: Columns | None = None) -> Columns:
        """Copies an agent's observation and mask. `last` stands in for those that are missing."""
        rows, seen = self._seated(agent).rows, dict(last or {})
        if agent in obs or not last:
            seen |= rows.obs.copy(_item("observation", obs, agent))
        mask = infos.get(agent, {}).get("action_mask") if rows.mask else None
        if rows.mask and (mask is not None or not last):
            if mask is None:
                raise ValueError(f"action_mask is set, but the info of agent {agent!r} has none")
            seen |= rows.mask.copy(mask)
        return seen

    def _look_at_state(self) -> Columns:
        return self._state.copy(self.env.state()) if self._state else {}

    def _joins(self, agent: Any, obs: Any) -> bool:
        return agent in obs and self._seat(agent) is not None

    def _leave(self, agents: list[Any]) -> None:
        """Ends these agents' episodes. Those that no `possible_agents` lists are forgotten."""
        if self._numbers:
            if sources := [seat.source for agent in agents if (seat := self._seats[agent])]:
                self._streams.cut(sources)
        else:
            self._free += [seat.source for agent in agents if (seat := self._seats.pop(agent))]

    def _seated(self, agent: Any) -> _Seat:
        seat = self._seats[agent]
        assert seat is not None
        return seat

    def _seat(self, agent: Any) -> _Seat | None:
        if agent not in self._seats:
            writer = self._writer_of(agent)
            self._seats[agent] = None if writer is None else self._new_seat(agent, writer)
        return self._seats[agent]

    def _new_seat(self, agent: Any, writer: Writer) -> _Seat:
        label = {}
        if self._numbers:
            if agent not in self._numbers:
                _check_known([agent], list(self._numbers))
            label["agent"] = np.array(self._numbers[agent], np.int32)
        rows = _Rows(self.env, agent, self._has_masks, self._state)
        if id(writer) not in self._teams:  # the team keeps its writer alive, and so the id unique
            self._teams[id(writer)] = _Team(sender(writer), agent, rows.fields)
        team = self._teams[id(writer)]
        _check_alike(team.first, team.fields, agent, rows.fields)
        source = self._free.pop() if self._free else self._streams.add()
        self._streams.renew([source])
        return _Seat(rows, id(writer), source, label)

    def _writer_of(self, agent: Any) -> Writer | None:
        if isinstance(self._writers, Mapping):
            if agent not in self._writers:
                raise ValueError(f"agent {agent!r} has no writer: give it one, or None to leave it out")
            return self._writers[agent]
        return self._writers if hasattr(self._writers, "extend") else self._writers(agent)


def _stack(name: str, leaves: list[Array]) -> Array:
    return np.stack(leaves) if leaves[0].dtype == object else as_array(name, leaves)  # objects are text


def _item(name: str, by_agent: Mapping[Any, Any], agent: Any) -> Any:
    try:
        return by_agent[agent]
    except KeyError:
        raise ValueError(f"agent {agent!r} acted, but the step gave it no {name}") from None
