"""Send one request's response, whole or as a stream, and watch its connection meanwhile."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Awaitable
from typing import Literal

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

KEEP_ALIVE_S = 15.0
_PIECE_BYTES = 256 * 1024
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ResponseSender:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.headers: dict[str, str] = {}  # sent with any response, an error too
        self.state: Literal["unanswered", "streaming", "downloading", "ended"] = "unanswered"
        self._scope, self._receive, self._send = scope, receive, send
        self._written_at = 0.0

    async def send(self, content: bytes, status: int = 200, media_type: str = "application/json") -> None:
        response = Response(content, status, self.headers, media_type)
        self.state = "ended"
        if len(content) <= _PIECE_BYTES:
            await response(self._scope, self._receive, self._send)
        else:
            await self._send(
                {"type": "http.response.start", "status": status, "headers": response.raw_headers}
            )
            await self._send_in_pieces(content, last=True)

    async def _send_in_pieces(self, content: bytes, *, last: bool) -> None:
        """Returns when the client has nearly all of it. The server would buffer one large write whole."""
        for start in range(0, len(content), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            more = end < len(content) or not last
            await self._send({"type": "http.response.body", "body": content[start:end], "more_body": more})
            await asyncio.sleep(0)  # a fast reader never makes `send` wait

    async def send_pieces(self, pieces: AsyncIterable[bytes], media_type: str) -> None:
        """Send a file of any size. An error before its first piece still gets its own status."""
        remaining = aiter(pieces)
        piece = await anext(remaining, None)
        self.state = "downloading"
        await self._start({"content-type": media_type, "x-content-type-options": "nosniff"})
        while piece is not None:
            await self._send_in_pieces(piece, last=False)
            piece = await anext(remaining, None)
        self.state = "ended"
        await self._send({"type": "http.response.body", "body": b""})

    async def _start(self, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def stream(self, events: bytes, *, last: bool = False) -> None:
        """Send server-sent events. The first call sends the status 200, even with no events."""
        starting = self.state == "unanswered"
        self.state = "ended" if last else "streaming"
        if starting:
            self._written_at = time.monotonic()
            await self._start(_STREAM_HEADERS)
        if len(events) > _PIECE_BYTES:
            self._written_at = math.inf  # a keep-alive comment would land within an event
            await self._send_in_pieces(events, last=last)
            self._written_at = time.monotonic()
        elif events or last or starting:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def run_while_connected(self, work: Awaitable[None]) -> None:
        """Run `work`, and cancel it if the client disconnects. A silent stream gets keep-alive comments."""
        tasks = working, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(self._disconnect())
        try:
            wait_s = KEEP_ALIVE_S
            while not (await asyncio.wait(tasks, timeout=wait_s, return_when="FIRST_COMPLETED"))[0]:
                wait_s = min(KEEP_ALIVE_S, self._written_at + KEEP_ALIVE_S - time.monotonic())
                if wait_s <= 0:
                    wait_s = KEEP_ALIVE_S
                    if self.state == "streaming":
                        await self.stream(b": waiting\n\n")
        finally:
            disconnect.cancel()
            if self.state != "ended":  # servers also report a disconnect once the response is complete
                working.cancel()
            await asyncio.wait((working,))
        if not working.cancelled():
            working.result()

    async def _disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
