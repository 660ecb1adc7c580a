"""What `replayring.kafka` is made of."""
