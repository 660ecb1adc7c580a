"""Batches that are drawn from several tables."""

import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ._batches import Batches, DrawnBatch, Wrapper, checked_depth, wanted_gpu
from ._data.torch import find_device
from ._draws.joined import JoinedStream, Joiner
from ._draws.mixed import MixStream, mix_call
from ._draws.table import Source, TableStream, Updatable
from ._errors import InvalidError
from ._graph.trace import refuse_in_graph
from ._table import DRAW_PARAMS, Table
from ._transport.call import Call, Reply
from ._transport.retry import NO_WAIT, Options
from ._transport.samples import Pace
from ._transport.server import Server
from ._transport.verbs import NO_DEQUEUE, SAMPLE

_MOST_TABLES = 64
_Named = Mapping[str, Any]


def mix(tables: Mapping[Table, int | Mapping[str, Any]]) -> "Mix":
    """Draws so many rows from each table for every batch: `{demos: 128, online: {"n": 128, "n_step": 3}}`.

    A mapping has `n`, and any other of `Table.sample`'s parameters that are for that table alone.
    """
    if not isinstance(tables, Mapping) or not 0 < len(tables) <= _MOST_TABLES:
        raise InvalidError(
            f"mix got {tables!r:.80}, want a mapping from 1 to {_MOST_TABLES} tables to counts"
        )
    return Mix(list(tables), [_own_params(table, share) for table, share in tables.items()])


def _own_params(table: Table, share: Any) -> _Named:
    if not isinstance(table, Table):
        raise InvalidError(f"mix got the key {table!r:.80}, want a table, as client.table(name) gives")
    if table._spec.draws_remove_rows:
        raise InvalidError(
            f"table {table.name!r} is a queue, whose rows a mix could lose: sample it by itself"
        )
    own = dict(share) if isinstance(share, Mapping) else {"n": share}
    _check_names(own, "fields", f"the share of table {table.name!r}")
    if not isinstance(n := own.get("n"), int | np.integer) or n < 0:
        raise InvalidError(f"table {table.name!r} has n={n!r}, want how many rows each batch takes from it")
    return {**own, "n": operator.index(n)}


def _check_names(given: _Named, left_out: str, where: str) -> None:
    known = [name for name in DRAW_PARAMS if name != left_out]
    if unknown := [name for name in given if name not in known]:
        raise InvalidError(f"{where} has {unknown[0]!r}, want any of {', '.join(known)}")


class Mix:
    """Get one from `mix`. It keeps nothing on the server.

    A batch has each table's rows in turn, the fields that all the tables have, and `tables`: each row's place
    in the mapping. Tables on one server are drawn from in one transaction, once all of them are ready.

    `options` are `Table.sample`'s parameters, for every table that does not have its own.
    """

    def __init__(self, tables: Sequence[Table], shares: Sequence[_Named]) -> None:
        self._tables, self._shares = tables, shares
        first, *others = (table._target for table in tables)
        self._server: Server | None = None  # unless there are several
        if isinstance(first, Server) and all(
            isinstance(other, Server) and (other.url, other.token) == (first.url, first.token)
            for other in others
        ):
            self._server = first

    def __repr__(self) -> str:
        shares = (f"{table!r}: {share['n']}" for table, share in zip(self._tables, self._shares, strict=True))
        return f"Mix({', '.join(shares)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self._tables, self._shares)

    def sample(self, *, seed: int | None = None, timeout: float | None = None, **options: Any) -> DrawnBatch:
        """Draws one batch. Its updates are sent at once."""
        refuse_in_graph("a mix")
        params, wait = self._params(options), Options(timeout)
        if self._server:
            call = mix_call([table.name for table in self._tables], params)
            return self._wrap(self._server.call(call.replace(seed=seed), wait))
        joiner = Joiner(self._updatables, params)

        def ask(place: int) -> Reply:
            table, own = self._tables[place], joiner.params[place] | NO_DEQUEUE
            own_seed = None if seed is None else (operator.index(seed) * _MOST_TABLES + place) % 2**64
            return table._target.call(Call(table._spec.path, SAMPLE, own, seed=own_seed), wait)

        return self._wrap(joiner.draw(lambda: [ask(place) for place in range(len(params))]))

    def batches(
        self,
        *,
        prefetch: int | None = None,
        seed: int | None = None,
        rank: int = 0,
        device: Any = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Batches:
        """Returns an endless iterator of batches, which is like that of `Table.batches`."""
        refuse_in_graph("a mix")
        place = None if device is None else find_device(device)
        source = self._source(
            self._params(options), Pace(checked_depth(prefetch), seed, rank, timeout), place
        )
        first = self._tables[0]
        return Batches(Wrapper(source, Updatable(first._target, first._spec), place))

    def _wrap(self, reply: Reply) -> DrawnBatch:
        return Wrapper(self._single, self._updatables[0], None).wrap(reply)  # each may have other fields

    @cached_property
    def _single(self) -> Source:
        """Takes the updates of the batches of `sample`. It is closed, so it holds none back."""
        counts = [dict.fromkeys(DRAW_PARAMS) | {"n": share["n"]} for share in self._shares]
        source = self._source(counts, Pace(0, None, 0, 0), None)
        source.close(NO_WAIT)
        return source

    @cached_property
    def _updatables(self) -> list[Updatable]:
        return [Updatable(table._target, table._spec) for table in self._tables]

    def _params(self, options: _Named) -> list[_Named]:
        _check_names(options, "n", "the call")
        fields, params = options.get("fields"), []
        if fields is not None:  # a nested name stands for those of its fields that every table has
            fields = [
                leaf
                for name in ([fields] if isinstance(fields, str) else fields)
                for leaf in self._shared(name)
            ]
        for table, share in zip(self._tables, self._shares, strict=True):
            own = {**options, **share, "fields": fields}
            params.append(table._draw_params(*map(own.get, DRAW_PARAMS)))
        return params

    def _shared(self, name: str) -> list[str]:
        leaves = self._tables[0]._leaves(name)
        return [leaf for leaf in leaves if all(leaf in table.fields for table in self._tables)] or leaves

    def _source(self, params: Sequence[_Named], pace: Pace, place: Any) -> Source:
        tables = [Updatable(table._target, table._spec) for table in self._tables]
        specs = [table.spec for table in tables]
        gpu = wanted_gpu(place, specs)
        if self._server:
            places = np.repeat(np.arange(len(tables)), [share["n"] for share in self._shares])
            return MixStream(
                self._server, tables, mix_call([s.name for s in specs], params), places, pace, gpu
            )
        if gpu:
            gpu.fallback.warn("the tables are on several servers")
        joiner = Joiner(tables, params)
        paces = [pace._replace(rank=pace.rank * _MOST_TABLES + i) for i in range(len(tables))]
        parts = zip(tables, joiner.params, paces, strict=True)
        return JoinedStream(
            [TableStream(table, own, own_pace, None) for table, own, own_pace in parts], joiner
        )
