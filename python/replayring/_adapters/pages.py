"""A table's rows as a list of batches, called pages, which is how the drop-in buffers save them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .._client import Client
from .._data.arrays import Columns
from .._errors import InvalidError, TooLargeError
from .._fields import Field, row_bytes
from .._table import Table

_PAGE_BYTES = 4 << 20

Page = Mapping[str, Any]


def page_rows(fields: Mapping[str, Field]) -> int:
    """Returns how many rows make a page."""
    return max(1, _PAGE_BYTES // max(1, row_bytes(fields)))


def read_pages(table: Table) -> Iterator[Columns]:
    """Copies a table, oldest rows first, as batches that `append` takes with their streams and priorities."""
    most = page_rows(table.fields)
    start, left = None, table.size()  # counted first, so that other writers cannot keep the copy going
    while left > 0:
        try:
            page = table.scan(start, min(most, left))
        except TooLargeError:  # for the server's --max-body
            if not (most := min(most, left) // 2):
                raise
            continue
        if not len(page.ids):
            break
        yield {name: np.array(column) for name, column in page.items() if name != "_id"}
        start, left = int(page.ids[-1]) + 1, left - len(page.ids)


def count_rows(pages: Iterable[Page]) -> int:
    return sum(map(_length, pages))


def check_room(rows: int, client: Client, capacity: int) -> None:
    """Refuses rows that would overwrite each other in a table that has this capacity on each shard."""
    if rows > (room := capacity * len(client.shards)):
        raise InvalidError(f"{rows} rows were saved, and this buffer has room for only {room}")


def write_pages(pages: Iterable[Page], rows: int, client: Client, name: str) -> None:
    """Appends pages that hold this many rows. Each shard gets an equal run, so that none overflows."""
    tables = [shard.table(name) for shard in client.shards]
    share, done = -(-rows // len(tables)), 0
    for page in pages:
        rest = page
        while count := min(_length(rest), share - done % share):
            _append(tables[done // share], _part(rest, slice(count)))
            rest, done = _part(rest, slice(count, None)), done + count


def _append(table: Table, page: Page) -> None:
    """Appends a page, in halves if it is too much for this server's --max-body."""
    try:
        table.append(page, offline=True)
    except TooLargeError:
        if not (half := _length(page) // 2):
            raise
        for rows in slice(half), slice(half, None):
            _append(table, _part(page, rows))


def _length(page: Page) -> int:
    return len(next(iter(page.values())))


def _part(page: Page, rows: slice) -> Page:
    return {name: column[rows] for name, column in page.items()}
