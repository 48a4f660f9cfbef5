"""Every failure, in the shape of OpenAI's errors."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

from model_runtime.request import InvalidRequest, Overloaded
from serve_app.observability.metrics import Rejection
from serve_app.replica.service import Unavailable
from serve_app.tenants.access import RequestDenied

_TYPES = {403: "permission_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    """`rejection` is what the metrics count it as; None if the request did run, and is counted there."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        kind: str | None = None,
        headers: Mapping[str, str] | None = None,
        rejection: Rejection | None = "invalid",
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.rejection = status, code, rejection
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}
        if status in (429, 503):
            self.headers.setdefault("retry-after", "1")
        kind = kind or _TYPES.get(status, "invalid_request_error")
        self.payload = {
            "error": {"message": message, "type": kind, "param": param, "code": code},
            **(extra or {}),
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.payload, self.status, self.headers)


def foreseen(error: Exception) -> ApiError | None:
    """What the sender is told of `error`, or None if it is a fault of ours."""
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, error.message, param=error.param, code=error.code)
        case RequestDenied():
            return ApiError(
                error.status,
                error.message,
                code=error.code,
                kind=error.type,
                headers=error.headers,
                rejection=error.reason,
            )
        case Overloaded(scope="tenant"):
            message = "Too many of your requests are waiting. Try again when some have finished."
            return ApiError(429, message, code="too_many_waiting_requests", rejection="tenant_queue")
        case Overloaded():
            return ApiError(503, "The model is overloaded.", code="overloaded", rejection="overloaded")
        case Unavailable():
            message = str(error) or "No replica can answer now."
            return ApiError(503, message, code="unavailable", rejection="unavailable")
    return None
