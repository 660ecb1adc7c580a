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
from .._cuda.inputs import check_shared
from .._data.torch import find_device
from .._errors import ConflictError, Error, InvalidError, NotFoundError, UnavailableError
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

    `device` is the torch device on which the trainer wants the rows kept. Once the table is open,
    `is_on_gpu` says whether it is on that GPU and CUDA IPC reaches it, so `table.batches(device=...)` will
    not go through the host.
    """

    def __init__(self, url: Url, name: str | None, ca_file: str | None, device: Any = "cpu") -> None:
        self.device = "cpu" if str(device) == "cpu" else _find_gpu(device)
        self.is_on_gpu = False
        self.url, self.ca_file, self.is_named = url, ca_file, name is not None
        self.name = f"buffer-{secrets.token_hex(6)}" if name is None else name
        self.cleanup, self.is_closed = ExitStack(), False
        self._fallback = FallbackWarning(f"samples of table {self.name!r}")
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
        """Creates the table, or opens it if it exists with this definition.

        A new table goes on the trainer's GPU only if CUDA IPC reaches it there, and otherwise on the host.
        """
        try:
            table = self.client.create_table(self.name, device=self.choose_device(), **definition)
        except (ConflictError, InvalidError):
            with suppress(NotFoundError):
                _check_plain(self.client.table(self.name))
            raise
        return self.adopt(table)

    def choose_device(self) -> str:
        """Returns the device for a new table. It tries the GPU with a table of one row."""
        if self.device == "cpu":
            return "cpu"
        try:
            name = f"probe-{secrets.token_hex(6)}"
            probe = self.client.create_table(name, capacity=1, fields={"x": "bool"}, device=self.device)
            try:
                self._check_shared(probe)
            finally:
                probe.delete()
        except UnavailableError:
            raise
        except Error as error:
            self._fallback.warn(f"{self.device} cannot be shared with the server: {error}")
            return "cpu"
        return self.device

    def adopt(self, table: Table) -> Table:
        """Checks a table that was opened or restored, and warns if its rows must go through the host."""
        _check_plain(table)
        self.is_on_gpu, found = False, table._spec.device
        if self.device == "cpu":
            if table._spec.is_on_gpu:
                self._fallback.warn(f"it is on {found}, and this buffer was not asked to use a GPU")
        elif not table._spec.is_on_gpu:
            self._fallback.warn(f"it is on {found}, and not on {self.device}")
        else:
            try:
                self._check_shared(table)
                self.is_on_gpu = True
            except Error as error:
                self._fallback.warn(error)
        return table

    def _check_shared(self, table: Table) -> None:
        check_shared(table._target.servers, table._spec, int(self.device.removeprefix("cuda:")))


def _find_gpu(device: Any) -> str:
    place = find_device(device)
    if place.type != "cuda":
        raise InvalidError(f"rows cannot be kept on the device {device!r}, want cpu or a CUDA device")
    return f"cuda:{place.index}"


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
