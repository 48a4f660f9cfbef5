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
        if not route.same_as:
            yield f"`{route.method} {route.template}`", route.summary, _KEYS[route.access]
