"""Readers of the dataset formats that only Python can read."""
