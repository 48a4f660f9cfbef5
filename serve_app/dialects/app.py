"""The ingress's ASGI app, with the routes of every dialect. A new module of routes is listed here."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from starlette.applications import Starlette

from serve_app.accounting.store.database import Database
from serve_app.batches.runner import BatchRunner
from serve_app.config.server import ServerConfig
from serve_app.dialects import operations, rerank, usage
from serve_app.dialects.admin import cache as cache_routes
from serve_app.dialects.admin import tenants
from serve_app.dialects.anthropic import messages
from serve_app.dialects.llama import completion, server, tokens
from serve_app.dialects.openai import batches, chat, completions, embeddings, files, models
from serve_app.dialects.openai.responses import routes as responses
from serve_app.dialects.triton import generate, infer, metadata
from serve_app.dialects.triton.paths import TRITON_ERRORS, has_triton_errors
from serve_app.generation.catalog import Catalog, StartFailures
from serve_app.generation.service import GenerationService
from serve_app.generation.workers import Workers
from serve_app.http.app import build_app
from serve_app.http.context import AppState, RequestContext
from serve_app.http.encoding import encode_json
from serve_app.http.errors import OPENAI_ERRORS, ErrorShape
from serve_app.http.memory import BodyMemory
from serve_app.http.monitor import IngressMonitor
from serve_app.http.openapi import build_document
from serve_app.http.routing import Routes
from serve_app.replica.service import EmbeddingService, ModelService
from serve_app.tenants.access import AccessControl
from serve_app.tenants.token_gate import TokenGate

_MODULES = (
    chat,
    responses,
    completions,
    embeddings,
    models,
    files,
    batches,
    messages,
    rerank,
    completion,
    tokens,
    server,
    generate,
    infer,
    metadata,
    operations,
    usage,
    tenants,
    cache_routes,
)
ROUTES = Routes(route for module in _MODULES for route in module.routes)


@ROUTES.get("/openapi.json", dict[str, Any])
async def openapi(context: RequestContext) -> None:
    """Describe every route and field in OpenAPI 3.1."""
    await context.response.send(await context.in_thread(partial(_document, context.app.config.has_keys)))


def offered_routes(has_keys: bool) -> Routes:
    """A server without keys has no admin routes."""
    return Routes(route for route in ROUTES if has_keys or route.access != "manage")


def _errors_at(path: str) -> ErrorShape:
    return TRITON_ERRORS if has_triton_errors(path) else OPENAI_ERRORS


@cache
def _document(has_keys: bool) -> bytes:
    return encode_json(build_document(offered_routes(has_keys)))


def create_app(
    config: ServerConfig,
    services: Mapping[str, ModelService | EmbeddingService],
    access_control: AccessControl,
    monitor: IngressMonitor,
    database: Database | None,
    start_failures: StartFailures | None = None,
) -> Starlette:
    """Returns at once: tokenizers load in the background. The app needs no lifespan events.

    With a database, the caller starts and closes the app's `state.batch_runner`, which is otherwise None.
    """
    catalog, workers = Catalog(config.models, services, start_failures), Workers(config.ingress_share)
    memory = BodyMemory(config.body_memory_mb * 2**20, config.client_timeout)
    generation = GenerationService(workers, TokenGate(access_control.breaker))
    state = AppState(config, catalog, access_control, monitor, workers, memory, generation, database)
    app = build_app(state, offered_routes(config.has_keys), _errors_at)
    app.state.batch_runner = database and BatchRunner(state, database.turns, ROUTES)
    return app
