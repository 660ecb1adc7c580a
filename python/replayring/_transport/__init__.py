"""Calls, and how they reach one server."""
