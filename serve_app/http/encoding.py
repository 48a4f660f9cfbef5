"""Responses and server-sent events as bytes."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from serve_app.generation.workers import checkpoint


def set_fields(model: BaseModel) -> dict[str, Any]:
    """What is sent of a response: an optional field is left out unless it was given a value."""
    given = model.model_fields_set
    return {name: value for name, value in model if name in given}


def _as_plain(value: Any) -> dict[str, Any] | str:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return set_fields(value) if isinstance(value, BaseModel) else asdict(value)


_to_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, check_circular=False, default=_as_plain
).encode
_SLICE_ITEMS = 64


def encode_json(payload: Any) -> bytes:
    return _to_json(payload).encode()


def encode_event(event: Any) -> bytes:
    # ASCII only: some clients split events at Unicode's line separators too.
    return b"data: %b\n\n" % to_json(event, ensure_ascii=True)


def encode_named_event(event: Any) -> bytes:
    """For dialects whose clients go by the event's name, which repeats its `type`."""
    return b"event: %b\n%b" % (event["type"].encode(), encode_event(event))


def encode_large_named_event(event: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_large(event, depth=8))


def encode_large(payload: Any, depth: int = 5) -> bytes:
    """As `encode_json`, in many short calls: each holds the GIL, and a long one would stall every stream."""
    return _in_pieces(payload, depth).encode()


def _in_pieces(value: Any, depth: int) -> str:
    """`depth` reaches from a response down to one choice's lists of log probabilities."""
    checkpoint()
    if isinstance(value, BaseModel):
        value = set_fields(value)
    if depth and isinstance(value, dict):
        return "{" + ",".join(f"{_to_json(k)}:{_in_pieces(v, depth - 1)}" for k, v in value.items()) + "}"
    if not (depth and isinstance(value, list)):
        return _to_json(value)
    if len(value) <= 4 * _SLICE_ITEMS:
        return "[" + ",".join(_in_pieces(item, depth - 1) for item in value) + "]"
    slices = []
    for start in range(0, len(value), _SLICE_ITEMS):
        checkpoint()
        slices.append(_to_json(value[start : start + _SLICE_ITEMS])[1:-1])
    return "[" + ",".join(slices) + "]"
