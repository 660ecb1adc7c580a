"""The parts of the TorchRL buffers: a storage, a sampler and a writer that a table backs."""
