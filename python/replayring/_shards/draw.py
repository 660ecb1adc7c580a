"""Samples from several servers as if from one table."""

import operator
import time
from collections.abc import Mapping, Sequence
from itertools import starmap

import numpy as np
from numpy.random import default_rng

from .._data.arrays import Columns
from .._errors import InvalidError, NotReadyError, UnavailableError
from .._transport import interrupts
from .._transport.call import Call, Reply, bare_epoch
from .._transport.retry import Options, deadline_after, silence_within
from .._transport.verbs import NO_DEQUEUE
from .block import Block, Part, Totals
from .flight import Flight
from .members import Shards

_POLL_SECONDS = 0.05

Masses = Mapping[int, float]  # by shard


def draw(shards: Shards, call: Call, options: Options) -> Reply:
    """Draws from every shard in proportion to its mass. The waiting is done here, by asking again."""
    deadline, batch = deadline_after(options.timeout), Draw(shards, [call], options)
    guess = shards.masses if call.seed is None and can_guess(shards, call) else {}
    try:
        while True:
            try:
                batch.begin(guess)
                return batch.finish().pop() if batch.count else batch.no_rows()
            except NotReadyError:
                if guess:  # the shards that refused their shares have not told their totals
                    guess = {}
                    continue
                if time.monotonic() >= deadline:
                    raise
            if options.is_cancelled:
                raise UnavailableError("the sample was cancelled")
            interrupts.sleep(_POLL_SECONDS)
    finally:
        batch.abandon()


def can_guess(shards: Shards, call: Call) -> bool:
    """Reports whether the draws are independent, and a spare one costs nothing."""
    return not (_is_distinct(call) or shards.description.get("rate_limit"))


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
        for index in default_rng().permutation(shards.live(options)).tolist():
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


def _is_distinct(call: Call) -> bool:
    return call.params["replace"] is not None and not call.params["replace"]


