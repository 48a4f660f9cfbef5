"""Every failure as an `ApiError`, which has OpenAI's shape unless its route names another."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict
from starlette.responses import JSONResponse

from model_runtime.errors import InvalidRequest, Overloaded
from serve_app.accounting.budgets import BudgetExhausted, BudgetUnknown
from serve_app.accounting.store.database import DatabaseUnavailable
from serve_app.generation.errors import ModelNotFound
from serve_app.observability.metrics import Rejection
from serve_app.replica.service import ModelFailed, Unavailable
from serve_app.tenants.access import RequestDenied

logger = logging.getLogger(__name__)

STATUSES = {
    400: "The request is wrong; `param` names the field.",
    401: "The key is missing, wrong, expired or revoked.",
    403: "The key or the page's origin may not do this.",
    404: "There is no such model, response, file, batch, tenant or key, or the caller may not use it.",
    408: "The body came too slowly.",
    409: "The file, batch or tenant is not in a state that allows this.",
    413: "The body is over its limit, which for JSON is 8 MiB.",
    429: "The tenant is over a quota; see Retry-After.",
    503: "The model is loading, has failed or is overloaded; see Retry-After.",
}
_TYPES = {403: "permission_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """Further fields may tell more, such as the report of a generation that failed."""

    model_config = ConfigDict(extra="allow")

    error: Error


class ApiError(Exception):
    """An error response. The metrics count it under `rejection`, which is None if the request did run."""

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
        self.status, self.code, self.param, self.rejection = status, code, param, rejection
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}
        if status in (429, 503):
            self.headers.setdefault("retry-after", "1")
        kind = kind or _TYPES.get(status, "invalid_request_error")
        error = Error(message=message, type=kind, param=param, code=code)
        self.payload = ErrorResponse(error=error, **(extra or {})).model_dump()

    def response(self) -> JSONResponse:
        return JSONResponse(self.payload, self.status, self.headers)


@dataclass(frozen=True, slots=True)
class ErrorShape:
    """How a dialect writes its errors."""

    response: Any  # the type, for the OpenAPI document
    payload: Callable[[ApiError, str | None], Any]  # of an error and the request's id
    named_events: bool = False


OPENAI_ERRORS = ErrorShape(ErrorResponse, lambda error, _: error.payload)


def too_many_open_requests() -> ApiError:
    message = "Too many of your requests are open. Try again when some have finished."
    return ApiError(429, message, code="too_many_open_requests", rejection="tenant_queue")


def as_api_error(error: Exception) -> ApiError | None:
    """The response for an expected type of error. None for any other, which is a bug."""
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, error.message, param=error.param, code=error.code)
        case ModelNotFound():
            return ApiError(404, str(error), param="model", code="model_not_found")
        case RequestDenied():
            return ApiError(
                error.status,
                error.message,
                code=error.code,
                kind=error.type,
                headers=error.headers,
                rejection=error.reason,
            )
        case BudgetExhausted():
            wait_s = max(1, math.ceil(error.renews.timestamp() - time.time()))
            # Without the second header, OpenAI's clients would try again within seconds.
            headers = {"retry-after": str(wait_s), "x-should-retry": "false"}
            name = "insufficient_quota"
            return ApiError(429, str(error), code=name, kind=name, headers=headers, rejection="budget")
        case BudgetUnknown():
            return ApiError(503, str(error), code="budget_unavailable", rejection="unavailable")
        case DatabaseUnavailable():
            logger.warning("A request was refused, since %s", error)  # the caller is not told where it is
            message = "The database does not answer. Try again shortly."
            return ApiError(503, message, code="database_unavailable", rejection="unavailable")
        case Overloaded(scope="tenant"):
            message = "Too many of your requests are waiting. Try again when some have finished."
            return ApiError(429, message, code="too_many_waiting_requests", rejection="tenant_queue")
        case Overloaded():
            return ApiError(503, "The model is overloaded.", code="overloaded", rejection="overloaded")
        case ModelFailed():
            headers = {"retry-after": "60", "x-should-retry": "false"}
            return ApiError(503, str(error), code="unavailable", headers=headers, rejection="unavailable")
        case Unavailable():
            message = str(error) or "No replica can answer now."
            return ApiError(503, message, code="unavailable", rejection="unavailable")
    return None
