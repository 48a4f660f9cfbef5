"""What happens around every handler: key, rate limits, memory, body, model, validation, errors."""

import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from model_runtime.models.kind import ModelKind
from serve_app.config.validation import validate
from serve_app.generation.host_time import REQUEST_S
from serve_app.generation.shared_pool import Holding
from serve_app.generation.workers import FREE_S
from serve_app.http.body import (
    MAX_BODY_BYTES,
    MAX_BODY_WITH_PICTURES_BYTES,
    ModelField,
    base64_bytes,
    check_text_size,
)
from serve_app.http.context import AppState, RequestContext
from serve_app.http.edge import CALLER, CONNECTION, REQUEST_ID, new_request_id
from serve_app.http.encoding import encode_event, encode_json, encode_named_event
from serve_app.http.errors import ApiError, as_api_error, too_many_open_requests
from serve_app.http.memory import parsed_bytes
from serve_app.http.reading import SMALL_BODY_BYTES, declared_bytes, read_pieces
from serve_app.http.response import ResponseSender
from serve_app.http.routing import Route
from serve_app.observability.traces import Trace, Tracing
from serve_app.replica.service import ModelFailed
from serve_app.tenants.access import RequestDenied

logger = logging.getLogger(__name__)

T = TypeVar("T")

# For bodies up to these sizes, the work takes about as long as a trip to a thread would.
_INLINE_PARSE_BYTES = 16 * 1024
_INLINE_VALIDATE_BYTES = 2 * 1024
_UNSERVED_S = REQUEST_S + 2 * FREE_S  # about what it costs to send a request to a replica and cancel it


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The ASGI app of one route."""

    app: AppState
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope[REQUEST_ID] = new_request_id(self.route.id_prefix)
        response = ResponseSender(scope, receive, send)
        context = RequestContext(self.app, request_id, Request(scope, receive), response)
        if self.app.tracing and self.route.metered:
            context.trace = Trace()
        try:
            if self.route.access != "open":
                self._authorize(context)
                self._claim_connection(context)
            # A scrape is no reason to slow a tenant that is otherwise alone.
            counts = self.route.access not in ("open", "metrics")
            with self.app.workers.host_time.active(context.tenant) if counts else nullcontext():
                async with self._until_revoked(context):
                    if not self.route.metered:
                        await context.pace(REQUEST_S)
                    await (self._with_json(context) if self.route.request else self._without_json(context))
                if response.state == "unanswered":  # the client has hung up, perhaps before any token
                    context.charge(_UNSERVED_S)
        except ClientDisconnect:
            context.charge(REQUEST_S)
        except Exception as error:
            await self._fail(context, error)
        finally:
            if self.app.tracing and context.trace:
                self._write_trace(self.app.tracing, context.trace, context)

    def _write_trace(self, tracing: Tracing, trace: Trace, context: RequestContext) -> None:
        model = context.target.name if hasattr(context, "target") else None
        trace.attributes |= {
            "http.request.method": self.route.method,
            "http.route": self.route.template,
            "gen_ai.provider.name": "slotwise",
            "gen_ai.request.model": model,
            "gen_ai.response.id": context.id,
            "slotwise.tenant": context.caller.tenant if hasattr(context, "caller") else None,
        }
        if self.route.model is ModelKind.EMBEDDING:
            trace.attributes["gen_ai.operation.name"] = "embeddings"
        trace.attributes.setdefault("http.response.status_code", 200)
        operation = trace.attributes.get("gen_ai.operation.name")
        name = f"{operation} {model}" if operation and model else f"{self.route.method} {self.route.template}"
        tracing.write(trace, name, context.request.headers)

    def _authorize(self, context: RequestContext) -> None:
        request = context.request
        caller = request.scope.get(CALLER) or self.app.access_control.authenticate(request.headers)
        context.caller = caller
        if not caller.reads_metrics if self.route.access == "metrics" else caller.metrics_only:
            message = f"This key may {'only' if caller.metrics_only else 'not'} read /metrics."
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")
        if self.route.access == "admin" and not caller.admin:
            message = "This route needs an admin's key."
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")
        if self.route.access == "manage" and not caller.manage:
            message = "This route needs the key of a tenant with `manage: true`."
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")

    def _until_revoked(self, context: RequestContext) -> AbstractAsyncContextManager[None]:
        """The admin routes check the key again before they act, and a key that revokes itself is answered."""
        if self.route.access in ("open", "manage"):
            return nullcontext()
        return self.app.access_control.until_revoked(context.caller)

    def _claim_connection(self, context: RequestContext) -> None:
        connection = context.request.scope.get(CONNECTION)
        if connection and not connection.claim(context.tenant):
            raise too_many_open_requests()

    async def _without_json(self, context: RequestContext) -> None:
        route, request = self.route, context.request
        await self._find_model(context, request.query_params)
        await self._admit(context)

        async def answer(*arguments: Any) -> None:
            is_transfer = route.upload or route.media_types
            with await self.app.memory.transfers.take(context.tenant, 1) if is_transfer else nullcontext():
                await _send(context, await route.handler(context, *arguments))

        if route.upload:  # which notices a disconnect by reading
            await answer(read_pieces(context, route.upload.max_bytes))
        else:
            query = [route.query.read(request.query_params)] if route.query else []
            await context.response.run_while_connected(answer(*query))

    async def _with_json(self, context: RequestContext) -> None:
        """A large body is read only once its request is admitted, and there is memory for it."""
        assert self.route.request is not None
        sees = self.route.request.takes_pictures and any(
            each.takes_pictures for each in self.app.catalog.models
        )
        most = MAX_BODY_WITH_PICTURES_BYTES if sees else MAX_BODY_BYTES
        pieces, declared = read_pieces(context, most), declared_bytes(context)
        raw = bytearray()
        if (declared or 0) <= SMALL_BODY_BYTES:
            async for piece in pieces:
                raw += piece
                if len(raw) > SMALL_BODY_BYTES:
                    break
            else:
                return await context.response.run_while_connected(self._post(context, raw, None))
        await self._admit(context)
        with await self.app.memory.raw.take(context.tenant, declared or most) as raw_memory:
            async for piece in pieces:
                raw += piece
            raw_memory.resize(len(raw))
            await context.response.run_while_connected(self._post(context, raw, raw_memory))

    async def _post(self, context: RequestContext, raw: bytearray, raw_memory: Holding | None) -> None:
        """Only a large body has `raw_memory`, and its request is admitted already."""
        model, size, strict = self.route.request, len(raw), self.app.config.strict_fields
        assert model is not None
        await self.app.workers.host_time.wait_for_turn(context.tenant)
        context.body_bytes = size
        if size > MAX_BODY_BYTES:
            check_text_size(size - await _run(context, lambda: base64_bytes(raw), inline=False))
        needed = await _run(context, lambda: parsed_bytes(raw), inline=not raw_memory)
        with await self.app.memory.parsed.take(context.tenant, needed), context.holdings:
            parse = partial(model.parse_sent, raw, context.request.headers)
            data = await _run(context, parse, inline=size <= _INLINE_PARSE_BYTES)
            raw.clear()  # a request may wait for minutes, and should not hold its body three times
            if raw_memory:
                raw_memory.release()
            await self._find_model(context, data)
            if not raw_memory:
                await self._admit(context)  # now that a refusal can be counted under its model
            body = await _run(
                context, lambda: model.read(data, strict), inline=size <= _INLINE_VALIDATE_BYTES
            )
            await _run(context, data.clear, inline=not raw_memory)
            await _send(context, await self.route.handler(context, body))

    async def _find_model(self, context: RequestContext, fields: Any) -> None:
        if self.route.model:
            name = context.request.path_params.get("name")
            if name is None:
                name = validate(ModelField, {"model": fields.get("model")}).model
            context.target = await self.app.catalog.find(name, context.caller, self.route.model)

    async def _admit(self, context: RequestContext) -> None:
        if self.route.metered:
            context.response.headers |= await self.app.access_control.admit(context.caller)
            context.free_s = FREE_S

    async def _fail(self, context: RequestContext, cause: Exception) -> None:
        if isinstance(cause, ModelFailed) and context.caller.admin:
            reason = (await self.app.catalog.failures()).get(cause.model)
            cause = ModelFailed(cause.model, f"{cause} The reason: {reason}") if reason else cause
        error, response = as_api_error(cause), context.response
        if error is None:
            logger.error("Request %s failed", context.id, exc_info=cause)
            message = f"The server failed on request {context.id}; its log tells why."
            error = ApiError(500, message, rejection=None)
        else:
            logger.debug("Request %s ended with status %d (%s)", context.id, error.status, error.code)

        if context.trace:
            context.trace.attributes |= {
                "http.response.status_code": error.status,
                "error.type": error.code or str(error.status),
            }
        if response.state == "downloading":
            raise cause  # the server drops the connection, so that the client knows the file to be incomplete
        if response.state == "ended":
            return
        if response.state == "unanswered" and error.rejection:
            model = context.target.model.config.name if hasattr(context, "target") else None
            tenant = context.caller.tenant if hasattr(context, "caller") else None
            tenant = cause.tenant if isinstance(cause, RequestDenied) else tenant
            self.app.monitor.record_rejection(model, tenant, error.rejection)
            # A refused request takes no share of a replica, so nothing else would limit a flood of them.
            await context.pace(REQUEST_S + 2 * context.free_s)
        shape = self.route.errors
        if context.failure_events and (events := await context.failure_events(error)):
            await response.stream(events, last=True)
        elif response.state == "streaming":
            encode = encode_named_event if shape.named_events else encode_event
            await response.stream(encode(shape.payload(error, context.id)), last=True)
        else:
            response.headers |= error.headers
            await response.send(encode_json(shape.payload(error, context.id)), error.status)


async def _run(context: RequestContext, work: Callable[[], T], *, inline: bool) -> T:
    return work() if inline else await context.in_thread(work)


async def _send(context: RequestContext, result: Any) -> None:
    if result is not None:
        await context.response.send(encode_json(result))
