"""The algorithm and its buffers. Nothing here imports a framework."""
