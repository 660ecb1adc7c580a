"""Checkpoints between a file and a connection, a piece at a time."""

import http.client
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from .._errors import MalformedError
from .call import Refusal, read_refusal

_PIECE_BYTES = 1 << 20
_CACHED_BYTES = 16 << 20

# A checkpoint ends with a record that gives its length. One that failed ends with a problem and its length.
_START, _END, _FAILED = b"RRINGCKP", b"RRINGEND", b"RRINGERR"
_END_BYTES, _UNCOUNTED_BYTES, _PROBLEM_BYTES = 32, 96, 1 << 16


class FileError(Exception):
    """Carries a file's OSError past the retry loop, which would take it for the connection's."""


@contextmanager
def _on_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError from error


def _length(tail: bytes) -> int | None:
    """Returns the length of the checkpoint that ends with these bytes, if one does."""
    if not tail.endswith(_END):
        return None
    return int.from_bytes(tail[-_END_BYTES:][:8], "little") + _UNCOUNTED_BYTES


def _leave_behind(file: IO[bytes], done: int, last: int) -> None:
    """Now and then, has the system write out the part that is done, and reuse its pages of the cache."""
    if sys.platform == "linux" and done % _CACHED_BYTES < last:
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)


class Download:
    """Writes one server's checkpoint to a file, from where that stands. Each attempt starts there again."""

    def __init__(self, file: IO[bytes], will_sync: bool) -> None:
        self._file, self._will_sync, self.size = file, will_sync, 0

    def receive(self, response: http.client.HTTPResponse) -> Refusal | None:
        self._take_back()
        tail = b""
        try:
            while piece := response.read1(_PIECE_BYTES):
                with _on_file():
                    self._file.write(piece)
                self.size += len(piece)
                if self._will_sync:
                    _leave_behind(self._file, self.size, len(piece))
                tail = piece if len(piece) >= _PROBLEM_BYTES else tail[-_PROBLEM_BYTES:] + piece
        except (ConnectionError, http.client.IncompleteRead):
            if not tail.endswith(_FAILED):
                raise
        if tail.endswith(_FAILED):
            return read_refusal(response.status, tail[:-16][-int.from_bytes(tail[-16:-8], "little") :])
        if _length(tail) != self.size:
            raise ConnectionResetError(f"the checkpoint broke off after {self.size} bytes")
        return None

    def _take_back(self) -> None:
        if self.size:
            with _on_file():
                self._file.seek(-self.size, os.SEEK_CUR)
                self._file.truncate()
            self.size = 0


class Upload:
    """The part of a file that is one server's checkpoint."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self.size = file, start, size

    def pieces(self) -> Iterator[bytes]:
        with _on_file():
            self._file.seek(self._start)
            left = self.size
            while left and (piece := self._file.read(min(left, _PIECE_BYTES))):
                left -= len(piece)
                _leave_behind(self._file, self.size - left, len(piece))
                yield piece
        if left:
            raise MalformedError("the checkpoint's file became shorter while it was read")


def find_parts(file: IO[bytes], name: str) -> list[Upload]:
    """Splits the rest of a file into the checkpoints that lie end to end in it, one for each shard."""
    first = file.tell()
    if file.read(len(_START)) != _START:
        raise MalformedError(f"{name} is not a checkpoint")
    parts: list[Upload] = []
    end = file.seek(0, os.SEEK_END)
    while end > first:
        file.seek(max(first, end - _END_BYTES))
        size = _length(file.read(_END_BYTES))
        if size is None or size > end - first:
            raise MalformedError(f"{name} has been cut short or damaged")
        end -= size
        parts.insert(0, Upload(file, end, size))
    return parts
