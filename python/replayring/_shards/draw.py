"""Samples from several servers as if from one table."""

import operator
import time
from functools import partial
from typing import NamedTuple

import numpy as np

from .._data.arrays import Array, Columns
from .._errors import InvalidError, NotReadyError, UnavailableError
from .._transport.call import Call, Reply, bare_epoch
from .._transport.retry import Options, deadline_after, silence_within
from .ids import join_rows
from .members import Shards

_DEFAULT_BETA = 0.4
_POLL_SECONDS = 0.05

_Shares = dict[int, tuple[int, int]]  # by shard: the number of draws, and their seed


class _Totals(NamedTuple):
    ready: int  # rows or windows that can be drawn
    mass: float  # the sum of their sampling weights
    least: float  # the smallest of those weights


class _Part(NamedTuple):
    shard: int
    epoch: str | None
    totals: _Totals
    rows: Columns


def draw(shards: Shards, call: Call, options: Options, is_weighted: bool) -> Reply:
    """Draws from every shard in proportion to its mass. The waiting is done here, by asking again."""
    n, deadline = _count(call), deadline_after(options.timeout)
    batch = _Draw(shards, call, _on_one_shard(options), is_weighted)
    while True:
        try:
            return batch.attempt(n)
        except NotReadyError:
            if time.monotonic() >= deadline:
                raise
        if options.is_cancelled:
            raise UnavailableError("the sample was cancelled")
        time.sleep(_POLL_SECONDS)


def dequeue(shards: Shards, call: Call, options: Options) -> Reply:
    """Takes the whole batch from one shard, so that a call that fails has removed nothing."""
    _count(call)
    wait, deadline = 0.0, deadline_after(options.timeout)
    # Rows that are in doubt wait in the sequencer's claim, so a call with a timeout need not stay for them.
    on_one = _on_one_shard(options)._replace(
        sequencer=options.sequencer, settle_doubt=options.timeout is None
    )
    if (owing := shards.in_doubt_on(options.sequencer)) is not None and (
        reply := shards.try_call(owing, call, on_one)
    ):
        return Reply(reply.result, shards.epoch_with({owing: reply.epoch}))
    while True:
        refusal = None
        for index in np.random.default_rng().permutation(shards.live(options)).tolist():
            timeout = max(0, min(wait, deadline - time.monotonic()))
            try:
                if reply := shards.try_call(index, call, on_one._replace(timeout=timeout)):
                    return Reply(reply.result, shards.epoch_with({index: reply.epoch}))
            except NotReadyError as error:
                refusal = error
        if refusal and time.monotonic() >= deadline:
            raise refusal
        wait = _POLL_SECONDS


def _on_one_shard(options: Options) -> Options:
    return Options(fail_fast=True, silence=silence_within(options.timeout), cancel=options.cancel)


def _count(call: Call) -> int:
    if (n := operator.index(call.params["n"])) < 0:
        raise InvalidError(f"n is {n}, want a count that is not negative")
    return n


class _Draw:
    """Asks each shard for its mass, divides the draws among them, and rescales the probabilities."""

    def __init__(self, shards: Shards, call: Call, options: Options, is_weighted: bool) -> None:
        self._shards, self._call, self._params, self._is_weighted = shards, call, call.params, is_weighted
        self._options = options
        self._distinct = call.params["replace"] is not None and not call.params["replace"]
        seed = call.seed
        self._rng = np.random.default_rng(None if seed is None else operator.index(seed) % 2**64)
        self._first_state = self._rng.bit_generator.state
        self._refusals: dict[int, str] = {}
        # The rows drawn so far. A retry keeps them, since a rate limit has already counted them.
        self._parts: list[_Part] = []

    def attempt(self, n: int) -> Reply:
        """Returns the batch, or raises NotReadyError and keeps the rows drawn so far for the next attempt."""
        self._refusals.clear()
        probes = self._shards.each_live(self._probe, self._options)
        totals = {index: _pop_totals(probe.result) for index, probe in probes.items()}
        if n == 0:
            return Reply(next(iter(probes.values())).result, self._shards.epoch_with({}))
        epochs = self._shards.epochs
        self._parts = [
            part for part in self._parts if bare_epoch(part.epoch) == bare_epoch(epochs[part.shard])
        ]
        if not self._parts:  # a seed's batch must not depend on how long it waited
            self._rng.bit_generator.state = self._first_state
        willing = {i: shard for i, shard in totals.items() if shard.mass > 0 and i not in self._refusals}
        while missing := n - sum(len(part.rows["_id"]) for part in self._parts):
            shares = self._share(missing, {index: shard.mass for index, shard in willing.items()}, totals)
            answers = self._shards.each(shares, partial(self._draw, shares), self._options)
            drawn = {index: reply for index, reply in answers.items() if reply}
            if len(drawn) == len(shares) or not self._distinct:
                for index, reply in drawn.items():
                    self._parts.append(_Part(index, reply.epoch, totals[index], reply.result))
            # The share of a shard that is down or not ready goes to the others.
            willing = {i: shard for i, shard in willing.items() if i in drawn or i not in shares}
        batch = self._join({part.shard: part.totals for part in self._parts} | willing, n)
        # If a shard restarted between two parts, the earlier timeline is the one that spares its new rows.
        return Reply(batch, self._shards.epoch_with({part.shard: part.epoch for part in self._parts[::-1]}))

    def _probe(self, index: int) -> Reply:
        """Asks a shard for its totals, which come with a sample of no rows."""
        if self._shards.description.get("rate_limit"):
            # Find the shards that the limit holds back before drawing. Handing their share to the others
            # afterwards could fail, since by then the first share may have used up those shards' allowance.
            state = self._shards.describe(index, options=self._options)
            if state.get("rate_limit") and state["balance"] <= -state["rate_limit"]["tolerance"]:
                self._refusals[index] = f"the rate limit holds samples, at a balance of {state['balance']}"
        return self._ask(index, self._call.seed, n=0, totals=True)

    def _ask(self, index: int, seed: int | None, **params: int) -> Reply:
        call = self._call.replace(params={**self._params, **params}, seed=seed)
        return self._shards.call(index, call, self._options)

    def _share(self, n: int, masses: dict[int, float], totals: dict[int, _Totals]) -> _Shares:
        """Divides n draws among the shards by mass, and leaves out those that get none."""
        weights = np.array(list(masses.values()))
        if not masses or (self._distinct and weights.sum() < n):
            reasons = "".join(f"; {self._shards.servers[i].url}: {r}" for i, r in self._refusals.items())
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
        shares = zip(masses, counts.tolist(), seeds.tolist(), strict=True)
        return {index: (count, seed) for index, count, seed in shares if count}

    def _draw(self, shares: _Shares, index: int) -> Reply | None:
        n, seed = shares[index]
        try:
            return self._ask(index, seed, n=n)
        except NotReadyError as error:
            self._refusals[index] = str(error)
            return None

    def _join(self, totals: dict[int, _Totals], n: int) -> Columns:
        """Shuffles the parts into one batch, with the probabilities and weights of the whole table."""
        mass = sum(shard.mass for shard in totals.values())
        for part in self._parts:
            share = totals[part.shard].mass / mass
            part.rows["_probability"] = part.rows["_probability"].astype(np.float64) * share
        ends = np.cumsum([len(part.rows["_id"]) for part in self._parts])
        batch = join_rows([part.rows for part in self._parts], np.split(self._rng.permutation(n), ends[:-1]))
        if self._is_weighted:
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
