"""The parts of the drop-in buffers for other libraries."""
