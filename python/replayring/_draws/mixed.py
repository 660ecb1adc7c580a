"""The samples of a mix whose tables are on one server, which draws and joins them in one transaction."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._cuda.slots import WantedGpu
from .._data.arrays import Array
from .._data.priorities import make_update
from .._data.updates import ReadyUpdate, Rewrite, columns_of, make_rewrite
from .._errors import AlreadyAppliedError, ConflictError, InvalidError, NoSessionError
from .._transport.call import Call, bare_epoch, named_epochs
from .._transport.retry import Options
from .._transport.samples import Pace, SampleStream, Stamp, has_lost_priorities, warn_stale
from .._transport.server import Server
from .._transport.verbs import MIX
from .table import Updatable, check_priorities, copy_fields


def mix_call(names: Sequence[str], params: Sequence[Mapping[str, Any]]) -> Call:
    """Takes each table's parameters, whose `fields` must be the same."""
    own = {f"{key}.{i}": value for i, some in enumerate(params) for key, value in some.items()}
    given = {key: value for key, value in own.items() if value is not None and not key.startswith("fields.")}
    return Call(f"/v1/tables/{','.join(names)}", MIX, {**given, "fields": params[0]["fields"]})


class MixStream(SampleStream):
    """An update names each row's table, and the server finds it."""

    def __init__(
        self,
        server: Server,
        tables: Sequence[Updatable],
        call: Call,
        places: Array,
        pace: Pace,
        gpu: WantedGpu | None,
    ) -> None:
        """`places` is the `_table` of every batch."""
        self._server, self._tables, self._places = server, tables, places
        self._last_epoch: str | None = None  # that was followed
        self._has_priorities = False  # as far as is known
        super().__init__(server, call, f"the mix of {', '.join(t.spec.name for t in tables)}", pace, gpu)

    def set_priorities(self, ids: Any, priorities: Any, epoch: str | None) -> None:
        if epoch != self._last_epoch:
            self._follow(epoch)
        if not self._has_priorities:
            check_priorities(self._tables)
            self._has_priorities = True
        values = columns_of(make_update(ids, priorities, epoch))
        values["_table"] = self._places
        self.add_update(make_rewrite(values, epoch))

    def set_fields(
        self, ids: Any, values: Mapping[str, Any], batch: Mapping[str, Any], epoch: str | None
    ) -> None:
        if epoch != self._last_epoch:
            self._follow(epoch)
        self.add_update(
            make_rewrite({**copy_fields(self._tables, ids, values, batch), "_table": self._places}, epoch)
        )

    def _follow(self, epoch: str | None) -> None:
        epochs = dict(named_epochs(epoch))
        for table in self._tables:
            table.follow(epochs[table.spec.name])
        self._last_epoch, self._has_priorities = epoch, False

    def _send(self, update: ReadyUpdate, stamp: Stamp, options: Options) -> None:
        """Sends a mix of no draws, since the stamp covers the whole update only if that stays one request."""
        call = Call(self.call.path, MIX, {"n": 0, "fields": ""}, update, update.epoch, stamp=stamp)
        try:
            with suppress(AlreadyAppliedError):
                self._server.call(call, options)
        except NoSessionError:
            raise
        except InvalidError:
            if not all(has_lost_priorities(self._server, table.spec.path, update) for table in self._tables):
                raise
        except ConflictError as error:
            warn_stale(error)
            if rest := self._still_valid(update, options):
                self._send(rest, stamp, options)

    def _still_valid(self, update: ReadyUpdate, options: Options) -> Rewrite | None:
        """Returns the update without the rows of tables that have a new epoch, if that leaves any."""
        now = named_epochs(
            self._server.call(Call(self.call.path, MIX, {"n": 0, "fields": ""}), options).epoch
        )
        then = named_epochs(update.epoch)
        kept = {name: epoch for name, epoch in then if bare_epoch(epoch) == bare_epoch(dict(now)[name])}
        if not 0 < len(kept) < len(then):
            return None
        values = update.columns()
        is_kept = np.array([table.spec.name in kept for table in self._tables])[values["_table"]]
        epoch = ",".join(f"{name}={epoch}" for name, epoch in kept.items())
        return Rewrite({name: column[is_kept] for name, column in values.items()}, epoch)
