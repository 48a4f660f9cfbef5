"""Read the request in one line of a batch's input file."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from model_runtime.errors import InvalidRequest
from serve_app.batches.lines import MAX_LINE_BYTES
from serve_app.config.validation import JsonObject, show, validate
from serve_app.http.body import parse_json
from serve_app.http.encoding import encode_large

_MAX_ID_LENGTH = 512


class _Id(JsonObject):
    custom_id: str = Field(min_length=1, max_length=_MAX_ID_LENGTH)


class _Envelope(JsonObject):
    method: Literal["POST"] = "POST"
    url: str | None = None
    body: Any


@dataclass(frozen=True, slots=True)
class LineRequest:
    custom_id: str | None  # if the line has a valid one, whatever else is wrong with it
    body: bytes = b""
    error: InvalidRequest | None = None


def read_request(text: bytes, endpoint: str) -> LineRequest:
    custom_id = None
    try:
        fields = _parse(text)
        custom_id = validate(_Id, {"custom_id": fields.get("custom_id")}).custom_id
        return LineRequest(custom_id, _flex_body(fields, endpoint))
    except InvalidRequest as error:
        # A copy, since the traceback holds the parsed line.
        return LineRequest(custom_id, error=InvalidRequest(error.message, error.param, error.code))


def _parse(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_LINE_BYTES:
        raise InvalidRequest(f"The line is over {MAX_LINE_BYTES // 2**20} MiB.", code="request_too_large")
    try:
        if isinstance(fields := parse_json(text), dict):
            return fields
        message = "A line must be a JSON object with `custom_id`, `method`, `url` and `body`."
    except InvalidRequest as error:
        message = error.message.replace("The body", "The line").replace(" line 1 column ", " column ")
    raise InvalidRequest(message, code="invalid_json_line")


def _flex_body(fields: dict[str, Any], endpoint: str) -> bytes:
    envelope = validate(_Envelope, {name: fields.get(name) for name in _Envelope.model_fields})
    if envelope.url not in (None, endpoint):
        message = f"`url` is {show(envelope.url)}, but the batch's endpoint is {endpoint}."
        raise InvalidRequest(message, "url", "mismatched_url")
    body = envelope.body
    if not isinstance(body, dict):
        raise InvalidRequest(f"`body` must be an object, not {show(body)}.", "body")
    if body.get("stream"):
        raise InvalidRequest("A request in a batch cannot stream.", "body.stream")
    body["service_tier"] = "flex"
    try:
        return encode_large(body)
    except ValueError:
        raise InvalidRequest("`body` holds a number that is not finite.", "body") from None
