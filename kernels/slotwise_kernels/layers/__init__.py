"""The model, described once, and its layers in PyTorch."""
