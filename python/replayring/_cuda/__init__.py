"""CUDA arrays, and GPU memory that is shared with the server."""
