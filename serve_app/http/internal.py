"""Have a route answer a request that came by no connection, with all of the route's checks and limits."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starlette.types import Message, Scope, Send

from serve_app.http.edge import CALLER, CLIENT_REQUEST_ID, DEADLINE, REQUEST_ID
from serve_app.http.endpoint import Endpoint
from serve_app.http.routing import Route
from serve_app.tenants.caller import Caller


@dataclass(frozen=True)
class Response:
    request_id: str
    status: int
    headers: Mapping[bytes, bytes]
    body: bytes

    @cached_property
    def error(self) -> dict[str, Any]:
        """For a route whose errors have OpenAI's shape."""
        return {} if self.status == 200 else json.loads(self.body)["error"]


def new_scope(route: Route, headers: Mapping[str, str]) -> dict[str, Any]:
    encoded = [(name.encode(), value.encode()) for name, value in headers.items() if name != "content-length"]
    return {
        "type": "http",
        "method": route.method,
        "path": route.path,
        "query_string": b"",
        "headers": encoded,
    }


async def run(endpoint: Endpoint, scope: Scope, body: bytes, send: Send) -> None:
    """Cancelling it cancels the request."""
    scope["headers"].append((b"content-length", b"%d" % len(body)))
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    await endpoint(scope, incoming.get, send)


async def collect(endpoint: Endpoint, scope: Scope, body: bytes) -> Response:
    """For a request that does not stream."""
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await run(endpoint, scope, body, send)
    start, *pieces = sent
    content = b"".join(piece["body"] for piece in pieces)
    return Response(str(scope[REQUEST_ID]), start["status"], dict(start["headers"]), content)


async def call(
    endpoint: Endpoint, caller: Caller, body: bytes, *, deadline: float, client_request_id: str | None
) -> Response:
    """For a caller that is known already. `deadline`, a Unix time, replaces the model's `request_timeout`."""
    own = {CALLER: caller, DEADLINE: deadline, CLIENT_REQUEST_ID: client_request_id}
    return await collect(endpoint, new_scope(endpoint.route, {}) | own, body)
