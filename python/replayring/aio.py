"""The client for asyncio. It has the synchronous client's calls, awaited, and cancelling one withdraws it.

Each method here is made from the synchronous one, which runs on another thread.
"""

from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, ParamSpec, overload

import replayring as _sync

from ._aio.proxy import Closable, Iterating, Opening, Proxy, awaited, makes, opens, plain
from ._aio.runner import Runner
from ._errors import InvalidError
from ._transport.interrupts import FORCE

_P = ParamSpec("_P")

__all__ = [
    "Batches",
    "Client",
    "ConsumedBatch",
    "Consumer",
    "ConsumerBatches",
    "DrawnBatch",
    "Graph",
    "Mix",
    "Results",
    "Table",
    "Variable",
    "Weights",
    "Writer",
    "connect",
    "mix",
]


class _Batch(Proxy[Any], _sync.Batch):
    def __init__(self, wrapped: _sync.Batch, runner: Runner) -> None:
        super().__init__(wrapped, runner)
        self._tensors = wrapped._tensors

    def __reduce__(self) -> tuple[Any, ...]:
        return _sync.Batch, (self._tensors,)


class DrawnBatch(_Batch):
    """A batch from `Table.batches` or a mix."""

    update = awaited(_sync.DrawnBatch.update)
    update_priorities = awaited(_sync.DrawnBatch.update_priorities)


class Batches(Iterating[DrawnBatch]):
    """An endless iterator of samples, for `async for`."""

    _item = DrawnBatch

    beta: float | None
    is_on_gpu: bool
    is_shared: bool
    prefetch: int


class ConsumedBatch(_Batch, Closable[Any]):
    """Rows from a consumer. `async with` acks them at its end, or releases them if it is left early."""

    is_leased: bool

    ack = awaited(_sync.ConsumedBatch.ack, prepare=_sync.ConsumedBatch._prepare_ack)
    by_group = plain(_sync.ConsumedBatch.by_group)
    detach = plain(_sync.ConsumedBatch.detach)
    release = awaited(_sync.ConsumedBatch.release, heeds=FORCE)
    renew = awaited(_sync.ConsumedBatch.renew)

    async def __aexit__(self, *exception: Any) -> None:
        if self._runner.is_closed and self.is_leased and not exception[0]:
            raise _sync.Error("the client was closed first, so any rows that were not acked are released")
        await super().__aexit__(*exception)


class ConsumerBatches(Iterating[ConsumedBatch]):
    """An endless iterator for `async for`, which acks each batch when the next is asked for."""

    _item = ConsumedBatch

    prefetch: int


class Consumer(Proxy[_sync.Consumer]):
    """Get one from `Table.consumer`."""

    name: str

    batches = makes(_sync.Consumer.batches, ConsumerBatches)
    consume = opens(_sync.Consumer.consume, ConsumedBatch)  # type: ignore[arg-type] # as for Table.alter
    info = awaited(_sync.Consumer.info)


class Writer(Closable[_sync.Writer]):
    """Sends rows in the background. Rows are in order only if each call is awaited before the next."""

    refused: int
    stream: int

    add = awaited(_sync.Writer.add)
    extend = awaited(_sync.Writer.extend)
    flush = awaited(_sync.Writer.flush)

    async def close(self) -> None:
        """Flushes and stops. If it is cancelled, the rows are still sent until the client closes."""
        await self._finish(self._wrapped.close)


class Table(Proxy[_sync.Table]):
    """Get one from `Client.create_table` or `Client.table`."""

    columns: Mapping[str, _sync.Field]
    defaults: Mapping[str, Any]
    fields: Mapping[str, _sync.Field]
    name: str

    ack = awaited(_sync.Table.ack)
    alter = awaited(_sync.Table.alter)  # type: ignore[arg-type] # mypy minds `self` beside **changes
    append = awaited(_sync.Table.append)
    batches = makes(_sync.Table.batches, Batches)
    clear = awaited(_sync.Table.clear)
    consume = opens(_sync.Table.consume, ConsumedBatch)
    delete = awaited(_sync.Table.delete)
    episode = awaited(_sync.Table.episode)
    expire = awaited(_sync.Table.expire)
    get = awaited(_sync.Table.get)
    info = awaited(_sync.Table.info)
    release = awaited(_sync.Table.release, heeds=FORCE)
    remove = awaited(_sync.Table.remove)
    renew = awaited(_sync.Table.renew)
    sample = awaited(_sync.Table.sample)
    scan = awaited(_sync.Table.scan)
    seal = awaited(_sync.Table.seal)
    size = awaited(_sync.Table.size)
    tune = awaited(_sync.Table.tune)
    update = awaited(_sync.Table.update)
    writer = makes(_sync.Table.writer, Writer)

    if TYPE_CHECKING:  # which cannot carry overloads through `awaited`

        @overload
        async def open(
            self, n: None = None, *, version: int = 0, timeout: float | None = None
        ) -> _sync.GroupId: ...

        @overload
        async def open(
            self, n: int, *, version: int = 0, timeout: float | None = None
        ) -> list[_sync.GroupId]: ...

        async def open(self, *_: Any, **__: Any) -> Any: ...

    else:
        open = awaited(_sync.Table.open)

    def consumer(self, name: str) -> Consumer:
        """Returns one of the consumers that the table had when it last replied."""
        if not isinstance(name, str) or name not in self._wrapped._spec.consumers:
            known = ", ".join(self._wrapped._spec.consumers) or "none"
            raise InvalidError(
                f"table {self.name!r} has no consumer {name!r:.80}: it had {known} when it last replied"
            )
        return Consumer(self._wrapped.consumer(name), self._runner)

    async def copy(self, name: str, **changes: Any) -> "Table":
        """Returns a new table with these rows, under the same ids. It takes `alter`'s changes."""
        return Table(await self._runner.call(partial(self._wrapped.copy, name, **changes)), self._runner)


