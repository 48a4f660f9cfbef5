"""Middleware around every route: the request id, pacing, and the guard of a server without keys."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.config.server import ServerConfig
from serve_app.config.validation import show
from serve_app.generation.host_time import KEYLESS, REQUEST_S, HostTime
from serve_app.http.errors import ApiError
from serve_app.http.monitor import IngressMonitor

# Our keys in the ASGI scope, which no client can set.
REQUEST_ID = "slotwise.request_id"
CONNECTION = "slotwise.connection"  # only with our own HTTP server
# These three are only in a request that is made within this process.
CALLER = "slotwise.caller"  # stands in for a key
CLIENT_REQUEST_ID = "slotwise.client_request_id"  # stands in for the header
DEADLINE = "slotwise.deadline"


def new_request_id(prefix: str) -> str:
    """A client's own x-request-id is never used, since usage records are keyed by this id."""
    return f"{prefix}{'' if prefix.endswith('_') else '-'}{secrets.token_hex(12)}"


class RequestIdHeader:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = scope.get(REQUEST_ID) or new_request_id("req")
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)


class PaceOtherRequests:
    """Counts what reaches no `Endpoint` as keyless work: static files, preflights and unknown routes."""

    def __init__(self, app: ASGIApp, host_time: HostTime) -> None:
        self._app, self._host_time = app, host_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def paced_send(message: Message) -> None:
            if REQUEST_ID not in scope and message["type"] == "http.response.start":
                await self._host_time.pace(KEYLESS, 1.0, REQUEST_S)
            await send(message)

        await self._app(scope, receive, paced_send)


class LocalGuard:
    """Keeps web pages from driving a server that has no keys.

    A page's own requests carry its `Origin`; after DNS rebinding they carry its `Host`.
    """

    def __init__(self, app: ASGIApp, config: ServerConfig, monitor: IngressMonitor) -> None:
        self._app, self._monitor = app, monitor
        self._hosts = {_hostname(host if "//" in host else f"//{host}") for host in config.allowed_hosts} - {
            ""
        }
        self._origins = {origin.rstrip("/") for origin in config.cors_origins}

    @staticmethod
    def is_needed(config: ServerConfig) -> bool:
        return not config.has_keys and (bool(config.allowed_hosts) or not config.no_auth)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (message := self._objection(Headers(scope=scope))):
            self._monitor.record_rejection(None, None, "forbidden")
            await ApiError(403, message, code="foreign_origin").response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host"), headers.get("origin")
        if host is not None and not self._knows(f"//{host}"):
            return f"A server without keys does not answer to the host {show(host)}; see --allowed-hosts."
        if origin is not None and not (self._origins & {"*", origin} or self._knows(origin)):
            return f"A server without keys does not answer pages from {show(origin)}; see --cors-origin."
        return None

    def _knows(self, url: str) -> bool:
        name = _hostname(url)
        if self._hosts & {"*", name} or name == "localhost" or name.endswith(".localhost"):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
