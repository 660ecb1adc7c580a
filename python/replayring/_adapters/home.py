"""Where a drop-in buffer keeps its rows: a table on the user's server, or on a private one."""

import os
import secrets
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from .._client import Client, connect
from .._cuda.fallback import FallbackWarning
from .._errors import ConflictError, Error, InvalidError, NotFoundError
from .._serve import serve
from .._table import Table

Url = str | Sequence[str] | None


def check_url(url: Any) -> None:
    addresses = url if isinstance(url, list | tuple) else [url]
    if url is not None and not all(isinstance(address, str) for address in addresses):
        raise InvalidError(f"url is a {type(url).__name__}, want an address, a list of them, or None")


class Home:
    """A client and a table's name. It owns a private server, or a table that the user did not name.

    Closing or dropping the Home stops that server or deletes that table. A pickled or forked copy
    uses the same table, but owns nothing.
    """

    def __init__(self, url: Url, name: str | None, ca_file: str | None) -> None:
        self.url, self.ca_file, self.is_named = url, ca_file, name is not None
        self.name = f"buffer-{secrets.token_hex(6)}" if name is None else name
        self.cleanup, self.is_closed = ExitStack(), False
        if url is None:
            self.client: Client = self.cleanup.enter_context(serve(device="cpu"))
        else:
            token = os.environ.get("REPLAYRING_TOKEN")
            self.client = self.cleanup.enter_context(connect(url, token=token, ca_file=ca_file))
            if name is None:
                self.cleanup.callback(_remove, connect(url, token=token, ca_file=ca_file, retry=0), self.name)
        weakref.finalize(self, _abandon, self.cleanup, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "cleanup": ExitStack()}

    def close(self) -> None:
        self.is_closed = True
        self.cleanup.close()

    def open_table(self, **definition: Any) -> Table:
        """Creates the table in host memory, where the buffers read rows, or opens it if it exists."""
        try:
            table = self.client.create_table(self.name, device="cpu", **definition)
        except (ConflictError, InvalidError):
            with suppress(NotFoundError):
                _check_plain(self.client.table(self.name))
            raise
        _check_plain(table)
        if (device := table._spec.device) != "cpu":
            FallbackWarning(f"samples of table {self.name!r}").warn(
                f"it is on {device}, and this buffer reads on the host: use table.batches, or a table on cpu"
            )
        return table


def _check_plain(table: Table) -> None:
    spec = table._spec
    kinds = {
        "ragged fields or strings": spec.ragged and spec.ragged.axes,
        "late fields": spec.late,
        "consumers": spec.consumers,
    }
    found = [f"{kind} ({', '.join(names)})" for kind, names in kinds.items() if names]
    if found := found + ["groups"] * bool(spec.group_size):
        raise InvalidError(
            f"table {table.name!r} has {' and '.join(found)}, which this buffer cannot hold: "
            "use the table itself, from replayring.connect"
        ) from None


def _remove(client: Client, name: str) -> None:
    with client, suppress(Error):  # the table was never made, or its server is gone
        client.table(name).delete()


def _abandon(cleanup: ExitStack, owner: int) -> None:
    """Cleans up after a Home that was not closed, but only in the process that made it."""
    if os.getpid() != owner:
        return
    # Exit as if by an exception, so that a writer flushes only briefly and raises nothing.
    failure = GeneratorExit, GeneratorExit(), None
    if threading.current_thread() is threading.main_thread():
        cleanup.__exit__(*failure)
    else:  # the garbage collector may be running on the writer's thread, which the cleanup waits for
        threading.Thread(target=cleanup.__exit__, args=failure, daemon=False).start()
