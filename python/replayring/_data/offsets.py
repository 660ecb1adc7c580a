"""The argument `steps`, which says at which offsets from a row each field is read."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

from .._errors import InvalidError
from .arrays import flatten

Steps: TypeAlias = "Mapping[str, int | range | Steps]"
Pad: TypeAlias = Literal["zeros", "edge"]


def spell_steps(steps: "Steps | None", leaves: Callable[[str], list[str]]) -> str | None:
    """Writes `steps` as the server takes it. `leaves` gives the fields that a name stands for."""
    if steps is None:
        return None
    if not isinstance(steps, Mapping):
        raise InvalidError(f"steps is {steps!r}, want a mapping such as {{'action': range(8), 'state': -1}}")
    items = [f"{leaf}:{_spell(name, at)}" for name, at in flatten(steps).items() for leaf in leaves(name)]
    return ",".join(items) or None


def _spell(name: str, offsets: Any) -> str:
    if isinstance(offsets, range):
        if offsets.step == 1 and offsets:
            return f"{offsets.start}:{offsets.stop}"
        raise InvalidError(f"steps[{name!r}] is {offsets}, want a range that is not empty, with a step of 1")
    try:
        return str(operator.index(offsets))
    except TypeError:
        want = "want a whole number or a range, such as range(-2, 1)"
        raise InvalidError(f"steps[{name!r}] is {offsets!r}, {want}") from None
