"""The CPU sampler, which runs a whole chain of stages in one compiled function."""
