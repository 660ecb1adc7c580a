"""How much one consume takes, for when its batch is made of several replies."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array
from .._errors import InvalidError
from .._ragged import LENGTH
from .._transport.call import Call, Reply


class Amount(NamedTuple):
    """Counts in the consumer's units: rows, windows or groups."""

    n: int
    at_least: int
    budget: tuple[str, int] | None  # an axis, and the most steps on it
    by_group: bool

    def params(self) -> Mapping[str, Any]:
        budget = self.budget and f"{self.budget[0]}:{self.budget[1]}"
        return {"n": self.n, "at_least": self.at_least, "budget": budget}

    def asked_by(self, call: Call) -> Call:
        return call.replace(params={**call.params, **self.params()})

    def count(self, rows: Reply | None) -> int:
        return len(self._ends(rows)) if rows else 0

    def less(self, rows: Reply | None) -> "Amount | None":
        """Returns what may be added to these rows, or None if they are a full batch. `at_least` may be 0."""
        if not rows:
            return self
        count, budget = self.count(rows), self.budget
        if budget:
            budget = budget[0], budget[1] - int(rows.result[LENGTH + budget[0]].sum())
        if count >= self.n or (budget and budget[1] <= 0):
            return None
        return Amount(self.n - count, max(0, self.at_least - count), budget, self.by_group)

    def fit(self, rows: Reply) -> int:
        """Returns how many of these rows make a batch."""
        ends = self._ends(rows)[: self.n]
        if self.budget and len(ends):
            lengths = rows.result[LENGTH + self.budget[0]]
            sums = lengths.reshape(len(lengths), -1).sum(axis=1).cumsum()[ends - 1]
            ends = ends[: max(1, int(np.searchsorted(sums, self.budget[1], "right")))]
        return int(ends[-1]) if len(ends) else 0

    def _ends(self, rows: Reply) -> Array:
        """Returns the place after each unit's last row."""
        count = len(rows.result["_id"])
        if not self.by_group or not count:
            return np.arange(1, count + 1)
        return np.append(np.flatnonzero(np.diff(rows.result["_group"])) + 1, count)


def read_amount(n: Any, at_least: Any, budget: str | None, by_group: bool) -> Amount:
    """Checks them here, since a shard may be asked for only a part."""
    count = whole("n", n)
    least = count if at_least is None else whole("at_least", at_least)
    if not 0 <= least <= count:
        wrong = f"n is {count}, want a count that is not negative"
        raise InvalidError(wrong if count < 0 else f"at_least is {least}, want 0 to n, which is {count}")
    axis, _, steps = (budget or "").rpartition(":")
    return Amount(count, least, (axis, int(steps)) if budget else None, by_group)


def spell_budget(budget: Any) -> str | None:
    if budget is None:
        return None
    if not isinstance(budget, Mapping) or len(budget) != 1:
        raise InvalidError(
            f'budget is {budget!r:.80}, want one axis and its steps, as in {{"tokens": 16384}}'
        )
    ((axis, steps),) = budget.items()
    if (most := whole("the budget", steps)) < 1:
        raise InvalidError(f"the budget is {most}, want at least 1")
    return f"{axis}:{most}"


def whole(name: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidError(f"{name} is {number!r:.80}, want an integer") from None
