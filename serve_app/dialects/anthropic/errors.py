"""Errors in Anthropic's shape."""

import re
from typing import Any, Literal

from typing_extensions import TypedDict

from serve_app.http.errors import ApiError, ErrorShape

_SIZES = re.compile(r"is (\d+) tokens, but the prompt has (\d+)")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class AnthropicError(TypedDict):
    """`param` and `code` are as in OpenAI's errors."""

    type: str
    message: str
    param: str | None
    code: str | None


class AnthropicErrorResponse(TypedDict):
    type: Literal["error"]
    error: AnthropicError
    request_id: str | None


def _payload(error: ApiError, request_id: str | None) -> dict[str, Any]:
    message = str(error)
    if error.code == "context_length_exceeded":  # agents shorten their history when they see these words
        sizes = _SIZES.search(message)
        message = (
            f"prompt is too long: {f'{sizes[2]} tokens > {sizes[1]} maximum. ' if sizes else ''}{message}"
        )
    kind = _TYPES.get(error.status, "invalid_request_error")
    described = {"type": kind, "message": message, "param": error.param, "code": error.code}
    return error.payload | {"type": "error", "error": described, "request_id": request_id}


ANTHROPIC_ERRORS = ErrorShape(AnthropicErrorResponse, _payload, named_events=True)
