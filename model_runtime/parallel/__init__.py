"""Tensor parallelism: one engine on several ranks, each a process with a part of every layer."""
