"""Have a route answer a request that came by no connection, with all of the route's checks and limits."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from starlette.types import Message

from serve_app.http.edge import CALLER, CLIENT_REQUEST_ID, DEADLINE, REQUEST_ID
from serve_app.http.endpoint import Endpoint
from serve_app.tenants.caller import Caller


@dataclass(frozen=True)
class Response:
    request_id: str
    status: int
    headers: Mapping[bytes, bytes]
    body: bytes

    @cached_property
    def error(self) -> dict[str, Any]:
        return {} if self.status == 200 else json.loads(self.body)["error"]


async def call(
    endpoint: Endpoint, caller: Caller, body: bytes, *, deadline: float, client_request_id: str | None
) -> Response:
    """For a request that does not stream. `deadline`, a Unix time, replaces the model's `request_timeout`."""
    scope = {
        "type": "http",
        "method": endpoint.route.method,
        "path": endpoint.route.path,
        "query_string": b"",
        "headers": [(b"content-length", b"%d" % len(body))],
        CALLER: caller,
        DEADLINE: deadline,
        CLIENT_REQUEST_ID: client_request_id,
    }
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await endpoint(scope, incoming.get, send)
    start, *pieces = sent
    content = b"".join(piece["body"] for piece in pieces)
    return Response(str(scope[REQUEST_ID]), start["status"], dict(start["headers"]), content)
