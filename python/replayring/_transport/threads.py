"""Threads that a signal handler, Ctrl-C or the end of the main thread cannot leave half started.

The standard library's threads, conditions and pools take locks in Python code, where an interrupt can come.
Here the caller makes only single calls of C, and holds no lock that a worker needs.
"""

import _thread
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from . import interrupts
from .retry import Cancel

_T = TypeVar("_T")

_WITHDRAW_SECONDS = 2.0
_IDLE_SECONDS = 10.0  # after which a worker ends

_Task = tuple[Callable[[], object] | None, Callable[[], object]]  # with None, the worker ends

_tasks: SimpleQueue[_Task] = SimpleQueue()
_idle: list[None] = []  # an entry for each worker that no task is meant for


def starter(name: str, work: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that starts a daemon thread in one step, or raises RuntimeError.

    If a call of an asyncio client starts it, closing that client interrupts it and waits for it.
    """
    if state := interrupts.current():
        work = partial(_work_in, state[0].background, work)
    return _bare_starter(name, work)


def _work_in(scope: interrupts.Scope, work: Callable[[], object]) -> None:
    with scope.lock:
        scope.threads.add(threading.current_thread())
    with suppress(interrupts.Interrupted):
        scope.run(work, interrupts.FORCE)


def _bare_starter(name: str, work: Callable[[], object]) -> Callable[[], object]:
    return partial(_thread.start_new_thread, _start_named, (name, work))


def _start_named(name: str, work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError:  # Python has begun to exit meanwhile, but this bare thread can do the work
        work()


def submit(task: Callable[[], object], done: Callable[[], object]) -> None:
    """Runs a task, which must not raise, and then `done`. It never waits behind another task.

    It raises RuntimeError if it needs a thread, and cannot start one.
    """
    try:
        _idle.pop()
    except IndexError:
        _bare_starter("replayring-worker", partial(_work, _tasks))()
    _tasks.put((task, done))


def end_idle_workers() -> None:
    """Returns once they have gone."""
    ended: SimpleQueue[threading.Thread] = SimpleQueue()
    with suppress(IndexError):
        for _ in range(len(_idle)):
            _idle.pop()
            _tasks.put((None, lambda: ended.put(threading.current_thread())))
            ended.get().join()


def run_all(tasks: Sequence[Callable[[], _T]], cancel: Cancel | None = None) -> list[_T | Exception]:
    """Runs tasks side by side, and returns what each returned or raised.

    After Ctrl-C it sets `cancel` and lets the tasks end, so that none changes anything later. The tasks
    share their caller's scope: a cancelled call interrupts each, and raises once they have all ended.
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
                except interrupts.Interrupted:
                    pass

    is_withdrawn = False
    try:
        for index in range(len(tasks)):
            try:
                submit(partial(copy_context().run, run, index), partial(finished.put, None))
            except RuntimeError:  # Python 3.12 starts no thread while it exits
                run(index)
                finished.put(None)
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
    if len(outcomes) < len(tasks):
        interrupts.defer()
        raise interrupts.Interrupted
    return [outcomes[index] for index in range(len(tasks))]


def run_each(
    action: Callable[[int], _T], indexes: Iterable[int], cancel: Cancel | None = None
) -> dict[int, _T | Exception]:
    """Is `run_all` for one action on each of some indexes."""
    tasks = {index: partial(action, index) for index in indexes}
    return dict(zip(tasks, run_all(list(tasks.values()), cancel), strict=True))


def _work(tasks: SimpleQueue[_Task]) -> None:
    while True:
        try:
            task, done = tasks.get(timeout=_IDLE_SECONDS)
        except Empty:
            with suppress(IndexError):  # with no entry left, a task is on its way
                _idle.pop()
                return
            continue
        if not task:
            done()
            return
        task()
        del task  # and all that it refers to
        _idle.append(None)  # before the caller goes on, so that its next task needs no new thread
        done()
        del done


def _forget_workers() -> None:
    global _tasks
    _tasks = SimpleQueue()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
