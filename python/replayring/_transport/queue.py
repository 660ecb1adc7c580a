"""Takes rows from a queue, so that no exception on the way loses any."""

import operator
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from .._errors import AlreadyAppliedError, NotReadyError, StrandedError
from . import fork
from .call import Call, Reply
from .retry import Options, deadline_after
from .sequence import Sequencer
from .server import Server, Target

_T = TypeVar("_T")

_RECHECK_SECONDS = 0.5  # for a shard that may owe rows to come back


@dataclass(eq=False)
class _Claim:
    """Rows that have left the queue, or may have, and that no caller has got. One call uses it at a time."""

    sequencer: Sequencer = field(default_factory=partial(Sequencer, takes_any_reply=True))
    user: object = None
    call: Call | None = None  # the latest, whose parameters say what the rows hold
    is_open: bool = False  # that call's answer is not among the rows yet
    rows: Reply | None = None

    @property
    def count(self) -> int:
        return len(self.rows.result["_id"]) if self.rows else 0

    @property
    def is_owed(self) -> bool:
        return self.is_open and self.sequencer.may_have_applied


class _Claims:
    """Those of one queue. All of a client's objects for it share them, and so their writer names."""

    def __init__(self) -> None:
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self.all: list[_Claim] = []
        self.lock = threading.RLock()


_by_server: WeakKeyDictionary[Server, dict[tuple[str, str], _Claims]] = WeakKeyDictionary()


class QueueReader:
    """The rows that a failed or interrupted call took go to the next call that asks for the same fields."""

    def __init__(self, target: Target, name: str, epoch: str) -> None:
        self._target, self._name, self._epoch = target, name, epoch
        self._claims = _by_server.setdefault(target.servers[0], {}).setdefault((name, epoch), _Claims())

    def __reduce__(self) -> tuple[Any, ...]:
        return QueueReader, (self._target, self._name, self._epoch)

    def take(self, call: Call, options: Options, finish: Callable[[Reply], _T]) -> _T:
        """Returns `finish` of the rows. The caller must return that in turn, with no call in between."""
        deadline, user, claim = deadline_after(options.timeout), object(), None
        try:
            while True:
                with self._claims.lock:
                    if claim:
                        claim.user = None
                    claim = self._choose(call)
                    claim.user = user
                left = max(0.0, deadline - time.monotonic())
                is_stranded = any(other.is_owed and not other.user for other in self._claims.all)
                wait = min(left, _RECHECK_SECONDS) if is_stranded else left
                try:
                    wanted, rest = self._fill(claim, call, options._replace(timeout=wait))
                except StrandedError:
                    continue
                except NotReadyError:
                    if wait == left:
                        raise
                    continue
                result = finish(wanted)
                claim.rows = rest  # from Python 3.11, no signal handler runs between here and the caller
                return result
        finally:
            if claim and claim.user is user:
                claim.user = None

    def forget(self) -> None:
        """Drops the rows that no caller has got, as the queue is cleared."""
        with self._claims.lock:
            for claim in self._claims.all:
                if not claim.user:
                    claim.rows, claim.is_open = None, False

    def _choose(self, call: Call) -> _Claim:
        """Returns a claim for calls like this one: with rows if there is one, and otherwise empty."""
        empty = None
        for claim in self._claims.all:
            if claim.user or (claim.call and {**claim.call.params, "n": 0} != {**call.params, "n": 0}):
                continue
            if not (claim.rows or claim.is_owed):
                empty = empty or claim
            elif not claim.is_owed or self._target.can_settle(claim.sequencer):
                return claim
        if not empty:
            self._claims.all.append(empty := _Claim())
        return empty

    def _fill(self, claim: _Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        """Returns the rows that the call asks for, and any others."""
        if claim.is_owed:
            with suppress(NotReadyError):  # then it had taken nothing
                self._send(claim, options._replace(timeout=0))
        n = operator.index(call.params["n"])
        while not claim.rows or not 0 <= n <= claim.count:  # the reply may be to an earlier call, for fewer
            lacking = (
                call.replace(params={**call.params, "n": n - claim.count}) if claim.rows and n > 0 else call
            )
            claim.is_open = False
            claim.sequencer.next_change()
            claim.call, claim.is_open = lacking, True
            self._send(claim, options)
        return _cut(claim.rows, slice(n)), _cut(claim.rows, slice(n, None)) if claim.count > n else None

    def _send(self, claim: _Claim, options: Options) -> None:
        assert claim.call
        try:
            reply = self._target.call(claim.call, options._replace(sequencer=claim.sequencer))
        except AlreadyAppliedError:  # the server no longer has the rows
            claim.is_open = False
            raise
        if held := claim.rows:
            joined = {name: np.concatenate([held.result[name], x]) for name, x in reply.result.items()}
            reply = Reply(joined, reply.epoch)
        claim.rows, claim.is_open = reply, False


def _cut(rows: Reply, part: slice) -> Reply:
    return Reply({name: column[part] for name, column in rows.result.items()}, rows.epoch)