class Draw:
    """Divides the draws of some samples among the shards, exactly as their masses now are.

    The first round divides them by a guess of the masses, and each reply tells the true one. A shard that
    got too large a share keeps each draw only with the chance true share / guessed share. A second round
    makes up for the others, from the shards whose share was too small, in proportion to what it lacked.
    So a right guess takes one round. With no guess, the first round only asks for the masses.
    """

    def __init__(self, shards: Shards, calls: Sequence[Call], options: Options) -> None:
        self.calls, self.count = calls, len(calls) * _count(calls[0])
        self.masses: Masses = {}  # the true ones
        self._shards, self._call = shards, calls[0]
        self._options = _on_one_shard(options)
        self._flight = Flight(shards, self._options)
        seed = self._call.seed
        self._rng = default_rng(None if seed is None else operator.index(seed) % 2**64)
        self._first_state = None if seed is None else self._rng.bit_generator.state
        self._guess: Masses = {}
        self._refusals: dict[int, str] = {}
        # The rows drawn so far. A retry keeps them, since a rate limit has already counted them.
        self._parts: list[Part] = []

    def begin(self, guess: Masses) -> None:
        """Sends the first round. `finish` or `abandon` must follow, even after an exception."""
        self._refusals.clear()
        if self._shards.description.get("rate_limit"):
            self._shards.each_live(self._ask_limit, self._options)
        if self._first_state and not self._parts:  # a seed's batch must not depend on how long it waited
            self._rng.bit_generator.state = self._first_state
        live = self._shards.live(self._options)
        self._guess = {index: guess[index] for index in live if index in guess}
        shares = self._share(self.count, self._guess, totals=True) if self._guess else {}
        probe = self._request(0, self._call.seed, totals=True)
        self._flight.send({index: shares.get(index, probe) for index in live})

    def finish(self) -> Block:
        """Raises NotReadyError if draws are lacking, and keeps the others for the next `begin`."""
        replies = self._first_replies()
        totals = {index: _pop_totals(reply.result) for index, reply in replies.items()}
        willing = {i: shard.mass for i, shard in totals.items() if shard.mass > 0 and i not in self._refusals}
        self.masses = self._shards.masses = willing
        epochs = self._shards.epochs
        self._parts = [p for p in self._parts if bare_epoch(p.epoch) == bare_epoch(epochs[p.shard])]
        guessed, weights = self._correct(replies, totals) if self._guess else ([], willing)
        while missing := self.count - sum(len(part.rows["_id"]) for part in guessed + self._parts):
            self._check_ready(missing, willing, totals)
            shares = self._share(missing, weights or willing)
            self._flight.send(shares)
            drawn = self._land()
            if len(drawn) == len(shares) or not _is_distinct(self._call):
                self._parts += [Part(i, reply.epoch, totals[i], reply.result) for i, reply in drawn.items()]
            # The whole share of a shard that is down or not ready goes to the others.
            weights = willing = {i: mass for i, mass in willing.items() if i in drawn or i not in shares}
            guessed = [part for part in guessed if part.shard in willing]
        parts = guessed + self._parts
        # If a shard restarted between two parts, the earlier timeline is the one that spares its new rows.
        epoch = self._shards.epoch_with({part.shard: part.epoch for part in parts[::-1]})
        sources = {part.shard: part.totals for part in parts} | {index: totals[index] for index in willing}
        # Only a uniform sampler takes `newest`. A shard that gave no rows still counts in the weights.
        answered = [(i, reply.epoch) for i, reply in replies.items()] + [(p.shard, p.epoch) for p in parts]
        is_even = self._call.params["newest"] is not None or all(starmap(self._shards.drew_evenly, answered))
        return Block(self.calls, parts, sources, self._rng.permutation(self.count), epoch, not is_even)

    def no_rows(self) -> Reply:
        """Takes the place of `finish` where the count is 0."""
        rows = next(iter(self._first_replies().values())).result
        _pop_totals(rows)
        return Reply(rows, self._shards.epoch_with({}))

    def abandon(self) -> None:
        self._flight.abandon()

    def _ask_limit(self, index: int) -> None:
        """Finds a shard that its limit holds back, before the others have spent their allowance."""
        state = self._shards.describe(index, options=self._options)
        if state.get("rate_limit") and state["balance"] <= -state["rate_limit"]["tolerance"]:
            self._refusals[index] = f"the rate limit holds samples, at a balance of {state['balance']}"

    def _first_replies(self) -> dict[int, Reply]:
        while not (replies := self._land()):
            self.begin({})
        return replies

    def _land(self) -> dict[int, Reply]:
        answers = self._flight.land()
        self._refusals |= {index: why for index, why in answers.items() if isinstance(why, str)}
        return {index: reply for index, reply in answers.items() if isinstance(reply, Reply)}

    def _correct(
        self, replies: Mapping[int, Reply], totals: Mapping[int, Totals]
    ) -> tuple[list[Part], Masses]:
        """Returns the first round's draws that stand, and how much of its true share each shard lacks."""
        guessed_mass, true_mass = sum(self._guess.values()), sum(self.masses.values())
        parts, lacking = [], {}
        for index, mass in self.masses.items():
            guessed, true, rows = (
                self._guess.get(index, 0) / guessed_mass,
                mass / true_mass,
                replies[index].result,
            )
            drawn = len(rows["_id"])
            if true > guessed:
                lacking[index] = true - guessed
            elif true < guessed and (kept := self._rng.binomial(drawn, true / guessed)) < drawn:
                rows = {name: column[:kept] for name, column in rows.items()}
            if len(rows["_id"]):
                parts.append(Part(index, replies[index].epoch, totals[index], rows))
        return parts, lacking

    def _check_ready(self, n: int, willing: Masses, totals: Mapping[int, Totals]) -> None:
        if not willing or (_is_distinct(self._call) and sum(willing.values()) < n):
            reasons = "".join(f"; {self._shards.servers[i].url}: {r}" for i, r in self._refusals.items())
            ready = sum(shard.ready for shard in totals.values())
            least = self._shards.description["min_size"]
            raise NotReadyError(
                f"the batch lacks {n} draws, and the shards have {ready} rows ready, "
                f"with a min_size of {least} each{reasons}"
            )

    def _share(self, n: int, masses: Masses, totals: bool | None = None) -> dict[int, Call]:
        """Divides n draws among the shards by mass, and leaves out those that get none."""
        weights = np.array(list(masses.values()))
        if _is_distinct(self._call):
            counts = self._rng.multivariate_hypergeometric(weights.astype(np.int64), n)
        else:
            counts = self._rng.multinomial(n, weights / weights.sum())
        seeds = (
            self._rng.integers(2**63, size=len(masses)).tolist()
            if self._first_state
            else [None] * len(masses)
        )
        shares = zip(masses, counts.tolist(), seeds, strict=True)
        return {index: self._request(count, seed, totals) for index, count, seed in shares if count}

    def _request(self, n: int, seed: int | None, totals: bool | None) -> Call:
        call = self._call
        return Call(call.path, call.verb, {**call.params, **NO_DEQUEUE, "n": n, "totals": totals}, seed=seed)


def _pop_totals(rows: Columns) -> Totals:
    return Totals(int(rows.pop("_ready")), float(rows.pop("_mass")), float(rows.pop("_least", 0)))
