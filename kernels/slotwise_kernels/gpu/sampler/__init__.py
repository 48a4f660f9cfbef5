"""The fused sampler: a whole chain for each row, in one launch."""
