"""A server that belongs to this process."""

import logging
import os
import re
import secrets
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import IO, Any, cast

from ._client import Client, connect
from ._command import bare_environment, find_binary, spell_flags
from ._errors import Error, InvalidError
from ._transport.dialer import Transport

logger = logging.getLogger("replayring.server")

_LOG_LINE = re.compile(r'\{?"?time\W.*?level\W+(DEBUG|INFO|WARN|ERROR)')
_ANY_HOST = re.compile(r"//(\[::\]|0\.0\.0\.0):")
_LINES_KEPT = 40
_RETRY_SECONDS = 2.0  # nobody restarts a private server

# Tables and forks may outlive the client object, so only `close` or the end of the process stops a server.
_running: set["_Process"] = set()


def serve(
    *,
    token: str | None = None,
    retry: float = _RETRY_SECONDS,
    ca_file: str | os.PathLike[str] | None = None,
    transport: Transport = "auto",
    **flags: Any,
) -> "PrivateClient":
    """Starts a server on loopback, and returns its client once it is ready.

    The server stops when the client is closed or this process ends, in whatever way. `flags` are those of
    `replayring serve`, as in `device="auto", data_dir="replay"`. Without `device`, tables go in host memory.
    The token is random by default, and the other keywords are `connect`'s.
    """
    if token is not None and not token.strip():
        raise InvalidError("the token is empty: leave it out to get a random one")
    token = (token or secrets.token_hex(24)).strip()  # with a leading "-", `--token` would take it for a flag
    if flags.get("listen") is None:
        flags["listen"] = "127.0.0.1:0"
    process = _Process(spell_flags(flags), token)
    try:
        url = process.wait_until_ready()
        client = connect(url, token=token, retry=retry, ca_file=ca_file, transport=transport)
    except BaseException:
        process.stop()
        raise
    return PrivateClient(client, process, url, token)


class PrivateClient(Client):
    """The client of a server from `serve`. Others reach that server with `url` and `token`.

    A pickled or forked copy is a plain client: closing it leaves the server running.
    """

    def __init__(self, client: Client, process: "_Process", url: str, token: str) -> None:
        super().__init__(client._servers)
        self._process = process
        self.url, self.token, self.pid = url, token, process.popen.pid

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._servers,)

    def __enter__(self) -> "PrivateClient":
        return self

    def close(self) -> None:
        """Stops the server, and waits until it has gone. Raises `Error` if it had failed."""
        super().close()
        if failure := self._process.stop():
            raise Error(f"the server failed: {failure}")


class _Process:
    def __init__(self, flags: list[str], token: str) -> None:
        binary = find_binary()
        try:
            # In a session or group of its own, the server misses the Ctrl-C that the parent may survive.
            self.popen = subprocess.Popen(
                [binary, "serve", "--attached", *flags],
                env={**bare_environment(), "REPLAYRING_TOKEN": token},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,  # a buffer's lock would stay held in a fork
                start_new_session=sys.platform != "win32",
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise Error(f"cannot start {binary}: {error}") from error
        _running.add(self)
        self._owner = os.getpid()
        self._ready = False
        self._last_words: deque[str] = deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(target=self._relay_log, name="replayring-log", daemon=True)
        self._relay.start()

    def _relay_log(self) -> None:
        """Passes log entries to the logger, and keeps the other lines to explain a failure."""
        with cast(IO[bytes], self.popen.stderr) as log:
            for raw in log:
                line = raw.decode(errors="replace").rstrip()
                if entry := _LOG_LINE.match(line):
                    logger.log(getattr(logging, entry[1]), "%s", line)
                    continue
                self._last_words.append(line)
                if self._ready:
                    logger.error("%s", line)

    def wait_until_ready(self) -> str:
        """Returns the server's address. There is no deadline, since a restore can take any time."""
        with cast(IO[bytes], self.popen.stdout) as output:
            url = os.fsdecode(output.readline()).strip()
        if not url.startswith(("http://", "https://", "unix:")):
            raise Error(f"the server did not start: {self.stop() or url}")
        self._ready = True
        return _ANY_HOST.sub("//127.0.0.1:", url)

    def stop(self) -> str | None:
        """Returns why the server failed, if it did. Only the owner's first call does anything."""
        if os.getpid() != self._owner or self not in _running:
            return None
        with suppress(OSError, ValueError), cast(IO[bytes], self.popen.stdin) as lifeline:
            lifeline.write(b"\n")  # tells it to stop. A fork may hold the pipe, so closing is not enough
        status = self.popen.wait()
        self._relay.join()
        _running.discard(self)
        if status == 0:
            return None
        return "\n".join(self._last_words).removeprefix("replayring: error: ") or f"exit status {status}"
