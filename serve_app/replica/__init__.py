"""An engine or a pooling model as a service."""
