"""Updates that a shard has yet to get."""

import itertools
import threading

from .._errors import Error, NotFoundError, logger
from .._transport import fork
from .._transport.call import Call
from .._transport.retry import Options
from .._transport.samples import PASSING_ERRORS, Stamp, send_update, warn_stale
from .._transport.sequence import new_writer_name
from .._transport.server import Server


class Owed:
    """One shard's stamped updates, in order. Sending one twice does no harm, so any thread may send them."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._after_fork()
        fork.watch(self)

    def _after_fork(self) -> None:
        self._updates: dict[Stamp, Call] = {}
        self._writer, self._seqs = new_writer_name(), itertools.count()

    def __bool__(self) -> bool:
        return bool(self._updates)

    def add(self, update: Call) -> None:
        """An update with no stamp gets one under its thread's own name, which keeps its seqs in order."""
        stamp = update.stamp or (f"{self._writer}-{threading.get_ident():x}", next(self._seqs))
        self._updates.setdefault(stamp, update.replace(stamp=stamp))

    def carried_by(self, sample: Call) -> Call | None:
        """Returns the sample with the owed update riding on it, or None if several are owed."""
        if not (updates := list(self._updates.values())):
            return sample
        if len(updates) > 1:
            return None
        return sample.replace(inputs=updates[0].inputs, epoch=updates[0].epoch, stamp=updates[0].stamp)

    def forget(self, stamp: Stamp | None) -> None:
        if stamp:
            self._updates.pop(stamp, None)

    def send(self, options: Options) -> None:
        """Keeps those that may yet succeed."""
        for stamp, update in self._updates.copy().items():
            at_once = options._replace(timeout=0, sequencer=None)
            try:  # an update that came with its stamp is an iterator's
                send_update(self._server, update, at_once, was_checked=not stamp[0].startswith(self._writer))
            except PASSING_ERRORS:
                raise
            except NotFoundError as error:
                warn_stale(error)
            except Error as error:  # the caller may be a pipeline, which reports nothing
                logger.warning("%s has refused an update of an earlier batch: %s", self._server.url, error)
                self.forget(stamp)
                raise
            self.forget(stamp)
