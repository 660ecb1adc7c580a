"""Samples from several servers as if from one table."""

import dataclasses
import operator
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._errors import InvalidError, NotReadyError, UnavailableError
from .._transport.server import Policy, deadline_after
from .ids import join_rows, tag
from .members import ABSENT, Shards

_DEFAULT_BETA = 0.4
_POLL_SECONDS = 0.05
_HASTY = Policy(hasty=True)


class _Totals(NamedTuple):
    ready: int
    mass: float
    least: float


class _Part(NamedTuple):
    shard: int
    epoch: str
    totals: _Totals
    rows: Columns


def sample(shards: Shards, params: Mapping[str, Any], policy: Policy) -> Columns:
    n = operator.index(params["n"])
    if n < 0:
        raise InvalidError(f"n is {n}, want a count that is not negative")
    deadline = deadline_after(policy.timeout)
    if shards.description["sampler"]["kind"] == "fifo":
        return _dequeue(shards, params, policy, deadline)
    draw = _Draw(shards, params)
    while True:
        try:
            return draw.attempt(n)
        except NotReadyError:
            if time.monotonic() >= deadline:
                raise
        _check_wanted(policy)
        time.sleep(_POLL_SECONDS)


def _check_wanted(policy: Policy) -> None:
    if policy.cancel and policy.cancel.is_set:
        raise UnavailableError("the sample was cancelled")


def _dequeue(shards: Shards, params: Mapping[str, Any], policy: Policy, deadline: float) -> Columns:
    """Takes the whole batch from one shard, so that a call that fails has removed nothing."""
    wait = 0.0
    while True:
        refusal = None
        for index in np.random.default_rng().permutation(shards.live()).tolist():
            brief = dataclasses.replace(
                policy, timeout=max(0, min(wait, deadline - time.monotonic())), hasty=True
            )
            try:
                return tag(shards, index, shards.resources[index].call("sample", {}, params, brief))
            except NotReadyError as error:
                refusal = error
            except ABSENT as error:
                _check_wanted(policy)
                shards.fail(index, error)
        if refusal and time.monotonic() >= deadline:
            raise refusal
        wait = _POLL_SECONDS


class _Draw:
    """Asks each shard for its mass, shares the draws out, and reweighs what comes back."""

    def __init__(self, shards: Shards, params: Mapping[str, Any]) -> None:
        self._shards, self._params = shards, params
        self._distinct = params["replace"] is not None and not params["replace"]
        seed = params["seed"]
        self._rng = np.random.default_rng(None if seed is None else operator.index(seed) % 2**64)
        self._first_state = self._rng.bit_generator.state
        self._refusals: dict[int, str] = {}
        self._parts: list[_Part] = []  # kept between attempts, since a rate limit has counted them

    def attempt(self, n: int) -> Columns:
        probes: dict[int, Columns] = {}
        self._refusals.clear()
        while not probes:
            probes = self._shards.each(self._shards.live(), self._probe)
        totals = {index: _pop_totals(probe) for index, probe in probes.items()}
        if n == 0:
            return next(iter(probes.values()))
        self._parts = [part for part in self._parts if part.epoch == self._shards.epochs[part.shard]]
        if not self._parts:  # a seed's batch must not depend on how long it waited
            self._rng.bit_generator.state = self._first_state
        willing = {i: shard for i, shard in totals.items() if shard.mass > 0 and i not in self._refusals}
        while missing := n - sum(len(part.rows["_id"]) for part in self._parts):
            orders = self._share(missing, {index: shard.mass for index, shard in willing.items()}, totals)
            answers = self._shards.each(orders, partial(self._draw, orders))
            drawn = {index: rows for index, rows in answers.items() if rows is not None}
            if len(drawn) == len(orders) or not self._distinct:
                self._parts += [
                    _Part(i, self._shards.epochs[i], totals[i], rows) for i, rows in drawn.items()
                ]
            # The share of a shard that is down or not ready goes to the others.
            willing = {i: shard for i, shard in willing.items() if i in drawn or i not in orders}
        return self._join({part.shard: part.totals for part in self._parts} | willing, n)

    def _probe(self, index: int) -> Columns:
        resource = self._shards.resources[index]
        if self._shards.description.get("rate_limit"):
            # Asking twice could find the others held back by their first share, so know beforehand.
            state = resource.manage("GET", hasty=True)
            if state.get("rate_limit") and state["balance"] <= -state["rate_limit"]["tolerance"]:
                self._refusals[index] = f"the rate limit holds samples, at a balance of {state['balance']}"
        params = {**self._params, "n": 0, "totals": True}
        return tag(self._shards, index, resource.call("sample", {}, params, _HASTY))

    def _share(
        self, n: int, masses: dict[int, float], totals: dict[int, _Totals]
    ) -> dict[int, tuple[int, int]]:
        """Returns the number of draws and the seed for each shard that gets any."""
        weights = np.array(list(masses.values()))
        if not masses or (self._distinct and weights.sum() < n):
            reasons = "".join(
                f"; {self._shards.resources[i].server.url}: {r}" for i, r in self._refusals.items()
            )
            ready = sum(shard.ready for shard in totals.values())
            least = self._shards.description["min_size"]
            raise NotReadyError(
                f"the batch lacks {n} draws, and the shards have {ready} rows ready, "
                f"with a min_size of {least} each{reasons}"
            )
        if self._distinct:
            counts = self._rng.multivariate_hypergeometric(weights.astype(np.int64), n)
        else:
            counts = self._rng.multinomial(n, weights / weights.sum())
        seeds = self._rng.integers(2**63, size=len(masses))
        return {
            i: (int(count), int(seed)) for i, count, seed in zip(masses, counts, seeds, strict=True) if count
        }

    def _draw(self, orders: dict[int, tuple[int, int]], index: int) -> Columns | None:
        n, seed = orders[index]
        params = {**self._params, "n": n, "seed": seed}
        try:
            return tag(self._shards, index, self._shards.resources[index].call("sample", {}, params, _HASTY))
        except NotReadyError as error:
            self._refusals[index] = str(error)
            return None

    def _join(self, totals: dict[int, _Totals], n: int) -> Columns:
        mass = sum(shard.mass for shard in totals.values())
        for part in self._parts:
            share = totals[part.shard].mass / mass
            part.rows["_probability"] = part.rows["_probability"].astype(np.float64) * share
        ends = np.cumsum([len(part.rows["_id"]) for part in self._parts])
        batch = join_rows([part.rows for part in self._parts], np.split(self._rng.permutation(n), ends[:-1]))
        if self._shards.description["sampler"]["kind"] == "prioritized":
            batch["_weight"] = self._weights(batch["_probability"], list(totals.values()), mass)
        batch["_probability"] = batch["_probability"].astype(np.float32)
        return batch

    def _weights(self, probabilities: Array, totals: list[_Totals], mass: float) -> Array:
        beta = _DEFAULT_BETA if self._params["beta"] is None else float(self._params["beta"])
        probabilities = np.maximum(probabilities, np.finfo(np.float64).tiny)  # float32 may have made one 0
        unit = probabilities.min()
        if self._params["normalize"] == "none":
            unit = 1 / sum(shard.ready for shard in totals)
        elif self._params["normalize"] == "table":
            unit = min(unit, min(shard.least for shard in totals) / mass)
        weights: Array = (probabilities / unit) ** -beta
        return weights.astype(np.float32)


def _pop_totals(probe: Columns) -> _Totals:
    return _Totals(int(probe.pop("_ready")), float(probe.pop("_mass")), float(probe.pop("_least", 0)))
