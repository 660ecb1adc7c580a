"""What `replayring.gym` is made of."""
