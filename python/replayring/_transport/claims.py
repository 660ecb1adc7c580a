"""Makes calls whose reply is the only delivery of some rows, so that no exception on the way loses any."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from .._data.arrays import Array
from .._data.axes import RaggedFields, has_lengths
from .._data.spec import TableSpec
from .._errors import AlreadyAppliedError, NotReadyError, StrandedError
from .._ragged import Ragged
from . import fork, interrupts
from .call import Call, Reply, resource_path
from .retry import Options, deadline_after
from .sequence import Sequencer
from .server import Server, Target
from .verbs import DESCRIBE

_T = TypeVar("_T")

Send = Callable[[Call, Options], Reply | None]  # None if the shard that it asks is down

NO_LEASE = 0  # among leases, it marks a row that was finished by being given out

LOOK_BACK_SECONDS = 1.0  # for rows that another call has put back meanwhile
_RECHECK_SECONDS = 0.5  # for a shard that may owe rows to come back


@dataclass(eq=False)
class Claim:
    """Rows that have been given out, or may have, and that no caller has got. One call uses it at a time."""

    sequencer: Sequencer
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

    def ask(self, send: Send, call: Call, options: Options) -> None:
        """Makes a new call, and adds its rows to the others. The claim must not be owed any."""
        self.is_open = False
        self.sequencer.next_change()
        self.call, self.is_open = call, True
        self.ask_again(send, options)

    def ask_again(self, send: Send, options: Options) -> None:
        """Repeats the latest call under the same seq."""
        assert self.call
        try:
            reply = send(self.call, options._replace(sequencer=self.sequencer))
        except AlreadyAppliedError:  # the server no longer has the rows
            self.is_open = False
            raise
        if reply and self.rows:
            reply = join_replies(self.rows, reply)
        self.rows, self.is_open = reply or self.rows, False


class _Claims:
    """Those of one source of rows. All of a client's objects for it share them, and so their writer names."""

    def __init__(self) -> None:
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self.all: list[Claim] = []
        self.lock = threading.RLock()
        self.due = self.give_up_at = 0.0  # for a claimant that settles them in the background


_by_server: WeakKeyDictionary[Server, dict[tuple[str, ...], _Claims]] = WeakKeyDictionary()


class Claimant(ABC):
    """The rows that a failed or interrupted call took go to the next call that asks for the same fields."""

    _AMOUNTS: ClassVar[dict[str, None]]  # the parameters that say how many rows to take, not what they hold
    _longest_wait = math.inf  # of one request, after which it looks among the claims again

    def __init__(self, target: Target, *source: str) -> None:
        """`source` names the rows' table, and more. A subclass takes the same arguments."""
        self._target, self._source = target, source
        self._claims = _by_server.setdefault(target.servers[0], {}).setdefault(source, _Claims())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._target, *self._source)

    @abstractmethod
    def _new_claim(self) -> Claim: ...

    @abstractmethod
    def _fill(self, claim: Claim, call: Call, options: Options) -> tuple[Reply, Reply | None]:
        """Returns the rows that the call asks for, and any others that the claim holds."""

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
                wait = min(left, _RECHECK_SECONDS if is_stranded else self._longest_wait)
                try:
                    wanted, rest = self._fill(claim, call, options._replace(timeout=wait))
                except StrandedError:
                    continue
                except NotReadyError:
                    if wait == left:
                        raise
                    continue
                result = finish(wanted)
                interrupts.if_dropped(partial(self.give_back, call, wanted))
                claim.rows = rest  # from Python 3.11, no signal handler runs between here and the caller
                return result
        finally:
            if claim and claim.user is user:
                claim.user = None

    def forget(self, only: Claim | None = None) -> None:
        """Drops the rows that no caller has got, as the table is cleared."""
        with self._claims.lock:
            for claim in [only] if only else self._claims.all:
                if not claim.user:
                    claim.rows, claim.is_open = None, False

    def give_back(self, call: Call, rows: Reply) -> None:
        """Takes back what `take` has returned to a caller who was no longer there."""
        self._keep_for_next(call, rows)

    def _keep_for_next(self, call: Call, rows: Reply) -> None:
        with self._claims.lock:
            empty = (claim for claim in self._idle_for(call) if not (claim.rows or claim.is_owed))
            if not (claim := next(empty, None)):
                self._claims.all.append(claim := self._new_claim())
            claim.call, claim.rows = call, rows

    def _group(self, rows: Reply) -> None:
        """Makes a Ragged of each ragged field, so that the rows can be cut and joined. It seldom has to."""
        if has_lengths(rows.result) and Ragged not in map(type, rows.result.values()):
            describe = Call(resource_path("tables", self._source[0]), DESCRIBE)
            if ragged := TableSpec(self._target.call(describe).result).ragged:
                ragged.group(rows.result)

    def _choose(self, call: Call) -> Claim:
        """Returns a claim for calls like this one: with rows if there is one, and otherwise empty."""
        empty = None
        for claim in self._idle_for(call):
            if not (claim.rows or claim.is_owed):
                empty = empty or claim
            elif not claim.is_owed or self._target.can_settle(claim.sequencer):
                return claim
        if not empty:
            self._claims.all.append(empty := self._new_claim())
        return empty

    def _idle_for(self, call: Call) -> Iterator[Claim]:
        wanted = {**call.params, **self._AMOUNTS}
        for claim in self._claims.all:
            if not claim.user and (not claim.call or {**claim.call.params, **self._AMOUNTS} == wanted):
                yield claim


def join_replies(first: Reply, second: Reply) -> Reply:
    """The first must have been through `Claimant._group`. An alter may have come between the two."""
    RaggedFields.like(first.result).group(second.result)
    parts = [first.result, second.result]
    if any("_lease" in part for part in parts):
        parts = [{"_lease": np.full(len(part["_id"]), NO_LEASE, np.int64), **part} for part in parts]
    joined = {name: np.concatenate([parts[0][name], x]) for name, x in parts[1].items() if name in parts[0]}
    return Reply(joined, second.epoch)


def cut_reply(rows: Reply, part: slice | Array) -> Reply:
    """Unless the part is all of them, the rows must have been through `Claimant._group`."""
    if len(rows.result["_id"][part]) == len(rows.result["_id"]):
        return Reply(dict(rows.result), rows.epoch)
    return Reply({name: column[part] for name, column in rows.result.items()}, rows.epoch)
