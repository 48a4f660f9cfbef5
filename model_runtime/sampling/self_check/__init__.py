"""Checks the fused samplers against the reference, and saves and replays their faults."""
