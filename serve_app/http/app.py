"""The ingress's ASGI app."""

from collections.abc import Mapping

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from serve_app.config.fields import show
from serve_app.config.server import ServerConfig
from serve_app.generation.catalog import Catalog
from serve_app.http.edge import LocalGuard, RequestIdHeader
from serve_app.http.errors import ApiError
from serve_app.http.exchange import Endpoint, Server
from serve_app.http.monitor import IngressMonitor
from serve_app.http.table import OPERATIONS
from serve_app.observability import status_page
from serve_app.replica.service import EmbeddingService, ModelService
from serve_app.tenants.access import AccessControl

_EXPOSED_HEADERS = (
    "x-request-id",
    "retry-after",
    *(
        f"x-ratelimit-{fact}-{what}"
        for fact in ("limit", "remaining", "reset")
        for what in ("requests", "tokens")
    ),
)


def create_app(
    config: ServerConfig,
    services: Mapping[str, ModelService | EmbeddingService],
    access_control: AccessControl,
    monitor: IngressMonitor,
) -> Starlette:
    """Returns at once: tokenizers load in the background. The app needs no lifespan events."""
    server = Server(config, Catalog(config.models, services), access_control, monitor)
    routes = [
        Route(
            op.path, Endpoint(server, op.handle, op.access, op.id_prefix), methods=[op.method], name=op.path
        )
        for op in OPERATIONS
    ]

    middleware = [Middleware(RequestIdHeader)]
    if LocalGuard.is_needed(config):
        middleware.append(Middleware(LocalGuard, config, monitor))
    if config.cors_origins:
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=[origin.rstrip("/") for origin in config.cors_origins],
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=_EXPOSED_HEADERS,
            )
        )
    app = Starlette(
        routes=[*routes, *status_page.routes()],
        middleware=middleware,
        exception_handlers={HTTPException: _no_route},
    )
    app.router.redirect_slashes = False  # a redirect would be built from the Host header
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"There is no route for {request.method} {show(request.scope['path'])}."
    return ApiError(error.status_code, message, code="unknown_route", headers=error.headers).response()
