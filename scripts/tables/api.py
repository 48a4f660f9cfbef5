"""The table of routes in docs/api.md."""

from collections.abc import Iterator

from serve_app.dialects.app import ROUTES

_KEYS = {
    "manage": "`manage`",
    "admin": "`admin`",
    "open": "none",
    "tenant": "tenant",
    "metrics": "`admin` or `metrics_only`",
}


def routes() -> Iterator[tuple[str, ...]]:
    yield "Route", "Purpose", "Key"
    for route in ROUTES:
        yield f"`{route.method} {route.path.replace(':path', '')}`", route.summary, _KEYS[route.access]
