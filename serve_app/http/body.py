"""Read a request's body within the limits, parse it as JSON, and validate it."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Self

from pydantic import Field
from pydantic_core import from_json
from starlette.requests import Request

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import JsonObject, TrackedObject, show, validate
from serve_app.http.errors import ApiError

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_NESTING = 64
MAX_CONTAINERS = 2**19  # the parser holds the GIL, and millions of empty lists would take it a second

# Fields of the dialects that do nothing here. Unlike unknown ones, they pass --strict-fields.
INERT_FIELDS = frozenset({
    "user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity", "moderation",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning_effort",
    "id_slot", "slot_id", "n_indent", "n_cache_reuse", "penalize_nl", "t_max_predict_ms", "timings_per_token",
    "return_progress", "pad_id", "end_id", "length_penalty", "stream_options",
})  # fmt: skip


class RequestBody(TrackedObject):
    """The base of every JSON body's model."""

    takes_any_field: ClassVar[bool] = False  # even with --strict-fields

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        """The body's fields, not yet validated."""
        data = parse_json(raw)
        if not isinstance(data, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return data

    @classmethod
    def read(cls, data: dict[str, Any], strict_fields: bool) -> Self:
        """Validate what `parse` gave. With `strict_fields`, an unknown field is refused."""
        body = validate(cls, data)
        for name in body.unknown_fields() if strict_fields and not cls.takes_any_field else ():
            if name not in INERT_FIELDS:
                raise InvalidRequest(
                    f"This route has no field {show(name)}.", name[:256], "unknown_parameter"
                )
        return body


class ModelField(JsonObject):
    model: str | None = Field(None, description="A model, alias or adapter. By default the caller's first.")


async def read_pieces(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    """The body as it arrives. Raises ApiError."""
    too_large = ApiError(
        413,
        f"The body is over the limit of {max_bytes / 2**20:.4g} MiB.",
        code="request_too_large",
        headers={"connection": "close"},  # or the rest of it would have to be read
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "Compressed bodies are not supported.")
    num_bytes = 0
    async for piece in request.stream():
        num_bytes += len(piece)
        if num_bytes > max_bytes:
            raise too_large
        yield piece


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    async for piece in read_pieces(request, MAX_BODY_BYTES):
        body += piece
    return body


def parse_json(text: bytes | bytearray) -> Any:
    """Parse UTF-8 JSON. NaN and Infinity are let through, so that validation can name their field."""
    too_deep = InvalidRequest(f"The body nests deeper than {MAX_NESTING} levels.")
    openings = _count_openings(text)
    if openings > MAX_CONTAINERS and _count_openings(_without_strings(text)) > MAX_CONTAINERS:
        raise InvalidRequest(f"The body holds more than {MAX_CONTAINERS} lists and objects.")
    try:
        value = from_json(text.decode("utf-8-sig"))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
    if openings > MAX_NESTING and _nests_too_deeply(value):
        raise too_deep
    return value


def _count_openings(text: bytes | bytearray) -> int:
    return text.count(b"[") + text.count(b"{")


def _without_strings(text: bytes | bytearray) -> bytes:
    return b"".join(bytes(text).replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])


def _nests_too_deeply(value: Any) -> bool:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for container in level
            for child in (container.values() if type(container) is dict else container)
            if type(child) is list or type(child) is dict
        ]
    return bool(level)
