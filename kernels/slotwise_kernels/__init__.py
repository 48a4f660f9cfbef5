"""The decoder and the sampler in three backends: plain PyTorch, Numba and Triton. Not a public API."""
