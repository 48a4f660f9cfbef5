"""Triton's gRPC service. Each call is answered by an HTTP route, and so has its keys, quotas and limits."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import grpc  # type: ignore[import-untyped]
from google.protobuf.json_format import ParseDict
from starlette.types import Message

from model_runtime.errors import InvalidRequest, StartError
from serve_app.dialects.triton import infer, metadata
from serve_app.dialects.triton.grpc_messages import (
    Inference,
    model_name,
    parse,
    read_inference,
    write_response,
    write_stream_response,
)
from serve_app.dialects.triton.protobufs import MESSAGES
from serve_app.dialects.triton.tensors import HEADER_LENGTH
from serve_app.generation.host_time import KEYLESS, REQUEST_S
from serve_app.http import internal
from serve_app.http.body import MAX_BODY_BYTES
from serve_app.http.context import AppState
from serve_app.http.endpoint import Endpoint
from serve_app.http.routing import Route
from serve_app.tenants.access import RequestDenied

REQUESTS_PER_STREAM = 256  # at once; the next is read when one has ended
_CALLS_PER_CONNECTION = 128
_INLINE_BYTES = 16 * 1024

_ROUTES = {route.handler: route for route in (*metadata.routes, *infer.routes) if not route.same_as}
# For each call without a body: the handler that answers it, and the response's message.
_QUERIES = {
    "ServerLive": (metadata.server_live, "Live"),
    "ServerReady": (metadata.server_ready, "Ready"),
    "ServerMetadata": (metadata.server_metadata, "ServerMetadata"),
    "ModelReady": (metadata.model_ready, "Ready"),
    "ModelMetadata": (metadata.model_metadata, "ModelMetadata"),
    "ModelConfig": (metadata.model_config, "ModelConfigResponse"),
}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class GrpcServer:
    """Make, start and stop it on the event loop of the app's requests."""

    def __init__(self, app: AppState, host: str, port: int) -> None:
        """On a cluster, the ingresses of one node share the port. Raises StartError."""
        self._app = app
        options = [
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
            ("grpc.max_concurrent_streams", _CALLS_PER_CONNECTION),
            ("grpc.max_allowed_incoming_connections", app.config.max_connections),
            ("grpc.server_handshake_timeout_ms", int(1000 * app.config.client_timeout)),
        ]
        # Handlers of a stream read their message themselves, so a call without a key can be refused before
        # that.
        handlers = {
            name: grpc.stream_unary_rpc_method_handler(partial(self._query, name)) for name in _QUERIES
        }
        handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(self._infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
        service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
        self._server = grpc.aio.server(handlers=[service], options=options)
        try:
            self.port: int = self._server.add_insecure_port(f"{f'[{host}]' if ':' in host else host}:{port}")
        except RuntimeError:
            raise StartError(f"cannot listen for gRPC on {host}, port {port}") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)

    async def _query(self, method: str, _: object, call: Any) -> bytes:
        handler, kind = _QUERIES[method]
        route = _ROUTES[handler]
        if route.access != "open":
            await self._tenant_of(call)
        try:
            named = parse("ModelName", await self._only_message(call))
        except InvalidRequest as error:
            await call.abort(_CODES[400], error.message)
        scope = _scope(route, call, model_name(named.name, named.version))
        response = await internal.collect(Endpoint(self._app, route), scope, b"")
        if kind == "Ready" and response.status in (404, 503):
            return bytes(MESSAGES[kind](ready=False).SerializeToString())
        if response.status != 200:
            await _abort(call, response)
        fields = json.loads(response.body)
        return bytes(
            ParseDict(
                {"config": fields} if method == "ModelConfig" else fields, MESSAGES[kind]()
            ).SerializeToString()
        )

    async def _infer(self, _: object, call: Any) -> bytes:
        tenant = await self._tenant_of(call)
        try:
            request = await self._read(tenant, await self._only_message(call))
        except InvalidRequest as error:
            await call.abort(_CODES[400], error.message)
        route = _ROUTES[infer.infer]
        scope = _scope(route, call, request.model, {HEADER_LENGTH: str(len(request.header))})
        response = await internal.collect(Endpoint(self._app, route), scope, request.header + request.tensors)
        if response.status != 200:
            await _abort(call, response)
        await call.send_initial_metadata([("x-request-id", response.request_id)])
        return await self._run(tenant, response.body, lambda: write_response(json.loads(response.body)))

    async def _stream_infer(self, _: object, call: Any) -> None:
        """Requests run side by side, and a response's `id` tells whose it is."""
        tenant, writing = await self._tenant_of(call), asyncio.Lock()
        room = asyncio.Semaphore(REQUESTS_PER_STREAM)
        running: dict[asyncio.Task[None], str] = {}

        async def write(request_id: str, text: bytes) -> None:
            message = await self._run(
                tenant, text, lambda: write_stream_response(json.loads(text), request_id)
            )
            async with writing, asyncio.timeout(self._app.config.client_timeout):
                await asyncio.shield(call.write(message))  # to cancel a write would end the whole call

        def forget(task: asyncio.Task[None]) -> None:
            del running[task]
            room.release()

        async with asyncio.TaskGroup() as tasks:
            while (raw := await call.read()) is not grpc.aio.EOF:
                try:
                    request = await self._read(tenant, raw)
                except InvalidRequest as error:
                    await write("", json.dumps({"error": error.message}).encode())
                    continue
                if request.cancels:
                    for task in [task for task, request_id in running.items() if request_id == request.id]:
                        task.cancel()
                    await write(request.id, json.dumps({"error": "The request was cancelled."}).encode())
                    continue
                await room.acquire()
                task = tasks.create_task(self._answer_in_stream(call, request, partial(write, request.id)))
                running[task] = request.id
                task.add_done_callback(forget)

    async def _answer_in_stream(
        self, call: Any, request: Inference, write: Callable[[bytes], Awaitable[None]]
    ) -> None:
        pending = bytearray()

        async def send(message: Message) -> None:
            """The body is one JSON text, or server-sent events. Neither has a line break within its JSON."""
            pending.extend(message.get("body", b""))
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            end = len(pending) if is_last else pending.rfind(b"\n") + 1
            lines, pending[:] = bytes(pending[:end]).splitlines(), pending[end:]
            for line in lines:
                if line and not line.startswith(b":"):
                    await write(line.removeprefix(b"data: "))

        scope = _scope(infer.STREAM_INFER, call, request.model, {HEADER_LENGTH: str(len(request.header))})
        await internal.run(
            Endpoint(self._app, infer.STREAM_INFER), scope, request.header + request.tensors, send
        )

    async def _tenant_of(self, call: Any) -> str:
        """Ends a call without a valid key. The route checks the key again for each request."""
        try:
            return self._app.access_control.authenticate(_headers(call)).tenant
        except RequestDenied as denial:
            self._app.monitor.record_rejection(None, denial.tenant, denial.reason)
            await self._app.workers.host_time.pace(KEYLESS, 1.0, REQUEST_S)
            await call.abort(_CODES[denial.status], denial.message)
            raise

    async def _only_message(self, call: Any) -> bytes:
        try:
            async with asyncio.timeout(self._app.config.client_timeout):
                raw = await call.read()
        except TimeoutError:
            raise InvalidRequest("The message came too slowly.") from None
        return b"" if raw is grpc.aio.EOF else bytes(raw)

    async def _read(self, tenant: str, raw: bytes) -> Inference:
        await self._app.workers.host_time.pace(tenant, 1.0, REQUEST_S)
        if len(raw) <= _INLINE_BYTES:
            return read_inference(raw)
        return await self._app.workers.run(tenant, partial(read_inference, raw))

    async def _run(self, tenant: str, text: bytes, translate: Callable[[], Any]) -> bytes:
        """The message that `translate` makes of `text`, in a thread if that is long."""
        message = (
            translate() if len(text) <= _INLINE_BYTES else await self._app.workers.run(tenant, translate)
        )
        return bytes(message.SerializeToString())


def _headers(call: Any) -> dict[str, str]:
    return {name: value for name, value in call.invocation_metadata() or () if isinstance(value, str)}


def _scope(route: Route, call: Any, model: str, headers: Mapping[str, str] | None = None) -> dict[str, Any]:
    return internal.new_scope(route, _headers(call) | dict(headers or {})) | {"path_params": {"name": model}}


async def _abort(call: Any, response: internal.Response) -> NoReturn:
    trailers = [("retry-after", wait.decode())] if (wait := response.headers.get(b"retry-after")) else []
    await call.abort(
        _CODES.get(response.status, grpc.StatusCode.INTERNAL),
        json.loads(response.body)["error"],
        tuple(trailers),
    )
    raise AssertionError("abort raises")
