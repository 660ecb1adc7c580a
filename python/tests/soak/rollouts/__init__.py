"""A soak of rollouts, in which generators, scorers, trainers and servers are killed at random."""
