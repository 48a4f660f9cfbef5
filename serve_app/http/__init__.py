"""The ASGI app: routing, request bodies, errors and server-sent events."""
