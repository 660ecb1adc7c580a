# The server's configuration when the demo's rows come through Kafka.
# A source needs its table at start-up, so this repeats the definition in service.py.
tables:
  cartpole:
    capacity: 100000
    fields:
      obs: {dtype: float32, shape: [4]}
      action: {dtype: int64}
      reward: {dtype: float32}
      next_obs: {dtype: float32, shape: [4]}
      terminated: {dtype: bool}
      truncated: {dtype: bool}
    episodes: {}
    sampler: {kind: prioritized, alpha: 0.6}
    min_size: 1000
    rate_limit: {samples_per_insert: 16, tolerance: 4096}

sources:
  cartpole:
    brokers: ["kafka:9092"]
    topic: cartpole
    table: cartpole
