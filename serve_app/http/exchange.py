"""One request and its response: the key, the body, hang-ups, keep-alives and errors, for every route."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from serve_app.config.server import ServerConfig
from serve_app.generation.catalog import Catalog, ModelText, Target
from serve_app.generation.workers import Workers
from serve_app.http.body import Fields, parse_json, read_body
from serve_app.http.edge import REQUEST_ID, new_request_id
from serve_app.http.encoding import encode_events, encode_json
from serve_app.http.errors import ApiError, foreseen
from serve_app.http.monitor import IngressMonitor
from serve_app.tenants.access import AccessControl, Caller, RequestDenied

logger = logging.getLogger(__name__)

T = TypeVar("T")
Access = Literal["open", "tenant", "metrics"]

KEEP_ALIVE_S = 15.0
_INLINE_BODY_BYTES = 64 * 1024  # parsing this much takes less than a trip to a thread
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


@dataclass(frozen=True, slots=True)
class Server:
    """What all routes share."""

    config: ServerConfig
    catalog: Catalog
    access_control: AccessControl
    monitor: IngressMonitor
    workers: Workers = field(default_factory=Workers)


class Exchange:
    caller: Caller  # on routes that need a key
    body: Fields  # on POST routes

    def __init__(self, server: Server, request: Request, send: Send, request_id: str) -> None:
        self.server, self.request, self.id = server, request, request_id
        self.headers: dict[str, str] = {}
        self.tenant: str | None = None
        self.model: str | None = None
        self._send = send
        self._state: Literal["unanswered", "streaming", "ended"] = "unanswered"
        self._written_at = 0.0

    async def find_model(self, name: str | None, *, embedding: bool = False) -> Target:
        target = await self.server.catalog.find(name, self.caller, embedding=embedding)
        self.model = target.model.config.name
        return target

    async def find_text_model(self, name: str | None) -> tuple[Target, ModelText]:
        target = await self.find_model(name)
        text = await target.model.text()
        assert text is not None
        return target, text

    async def admit(self) -> None:
        """Count this request against the tenant's rates."""
        self.headers |= await self.server.access_control.admit(self.caller)

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await self.server.workers.run(self.caller.tenant, work)

    async def respond(self, content: bytes, status: int = 200, media_type: str = "application/json") -> None:
        response = Response(content, status, self.headers, media_type)
        self._state = "ended"
        await response(self.request.scope, self.request.receive, self._send)

    async def stream(self, events: bytes, *, last: bool = False) -> None:
        """The first call sends the status, even with no events."""
        starting = self._state == "unanswered"
        self._state = "ended" if last else "streaming"
        if starting:
            headers = [(k.encode(), v.encode()) for k, v in (self.headers | _STREAM_HEADERS).items()]
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if events or last or starting:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def attend(self, work: Awaitable[None]) -> None:
        """Run `work`, keeping a silent stream alive. A hang-up cancels it."""
        working, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(self._hang_up())
        try:
            wait_s = KEEP_ALIVE_S
            while not (await asyncio.wait((working, hang_up), timeout=wait_s, return_when="FIRST_COMPLETED"))[
                0
            ]:
                wait_s = self._written_at + KEEP_ALIVE_S - time.monotonic()
                if wait_s <= 0:
                    wait_s = KEEP_ALIVE_S
                    if self._state == "streaming":
                        await self.stream(b": waiting\n\n")
        finally:
            hang_up.cancel()
            if self._state != "ended":  # servers also report a disconnect once the response is complete
                working.cancel()
            await asyncio.wait((working,))
        if not working.cancelled():
            working.result()

    async def fail(self, cause: Exception) -> None:
        error = foreseen(cause)
        if error is None:
            logger.error("Request %s failed", self.id, exc_info=cause)
            error = ApiError(
                500, f"The server failed on request {self.id}; its log tells why.", rejection=None
            )
        else:
            logger.debug("Request %s ended with status %d (%s)", self.id, error.status, error.code)

        if self._state == "streaming":
            await self.stream(encode_events([error.payload]), last=True)
        elif self._state == "unanswered":
            if error.rejection:
                tenant = cause.tenant if isinstance(cause, RequestDenied) else self.tenant
                self.server.monitor.record_rejection(self.model, tenant, error.rejection)
            self.headers |= error.headers
            await self.respond(encode_json(error.payload), error.status)

    async def _hang_up(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The ASGI app of one route."""

    server: Server
    handle: Callable[[Exchange], Awaitable[None]]
    access: Access
    id_prefix: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[REQUEST_ID] = new_request_id(self.id_prefix)
        exchange = Exchange(self.server, Request(scope, receive), send, scope[REQUEST_ID])
        try:
            if self.access != "open":
                self._authorize(exchange)
            if scope["method"] == "POST":
                exchange.body = await _read_fields(exchange)
                await exchange.attend(self.handle(exchange))
            else:
                await self.handle(exchange)
        except ClientDisconnect:
            pass
        except Exception as error:
            await exchange.fail(error)

    def _authorize(self, exchange: Exchange) -> None:
        caller = exchange.caller = self.server.access_control.authenticate(exchange.request.headers)
        exchange.tenant = caller.tenant
        if not caller.reads_metrics if self.access == "metrics" else caller.metrics_only:
            message = (
                "This key may only read /metrics."
                if caller.metrics_only
                else "This key may not read /metrics."
            )
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")


async def _read_fields(exchange: Exchange) -> Fields:
    raw = await read_body(exchange.request)
    if len(raw) <= _INLINE_BODY_BYTES:
        return Fields(parse_json(raw))
    return await exchange.off_loop(lambda: Fields(parse_json(raw)))
