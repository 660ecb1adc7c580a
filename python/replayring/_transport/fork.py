"""Lets objects drop, in a forked child, the sockets, locks and identities that belong to the parent."""

import os
from typing import Protocol
from weakref import WeakSet


class Renewable(Protocol):
    def _after_fork(self) -> None: ...


_watched: WeakSet[Renewable] = WeakSet()


def watch(renewable: Renewable) -> None:
    _watched.add(renewable)


def _renew_all() -> None:
    for renewable in list(_watched):
        renewable._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
