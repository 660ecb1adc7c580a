"""What the Stable-Baselines3 buffers are made of."""
