"""Runs `replayring import` and `replayring export` against a client's server."""

import json
import os
import subprocess
import sys
from typing import Any

from .._client import Client
from .._command import bare_environment, find_binary, spell_flags
from .._errors import Error, InvalidError
from .._transport.call import read_refusal
from .._transport.http import with_scheme
from .._transport.server import Server

_LONGEST_RETRY_SECONDS = 1e9  # close to the longest duration that Go can hold


def shows_progress(progress: bool | None) -> bool:
    return sys.stderr.isatty() if progress is None else progress


def server_of(client: Client) -> Server:
    if not isinstance(client, Client):
        raise InvalidError(
            f"the client is {client!r:.80}, want one from replayring.connect; "
            "under asyncio, call this with asyncio.to_thread"
        )
    if len(client.shards) > 1:
        raise InvalidError("a file goes to or from one server: pick it with client.shards[i]")
    return client._servers[0]


def run(
    client: Client, verb: str, name: str, path: str | os.PathLike[str], progress: bool | None, **flags: Any
) -> Any:
    """Runs a command against the client's server, and returns its JSON result."""
    server = server_of(client)
    flags |= {"url": with_scheme(server.url), "ca_file": server.ca_file}
    flags |= {"retry": f"{min(server.retry, _LONGEST_RETRY_SECONDS):f}s"}
    flags |= {"json": True, "progress": "always" if shows_progress(progress) else "never"}
    variables = {"REPLAYRING_PYTHON": sys.executable}
    if server.token:
        variables["REPLAYRING_TOKEN"] = server.token
    with subprocess.Popen(
        [find_binary(), verb, *spell_flags(flags), "--", name, os.path.expanduser(path)],
        env=bare_environment() | variables,
        stdout=subprocess.PIPE,
        stderr=None if shows_progress(progress) else subprocess.PIPE,
        # Keep the terminal's Ctrl-C from it. We signal it below, and a second signal would stop its cleanup.
        start_new_session=True,
    ) as command:
        try:
            result, complaint = command.communicate()
        except BaseException:
            command.terminate()
            command.communicate()
            raise
    if command.returncode == 0:
        return json.loads(result)
    if result:
        raise read_refusal(0, result).error
    reason = (complaint or b"").decode(errors="replace").strip().removeprefix("replayring: error: ")
    raise Error(f"`replayring {verb}` ended with the status {command.returncode}: {reason}")
