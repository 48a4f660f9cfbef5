"""Parse a request's body as JSON, and validate it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import JsonObject, TrackedObject, show, validate
from serve_app.generation.workers import charge, checked, checkpoint
from serve_app.http import parsing
from serve_app.http.errors import ApiError

MAX_BODY_BYTES = 8 * 1024 * 1024
_STRETCH_BYTES = 4096
MAX_PICTURE_BYTES = 32 * 1024 * 1024  # of all files of a request
MAX_BODY_WITH_PICTURES_BYTES = MAX_BODY_BYTES + MAX_PICTURE_BYTES * 11 // 8  # in base64, with line breaks

# Fields of the dialects that do nothing here. Unlike unknown ones, they pass --strict-fields.
INERT_FIELDS = frozenset({
    "user", "store", "metadata", "service_tier", "safety_identifier", "prediction", "verbosity", "moderation",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "reasoning_effort",
    "id_slot", "slot_id", "n_indent", "n_cache_reuse", "penalize_nl", "t_max_predict_ms", "timings_per_token",
    "return_progress", "pad_id", "end_id", "length_penalty", "stream_options",
    "guided_decoding_backend", "include", "max_tool_calls", "cache_control", "context_management",
    "return_finish_reason", "return_stop_reason", "input_lengths",
})  # fmt: skip


class RequestBody(TrackedObject):
    """The base of every JSON body's model."""

    takes_any_field: ClassVar[bool] = False  # even with --strict-fields
    takes_pictures: ClassVar[bool] = False  # and may then be larger

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> dict[str, Any]:
        """The body's fields, not yet validated."""
        data = parse_json(raw)
        if not isinstance(data, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return data

    @classmethod
    def parse_sent(cls, raw: bytes | bytearray, headers: Mapping[str, str]) -> dict[str, Any]:
        """As `parse`, for a body whose headers say how to read it."""
        return cls.parse(raw)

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


def parse_json(text: bytes | bytearray) -> Any:
    """Raises InvalidRequest. Call it in a worker thread, unless the text is small."""
    return parsing.parse_in_child(text, checkpoint, charge) if parsing.is_bulky(text) else parsing.parse(text)


def base64_bytes(raw: bytearray) -> int:
    """How much of a body may be pictures: the long stretches that have no quotation mark."""
    starts = checked(range(0, len(raw), _STRETCH_BYTES))
    return _STRETCH_BYTES * sum(raw.find(b'"', start, start + _STRETCH_BYTES) < 0 for start in starts)


def check_text_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise ApiError(
            413,
            f"Apart from its pictures, a body may have {MAX_BODY_BYTES >> 20} MiB.",
            code="request_too_large",
        )
