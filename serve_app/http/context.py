"""What a route's handler is given."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request

from serve_app.accounting.store.database import Database
from serve_app.accounting.usage import as_label
from serve_app.accounting.usage_reports import UsageReports
from serve_app.config.server import ServerConfig
from serve_app.generation.catalog import Catalog, Target
from serve_app.generation.host_time import KEYLESS
from serve_app.generation.service import GenerationService
from serve_app.generation.workers import Workers
from serve_app.http.edge import CLIENT_REQUEST_ID, DEADLINE
from serve_app.http.encoding import encode_large
from serve_app.http.errors import ApiError
from serve_app.http.memory import BodyMemory
from serve_app.http.monitor import IngressMonitor
from serve_app.http.response import ResponseSender
from serve_app.observability.traces import Trace, Tracing, start_tracing
from serve_app.tenants.access import AccessControl, Caller

T = TypeVar("T")


@dataclass(slots=True)
class AppState:
    """What all requests share."""

    config: ServerConfig
    catalog: Catalog
    access_control: AccessControl
    monitor: IngressMonitor
    workers: Workers
    memory: BodyMemory
    generation: GenerationService
    database: Database | None
    tracing: Tracing | None = field(default_factory=start_tracing, kw_only=True)
    usage_reports: UsageReports = field(default_factory=UsageReports, kw_only=True)
    # Set when a batch may be able to start, so that it need not wait for the runner's next look.
    batches_changed: asyncio.Event = field(default_factory=asyncio.Event, kw_only=True)


@dataclass(slots=True)
class RequestContext:
    app: AppState
    id: str
    request: Request
    response: ResponseSender
    caller: Caller = field(init=False)  # unless the route is open to all
    target: Target = field(init=False)  # if the route asks for a `model`
    trace: Trace | None = None
    body_bytes: int = 0
    holdings: ExitStack = field(default_factory=ExitStack)  # given back when a POST has been answered
    free_s: float = 0.0  # of each job in a thread, which is not counted against the tenant
    # For a dialect whose streams end in an event of their own when they fail. It gives the last events, or
    # None to let a request that is still unanswered have the error's status.
    failure_events: Callable[[ApiError], Awaitable[bytes | None]] | None = None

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
        named = headers.get("x-client-request-id") or headers.get("x-request-id")
        return as_label(self.request.scope.get(CLIENT_REQUEST_ID, named))

    def deadline(self) -> float:
        """The Unix time by which work that starts now on the request's model must end."""
        return self.request.scope.get(DEADLINE) or time.time() + self.target.model.config.request_timeout

    @property
    def tenant(self) -> str:
        """Whose share of the ingress this request uses. All callers without a key have one together."""
        return self.caller.tenant if hasattr(self, "caller") else KEYLESS

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run blocking work in one of the tenant's threads. Long work should call `workers.checkpoint`."""
        return await self.app.workers.run(self.tenant, work, weight=self._weight, free_s=self.free_s)

    async def pace(self, cost_s: float) -> None:
        """Count work on the event loop against the tenant's share, and wait if it is over that."""
        await self.app.workers.host_time.pace(self.tenant, self._weight, cost_s)

    def charge(self, cost_s: float) -> None:
        """As `pace`, for work that is over. The tenant's next requests wait for it."""
        self.app.workers.host_time.charge(self.tenant, self._weight, cost_s)

    async def send_large(self, build: Callable[[], Any]) -> None:
        """Build, encode and send a response that may be too large to make on the event loop."""
        async with self.built(lambda: encode_large(build())) as content:
            await self.response.send(content)

    @asynccontextmanager
    async def built(self, build: Callable[[], bytes]) -> AsyncIterator[bytes]:
        """Build bytes to send, in a thread. They count against the tenant's memory until the block ends."""
        with ExitStack() as stack:
            async with self.app.memory.builds[self.tenant]:
                memory = stack.enter_context(await self.app.memory.responses.take(self.tenant, 1))
                content = await self.in_thread(build)
                memory.resize(len(content))
            yield content

    @property
    def _weight(self) -> float:
        return self.caller.limits.weight if hasattr(self, "caller") else 1.0
