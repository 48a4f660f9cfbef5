"""What happens around every handler: key, body, model, rate limits, validation, errors."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from serve_app.config.validation import validate
from serve_app.http.body import ModelField, read_body, read_pieces
from serve_app.http.context import AppState, RequestContext
from serve_app.http.edge import REQUEST_ID, new_request_id
from serve_app.http.encoding import encode_event, encode_json
from serve_app.http.errors import ApiError, as_api_error
from serve_app.http.response import ResponseSender
from serve_app.http.routing import Route
from serve_app.tenants.access import RequestDenied

logger = logging.getLogger(__name__)

T = TypeVar("T")

# For bodies up to these sizes, the work takes about as long as a trip to a thread would.
_INLINE_PARSE_BYTES = 64 * 1024
_INLINE_VALIDATE_BYTES = 2 * 1024


@dataclass(frozen=True, slots=True)
class Endpoint:
    """The ASGI app of one route."""

    app: AppState
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope[REQUEST_ID] = new_request_id(self.route.id_prefix)
        response = ResponseSender(scope, receive, send)
        context = RequestContext(self.app, request_id, Request(scope, receive), response)
        try:
            if self.route.access != "open":
                self._authorize(context)
            if self.route.request:
                await response.run_while_connected(self._post(context, await read_body(context.request)))
            else:
                await self._admit(context, context.request.query_params)
                await self._without_json(context)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._fail(context, error)

    def _authorize(self, context: RequestContext) -> None:
        caller = context.caller = self.app.access_control.authenticate(context.request.headers)
        if not caller.reads_metrics if self.route.access == "metrics" else caller.metrics_only:
            message = f"This key may {'only' if caller.metrics_only else 'not'} read /metrics."
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")
        if self.route.access == "admin" and not caller.admin:
            message = "This route needs an admin's key."
            raise ApiError(403, message, code="route_not_allowed", rejection="forbidden")

    async def _without_json(self, context: RequestContext) -> None:
        route, request = self.route, context.request
        if route.upload:
            await _send(context, await route.handler(context, read_pieces(request, route.upload.max_bytes)))
            return

        async def answer() -> None:
            query = [route.query.read(request.query_params)] if route.query else []
            await _send(context, await route.handler(context, *query))

        await context.response.run_while_connected(answer())

    async def _post(self, context: RequestContext, raw: bytearray) -> None:
        model, size, strict = self.route.request, len(raw), self.app.config.strict_fields
        assert model is not None
        data = await _run(context, lambda: model.parse(raw), inline=size <= _INLINE_PARSE_BYTES)
        # Validation comes last, so that a tenant over its limits is refused before it causes that work.
        await self._admit(context, data)
        body = await _run(context, lambda: model.read(data, strict), inline=size <= _INLINE_VALIDATE_BYTES)
        raw.clear()  # a request may wait for minutes, and should not hold its body three times
        data.clear()
        await _send(context, await self.route.handler(context, body))

    async def _admit(self, context: RequestContext, fields: Any) -> None:
        if self.route.model:
            name = context.request.path_params.get("name")
            if name is None:
                name = validate(ModelField, {"model": fields.get("model")}).model
            context.target = await self.app.catalog.find(name, context.caller, self.route.model)
        if self.route.metered:
            context.response.headers |= await self.app.access_control.admit(context.caller)

    async def _fail(self, context: RequestContext, cause: Exception) -> None:
        error, response = as_api_error(cause), context.response
        if error is None:
            logger.error("Request %s failed", context.id, exc_info=cause)
            message = f"The server failed on request {context.id}; its log tells why."
            error = ApiError(500, message, rejection=None)
        else:
            logger.debug("Request %s ended with status %d (%s)", context.id, error.status, error.code)

        if response.state == "streaming":
            await response.stream(encode_event(error.payload), last=True)
        elif response.state == "downloading":
            raise cause  # the server drops the connection, so that the client knows the file to be incomplete
        elif response.state == "unanswered":
            if error.rejection:
                model = context.target.model.config.name if hasattr(context, "target") else None
                tenant = context.caller.tenant if hasattr(context, "caller") else None
                tenant = cause.tenant if isinstance(cause, RequestDenied) else tenant
                self.app.monitor.record_rejection(model, tenant, error.rejection)
            response.headers |= error.headers
            await response.send(encode_json(error.payload), error.status)


async def _run(context: RequestContext, work: Callable[[], T], *, inline: bool) -> T:
    return work() if inline else await context.in_thread(work)


async def _send(context: RequestContext, result: Any) -> None:
    if result is not None:
        await context.response.send(encode_json(result))
