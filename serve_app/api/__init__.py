"""The HTTP API: three dialects over one request and one event stream."""
