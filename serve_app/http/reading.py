"""Read a request's body, within limits on its size, its slowness and the processor time that it takes."""

import asyncio
import time
from collections.abc import AsyncIterator

from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError

SMALL_BODY_BYTES = 64 * 1024  # the HTTP server buffers this much whether it is wanted or not
LEAST_BYTES_PER_S = 16 * 1024

# About what reading costs the event loop.
_PIECE_S, _BYTE_S = 50e-6, 2e-9


def declared_bytes(context: RequestContext) -> int | None:
    """None for a chunked body."""
    declared = context.request.headers.get("content-length", "")
    return int(declared) if declared.isdecimal() else None


def read_pieces(context: RequestContext, max_bytes: int) -> AsyncIterator[bytes]:
    """The body as it arrives. Raises ApiError, at once if the headers give a reason."""
    if (declared_bytes(context) or 0) > max_bytes:
        raise _too_large(max_bytes)
    if context.request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported.")
    return _pieces(context, max_bytes)


async def _pieces(context: RequestContext, max_bytes: int) -> AsyncIterator[bytes]:
    """Waiting for the client uses up `left_s`, and each piece earns some back. Our own delays are free."""
    left_s = timeout_s = context.app.config.client_timeout
    stream, num_bytes = context.request.stream(), 0
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(left_s):
                piece = await anext(stream, b"")
        except TimeoutError:
            raise _too_slow(timeout_s) from None
        if not piece:
            return
        left_s = min(timeout_s, left_s - (time.monotonic() - began) + len(piece) / LEAST_BYTES_PER_S)
        num_bytes += len(piece)
        if num_bytes > max_bytes:
            raise _too_large(max_bytes)
        if num_bytes > SMALL_BODY_BYTES:
            await context.pace(_PIECE_S + _BYTE_S * len(piece))
        yield piece


def _too_large(max_bytes: int) -> ApiError:
    message = f"The body is over the limit of {max_bytes / 2**20:.4g} MiB."
    return ApiError(413, message, code="request_too_large", headers={"connection": "close"})


def _too_slow(timeout_s: float) -> ApiError:
    message = f"The body fell {timeout_s:g} s behind the least rate of {LEAST_BYTES_PER_S // 1024} KiB/s."
    return ApiError(408, message, code="request_timeout", headers={"connection": "close"})
