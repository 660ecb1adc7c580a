"""One of a table's consumers."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._batches import checked_depth
from .._data.offsets import Pad, Steps
from .._errors import InvalidError
from .._graph.trace import refuse_in_graph
from .._table_base import TableBase
from .._transport.retry import Options, deadline_after
from .batch import ConsumedBatch
from .batches import ConsumerBatches
from .order import Order, consume_params


class Consumer:
    """Get one from `Table.consumer`. Threads and processes may share one, and get different rows."""

    def __init__(self, table: TableBase, name: str) -> None:
        table._consumer(name)
        self._table, self._name = table, name

    def __repr__(self) -> str:
        return f"Consumer({self._table.name!r}, {self._name!r})"

    @property
    def name(self) -> str:
        return self._name

    def info(self) -> dict[str, Any]:
        """Returns the definition, with available, leased, finished and expired."""
        refuse_in_graph("info")
        if self._name not in (consumers := self._table._describe().get("consumers") or {}):
            raise InvalidError(f"table {self._table.name!r} no longer has the consumer {self._name!r}")
        return dict(consumers[self._name])

    def consume(
        self,
        n: int,
        *,
        seed: int | None = None,
        device: Any = None,
        timeout: float | None = None,
        **options: Any,
    ) -> ConsumedBatch:
        """Is `Table.consume` for this consumer."""
        refuse_in_graph("Consumer.consume")
        params = consume_params(self._table, self._name, n, **options)
        return Order(self._table, params, seed, device).take(Options(timeout))

    def batches(
        self,
        n: int,
        *,
        prefetch: int = 0,
        at_least: int | None = None,
        budget: Mapping[str, int] | None = None,
        seed: int | None = None,
        fields: str | Sequence[str] | None = None,
        steps: "Steps | None" = None,
        pad: Pad | None = None,
        n_step: int | None = None,
        gamma: float | None = None,
        device: Any = None,
        timeout: float | None = None,
    ) -> ConsumerBatches:
        """Returns an endless iterator of batches, each of which is acked when the next is asked for.

        With a lease it can take `prefetch` batches ahead, whose rows no other process then gets.
        Each batch's seed comes from `seed` and the step. `timeout` is for each batch.
        """
        refuse_in_graph("batches")
        deadline_after(timeout)
        params = consume_params(
            self._table, self._name, n, at_least, budget, fields, steps, pad, n_step, gamma
        )
        order = Order(self._table, params, seed, device)
        depth = checked_depth(prefetch or 0)
        if prefetch and not order.is_leased:
            raise InvalidError(
                f"prefetch is {depth}, want 0 for consumer {self._name!r}: "
                "with no lease, rows taken ahead could be lost"
            )
        return ConsumerBatches(order, depth, timeout)
