"""Asynchronous GRPO: two generators, a scorer and a trainer around one table."""
