"""Real signals, which strike at random while the main thread is inside the package."""

import collections
import gc
import os
import signal
import traceback

import replayring
from replayring._transport.wire import Wire

KINDS = {"Ctrl-C": 6, "close": 2, "hang-up": 2, "fork": 0.3}  # with their weights
INTERRUPTED = object()
PACKAGE = os.path.dirname(replayring.__file__)


class Signals:
    """`close` is what a handler may close, and `in_child` is what a forked child does before it exits."""

    def __init__(self, random, counts, close, in_child):
        self.random, self.counts, self.close, self.in_child = random, counts, close, in_child
        self.is_armed, self.children = False, collections.deque()
        signal.signal(signal.SIGALRM, self.strike)

    def attempt(self, call, *args, **options):
        """Returns the call's result, its error, or INTERRUPTED."""
        self.is_armed = True
        if self.random.random() < 0.3:
            signal.setitimer(signal.ITIMER_REAL, 10 ** self.random.uniform(-5.5, -2))
        try:
            return self.attempt_calmly(call, *args, **options)
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            self.is_armed = False

    @staticmethod
    def attempt_calmly(call, *args, **options):
        try:
            return call(*args, **options)
        except (replayring.Error, StopIteration) as error:
            return error

    def strike(self, _, frame):
        files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
        is_finalizer = any(name.endswith(("weakref.py", "_weakrefset.py")) for name in files)
        if not self.is_armed or is_finalizer or not any(name.startswith(PACKAGE) for name in files):
            return
        self.is_armed = False
        (kind,) = self.random.choices(list(KINDS), list(KINDS.values()))
        self.counts[kind] += 1
        if kind == "Ctrl-C":
            raise KeyboardInterrupt
        {"close": self.close, "hang-up": hang_up, "fork": self.fork}[kind]()

    def fork(self):
        self.reap(keep=2)
        if child := os.fork():
            self.children.append(child)
            return
        try:
            self.in_child()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def reap(self, keep=0):
        while len(self.children) > keep:
            assert os.waitpid(self.children.popleft(), 0)[1] == 0, "a forked child failed"


def hang_up():
    """Loses whatever requests and replies are on their way, on shared memory too."""
    for wire in gc.get_objects():
        if isinstance(wire, Wire) and hasattr(wire, "socket"):
            wire.hang_up()
