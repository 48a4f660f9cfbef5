"""Responses and server-sent events as bytes."""

import json
from collections.abc import Iterable
from typing import Any

# ASCII only: some clients split events at Unicode's line separators too.
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_SLICE_ITEMS = 64


def encode_json(payload: Any) -> bytes:
    return _to_json(payload).encode()


def encode_events(events: Iterable[Any]) -> bytes:
    return "".join([f"data: {_to_json(event)}\n\n" for event in events]).encode()


def encode_large(payload: Any) -> bytes:
    """As `encode_json`, but in pieces: the encoder holds the GIL, and so the event loop, through a call."""
    return _in_pieces(payload, depth=5).encode()


def _in_pieces(value: Any, depth: int) -> str:
    """`depth` reaches from a response down to one choice's lists of log probabilities."""
    if depth and isinstance(value, dict):
        return "{" + ",".join(f"{_to_json(k)}:{_in_pieces(v, depth - 1)}" for k, v in value.items()) + "}"
    if not (depth and isinstance(value, list)):
        return _to_json(value)
    if len(value) <= 4 * _SLICE_ITEMS:
        return "[" + ",".join(_in_pieces(item, depth - 1) for item in value) + "]"
    slices = (value[start : start + _SLICE_ITEMS] for start in range(0, len(value), _SLICE_ITEMS))
    return "[" + ",".join(_to_json(items)[1:-1] for items in slices) + "]"
