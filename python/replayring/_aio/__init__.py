"""What `replayring.aio` is made of."""
