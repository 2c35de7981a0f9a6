"""The packed engine's KV cache, and the kernels that compute attention over it."""
