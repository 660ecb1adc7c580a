"""Calls, and how they reach one server."""

from . import preload  # noqa: F401
