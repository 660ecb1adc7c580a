"""The requests behind `Table.batches`, and a thread that makes them ahead of time."""

import threading
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, Protocol

from .._data.priorities import Part, Update
from .resource import Reply, Store
from .server import Cancel, Policy

_PARTING_SECONDS = 2.0


class Order:
    """One sample, and the update that rides on it. Both are harmless to repeat, except on a queue.

    `parts` must be joined into `update` before the order is run or sent.
    """

    __slots__ = ("params", "parts", "seed", "update")

    def __init__(self, params: Mapping[str, Any], seed: int | None, parts: list[Part]) -> None:
        self.params, self.seed, self.parts = params, seed, parts
        self.update: Update | None = None
        if len(parts) == 1 and type(parts[0]) is Update:  # the usual case needs no joining
            self.update, self.parts = parts[0], []

    def run(self, store: Store, policy: Policy) -> Reply:
        params = {**self.params, "seed": self.seed}
        if self.update is None:
            return store.call("sample", {}, params, policy)
        return store.call("sample", self.update.columns(), {**params, "epoch": self.update.epoch}, policy)


class Feed(Protocol):
    """Runs orders one after another, ahead of their use. It gives up at the first one that fails."""

    def send(self, order: Order) -> None: ...

    def receive(self) -> Reply | None:
        """Waits for the oldest order's reply. After None, which means that it failed, only close is left."""

    def interrupt(self) -> None:
        """Withdraws an order that is waiting for the table. Any thread may call it."""

    def close(self) -> None:
        """Withdraws the orders, and waits briefly for one that is running."""


class ThreadFeed:
    def __init__(self, store: Store, timeout: float | None) -> None:
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._replies: SimpleQueue[Reply | None] = SimpleQueue()
        self._cancel = Cancel()
        policy = Policy(timeout, hasty=True, cancel=self._cancel)
        self._thread = threading.Thread(None, self._work, "replayring-batches", (store, policy), daemon=True)
        self._thread.start()

    def send(self, order: Order) -> None:
        self._orders.put(order)

    def receive(self) -> Reply | None:
        return self._replies.get()

    def interrupt(self) -> None:
        self._cancel.set()
        self._orders.put(None)
        self._replies.put(None)

    def close(self) -> None:
        self.interrupt()
        if self._thread is not threading.current_thread():  # the collector may close us from there
            self._thread.join(_PARTING_SECONDS)

    def _work(self, store: Store, policy: Policy) -> None:
        try:
            while (order := self._orders.get()) and not self._cancel.is_set:
                self._replies.put(order.run(store, policy))
        except Exception:  # the caller runs the order again, and so gets the error where it can handle it
            self._replies.put(None)
