"""Consumers and groups: taking rows, holding their leases, and ending them."""
