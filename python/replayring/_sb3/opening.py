"""Gets a buffer its table: a new one, one that exists, or one that was saved."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import numpy as np

from .._adapters.home import Home
from .._adapters.pages import check_room, count_rows, read_pages, write_pages
from .._data.arrays import Columns
from .._data.keys import stored_name
from .._errors import ConflictError, ForbiddenError, NotFoundError
from .._table import Table
from .first_release import SLOTS
from .frames import make_room
from .rows import STREAM, Rows, Tails
from .saving import SavedRows

# A field that tells a buffer's own table with episodes from a recorded or imported one, whose actions are the
# environment's. It is there only if the two would differ.
SCALED = "scaled"

_LEAST_SHARE = 0.9  # of buffer_size that a table must hold. Another number of environments rounds differently

Saved = SavedRows | list[Columns] | None  # version 0.1.0 saved pages of rows
Define = Callable[[Columns | None], dict[str, Any]]  # describes a new table, given its first rows


class OccupiedError(ConflictError):
    """Saved rows were not loaded, because `table` holds others."""

    table: Table


def open_table(home: Home, rows: Rows, size: int, define: Define, saved: Saved, scales: bool | None) -> Table:
    """Returns a table for about `size` rows, and fits `rows` to it.

    `scales` says whether the table holds the environment's actions while the buffer takes scaled ones.
    With None, that is so for a recorded or imported table.
    """
    table = find_table(home)
    if table and saved and (held := table.size()):
        error = OccupiedError(
            f"table {home.name!r} already holds {held} rows, so the saved ones were not loaded: "
            "call buffer.table.clear(), or set buffer.table_name to another name or None"
        )
        error.table = table
        raise error
    with ExitStack() as stack:
        if isinstance(saved, SavedRows):
            if restored := _restore(home, saved, replace=table is not None):
                return _fit(rows, restored, scales)
            reader = copy.copy(rows)
            source = _fit(reader, stack.enter_context(saved.opened()), scales)
            count, pages = source.size(), (reader.from_table(page) for page in read_pages(source))
        else:
            count, pages = count_rows(saved or []), (_respelled(page, rows) for page in saved or [])
        first = next(pages, None)
        definition = define(first)
        if isinstance(saved, list) and saved:  # an old file's fields keep their spelling
            definition["fields"] = {
                stored_name(name, saved[0]): x for name, x in definition["fields"].items()
            }
        table = _fit(rows, _find_or_create(home, table, definition, size), scales)
        if first:
            check_room(count, home.client, table._spec.capacity)
            write_pages(_to_append(chain([first], pages), table, rows), count, home.client, home.name)
    return table


def find_table(home: Home) -> Table | None:
    with suppress(NotFoundError):
        return home.client.table(home.name) if home.is_named else None
    return None


def has_env_actions(table: Table) -> bool:
    """Reports whether a table was recorded or imported, and not made by a buffer."""
    return table._spec.has_episodes and not table.fields.keys() & {SCALED, SLOTS}


def _fit(rows: Rows, table: Table, scales: bool | None) -> Table:
    rows.fit(table, has_env_actions(table) if scales is None else scales)
    return table


def _restore(home: Home, saved: SavedRows, replace: bool) -> Table | None:
    """Returns None if the checkpoint cannot be restored there, so that its rows must be appended."""
    if saved.count_shards() != len(home.client.shards):
        return None
    try:
        saved.restore(home.client, home.name, replace)
    except ForbiddenError:
        if replace:  # the role `train` may fill a table that exists
            return None
        raise
    table = home.client.table(home.name)
    may_move = home.device != "cpu" or (table._spec.is_on_gpu and not home.is_named)
    if may_move and (device := home.choose_device()) != table._spec.device:
        table.alter(device=device)
    return home.adopt(table)


def _find_or_create(home: Home, table: Table | None, definition: dict[str, Any], size: int) -> Table:
    if table is None:
        with suppress(ConflictError):  # another process has just made it
            return home.open_table(**definition)
        table = home.client.table(home.name)
    spec, least = home.adopt(table)._spec, min(int(_LEAST_SHARE * size), definition["capacity"])
    if spec.sampler_name != "uniform" or spec.has_windows:
        raise ConflictError(f"table {table.name!r} does not draw single rows uniformly, as this buffer must")
    if not least <= (capacity := spec.capacity) <= size:
        raise ConflictError(
            f"table {table.name!r} has room for {capacity} rows, and buffer_size is {size}: "
            f"pass buffer_size={capacity}, or call alter(capacity={size}) on the table"
        )
    return table


def _respelled(page: Columns, rows: Rows) -> Columns:
    """Gives a page of an old file the names that the buffer's fields have now."""
    return page | {name: page[stored_name(name, page)] for name in rows.fields}


def _to_append(pages: Iterable[Columns], table: Table, rows: Rows) -> Iterator[Columns]:
    """Converts saved pages for a table. Their streams are linked anew, since pages do not record gaps."""
    tails: Tails = {}
    room = 0.0
    for page in pages:
        count = len(page["reward"])
        envs = page.get(STREAM, page.get("_stream"))
        if envs is None and table._spec.has_episodes:
            raise ConflictError(f"table {table.name!r} has episodes, which the saved rows do not record")
        sources = [0] * count if envs is None else envs.tolist()
        columns, streams = rows.to_append({name: page[name] for name in rows.fields}, sources, tails)
        room = (room if room >= count else make_room(table, count)) - count
        yield columns | {"_stream": np.asarray(streams)}
