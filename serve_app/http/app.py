"""Assemble an ASGI app from routes, the middleware and the status page."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as StarletteRoute

from serve_app.config.validation import show
from serve_app.http.context import AppState
from serve_app.http.edge import LocalGuard, PaceOtherRequests, RequestIdHeader
from serve_app.http.endpoint import Endpoint
from serve_app.http.errors import ApiError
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


def build_app(state: AppState, routes: Sequence[Route]) -> Starlette:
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
        exception_handlers={HTTPException: _no_route},
    )
    app.state.shared = state
    app.router.redirect_slashes = False  # a redirect would be built from the Host header
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"There is no route for {request.method} {show(request.scope['path'])}."
    return ApiError(error.status_code, message, code="unknown_route", headers=error.headers).response()
