"""An endless iterator of a graph's results, whose runs are made ahead of their use."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from .._errors import AlreadyAppliedError, ConflictError, Error
from .._transport.call import Call, Reply, bare_epoch, resource_path
from .._transport.prefetch import DeferredCall, Prefetcher
from .._transport.retry import Options
from .._transport.samples import PASSING_ERRORS, warn_stale
from .._transport.sequence import new_writer_name
from .._transport.server import Server
from .._transport.verbs import RUN, WITHDRAW

_RUN_AHEAD = RUN._replace(
    changes=False
)  # it may be sent again as it is, since any seq is among its parameters
_TURN = ("writer", "seq")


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
        self._call, self._was_refused = call.replace(verb=_RUN_AHEAD), False
        super().__init__(server, depth, timeout, None)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._writer, self._step = new_writer_name(), 0
        self._calls.clear()  # they are the parent's

    def set_call(self, call: Call) -> None:
        """After a refusal the runs that wait take it too, or the refused one would be sent for ever."""
        self._call = call = call.replace(verb=_RUN_AHEAD)
        if self._was_refused:
            with self._lock:
                if not self.pipeline:
                    self._replace_waiting(lambda _: call)

    def withdraw(self) -> list[Call]:
        """Stops, and keeps any run that is still on its way from being applied. Returns those that were."""
        self.stop()
        with self._lock:
            return [call for call in self._waiting() if self._changes and self._was_applied(call)]

    def drain(self) -> list[Reply]:
        """Stops, and returns the replies of the runs that were applied and not yet returned."""
        with_replies = [self._server.call(call) for call in self.withdraw()]
        self.forget()
        return with_replies

    def forget(self) -> None:
        if not self._is_in_next:
            self._calls.clear()

    def _was_applied(self, call: Call) -> bool:
        withdrawal = Call(f"/v1/writers/{call.params['writer']}", WITHDRAW, {"seq": call.params["seq"]})
        return bool(self._server.call(withdrawal).result["applied"])

    def _add_call(self) -> None:
        call, step = self._call, self._step
        if self._changes:
            seq, turn = divmod(step, self.depth + 1)
            params = {**call.params, "writer": f"{self._writer}-{turn}", "seq": seq}
            call = Call(call.path, call.verb, params, call.inputs)
        self._step = step + 1
        self._calls.append(call)

    def _resolve_deferred(self, call: DeferredCall, options: Options) -> Call:
        raise AssertionError("no run is deferred")

    def _run(self, call: Call, options: Options) -> Reply:
        """A refused run keeps its seq, so an earlier attempt that still arrives counts as that run."""
        self._was_refused = False
        try:
            return self._server.call(call, options)
        except AlreadyAppliedError as error:
            del self._calls[0]
            raise AlreadyAppliedError(f"a run was applied, but its result was lost: {error}") from None
        except PASSING_ERRORS:
            raise
        except Error as error:
            if not (isinstance(error, ConflictError) and self._drop_stale_ids(call)):
                self._was_refused = True
                raise
            warn_stale(error)
        return self._run(self._resolve(0), options)

    def _drop_stale_ids(self, refused: Call) -> bool:
        """Makes the ids match nothing that come from before their table was restored or made again."""
        dropped = False
        for table in set(self._id_inputs.values()):
            epoch = bare_epoch(refused.params.get(f"epoch.{table}"))
            if epoch and epoch != self._server.epoch_of(resource_path("tables", table)):
                without = partial(self._without_ids, table, epoch)
                self._call, dropped = without(self._call), True
                self._replace_waiting(without)
        return dropped

    def _without_ids(self, table: str, epoch: str, call: Call) -> Call:
        if bare_epoch(call.params.get(f"epoch.{table}")) != epoch:
            return call
        stale = [name for name in call.inputs if self._id_inputs.get(name) == table]
        inputs = call.inputs | {name: np.full(call.inputs[name].shape, -1) for name in stale}
        return call.replace(params={**call.params, f"epoch.{table}": None}, inputs=inputs)

    def _waiting(self) -> Sequence[Call]:
        return [call for call in self._calls.copy() if isinstance(call, Call)]

    def _replace_waiting(self, change: Callable[[Call], Call]) -> None:
        """Each run keeps its turn. No pipeline may have them."""
        for index, old in enumerate(self._waiting()):
            new, turn = change(old), {key: old.params.get(key) for key in _TURN}
            self._calls[index] = new.replace(params={**new.params, **turn})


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
            return self._finish(self._stream.next())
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
        self._stream.withdraw()
        self._stream.forget()

    def drain(self) -> list[Any]:
        """Closes, and returns the results of the runs that were made ahead and have changed something."""
        return [self._finish(reply) for reply in self._stream.drain()]
