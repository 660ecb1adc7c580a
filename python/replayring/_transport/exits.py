"""Lets objects send what they still hold when the process ends."""

import atexit
import multiprocessing.util
import threading
from typing import Protocol
from weakref import WeakSet

from . import interrupts


class Holder(Protocol):
    def _close_quietly(self) -> None:
        """Sends what it can, soon, and does not raise."""


_watched: WeakSet[Holder] = WeakSet()


def watch(holder: Holder) -> None:
    """If a call of an asyncio client has made the holder, closing that client closes it too."""
    _watched.add(holder)
    if state := interrupts.current():
        with (scope := state[0].background).lock:
            scope.holders.add(holder)


@atexit.register
def _close_all() -> None:
    for holder in list(_watched):
        holder._close_quietly()


def _close_all_last() -> None:
    """Waits, as atexit does, for the threads that may still be using the objects."""
    this = threading.current_thread()
    while others := [t for t in threading.enumerate() if t is not this and not t.daemon and t.is_alive()]:
        others[0].join()
    _close_all()


def _end_child() -> None:
    if threading.main_thread().is_alive():  # older Pythons join the threads after this, and newer ones before
        threading.Thread(target=_close_all_last, name="replayring-exit", daemon=False).start()
    else:
        _close_all()


def _watch_child(_: object = None) -> None:
    """A forked child of multiprocessing skips the parent's atexit functions, but runs its own finalizers."""
    multiprocessing.util.Finalize(None, _end_child, exitpriority=0)


multiprocessing.util.register_after_fork(_watched, _watch_child)
if multiprocessing.parent_process():
    _watch_child()
