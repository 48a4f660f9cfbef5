"""The decoder and the sampler, three times: plain PyTorch, Numba and Triton. Internal."""
