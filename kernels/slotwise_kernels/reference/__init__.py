"""Plain PyTorch: slow, readable, and what the other backends are tested against."""
