"""Inputs that make work for a replica."""

import random
from typing import Any

from benchmarks.isolation.load import Row, plain_body, repeat

_AMBIGUOUS = 'root ::= s "."\ns ::= s s | [a-z ] | s s s | s s s s | s s s s s s s s'


def _heavy_schema() -> dict[str, Any]:
    field = {"type": "string", "pattern": "^[a-z]{1,40}(-[0-9]{1,20}){0,8}$"}
    names = [f"field{random.getrandbits(32)}" for _ in range(1500)]
    return {"type": "object", "properties": dict.fromkeys(names, field), "required": names}


def _many_prompts_with_schema() -> dict[str, Any]:
    return {"prompt": ["a"] * 256, "max_tokens": 8, "stream": True, "json_schema": _heavy_schema()}


ROWS = [
    Row(
        "ambiguous-grammar",
        repeat("/v1/completions", lambda: plain_body(8, 256) | {"n": 15, "grammar": _AMBIGUOUS}, 1),
    ),
    Row(
        "heavy-schema",
        repeat("/v1/completions", _many_prompts_with_schema, 1, fresh=True),
        victim={"regex": "[a-z ]{400}", "dry_multiplier": 0.8},
    ),
]
