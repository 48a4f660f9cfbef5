"""What a route's handler is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request

from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import as_label
from serve_app.accounting.usage_reports import UsageReports
from serve_app.config.server import ServerConfig
from serve_app.generation.catalog import Catalog, Target
from serve_app.generation.service import GenerationService
from serve_app.generation.workers import Workers
from serve_app.http.encoding import encode_large
from serve_app.http.errors import ApiError
from serve_app.http.monitor import IngressMonitor
from serve_app.http.response import ResponseSender
from serve_app.tenants.access import AccessControl, Caller

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class AppState:
    """What all requests share."""

    config: ServerConfig
    catalog: Catalog
    access_control: AccessControl
    monitor: IngressMonitor
    workers: Workers
    generation: GenerationService
    database: Database | None
    usage_reports: UsageReports = field(default_factory=UsageReports, kw_only=True)


@dataclass(slots=True)
class RequestContext:
    app: AppState
    id: str
    request: Request
    response: ResponseSender
    caller: Caller = field(init=False)  # unless the route is open to all
    target: Target = field(init=False)  # if the route asks for a `model`

    @property
    def database(self) -> Database:
        """For a route that cannot do without one. Raises ApiError."""
        if self.app.database is None:
            message = "This route needs a database, and the server has none; see --database."
            raise ApiError(404, message, code="no_database")
        return self.app.database

    @property
    def client_request_id(self) -> str | None:
        """The caller's own name for this request, which only its usage record holds."""
        headers = self.request.headers
        return as_label(headers.get("x-client-request-id") or headers.get("x-request-id"))

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work in one of the threads that the caller's tenant may use."""
        # All callers of the routes that need no key share one tenant's threads.
        return await self.app.workers.run(self.caller.tenant if hasattr(self, "caller") else "", work)

    async def send_large(self, build: Callable[[], Any]) -> None:
        """Build, encode and send a response that may be too large to make on the event loop."""
        await self.response.send(await self.in_thread(lambda: encode_large(build())))
