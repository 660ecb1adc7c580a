"""Gets a buffer its table: a new one, one that exists, or one that was saved."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._adapters.home import Home
from .._adapters.pages import check_room, read_pages, write_pages
from .._data.arrays import Columns
from .._data.keys import stored_name
from .._errors import ConflictError, NotFoundError
from .._table import Table
from .rows import Rows, Tails
from .saving import SavedRows

# A field that tells a buffer's own table with episodes from a recorded or imported one, whose actions are the
# environment's. It is there only if the two would differ.
SCALED = "scaled"

_OLD_FIELDS = ["reward_slots", "slot"]  # with which version 0.1.0 kept an n-step return's rewards apart
_LEAST_SHARE = 0.9  # of buffer_size that a table must hold. Another number of environments rounds differently

Saved = SavedRows | list[Columns] | None  # version 0.1.0 saved pages of rows


class OccupiedError(ConflictError):
    """Saved rows were not loaded, because `table` holds others."""

    table: Table


def open_table(
    home: Home, rows: Rows, size: int, define: Callable[[], dict[str, Any]], saved: Saved, scales: bool | None
) -> Table:
    """Returns a table for about `size` rows, and fits `rows` to it. `define` describes a new one.

    `scales` says whether the table holds the environment's actions while the buffer takes scaled ones.
    With None, that is so for a recorded or imported table.
    """

    def fit(table: Table) -> Table:
        has_env_actions = table._spec.has_episodes and SCALED not in table.fields
        rows.fit(table.name, table.fields, has_env_actions if scales is None else scales)
        return table

    table = None
    with suppress(NotFoundError):
        table = home.client.table(home.name) if home.is_named else None
    if table and saved and (held := table.size()):
        error = OccupiedError(
            f"table {home.name!r} already holds {held} rows, so the saved ones were not loaded: "
            "call buffer.table.clear(), or set buffer.table_name to another name or None"
        )
        error.table = table
        raise error
    if isinstance(saved, SavedRows):
        if saved.count_shards() == len(home.client.shards):
            return fit(_restore(home, saved, replace=table is not None))
        with saved.opened() as source:
            saved = [rows.from_table(page) for page in read_pages(fit(source))]
    definition, names = define(), saved[0] if saved else {}  # an old file's fields keep their spelling
    definition["fields"] = {stored_name(name, names): x for name, x in definition["fields"].items()}
    sizes = min(int(_LEAST_SHARE * size), definition["capacity"]), size
    try:
        table = _adopt(home, table, rows, sizes) if table else home.open_table(**definition)
    except ConflictError:
        if table:
            raise
        table = _adopt(home, home.client.table(home.name), rows, sizes)  # another process has just made it
    fit(table)
    if saved:
        _load_pages(home, table, rows, saved)
    return table


def _restore(home: Home, saved: SavedRows, replace: bool) -> Table:
    saved.restore(home.client, home.name, replace)
    table = home.client.table(home.name)
    may_move = home.device != "cpu" or (table._spec.is_on_gpu and not home.is_named)
    if may_move and (device := home.choose_device()) != table._spec.device:
        table.alter(device=device)
    return home.adopt(table)


def _adopt(home: Home, table: Table, rows: Rows, sizes: tuple[int, int]) -> Table:
    spec, (least, size) = home.adopt(table)._spec, sizes
    if spec.sampler_name != "uniform" or spec.has_windows:
        raise ConflictError(f"table {table.name!r} does not draw single rows uniformly, as this buffer must")
    if not least <= (capacity := spec.capacity) <= size:
        raise ConflictError(
            f"table {table.name!r} has room for {capacity} rows, and buffer_size is {size}: "
            f"pass buffer_size={capacity}, or call alter(capacity={size}) on the table"
        )
    if spec.episode_roles.get("reward") == _OLD_FIELDS[0]:
        table.alter(drop=_OLD_FIELDS, episodes={}, add={SCALED: True} if rows.action_bounds else None)
    return table


def _load_pages(home: Home, table: Table, rows: Rows, saved: list[Columns]) -> None:
    check_room(saved, home.client, table._spec.capacity)
    pages = []
    tails: Tails = {}
    for old in saved:
        page = {name: old[stored_name(name, old)] for name in rows.fields}
        if table._spec.has_episodes:  # pages do not record gaps, such as those that removed rows leave
            page["_stream"] = rows.link(page, old["_stream"].tolist(), tails)
        elif "_stream" in old:
            page["_stream"] = old["_stream"]
        pages.append(rows.to_table(page))
    write_pages(pages, home.client, home.name)
