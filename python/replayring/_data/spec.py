"""What the client needs to know about a table, derived once from the server's description of it."""

from collections.abc import Mapping
from typing import Any

from .._fields import STRING, parse_defaults, parse_fields
from .._transport.call import resource_path, revision_of
from .._transport.verbs import DEQUEUE, SAMPLE
from .axes import ragged_fields
from .frames import parse_stackings


class TableSpec:
    """Code that decides how to draw, write or retry asks for a property here, not for the sampler's kind."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.name: str = description["name"]
        self.epoch: str = description["epoch"]
        self.revision = revision_of(description.get("timeline"))  # a reply with another outdates this
        self.path = resource_path("tables", self.name)
        self.fields = parse_fields(description["fields"])
        self.defaults = {  # NaN and the infinities are described as text
            name: float(value) if isinstance(value, str) and self.fields[name].dtype != STRING else value
            for name, value in parse_defaults(description["fields"]).items()
        }
        self.late = [name for name, field in self.fields.items() if field.late]
        self.optional = {*self.defaults, *self.late}  # an append may leave these out
        self.ragged = ragged_fields(self.fields, description.get("ragged"))
        self.consumers: Mapping[str, Mapping[str, Any]] = description.get("consumers") or {}
        groups = description.get("groups") or {}
        self.group_size: int | None = groups.get("size")
        self.was_altered = bool(description.get("altered"))
        self.capacity: int = description["capacity"]
        self.device: str = description["device"]
        self.episode_roles: Mapping[str, str] = description.get("episodes") or {}
        self.sampler_name: str = description["sampler"]["kind"]  # for messages
        self.draws_by_priority = self.sampler_name == "prioritized"
        self.has_priorities = self.draws_by_priority or description.get("evict") == "lowest"
        self.draws_remove_rows = self.sampler_name == "fifo"
        self.draw_verb = DEQUEUE if self.draws_remove_rows else SAMPLE
        self.holds_rows = "max_open" in groups or any(
            consumer["hold"] for consumer in self.consumers.values()
        )
        self.blocks_writers = self.draws_remove_rows or self.holds_rows or bool(description.get("rate_limit"))
        self.has_windows = bool(description.get("sequence"))
        self.has_episodes = description.get("episodes") is not None
        self.has_streams = self.has_episodes or bool(description.get("frames"))
        self.is_on_gpu = self.device.startswith("cuda")
        self.stackings = parse_stackings(description.get("frames"), self.fields)

    def why_fixed(self, field: str) -> str | None:
        """Returns the reason why a field cannot be updated, if there is one."""
        if field in (self.episode_roles.get("terminated"), self.episode_roles.get("truncated")):
            return "it marks the ends of episodes"
        return "rows share its frames" if any(field in group.names for group in self.stackings) else None
