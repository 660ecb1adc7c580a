"""An endless iterator of a graph's results, whose runs are made ahead of their use."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from .._errors import AlreadyAppliedError, ConflictError, Error
from .._transport import interrupts
from .._transport.call import Call, Reply, bare_epoch, resource_path
from .._transport.prefetch import DeferredCall, Prefetcher, Receipt
from .._transport.retry import Options
from .._transport.samples import PASSING_ERRORS, warn_stale
from .._transport.sequence import new_writer_name
from .._transport.server import Server
from .._transport.verbs import RUN, WITHDRAW

_T = TypeVar("_T")

# It may be sent again as it is, since any seq is among its parameters.
_RUN_AHEAD = RUN._replace(changes=False)


class RunStream(Prefetcher):
    """Runs a graph again and again. If that changes anything, each run is applied once, and in order.

    The server keeps only a writer's last reply. So the runs take turns among as many writers as there can be
    unanswered runs, and one that is sent again after a failure gets its first reply.
    """

    def __init__(
        self,
        server: Server,
        call: Call,
        id_inputs: Mapping[str, str],
        changes: bool,
        depth: int,
        timeout: float | None,
    ) -> None:
        self._server, self._id_inputs, self._changes = server, id_inputs, changes
        self.set_call(call)
        super().__init__(server, depth, timeout, None)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._writer, self._step = new_writer_name(), 0
        self._calls.clear()  # they are the parent's
        self._receipts: list[Receipt] = []
        # By writer: the seq that follows a refused run, and the last applied one, or the skip means a rewind.
        self._after: dict[str, tuple[int, str]] = {}

    def set_call(self, call: Call) -> None:
        self._call = call.replace(verb=_RUN_AHEAD)

    def take(self, finish: Callable[[Reply], _T]) -> _T:
        """Returns `finish` of the next reply. The caller must return that in turn, with no call in between.

        After an exception, the reply goes to the next `take` or to `drain`.
        """
        user, receipt = object(), None
        try:
            with self._lock:
                if self._closed:
                    raise StopIteration
                receipt = self._idle_receipt()
                receipt.user = user
                reply = receipt.reply or self.next(receipt)
            result = finish(reply)
            interrupts.if_dropped(partial(self._keep, reply))
            receipt.reply = None  # from Python 3.11, no signal handler runs between here and the caller
            return result
        finally:
            if receipt and receipt.user is user:
                receipt.user = None

    def close(self) -> None:
        self._withdraw()
        self._forget(None)

    def drain(self, finish: Callable[[Reply], _T]) -> list[_T]:
        """Stops, and is `take` for all the runs that were applied and not yet returned."""
        applied = self._withdraw()
        replies = [kept.reply for kept in self._receipts if self._changes and kept.reply and not kept.user]
        replies += [self._server.call(call) for call in applied]
        return self._forget([finish(reply) for reply in replies])

    def _keep(self, reply: Reply) -> None:
        """Takes back a reply that reached no caller. It takes no lock, since a `take` may be waiting."""
        receipt = Receipt()
        receipt.reply = reply
        self._receipts.append(receipt)

    def _idle_receipt(self) -> Receipt:
        """Returns one with a reply if there is one, and otherwise an empty one."""
        empty = None
        for receipt in self._receipts:
            if not receipt.user:
                if receipt.reply:
                    return receipt
                empty = receipt
        if not empty:
            self._receipts.append(empty := Receipt())
        return empty

    def _withdraw(self) -> list[Call]:
        """Stops, and keeps any run that is still on its way from being applied. Returns those that were."""
        self.stop()
        with self._lock:
            return [call for call in self._waiting() if self._changes and self._was_applied(call)]

    def _forget(self, handed_over: _T) -> _T:
        """Forgets the runs and returns its argument, with no moment in between for a signal handler."""
        if not self._is_in_next:
            self._calls, self._receipts = deque(), []
        return handed_over

    def _was_applied(self, call: Call) -> bool:
        withdrawal = Call(f"/v1/writers/{call.params['writer']}", WITHDRAW, {"seq": call.params["seq"]})
        return bool(self._server.call(withdrawal).result["applied"])

    def _add_call(self) -> None:
        call, step = self._call, self._step
        if self._changes:
            seq, turn = divmod(step, self.depth + 1)
            writer = f"{self._writer}-{turn}"
            params = {**call.params, "writer": writer, "seq": seq}
            if (after := self._after.get(writer)) and after[0] == seq:
                params["after"] = after[1]
            call = Call(call.path, call.verb, params, call.inputs)
        self._step = step + 1
        self._calls.append(call)

    def _resolve_deferred(self, call: DeferredCall, options: Options) -> Call:
        raise AssertionError("no run is deferred")

    def _run(self, call: Call, options: Options) -> Reply:
        """A run that is refused, or whose result is lost, raises once. Those behind it stay as they are."""
        try:
            return self._settle(call, options)
        except AlreadyAppliedError as error:
            lost = AlreadyAppliedError(f"a run was applied, but its result was lost: {error}")
            del self._calls[0]
            raise lost from None

    def _settle(self, call: Call, options: Options) -> Reply:
        try:
            return self._server.call(call, options)
        except (AlreadyAppliedError, *PASSING_ERRORS):
            raise
        except Error as error:
            if isinstance(error, ConflictError) and self._drop_stale_ids(call):
                warn_stale(error)
                return self._settle(self._resolve(0), options)
            if not self._changes or self._give_up(call):
                del self._calls[0]
                raise
        try:  # an earlier attempt was applied, so the server has its reply
            return self._server.call(call, options)
        except PASSING_ERRORS:
            raise
        except Error as error:
            raise AlreadyAppliedError(str(error)) from None

    def _give_up(self, refused: Call) -> bool:
        """Keeps an earlier attempt at a run from being applied later. Returns False if one has been."""
        if self._was_applied(refused):
            return False
        writer, seq = refused.params["writer"], refused.params["seq"]
        self._after[writer] = seq + 1, refused.params.get("after") or f"{writer}:{seq - 1}"
        return True

    def _drop_stale_ids(self, refused: Call) -> bool:
        """Makes the ids match nothing that come from before their table was restored or made again."""
        dropped = False
        for table in set(self._id_inputs.values()):
            epoch = bare_epoch(refused.params.get(f"epoch.{table}"))
            if epoch and epoch != self._server.epoch_of(resource_path("tables", table)):
                without = partial(self._without_ids, table, epoch)
                self._call, dropped = without(self._call), True
                self._calls = deque(map(without, self._waiting()))
        return dropped

    def _without_ids(self, table: str, epoch: str, call: Call) -> Call:
        if bare_epoch(call.params.get(f"epoch.{table}")) != epoch:
            return call
        stale = [name for name in call.inputs if self._id_inputs.get(name) == table]
        inputs = call.inputs | {name: np.full(call.inputs[name].shape, -1) for name in stale}
        return call.replace(params={**call.params, f"epoch.{table}": None}, inputs=inputs)

    def _waiting(self) -> Sequence[Call]:
        return [call for call in self._calls.copy() if isinstance(call, Call)]


class _Runnable(Protocol):
    def _copy_inputs(self, inputs: Mapping[str, Any] | None, named: Mapping[str, Any]) -> dict[str, Any]: ...

    def _prepare(self, inputs: Mapping[str, Any]) -> Call: ...

    def _explain(self, error: Error) -> None: ...


class Results(Iterator[Any]):
    """Get one from `Graph.batches`. It goes on after an error, and ends when it is closed or dropped."""

    def __init__(
        self, graph: _Runnable, stream: RunStream, inputs: Mapping[str, Any], finish: Callable[[Reply], Any]
    ) -> None:
        self._graph, self._stream, self._inputs, self._finish = graph, stream, inputs, finish
        weakref.finalize(self, stream.stop)

    def __next__(self) -> Any:
        try:
            return self._stream.take(self._finish)
        except Error as error:
            self._graph._explain(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("an iterator of results cannot be pickled: pass its graph, and call batches() there")

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._stream.stop()

    @property
    def prefetch(self) -> int:
        """How many runs are made beyond the one whose result was returned last."""
        return self._stream.depth

    def set_inputs(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Changes some inputs, for the runs that have not been asked for yet. They are copied."""
        changed = {**self._inputs, **self._graph._copy_inputs(inputs, named)}
        self._stream.set_call(self._graph._prepare(changed))
        self._inputs = changed

    def close(self) -> None:
        """Once it returns, no more runs are applied. Those made ahead stay so. Any thread may call it."""
        self._stream.close()

    def drain(self) -> list[Any]:
        """Closes, and returns the results of the runs that were made ahead and have changed something."""
        return self._stream.drain(self._finish)