class Mix(Proxy[_sync.Mix]):
    """Get one from `mix`."""

    batches = makes(_sync.Mix.batches, Batches)  # type: ignore[arg-type] # as for Table.alter
    sample = opens(_sync.Mix.sample, DrawnBatch)  # type: ignore[arg-type]


class Variable(Proxy[_sync.Variable]):
    """Get one from `Client.variable`."""

    dtype: str
    name: str
    shape: tuple[int, ...]

    assign = awaited(_sync.Variable.assign)
    assign_add = awaited(_sync.Variable.assign_add)
    delete = awaited(_sync.Variable.delete)
    get = awaited(_sync.Variable.get)
    read = awaited(_sync.Variable.read)


class Weights(Proxy[_sync.Weights]):
    """Get them from `Client.weights`."""

    name: str

    delete = awaited(_sync.Weights.delete)
    fetch = awaited(_sync.Weights.fetch)
    publish = awaited(_sync.Weights.publish)
    version = awaited(_sync.Weights.version)


class Results(Iterating[Any]):
    """An endless iterator of a graph's results, for `async for`."""

    prefetch: int

    drain = awaited(_sync.Results.drain)
    set_inputs = awaited(_sync.Results.set_inputs)


class Graph(Proxy[_sync.Graph]):
    """Get one from `Client.graph`."""

    name: str

    __call__ = awaited(_sync.Graph.__call__)
    batches = opens(_sync.Graph.batches, Results)
    delete = awaited(_sync.Graph.delete)
    info = awaited(_sync.Graph.info)
    run = awaited(_sync.Graph.run)


class Client(Proxy[_sync.Client]):
    """Get one from `connect`. Any number of tasks may share it, and all that it opens."""

    checkpoint = awaited(_sync.Client.checkpoint)
    create_table = opens(_sync.Client.create_table, Table)
    graphs = awaited(_sync.Client.graphs)
    restore = awaited(_sync.Client.restore)
    rewind = awaited(_sync.Client.rewind)
    source = awaited(_sync.Client.source)
    table = opens(_sync.Client.table, Table)
    tables = awaited(_sync.Client.tables)
    variable = opens(_sync.Client.variable, Variable)
    variables = awaited(_sync.Client.variables)
    weights = opens(_sync.Client.weights, Weights)

    _graph = opens(_sync.Client.graph, Graph)

    def __await__(self) -> Generator[Any, None, "Client"]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Withdraws the calls under way, and closes all that was opened. Later calls raise an `Error`.

        Closing one of `shards` only closes its idle connections.
        """
        if self._wrapped is self._runner.client:
            await self._runner.close()
        else:
            self._wrapped.close()

    @property
    def shards(self) -> Sequence["Client"]:
        """A client for each server, in the order of their addresses."""
        return tuple(Client(shard, self._runner) for shard in self._wrapped.shards)

    @property
    def transport(self) -> Awaitable[str]:
        """Asks how tensors travel now: "shared", "tcp" or "http", or "mixed" where the shards differ."""
        return self._runner.call(lambda: self._wrapped.transport)

    @overload
    def graph(self, name: str) -> Opening[Graph]: ...

    @overload
    def graph(
        self, name: str, *, inputs: Mapping[str, Any]
    ) -> Callable[[Callable[..., Any]], Opening[Graph]]: ...

    @overload
    def graph(
        self, name: str, function: Callable[..., Any], *, inputs: Mapping[str, Any] | None = None
    ) -> Opening[Graph]: ...

    def graph(
        self,
        name: str,
        function: Callable[..., Any] | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Is the synchronous `graph`. The function is a plain one, whose calls add nodes with no await."""
        if function is None and inputs is not None:
            return partial(self.graph, name, inputs=inputs)
        if iscoroutinefunction(function):
            raise InvalidError(f"the function of graph {name!r} is async: write a plain one, with no await")
        build: Any = self._graph
        return build(name, function, inputs=inputs)


def _connecting(connect: Callable[_P, _sync.Client]) -> Callable[_P, Client]:
    @wraps(connect, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: _P.args, **keywords: _P.kwargs) -> Client:
        client = connect(*args, **keywords)
        return Client(client, Runner(client))

    return call


connect = _connecting(_sync.connect)


def mix(tables: Mapping[Table, int | Mapping[str, Any]]) -> Mix:
    """Draws so many rows from each table for every batch, as `replayring.mix` does."""
    if not (isinstance(tables, Mapping) and tables and all(isinstance(table, Table) for table in tables)):
        raise InvalidError(f"mix got {tables!r:.80}, want a mapping from tables of replayring.aio to counts")
    runner = next(iter(tables))._runner
    return Mix(_sync.mix({table._wrapped: share for table, share in tables.items()}), runner)
