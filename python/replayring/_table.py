"""Tables."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import EllipsisType, MappingProxyType
from typing import Any, Literal

from ._batch import Batch
from ._batches import Batches, checked_depth, table_batches
from ._consumers.calls import ConsumerCalls
from ._consumers.groups import GroupId
from ._copying import Changes, copy_table
from ._data import safetensors
from ._data.arrays import Array, as_columns
from ._data.axes import ragged_fields
from ._data.offsets import Pad, Steps, spell_steps
from ._draws.table import Updatable
from ._errors import AlreadyAppliedError, ConflictError, InvalidError, TooLargeError
from ._fields import Field, add_extra, axis_of, convert, leading_axes, parse_fields
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._ragged import Ragged
from ._shards.target import ShardedTable
from ._transport.call import Call, open_call, resource_path
from ._transport.retry import Options
from ._transport.samples import Pace
from ._transport.server import Server
from ._transport.verbs import APPEND, CLEAR, DELETE, EPISODE, GET, REMOVE, SCAN, TUNE, UPDATE
from ._writer import Writer, table_destination

_Named = Mapping[str, Any]
_SHORTER_SCANS = (250, 64, 16, 4, 1)
DRAW_PARAMS = (
    "n",
    "beta",
    "normalize",
    "replace",
    "newest",
    "n_step",
    "gamma",
    "future",
    "fields",
    "steps",
    "pad",
)


class Table(ConsumerCalls):
    """Rows on the server. Get one from `Client.create_table` or `Client.table`.

    A `timeout` is the seconds to wait for the table to be ready, and None waits for ever. Inside a graph's
    function, `size` and the calls that take or give rows add a node and return traced values.
    """

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's dtype and shape in one row, by flat name."""
        return MappingProxyType(self._spec.fields)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The numbers that fill the fields which an append may leave out, by flat name."""
        return MappingProxyType(self._spec.defaults)

    @property
    def columns(self) -> Mapping[str, Field]:
        """The fields with a batch axis of any length, to declare a graph's inputs."""
        return {
            name: field._replace(late=False)
            if axis_of(name, field)
            else Field(field.dtype, (-1, *field.shape))
            for name, field in self._spec.fields.items()
        }

    def append(
        self,
        rows: Mapping[str, Any],
        *,
        stream: Any = None,
        priority: Any = None,
        step: Any = None,
        group: Any = None,
        version: int | None = None,
        offline: bool = False,
        timeout: float | None = None,
    ) -> Array:
        """Appends one row or a batch, and returns the ids. `stream` and `priority` may be one number.

        `step` is each row's place in its stream or episode. Rows whose steps skip are never joined.

        `group` is an id from `open`, or one for each row. A row whose group is no longer open is not stored,
        and its id is -1. With no `group`, each `size` rows in turn make a group of this `version`.

        A rate limit neither holds `offline` rows nor counts them, so they owe no samples.
        """
        params = {} if version is None else {"version": version}
        if offline:
            params["offline"] = True
        if tracing():
            extras = {"_stream": stream, "_priority": priority, "_step": step, "_group": group}
            return self._node(APPEND, rows, extras, params).ids
        columns = self._as_columns(rows)
        lead = leading_axes(columns, self._spec.fields)
        add_extra(columns, "_stream", stream, lead)
        add_extra(columns, "_priority", priority, lead)
        add_extra(columns, "_step", step, ())
        if group is None and "_group" not in columns:
            return self._call(Call(self._spec.path, APPEND, params, columns), timeout).ids
        if group is not None and "_group" in columns:
            raise InvalidError("'_group' is given twice")

        def send(groups: Array, epoch: str) -> Array:
            columns.pop("_group", None)
            add_extra(columns, "_group", groups, lead)
            return self._call(Call(self._spec.path, APPEND, params, columns, epoch), timeout).ids

        return self._with_groups(rows["_group"] if group is None else group, math.prod(lead), send)

    def sample(
        self,
        n: int,
        *,
        seed: int | None = None,
        beta: float | None = None,
        normalize: Literal["batch", "table", "none"] | None = None,
        replace: bool | None = None,
        newest: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        future: str | Sequence[str] | None = None,
        fields: str | Sequence[str] | None = None,
        steps: "Steps | None" = None,
        pad: Pad | None = None,
        update: tuple[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws n rows or windows. `update` is (ids, priorities), which the same run applies first.

        `steps` takes some fields from the rows around each one: {"action": range(8)} gives 8 actions from
        the row on, and {"state": -40} the state of 40 steps before. Where there is no such row, `masks` is
        false, and `pad` gives zeros or repeats the nearest row.
        """
        params = self._draw_params(
            n, beta, normalize, replace, newest, n_step, gamma, future, fields, steps, pad
        )
        path, verb = self._spec.path, self._spec.draw_verb
        if tracing():
            if update is not None:
                self.update(update[0], priority=update[1])
            return self._node(verb, {}, {}, {**params, "seed": seed})
        if update is not None:
            inputs, epoch = self._with_ids(update[0], {}, update[1])
            with_update = verb._replace(changes=True)
            # If the reply was lost, the priorities are set, and any other batch will do.
            with suppress(AlreadyAppliedError):
                return self._call(Call(path, with_update, params, inputs, epoch, seed), timeout)
        if self._queue:
            return self._queue.take(Call(path, verb, params, None, None, seed), Options(timeout), self._wrap)
        return self._call(Call(path, verb, params, None, None, seed), timeout)

    def batches(
        self,
        n: int,
        *,
        prefetch: int | None = None,
        seed: int | None = None,
        rank: int = 0,
        device: Any = None,
        beta: float | None = None,
        normalize: Literal["batch", "table", "none"] | None = None,
        replace: bool | None = None,
        newest: int | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        future: str | Sequence[str] | None = None,
        fields: str | Sequence[str] | None = None,
        steps: "Steps | None" = None,
        pad: Pad | None = None,
        timeout: float | None = None,
    ) -> Batches:
        """Returns an endless iterator of samples. With a `device` they hold torch tensors.

        If that is the table's GPU, the server gathers straight into those tensors.

        When a batch is returned, the next `prefetch` are already asked for: 3 by default, and none from a
        queue. Each draw's seed comes from `seed`, `rank` and the step. `timeout` is for each batch.
        """
        refuse_in_graph("batches")
        params = self._draw_params(
            n, beta, normalize, replace, newest, n_step, gamma, future, fields, steps, pad
        )
        pace = Pace(checked_depth(prefetch, self._spec.draws_remove_rows), seed, rank, timeout)
        table = Updatable(self._target, self._spec)
        return table_batches(table, self._queue, self._recent_ids, params, pace, device)

    def update(self, ids: Any, values: Mapping[str, Any] | None = None, *, priority: Any = None) -> Batch:
        """Rewrites fields or priorities of the rows still stored, and returns the old values and `found`."""
        return self._by_id(UPDATE, ids, {}, {} if values is None else values, priority)

    def get(
        self,
        ids: Any,
        *,
        fields: str | Sequence[str] | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        steps: "Steps | None" = None,
        pad: Pad | None = None,
    ) -> Batch:
        """Returns the rows with these ids. Where `found` is false, a row is gone and holds zeros.

        The keywords are as for `sample`.
        """
        params = {"fields": self._expand(fields), "n_step": n_step, "gamma": gamma, "pad": pad}
        return self._by_id(GET, ids, {**params, "steps": spell_steps(steps, self._leaves)}, {})

    def remove(self, ids: Any = None, *, group: Any = None) -> Batch:
        """Takes out the rows with these ids, or drops whole groups. `found` says which were there."""
        if (ids is None) == (group is None):
            raise InvalidError("remove needs either ids or group=, and not both")
        if isinstance(ids, GroupId):
            raise InvalidError(f"{ids} is a group's id, and not a row's: pass it as group=")
        return self._by_id(REMOVE, ids, {}, {}) if group is None else self._by_group(REMOVE, group)

    def scan(
        self,
        start: int | None = None,
        n: int | None = None,
        *,
        newest: int | None = None,
        fields: str | Sequence[str] | None = None,
    ) -> Batch:
        """Returns up to n rows (1000 by default) in id order, from the id `start` or the oldest row.

        `newest` leaves out all but that many of the newest rows. With no n, long ragged rows come in fewer.
        """
        params = {"from": start, "n": n, "newest": newest, "fields": self._expand(fields)}
        if tracing():
            return self._node(SCAN, {}, {}, params)
        for fewer in _SHORTER_SCANS if n is None and self._spec.ragged else ():
            with suppress(TooLargeError):
                return self._call(Call(self._spec.path, SCAN, params))
            params = {**params, "n": fewer}
        return self._call(Call(self._spec.path, SCAN, params))

    def episode(
        self,
        id: Any,
        n: int | None = None,
        *,
        start: int | None = None,
        fields: str | Sequence[str] | None = None,
    ) -> Batch:
        """Returns the stored rows of the episode that a row is in, in order: all of them, or the first n.

        They reach as far as the gaps on either side of that row. There are none if it is gone.
        `start` leaves out those with lower ids.
        """
        params = {"episode": id, "n": n, "from": start, "fields": self._expand(fields)}
        if tracing():
            return self._node(EPISODE, {}, {}, params)
        inputs, epoch = self._with_ids(id, {}, None)
        if inputs["_id"].size != 1:
            raise InvalidError(f"the id has shape {list(inputs['_id'].shape)}, want a single one")
        params["episode"] = convert("_id", inputs["_id"], "int64").item()
        return self._call(Call(self._spec.path, EPISODE, params, None, epoch))

    def size(self) -> int:
        """Returns the number of rows stored."""
        size: int = ops.size(self._target, self.name) if tracing() else self.info()["size"]
        return size

    def writer(
        self,
        *,
        stream: int | None = None,
        batch_size: int | None = None,
        interval: float = 0.1,
        max_pending: int | None = None,
        timeout: float | None = None,
    ) -> Writer:
        """Returns a writer, which takes rows one at a time and sends them in batches.

        It sends when it has `batch_size` rows, or `interval` seconds after it got the first of them. With
        `max_pending` rows unsent, adding blocks. A batch fails when it has waited `timeout` for the table.
        """
        destination = table_destination(self._target, self._spec, timeout, self._read_groups, self._catch_up)
        return Writer(destination, stream, batch_size, interval, max_pending)

    def info(self) -> dict[str, Any]:
        """Returns the definition, with size, ready, appended, sampled, bytes and device."""
        refuse_in_graph("info")
        return self._describe()

    def tune(
        self, *, min_size: int | None = None, rate_limit: Mapping[str, float] | EllipsisType | None = ...
    ) -> None:
        """Changes the settings that are given. `rate_limit=None` removes the limiter."""
        refuse_in_graph("tune")
        patch: dict[str, Any] = {} if min_size is None else {"min_size": min_size}
        if rate_limit is not ...:
            patch["rate_limit"] = rate_limit
        self._target.call(Call(self._spec.path, TUNE, inputs=patch))

    def copy(
        self,
        name: str,
        *,
        add: _Named | None = None,
        drop: str | Sequence[str] = (),
        defaults: _Named | None = None,
        **changes: Any,
    ) -> "Table":
        """Returns a new table with these rows, under the same ids. It takes `alter`'s changes."""
        refuse_in_graph("copy")
        if name == self.name:
            raise ConflictError(f"table {name!r} exists; to change it in place, use alter")
        copy_table(self._target.servers, self.name, name, Changes(add, drop, defaults, changes))
        return open_table(self._target.servers, name, None)

    def alter(
        self,
        *,
        add: _Named | None = None,
        drop: str | Sequence[str] = (),
        defaults: _Named | None = None,
        **changes: Any,
    ) -> None:
        """Changes the definition in place, while appends and samples go on.

        `add` gives each new field its default, whose dtype and shape it takes. `defaults` gives other fields
        theirs, or None for none. `changes` are keys of the definition, such as `capacity` or `sampler`.
        Each replaces the old one whole, and None removes it.
        """
        refuse_in_graph("alter")
        wanted = Changes(add, drop, defaults, changes)
        description = copy_table(self._target.servers, self.name, self.name, wanted)[0]
        if isinstance(self._target, ShardedTable):
            self._target.take_up(description)
            description = self._target.description
        self._take_up(description)

    def clear(self) -> None:
        """Removes every row. Ids go on counting."""
        refuse_in_graph("clear")
        self._target.call(Call(self._spec.path, CLEAR))
        if self._queue:
            self._queue.forget()
        self._forget_kept_rows()

    def delete(self) -> None:
        """Removes the table and frees its memory."""
        refuse_in_graph("delete")
        self._target.call(Call(self._spec.path, DELETE))

    def _draw_params(self, *values: Any) -> _Named:
        params = dict(zip(DRAW_PARAMS, values))  # noqa: B905 (the keyword doubles the cost)
        params["future"] = self._expand(params["future"]) or None
        params["fields"] = self._expand(params["fields"])
        params["steps"] = spell_steps(params["steps"], self._leaves)
        return params


def open_table(servers: Sequence[Server], name: str, definition: _Named | None) -> Table:
    """Opens a table on one server or on several. With a definition, it first creates one that is absent."""
    path = resource_path("tables", name)
    if len(servers) > 1:
        sharded = ShardedTable(servers, path, definition)
        table, description = Table(sharded, sharded.description), sharded.description
    else:
        description = servers[0].call(open_call(path, definition)).result
        table = Table(servers[0], description)
    for key in ("min_size", "rate_limit"):
        if definition and key in definition and description.get(key) != definition[key]:
            warnings.warn(
                f"table {name!r} exists and keeps its {key} of {description.get(key)}, "
                f"not {definition[key]}: to change it, call table.tune({key}=...)",
                RuntimeWarning,
                stacklevel=3,
            )
    return table


def encode(
    rows: Mapping[str, Any],
    *,
    stream: Any = None,
    priority: Any = None,
    step: Any = None,
    group: Any = None,
    fields: Table | _Named | None = None,
) -> bytes:
    """Returns one row or a batch as a safetensors file: the value of a Kafka record.

    `stream`, `priority`, `step` and `group` have one value for each row. Ragged values and strings need
    `fields`: the table, or its fields as `create_table` takes them.
    """
    ragged = fields._spec.ragged if isinstance(fields, Table) else ragged_fields(parse_fields(fields or {}))
    columns = ragged.as_columns(rows) if ragged else as_columns(rows)
    first_axes = {(x.lengths if isinstance(x, Ragged) else x).shape[:1] for x in columns.values()}
    may_be_batch = len(first_axes) == 1 and () not in first_axes
    for name, value in (("_stream", stream), ("_priority", priority), ("_step", step), ("_group", group)):
        add_extra(columns, name, value, ())
        if value is not None and may_be_batch and columns[name].ndim == 0:
            raise InvalidError(
                f"got one {name[1:]} for what may be a batch: give one for each row, "
                f"or put {name!r} in the row if it is a single one"
            )
    return b"".join(safetensors.encode(columns))
