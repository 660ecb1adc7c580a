"""Threads that a signal handler, Ctrl-C or the end of the main thread cannot leave half started.

The standard library's threads, conditions and pools take locks in Python code, where an interrupt can come.
Here the caller makes only single calls of C, and holds no lock that a worker needs.
"""

import _thread
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from .retry import Cancel

_T = TypeVar("_T")

_WITHDRAW_SECONDS = 2.0

_tasks: SimpleQueue[tuple[Callable[[], object], Callable[[], object]]] = SimpleQueue()
_idle: list[None] = []  # an entry for each worker that no task is meant for


def starter(name: str, work: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that starts a daemon thread in one step, or raises RuntimeError."""
    return partial(_thread.start_new_thread, _start_named, (name, work))


def _start_named(name: str, work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:  # Python has begun to exit meanwhile, but this bare thread can do the work
        work()


def _submit(task: Callable[[], object], done: Callable[[], object]) -> None:
    """Runs a task, which must not raise, and then `done`. It never waits behind another task."""
    try:
        _idle.pop()
    except IndexError:
        try:
            starter("replayring-worker", partial(_work, _tasks))()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            task()
            done()
            return
    _tasks.put((task, done))


def run_all(tasks: Sequence[Callable[[], _T]], cancel: Cancel | None = None) -> list[_T | Exception]:
    """Runs tasks side by side, and returns what each returned or raised.

    After Ctrl-C it sets `cancel` and lets the tasks end, so that none changes anything later.
    """
    outcomes: dict[int, _T | Exception] = {}
    finished: SimpleQueue[None] = SimpleQueue()
    running = [threading.Lock() for _ in tasks]

    def run(index: int) -> None:
        with running[index]:
            if not is_withdrawn:
                try:
                    outcomes[index] = tasks[index]()
                except Exception as error:
                    outcomes[index] = error

    is_withdrawn = False
    try:
        for index in range(len(tasks)):
            _submit(partial(run, index), partial(finished.put, None))
        for _ in tasks:
            finished.get()
    except BaseException:
        is_withdrawn = True
        if cancel:
            cancel.set()
            for lock in running:
                if lock.acquire(timeout=_WITHDRAW_SECONDS):
                    lock.release()
        raise
    return [outcomes[index] for index in range(len(tasks))]


def run_each(
    action: Callable[[int], _T], indexes: Iterable[int], cancel: Cancel | None = None
) -> dict[int, _T | Exception]:
    """Is `run_all` for one action on each of some indexes."""
    tasks = {index: partial(action, index) for index in indexes}
    return dict(zip(tasks, run_all(list(tasks.values()), cancel), strict=True))


def _work(tasks: SimpleQueue[tuple[Callable[[], object], Callable[[], object]]]) -> None:
    while True:
        task, done = tasks.get()
        task()
        _idle.append(None)  # before the caller goes on, so that its next task needs no new thread
        done()
        del task, done


def _forget_workers() -> None:
    global _tasks
    _tasks = SimpleQueue()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
