"""Values on their way to and from a table: arrays, names, rows and their encoding."""
