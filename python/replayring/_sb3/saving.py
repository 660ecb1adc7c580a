"""A checkpoint of one table that goes into a pickle, and out again, a piece at a time."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._client import Client
from .._serve import serve
from .._table import Table
from .._transport.transfer import find_parts

_PIECE_BYTES = 1 << 12  # pickle holds up to 1,000 pieces at once


class SavedRows:
    """The rows of a saved buffer, in a temporary file.

    Pickle keeps every bytes object that it writes or reads until it ends, but it keeps no integer. So each
    piece of the file travels as one large integer, with a last byte of 1 to mark its length.
    """

    __module__ = "replayring.sb3"  # which saved files name

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)

    @classmethod
    def of(cls, client: Client, table: str) -> "SavedRows":
        saved = cls()
        client.checkpoint(saved._file, tables=table)
        return saved

    def restore(self, client: Client, table: str, replace: bool) -> None:
        self._file.seek(0)
        client.restore(self._file, table=table, replace=replace)

    def count_shards(self) -> int:
        self._file.seek(0)
        return len(find_parts(self._file, "the saved buffer"))

    @contextmanager
    def opened(self) -> Iterator[Table]:
        """Restores the table on private servers, as many as it was saved from."""
        with ExitStack() as stack:
            clients = [stack.enter_context(serve()) for _ in range(self.count_shards())]
            self.restore(client := Client([each._servers[0] for each in clients]), "saved", replace=False)
            yield client.table("saved")

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedRows, (), None, self._pieces()

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedRows":
        return self  # it never changes

    def _pieces(self) -> Iterator[int]:
        self._file.seek(0)
        while piece := self._file.read(_PIECE_BYTES):
            yield int.from_bytes(piece + b"\1", "little")

    def append(self, piece: int) -> None:
        self._file.write(piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1])

    def extend(self, pieces: Iterable[int]) -> None:
        for piece in pieces:
            self.append(piece)
