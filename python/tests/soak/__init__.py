"""A seeded soak of the Python client, under signals, forks, lost replies and kills. `make soak` runs it."""
