"""Tables."""

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType, MappingProxyType
from typing import Any, Literal

from ._batch import Batch, with_epoch
from ._batches import Batches
from ._cuda.inputs import GpuInputs
from ._data import safetensors
from ._data.arrays import Array, Columns, as_array, as_columns
from ._errors import AlreadyAppliedError, InvalidError
from ._fields import Field, add_extra, leading_axes, parse_fields
from ._graph import ops
from ._graph.trace import refuse_in_graph, tracing
from ._transport.resource import Store
from ._transport.server import Policy
from ._writer import Writer


class Table:
    """A ring of rows on the server. Get one from `Client.create_table` or `Client.table`.

    A `timeout` is the seconds to wait for the table to be ready, and None waits for ever. Inside a graph's
    function, `append`, `sample`, `update`, `get`, `scan` and `size` add a node and return traced values.
    """

    def __init__(self, store: Store, description: Mapping[str, Any]) -> None:
        self._store = store
        self._description = description
        self._fields = parse_fields(description["fields"])
        self._is_queue = description["sampler"]["kind"] == "fifo"
        self._epoch: str | None = description["epoch"]  # of the last ids given out
        self._gpu_inputs = None if description["device"] == "cpu" else GpuInputs(store, description)

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def name(self) -> str:
        return str(self._description["name"])

    @property
    def fields(self) -> Mapping[str, Field]:
        """Each field's dtype and shape in one row, by flat name."""
        return MappingProxyType(self._fields)

    @property
    def columns(self) -> Mapping[str, Field]:
        """The fields with a batch axis of any length, to declare a graph's inputs."""
        return {name: Field(dtype, (-1, *shape)) for name, (dtype, shape) in self._fields.items()}

    def append(
        self,
        rows: Mapping[str, Any],
        *,
        stream: Any = None,
        priority: Any = None,
        timeout: float | None = None,
    ) -> Array:
        """Appends one row or a batch, and returns the ids. `stream` and `priority` may be one number."""
        if tracing():
            return self._node("append", rows, {"_stream": stream, "_priority": priority}).ids
        columns = self._as_columns(rows)
        lead = leading_axes(columns, self._fields)
        add_extra(columns, "_stream", stream, lead)
        add_extra(columns, "_priority", priority, lead)
        return self._call("append", columns, {}, Policy(timeout, changes=True)).ids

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
        update: tuple[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws n rows or windows. `update` is (ids, priorities), which the same run applies first."""
        params = {
            "n": n,
            "seed": seed,
            "beta": beta,
            "normalize": normalize,
            "replace": replace,
            "newest": newest,
            "n_step": n_step,
            "gamma": gamma,
            "future": self._expand(future) or None,
            "fields": self._expand(fields),
        }
        if tracing():
            if update is not None:
                self.update(update[0], priority=update[1])
            return self._node("sample", {}, {}, params)
        if update is not None:
            body, epoch = self._keyed(update[0], {}, update[1])
            try:
                return self._call("sample", body, {**params, **epoch}, Policy(timeout, changes=True))
            except AlreadyAppliedError:
                pass  # the priorities are in, and any batch is as good as the lost one
        return self._call("sample", {}, params, Policy(timeout, changes=self._is_queue))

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
        timeout: float | None = None,
    ) -> Batches:
        """Returns an endless iterator of samples. With a `device` they hold torch tensors.

        If that is the table's GPU, the server gathers straight into those tensors.

        When a batch is returned, the next `prefetch` are already asked for: 3 by default, and none from a
        queue. Each draw's seed comes from `seed`, `rank` and the step. `timeout` is for each batch.
        """
        refuse_in_graph("batches")
        params = {
            "n": n,
            "beta": beta,
            "normalize": normalize,
            "replace": replace,
            "newest": newest,
            "n_step": n_step,
            "gamma": gamma,
            "future": self._expand(future) or None,
            "fields": self._expand(fields),
        }
        return Batches(self._store, self._description, params, prefetch, seed, rank, device, timeout)

    def update(self, ids: Any, values: Mapping[str, Any] | None = None, *, priority: Any = None) -> Batch:
        """Rewrites fields or priorities of the rows still stored, and returns the old values and `found`."""
        if tracing():
            return self._node("update", values or {}, {"_id": ids, "_priority": priority})
        body, epoch = self._keyed(ids, {} if values is None else values, priority)
        try:
            return self._call("update", body, epoch, Policy(changes=True))
        except AlreadyAppliedError:
            return Batch(_LostReply())

    def get(self, ids: Any, *, fields: str | Sequence[str] | None = None) -> Batch:
        """Returns the rows with these ids. Where `found` is false, a row is gone and holds zeros."""
        params = {"fields": self._expand(fields)}
        if tracing():
            return self._node("get", {}, {"_id": ids}, params)
        body, epoch = self._keyed(ids, {}, None)
        return self._call("get", body, {**params, **epoch}, Policy())

    def scan(
        self, start: int | None = None, n: int | None = None, *, fields: str | Sequence[str] | None = None
    ) -> Batch:
        """Returns up to n rows (1000 by default) in id order, from the id `start` or the oldest row."""
        params = {"from": start, "n": n, "fields": self._expand(fields)}
        if tracing():
            return self._node("scan", {}, {}, params)
        return self._call("scan", {}, params, Policy())

    def size(self) -> int:
        """Returns the number of rows stored."""
        size: int = ops.size(self._store, self.name) if tracing() else self.info()["size"]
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
        return Writer(self._store, self._description, stream, batch_size, interval, max_pending, timeout)

    def info(self) -> dict[str, Any]:
        """Returns the definition, with size, ready, appended, sampled, bytes and device."""
        refuse_in_graph("info")
        return dict(self._store.manage("GET"))

    def tune(
        self, *, min_size: int | None = None, rate_limit: Mapping[str, float] | EllipsisType | None = ...
    ) -> None:
        """Changes the settings that are given. `rate_limit=None` removes the limiter."""
        refuse_in_graph("tune")
        patch: dict[str, Any] = {} if min_size is None else {"min_size": min_size}
        if rate_limit is not ...:
            patch["rate_limit"] = rate_limit
        self._store.manage("PATCH", patch)

    def clear(self) -> None:
        """Removes every row. Ids go on counting."""
        refuse_in_graph("clear")
        try:
            self._store.call("clear", {}, {}, Policy(changes=True))
        except AlreadyAppliedError:
            return

    def delete(self) -> None:
        """Removes the table and frees its memory."""
        refuse_in_graph("delete")
        self._store.manage("DELETE")

    def _as_columns(self, rows: Mapping[str, Any]) -> Columns:
        return self._gpu_inputs.as_columns(rows) if self._gpu_inputs else as_columns(rows)

    def _call(self, verb: str, body: Columns, params: Mapping[str, Any], policy: Policy) -> Batch:
        tensors, epoch = (self._gpu_inputs or self._store).call(verb, body, params, policy)
        if "_id" in tensors:
            tensors["_id"] = with_epoch(tensors["_id"], epoch)
            self._epoch = epoch
        return Batch(tensors)

    def _node(
        self, op: str, rows: Mapping[str, Any], extras: dict[str, Any], params: dict[str, Any] | None = None
    ) -> Batch:
        return ops.table_op(self._store, self._description, op, rows, extras, params or {})

    def _keyed(self, ids: Any, values: Mapping[str, Any], priority: Any) -> tuple[Columns, dict[str, Any]]:
        """Returns a body that names rows, and the parameter that ties it to the table that issued the ids."""
        body = self._as_columns(values)
        add_extra(body, "_id", as_array("_id", ids), ())
        add_extra(body, "_priority", priority, body["_id"].shape[:1])
        return body, {"epoch": getattr(ids, "epoch", None) or self._epoch}

    def _expand(self, names: str | Sequence[str] | None) -> str | None:
        """Lists fields as the server wants them: a nested field stands for all that it holds."""
        if names is None:
            return None
        flat: list[str] = []
        for name in [names] if isinstance(names, str) else names:
            inner = [] if name in self._fields else [f for f in self._fields if f.startswith(f"{name}.")]
            flat += inner or [name]
        return ",".join(flat)


class _LostReply(Mapping[str, Array]):
    """The old values of an update whose reply was lost. Only a caller that wants them is troubled."""

    _MESSAGE = "the update was applied, but its old values were lost with the connection"

    def __getitem__(self, name: str) -> Array:
        raise AlreadyAppliedError(self._MESSAGE)

    def __iter__(self) -> Iterator[str]:
        raise AlreadyAppliedError(self._MESSAGE)

    def __len__(self) -> int:
        raise AlreadyAppliedError(self._MESSAGE)


def encode(rows: Mapping[str, Any], *, stream: Any = None, priority: Any = None) -> bytes:
    """Returns one row or a batch as a safetensors file: the value of a Kafka record.

    `stream` and `priority` have one value for each row.
    """
    columns = as_columns(rows)
    first_axes = {column.shape[:1] for column in columns.values()}
    may_be_batch = len(first_axes) == 1 and () not in first_axes
    for name, value in (("_stream", stream), ("_priority", priority)):
        add_extra(columns, name, value, ())
        if value is not None and may_be_batch and columns[name].ndim == 0:
            raise InvalidError(
                f"got one {name[1:]} for what may be a batch: give one for each row, "
                f"or put {name!r} in the row if it is a single one"
            )
    return b"".join(safetensors.encode(columns))
