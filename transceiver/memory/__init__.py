"""An engine's tensors as strided views, the mapping of another process's memory, and the transfer buffer."""
