"""Assemble an ASGI app from routes, the middleware and the status page."""

from collections.abc import Callable, Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.routing import Route as StarletteRoute

from serve_app.config.validation import show
from serve_app.http.context import AppState
from serve_app.http.edge import LocalGuard, PaceOtherRequests, RequestIdHeader
from serve_app.http.endpoint import Endpoint
from serve_app.http.errors import ApiError, ErrorShape
from serve_app.http.routing import Route
from serve_app.observability import status_page

_EXPOSED_HEADERS = (
    "x-request-id",
    "retry-after",
    *(
        f"x-ratelimit-{fact}-{what}"
        for fact in ("limit", "remaining", "reset")
        for what in ("requests", "tokens")
    ),
)


def build_app(state: AppState, routes: Sequence[Route], errors_at: Callable[[str], ErrorShape]) -> Starlette:
    """`errors_at` gives the shape of errors for a path that no route answers."""
    config = state.config
    endpoints = [StarletteRoute(r.path, Endpoint(state, r), methods=[r.method], name=r.path) for r in routes]
    middleware = [Middleware(RequestIdHeader), Middleware(PaceOtherRequests, state.workers.host_time)]
    if LocalGuard.is_needed(config):
        middleware.append(Middleware(LocalGuard, config, state.monitor))
    if config.cors_origins:
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=[origin.rstrip("/") for origin in config.cors_origins],
                allow_methods=sorted({route.method for route in routes}),
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )
        )
    app = Starlette(
        routes=[*endpoints, *status_page.routes()],
        middleware=middleware,
        exception_handlers={HTTPException: partial(_no_route, errors_at)},
    )
    app.state.shared = state
    app.router.redirect_slashes = False  # a redirect would be built from the Host header
    return app


async def _no_route(errors_at: Callable[[str], ErrorShape], request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    message = f"There is no route for {request.method} {show(path)}."
    if meant := _meant_path(request):
        message += f" The path is {show(meant)}: check whether the client's base URL should end in /v1."
    refusal = ApiError(error.status_code, message, code="unknown_route", headers=error.headers)
    return JSONResponse(errors_at(path).payload(refusal, None), refusal.status, refusal.headers)


def _meant_path(request: Request) -> str | None:
    """Some clients add /v1 to their base URL, and others expect it there."""
    path = request.scope["path"]
    for other in (f"/v1{path}", path.removeprefix("/v1")):
        scope = {**request.scope, "path": other}
        if other != "/" and any(route.matches(scope)[0] is Match.FULL for route in request.app.routes):
            return str(other)
    return None
