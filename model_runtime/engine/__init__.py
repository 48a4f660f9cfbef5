"""Scheduling and bookkeeping, in plain Python without tensors."""
