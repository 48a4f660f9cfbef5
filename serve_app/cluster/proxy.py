"""Middleware for Ray Serve's own HTTP servers, which load it by the name in `settings.PROXY_ENVIRONMENT`."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send


def middleware() -> list[Middleware]:
    return [Middleware(OneRequestId)]


class OneRequestId:
    """Ray adds an x-request-id of its own after ours, which is the usage record's. This keeps the first."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_one_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = message["headers"]
                ids = [index for index, (name, _) in enumerate(headers) if name.lower() == b"x-request-id"]
                message["headers"] = [header for index, header in enumerate(headers) if index not in ids[1:]]
            await send(message)

        await self._app(scope, receive, send_with_one_id)
