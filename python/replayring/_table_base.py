"""What a table's calls share: its description, and the way from values to a request and back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from ._batch import Batch, RecentIds, epoch_for, with_epoch
from ._cuda.inputs import GpuInputs
from ._data.arrays import Array, Columns, as_array, as_columns, flatten
from ._data.spec import TableSpec
from ._errors import AlreadyAppliedError, Error, InvalidError, StrandedError
from ._fields import ROW_EXTRAS, add_extra, check_names, leaves
from ._graph import ops
from ._graph.trace import current, tracing
from ._shards.target import ShardedTable
from ._transport.call import Call, Reply, revision_of
from ._transport.queue import QueueReader
from ._transport.retry import LAST_TRY, NO_WAIT, Options
from ._transport.server import Target
from ._transport.verbs import DESCRIBE, Verb

_Named = Mapping[str, Any]


class TableBase:
    """It follows the table through alters and restores."""

    def __init__(self, target: Target, description: Mapping[str, Any]) -> None:
        self._target, self._recent_ids = target, RecentIds(description["epoch"])
        self._queue: QueueReader | None = None
        self._last_epoch: str | None = None  # of a reply
        self._acked_fields: dict[str, set[str]] = {}  # the late ones that each consumer has written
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
                self._refresh(LAST_TRY)
            self._last_epoch = epoch

    def _refresh(self, options: Options = NO_WAIT) -> None:
        description = self._describe(options)
        if isinstance(self._target, ShardedTable):
            shard = next(filter(None, description["shards"]))
            self._target.take_up(shard)
            description = shard | {key: description[key] for key in ("epoch", "timeline")}
        self._take_up(description)

    def _describe(self, options: Options = NO_WAIT) -> dict[str, Any]:
        return dict(self._target.call(Call(self._spec.path, DESCRIBE), options).result)

    def _consumer(self, name: str) -> _Named:
        """Returns a consumer's definition. It asks the server before it refuses, in case of an alter."""
        if not isinstance(name, str):
            raise InvalidError(f"the consumer is {name!r:.80}, want its name")
        if name not in self._spec.consumers:
            self._refresh()
        if name not in (consumers := self._spec.consumers):
            known = f"only {', '.join(consumers)}" if consumers else "nor any other"
            raise InvalidError(f"table {self.name!r} has no consumer {name!r:.80}, {known}")
        return consumers[name]

    @property
    def name(self) -> str:
        return self._spec.name

    def _as_columns(
        self, rows: _Named, lead: tuple[int, ...] | None = None, *, on_host: bool = False
    ) -> Columns:
        """`lead` is the shape of the rows' ids, if they have any. Unless `on_host`, CUDA arrays may stay."""
        try:
            return self._convert(rows, lead, on_host)
        except InvalidError:  # another process may have added a ragged field, or raised an axis's max
            spec = self._spec
            if spec.ragged or not flatten(rows).keys() <= spec.fields.keys():
                with suppress(Error):
                    self._refresh(LAST_TRY)
            if self._spec.revision == spec.revision:
                raise
        return self._convert(rows, lead, on_host)

    def _convert(self, rows: _Named, lead: tuple[int, ...] | None, on_host: bool) -> Columns:
        if self._gpu_inputs and not on_host:
            return self._gpu_inputs.as_columns(rows, lead)
        return self._spec.ragged.as_columns(rows, lead) if self._spec.ragged else as_columns(rows)

    def _call(self, call: Call, timeout: float | None = 0) -> Batch:
        if self._gpu_inputs:
            call = self._gpu_inputs.wrap(call)
        return self._wrap(self._target.call(call, Options(timeout)))

    def _wrap(self, reply: Reply) -> Batch:
        self._mark(reply)
        return Batch(self._spec.ragged.present(reply.result) if self._spec.ragged else reply.result)

    def _mark(self, reply: Reply) -> None:
        """Gives a reply's ids their epoch, and follows any alter that it shows."""
        if reply.epoch != self._last_epoch:
            self._follow(reply.epoch)
        if "_id" in (tensors := reply.result):
            tensors["_id"] = ids = with_epoch(tensors["_id"], reply.epoch)
            self._recent_ids.note(ids)
        if "_group" in tensors:
            tensors["_group"] = with_epoch(tensors["_group"], reply.epoch)

    def _node(self, verb: Verb, rows: _Named, extras: _Named, params: _Named) -> Batch:
        current(verb.name).recent_ids[self.name] = self._recent_ids
        return ops.table_op(self._target, self._spec, verb, rows, extras, params)

    def _by_id(
        self, verb: Verb, ids: Any, params: _Named, values: _Named, priority: Any = None, leases: Any = None
    ) -> Batch:
        """Runs a verb that takes ids, or adds its node to the graph that is being traced."""
        if tracing():
            return self._node(verb, values, {"_id": ids, "_priority": priority, "_lease": leases}, params)
        inputs, epoch = self._with_ids(ids, values, priority)
        add_extra(inputs, "_lease", leases, ())
        return self._change(Call(self._spec.path, verb, params, inputs, epoch))

    def _change(self, call: Call) -> Batch:
        """Runs a call whose caller may not need its reply."""
        try:
            return self._call(call)
        except AlreadyAppliedError:
            lost = f"the {call.verb.name} was applied, but its reply was lost with the connection"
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

    def _host_values(self, ids: Array, values: _Named, priority: Any) -> Columns:
        """Returns what is to be written to some rows, in a form that can be sent again later."""
        columns = self._as_columns(values, ids.shape, on_host=True)
        if not columns.keys() <= self._spec.fields.keys():
            self._refresh()  # an alter may have added it
            columns = self._convert(values, ids.shape, on_host=True)
            check_names(
                columns, self._spec.fields, complete=False, extras={"_priority": ROW_EXTRAS["_priority"]}
            )
        add_extra(columns, "_priority", priority, ids.shape[:1])
        return columns

    def _expand(self, names: str | Sequence[str] | None) -> str | None:
        """Lists fields as the server wants them: a nested field stands for all that it holds."""
        if names is None:
            return None
        listed = [names] if isinstance(names, str) else names
        return ",".join([leaf for name in listed for leaf in self._leaves(name)])

    def _leaves(self, name: str) -> list[str]:
        return leaves(name, self._spec.fields)


class _LostReply(Mapping[str, Array]):
    """Stands for the reply to a change that was, or may have been, applied. It raises only if it is read."""

    def __init__(self, kind: type[Error], message: str) -> None:
        self._kind, self._message = kind, message

    def _raise(self, *_: Any) -> NoReturn:
        raise self._kind(self._message)

    __getitem__ = __iter__ = __len__ = _raise
