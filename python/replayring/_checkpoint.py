"""Checkpoints in files. That of several servers is a part for each, end to end, in their order."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

from ._errors import Error, InvalidError, NotFoundError, PartlyAppliedError
from ._shards.members import list_names
from ._transport.call import Call
from ._transport.retry import Options
from ._transport.server import Server
from ._transport.transfer import Download, FileError, Upload, find_parts
from ._transport.verbs import CHECKPOINT, RESTORE

File = str | os.PathLike[str] | IO[bytes]

_PATIENT = Options(silence=600.0)  # a server is silent while it rebuilds and syncs what it has restored


class Restored(NamedTuple):
    """The names of what a checkpoint held."""

    tables: list[str]
    variables: list[str]
    graphs: list[str]


def save(servers: Sequence[Server], file: File, tables: Any, variables: Any) -> None:
    selections = _select(servers, _names("tables", tables), _names("variables", variables))
    with _replacing(file) as opened:
        for server, selection in zip(servers, selections, strict=True):
            download = Download(opened, will_sync=opened is not file)
            _call(server, Call("/v1/checkpoint", CHECKPOINT, inputs=selection, transfer=download))


def restore(servers: Sequence[Server], file: File, replace: bool, check: bool, table: str | None) -> Restored:
    params = {"replace": bool(replace), "table": table}
    with _reading(file) as (opened, name):
        parts = find_parts(opened, name)
        if len(parts) != len(servers):
            raise InvalidError(
                f"{name} is a checkpoint of {len(parts)} server(s), and this client has {len(servers)}"
            )
        held: list[Any] = []
        if check or len(servers) > 1:  # no shard may change unless all can
            held = [_send(server, part, params, True) for server, part in zip(servers, parts, strict=True)]
        if not check:
            held = _restore_each(servers, parts, params)
    return Restored(*(sorted({name for one in held for name in one[kind]}) for kind in Restored._fields))


def _restore_each(servers: Sequence[Server], parts: Sequence[Upload], params: dict[str, Any]) -> list[Any]:
    held: list[Any] = []
    for server, part in zip(servers, parts, strict=True):
        try:
            held.append(_send(server, part, params, False))
        except (Error, OSError) as error:
            if not held:
                raise
            raise PartlyAppliedError(
                f"the shards before {server.url} are restored, but it failed: {error}; "
                "restore again with replace=True"
            ) from error
    return held


def _send(server: Server, part: Upload, params: dict[str, Any], check: bool) -> Any:
    # Sent again without `replace`, a restore would conflict with what it had made.
    verb = RESTORE._replace(changes=not check, once=not params["replace"])
    return _call(server, Call("/v1/restore", verb, {**params, "check": check or None}, transfer=part))


def _call(server: Server, call: Call) -> Any:
    try:
        return server.call(call, _PATIENT).result
    except FileError as carrier:
        cause = carrier.__cause__ or carrier
    raise cause


def _names(what: str, given: Any) -> list[str] | None:
    if given is None:
        return None
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names: list[Any] = [getattr(item, "name", item) for item in items]
    if not all(isinstance(name, str) for name in names):
        raise InvalidError(f"{what} is {given!r:.80}, want names, or things that have been opened")
    return names


def _select(servers: Sequence[Server], tables: list[str] | None, variables: list[str] | None) -> list[Any]:
    """Returns each server's request. A table is on every shard, and a variable on any."""
    if tables is None and variables is None:
        return [None] * len(servers)
    wanted = variables or []
    held = [wanted] * len(servers)
    if wanted and len(servers) > 1:
        held = [sorted(set(wanted) & set(list_names([server], "variables"))) for server in servers]
        if missing := set(wanted).difference(*held):
            raise NotFoundError(f"no shard has the variable {min(missing)!r}")
    return [{"tables": tables or [], "variables": some} for some in held]


@contextmanager
def _reading(file: File) -> Iterator[tuple[IO[bytes], str]]:
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            yield opened, repr(os.fspath(file))
    else:
        yield file, "the file"


@contextmanager
def _replacing(file: File) -> Iterator[IO[bytes]]:
    """Gives a path its new contents whole or not at all, in a way that survives a crash."""
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    path = os.path.realpath(file)
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidError(f"{os.fspath(file)!r} exists, and is not a plain file")
    try:
        descriptor, scratch = tempfile.mkstemp(".part", ".replayring-", os.path.dirname(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(file)) from None
    try:
        with open(descriptor, "wb") as opened:
            yield opened
            opened.flush()
            os.fsync(descriptor)
        os.replace(scratch, path)
    except BaseException:
        with suppress(OSError):
            os.remove(scratch)
        raise
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
