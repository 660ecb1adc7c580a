"""Tables."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import EllipsisType, MappingProxyType
from typing import Any, Literal, NoReturn

from ._batch import Batch, RecentIds, epoch_for, with_epoch
from ._batches import Batches, checked_depth, table_batches
from ._copying import Changes, copy_table
from ._cuda.inputs import GpuInputs
from ._data import safetensors
from ._data.arrays import Array, Columns, as_array, as_columns
from ._data.axes import ragged_fields
from ._data.offsets import Pad, Steps, spell_steps
from ._data.spec import TableSpec
from ._draws.table import Updatable
from ._errors import AlreadyAppliedError, ConflictError, Error, InvalidError, StrandedError, TooLargeError
from ._fields import Field, add_extra, axis_of, convert, leading_axes, leaves, parse_fields
from ._graph import ops
from ._graph.trace import current, refuse_in_graph, tracing
from ._ragged import Ragged
from ._shards.target import ShardedTable
from ._transport.call import Call, Reply, open_call, resource_path, revision_of
from ._transport.queue import QueueReader
from ._transport.retry import LAST_TRY, Options
from ._transport.samples import Pace
from ._transport.server import Server, Target
from ._transport.verbs import APPEND, CLEAR, DELETE, DESCRIBE, EPISODE, GET, REMOVE, SCAN, TUNE, UPDATE, Verb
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


class Table:
    """Rows on the server. Get one from `Client.create_table` or `Client.table`.

    A `timeout` is the seconds to wait for the table to be ready, and None waits for ever. Inside a graph's
    function, `size` and the calls that take or give rows add a node and return traced values.
    """

    def __init__(self, target: Target, description: Mapping[str, Any]) -> None:
        self._target, self._recent_ids = target, RecentIds(description["epoch"])
        self._queue: QueueReader | None = None
        self._last_epoch: str | None = None  # of a reply
        self._take_up(description)

    def _take_up(self, description: Mapping[str, Any]) -> None:
        spec = TableSpec(description)
        # A queue's reader outlives an alter, since it may have a batch in doubt.
        queue = (
            self._queue or QueueReader(self._target, spec.name, spec.epoch)
            if spec.draws_remove_rows
            else None
        )
        self._spec, self._queue, self._gpu_inputs = spec, queue, GpuInputs(spec) if spec.is_on_gpu else None

    def _follow(self, epoch: str | None) -> None:
        """Takes up the table's description if a reply shows that it was altered or restored."""
        with suppress(Error):  # the reply stands, and the next one tries again
            if epoch and revision_of(epoch) != self._spec.revision:
                description = self._target.call(Call(self._spec.path, DESCRIBE), LAST_TRY).result
                if isinstance(self._target, ShardedTable):
                    shard = next(filter(None, description["shards"]))
                    self._target.take_up(shard)
                    description = shard | {key: description[key] for key in ("epoch", "timeline")}
                self._take_up(description)
            self._last_epoch = epoch

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def name(self) -> str:
        return self._spec.name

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
        timeout: float | None = None,
    ) -> Array:
        """Appends one row or a batch, and returns the ids. `stream` and `priority` may be one number.

        `step` is each row's place in its stream or episode. Rows whose steps skip are never joined.
        """
        if tracing():
            return self._node(APPEND, rows, {"_stream": stream, "_priority": priority, "_step": step}, {}).ids
        columns = self._as_columns(rows)
        lead = leading_axes(columns, self._spec.fields)
        add_extra(columns, "_stream", stream, lead)
        add_extra(columns, "_priority", priority, lead)
        add_extra(columns, "_step", step, ())
        return self._call(Call(self._spec.path, APPEND, {}, columns), timeout).ids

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

    def remove(self, ids: Any) -> Batch:
        """Takes out the rows with these ids. `found` says which of them the table held before the call."""
        return self._by_id(REMOVE, ids, {}, {})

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
        destination = table_destination(self._target, self._spec, timeout)
        return Writer(destination, stream, batch_size, interval, max_pending)

    def info(self) -> dict[str, Any]:
        """Returns the definition, with size, ready, appended, sampled, bytes and device."""
        refuse_in_graph("info")
        return dict(self._target.call(Call(self._spec.path, DESCRIBE)).result)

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

    def delete(self) -> None:
        """Removes the table and frees its memory."""
        refuse_in_graph("delete")
        self._target.call(Call(self._spec.path, DELETE))

    def _as_columns(self, rows: Mapping[str, Any], lead: tuple[int, ...] | None = None) -> Columns:
        """`lead` is the shape of the rows' ids, if they have any yet."""
        if self._gpu_inputs:
            return self._gpu_inputs.as_columns(rows, lead)
        return self._spec.ragged.as_columns(rows, lead) if self._spec.ragged else as_columns(rows)

    def _call(self, call: Call, timeout: float | None = 0) -> Batch:
        if self._gpu_inputs:
            call = self._gpu_inputs.wrap(call)
        return self._wrap(self._target.call(call, Options(timeout)))

    def _wrap(self, reply: Reply) -> Batch:
        if reply.epoch != self._last_epoch:
            self._follow(reply.epoch)
        if "_id" in (tensors := reply.result):
            tensors["_id"] = ids = with_epoch(tensors["_id"], reply.epoch)
            self._recent_ids.note(ids)
        return Batch(self._spec.ragged.present(tensors) if self._spec.ragged else tensors)

    def _node(self, verb: Verb, rows: _Named, extras: _Named, params: _Named) -> Batch:
        current(verb.name).recent_ids[self.name] = self._recent_ids
        return ops.table_op(self._target, self._spec, verb, rows, extras, params)

    def _by_id(self, verb: Verb, ids: Any, params: _Named, values: _Named, priority: Any = None) -> Batch:
        """Runs a verb that takes ids, or adds its node to the graph that is being traced."""
        if tracing():
            return self._node(verb, values, {"_id": ids, "_priority": priority}, params)
        try:
            return self._call(Call(self._spec.path, verb, params, *self._with_ids(ids, values, priority)))
        except AlreadyAppliedError:
            lost = f"the {verb.name} was applied, but its reply was lost with the connection"
            return Batch(_LostReply(AlreadyAppliedError, lost))
        except StrandedError as error:  # there has been a ShardWarning, and the caller goes on as after any
            return Batch(_LostReply(StrandedError, str(error)))

    def _with_ids(self, ids: Any, values: _Named, priority: Any) -> tuple[Columns, str | None]:
        """Returns inputs that name rows, and the epoch of the table that gave out their ids."""
        array = as_array("_id", ids)
        inputs = self._as_columns(values, array.shape)
        add_extra(inputs, "_id", array, ())
        add_extra(inputs, "_priority", priority, inputs["_id"].shape[:1])
        return inputs, epoch_for(self.name, ids) or self._recent_ids.epoch_of(inputs["_id"])

    def _draw_params(self, *values: Any) -> _Named:
        params = dict(zip(DRAW_PARAMS, values))  # noqa: B905 (the keyword doubles the cost)
        params["future"] = self._expand(params["future"]) or None
        params["fields"] = self._expand(params["fields"])
        params["steps"] = spell_steps(params["steps"], self._leaves)
        return params

    def _expand(self, names: str | Sequence[str] | None) -> str | None:
        """Lists fields as the server wants them: a nested field stands for all that it holds."""
        if names is None:
            return None
        listed = [names] if isinstance(names, str) else names
        return ",".join([leaf for name in listed for leaf in self._leaves(name)])

    def _leaves(self, name: str) -> list[str]:
        return leaves(name, self._spec.fields)


def open_table(servers: Sequence[Server], name: str, definition: _Named | None) -> Table:
    """Opens a table on one server or on several. With a definition, it first creates one that is absent."""
    path = resource_path("tables", name)
    if len(servers) > 1:
        sharded = ShardedTable(servers, path, definition)
        return Table(sharded, sharded.description)
    return Table(servers[0], servers[0].call(open_call(path, definition)).result)


class _LostReply(Mapping[str, Array]):
    """Stands for the reply to a change that was, or may have been, applied. It raises only if it is read."""

    def __init__(self, kind: type[Error], message: str) -> None:
        self._kind, self._message = kind, message

    def _raise(self, *_: Any) -> NoReturn:
        raise self._kind(self._message)

    __getitem__ = __iter__ = __len__ = _raise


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
