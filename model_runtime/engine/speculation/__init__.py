"""Speculative decoding: guessing tokens for the model to verify."""
