"""Gives a writer's batch the form that its table takes after an alter."""

from .._fields import HAS, Field
from .arrays import Columns
from .frames import take_rows, whole_stacks
from .spans import VERSION
from .spec import TableSpec


def refit(rows: Columns, was: TableSpec, now: TableSpec) -> list[Columns]:
    """Returns the appends that take the place of a batch, or none if it needs no change.

    The rows lose just what the alter has taken from the rows that were stored.
    """
    fitted = rows
    if was.stackings != now.stackings:
        fitted = whole_stacks(rows, was.stackings)
    if now.was_altered:  # and is not merely another table of that name
        gone = {name for name, field in was.fields.items() if _form(now.fields.get(name)) != _form(field)}
        gone |= {HAS + name for name in gone}
        gone |= set() if now.group_size else {"_group", VERSION}
        gone |= set() if now.has_priorities else {"_priority"}
        gone |= set() if now.has_episodes else {"_step"}
        fitted = {name: column for name, column in fitted.items() if name not in gone}
    count, most = len(rows["_stream"]), now.capacity
    if now.draws_remove_rows and count > most:
        return [take_rows(fitted, slice(first, first + most)) for first in range(0, count, most)]
    return [fitted] if fitted.keys() != rows.keys() else []


def _form(field: Field | None) -> Field | None:
    return field and field._replace(late=False)
