"""What a consume asks for, and how its reply becomes a batch."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._batch import with_epoch
from .._data.offsets import Pad, Steps, spell_steps
from .._data.torch import find_device, to_torch
from .._ragged import LENGTH
from .._table_base import TableBase
from .._transport import interrupts
from .._transport.call import Call, Reply
from .._transport.retry import Options
from .._transport.verbs import CONSUME
from .amount import Amount, read_amount, spell_budget, whole
from .batch import ConsumedBatch, Holding
from .leases import Leases
from .reader import ConsumerReader


@dataclass(eq=False)
class Taken:
    """A reply and its leases, which are renewed for as long as this is referenced."""

    rows: Reply
    leases: Leases | None
    keep_finished: Callable[[], object]  # leaves the rows that have no lease to the client's next call

    def let_go(self) -> None:
        """Is `give_back`, but does not wait."""
        if self.leases:
            self.leases.let_go()
        self.keep_finished()

    def give_back(self) -> None:
        if self.leases:
            self.leases.give_back()
        self.keep_finished()


class Order:
    """The arguments of one consume, or of each of an iterator's."""

    def __init__(self, table: TableBase, params: Mapping[str, Any], seed: int | None, device: Any) -> None:
        self._table, self._consumer = table, params["consumer"]
        by_group = table._consumer(self._consumer)["by"] == "group"
        self._amount = amount = read_amount(params["n"], params["at_least"], params["budget"], by_group)
        if amount.budget and params["fields"] is not None:  # the client may have to count too
            length = LENGTH + amount.budget[0]
            named = [name for name in params["fields"].split(",") if name not in ("", length)]
            params = {**params, "fields": ",".join([*named, length])}
        self._call = Call(
            table._spec.path, CONSUME, params, seed=None if seed is None else whole("seed", seed)
        )
        self._place = None if device is None else find_device(device)

    @property
    def is_leased(self) -> bool:
        return bool(self._table._spec.consumers.get(self._consumer, {}).get("lease"))

    def take(self, options: Options, step: int | None = None) -> ConsumedBatch:
        """Returns a batch, which the caller must return with no call in between. `step` varies the seed."""
        return self._reader(self._amount).take(self._call_for(step), options, self._finish)

    def take_ahead(self, options: Options, step: int) -> Taken:
        """Takes only a full batch, since more rows may come before it is needed."""
        full = self._amount._replace(at_least=self._amount.n)
        return self._reader(full).take(full.asked_by(self._call_for(step)), options, self._hold)

    def present(self, taken: Taken) -> ConsumedBatch:
        """Runs on the caller's thread, whose CUDA stream the tensors are for."""
        rows, leases, table = taken.rows, taken.leases, self._table
        tensors, spec = dict(rows.result), table._spec
        convert = None if self._place is None else to_torch(self._place, spec.fields)
        groups = with_epoch(tensors["_group"].copy(), rows.epoch) if "_group" in tensors else None
        if spec.ragged:
            tensors = spec.ragged.present(tensors, convert)
        elif convert:
            tensors = convert(tensors)
        for name in tensors.keys() & {"_id", "_group"} if convert else ():
            tensors[name].epoch = rows.epoch
        holding = None
        if leases:
            written = table._acked_fields.setdefault(self._consumer, set())
            holding = Holding(leases, rows.result, spec.late, written, table._host_values)
            interrupts.if_dropped(leases.give_back)
        return ConsumedBatch(tensors, groups, holding, taken.let_go)  # which keeps `taken` alive

    def _reader(self, amount: Amount) -> ConsumerReader:
        by_group = self._table._consumer(self._consumer)["by"] == "group"  # an alter may change or drop it
        amount = amount._replace(by_group=by_group)
        return ConsumerReader(self._table._target, self._table._spec, self._consumer, amount)

    def _call_for(self, step: int | None) -> Call:
        if step is None or self._call.seed is None:
            return self._call
        seed = np.random.default_rng([self._call.seed % 2**64, step]).integers(2**63)
        return self._call.replace(seed=int(seed))

    def _finish(self, rows: Reply) -> ConsumedBatch:
        return self.present(self._hold(rows))

    def _hold(self, rows: Reply) -> Taken:
        table = self._table
        table._mark(rows)
        keep_finished = partial(self._keep_finished, rows)
        if "_lease" not in rows.result:
            return Taken(rows, None, keep_finished)
        leases = Leases(table._target, table._spec, self._consumer, rows)
        taken = Taken(rows, leases, keep_finished)
        weakref.finalize(taken, leases.let_go).atexit = False  # the keeper sees to an exit
        leases.keep()
        return taken

    def _keep_finished(self, rows: Reply) -> None:
        if self._consumer in self._table._spec.consumers:
            self._reader(self._amount).give_back(self._call, rows)


def consume_params(
    table: TableBase,
    consumer: str,
    n: int,
    at_least: int | None = None,
    budget: Mapping[str, int] | None = None,
    fields: str | Sequence[str] | None = None,
    steps: "Steps | None" = None,
    pad: Pad | None = None,
    n_step: int | None = None,
    gamma: float | None = None,
) -> dict[str, Any]:
    """Returns a consume's parameters as the server wants them, but for its seed."""
    amounts = {"n": n, "at_least": at_least, "budget": spell_budget(budget)}
    reads = {"fields": table._expand(fields), "steps": spell_steps(steps, table._leaves), "pad": pad}
    return {"consumer": consumer, **amounts, **reads, "n_step": n_step, "gamma": gamma}
