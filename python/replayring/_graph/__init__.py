"""Traces a Python function into a graph that the server runs."""
