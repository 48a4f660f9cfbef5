"""Turn JSON or YAML values into settings, by the declaration in `model_runtime.settings`.

Requests and the server's own defaults both come through here, so they take the same spellings and values.
"""

import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin, get_type_hints

from model_runtime.request import InvalidRequest
from model_runtime.sampling.chain import parse_samplers
from model_runtime.settings import DECLARATIONS, Grammar, Settings

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_STRING_CHARACTERS = 256
MAX_STRINGS = {"stop": 64, "dry_sequence_breakers": 64, "bad_words": 1024}
BAN = -100.0
_INT32_MAX = 2**31 - 1

SPELLINGS: dict[str, str] = {
    **{spelling: name for name, declared in DECLARATIONS.items() for spelling in (name, *declared.aliases)},
    "json_schema": "grammar",
    "regex": "grammar",
    "response_format": "grammar",
    "logprobs": "top_logprobs",
}
"""Each accepted field, and the setting that it gives."""


def _without_none(hint: Any) -> Any:
    return get_args(hint)[0] if type(None) in get_args(hint) else hint


TYPES: dict[str, Any] = {name: _without_none(hint) for name, hint in get_type_hints(Settings).items()}


def parse_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values for `Settings`, under their canonical names. Null is absent; an unknown key is refused.

    A None in the result unsets a default: `seed: -1` gives one, as do `max_tokens: -1` and `logprobs: false`.
    """
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for field, raw in given.items():
        name = SPELLINGS.get(field)
        if name is None:
            raise InvalidRequest(f"{show(field)} is not a setting.", str(field))
        if raw is None or (field == "logprobs" and isinstance(raw, bool)):
            continue
        value = _parse(name, field, raw)
        if name in values and value in (None, ()):
            continue
        if values.get(name) not in (None, (), value):
            raise InvalidRequest(f"`{spelled[name]}` and `{field}` disagree: give one of them.", field)
        values[name], spelled[name] = value, field

    if given.get("logprobs") is True and values.get("top_logprobs") is None:
        values["top_logprobs"] = 0
    elif given.get("logprobs") is False:
        if values.get("top_logprobs"):
            field = spelled["top_logprobs"]
            raise InvalidRequest(f"`{field}` asks for log probabilities, but `logprobs` is false.", field)
        values["top_logprobs"] = None
    return values


def show(value: Any) -> str:
    """A sender's value, short enough for an error message."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list | tuple):
        return "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a number that large"
    text = json.dumps(value[:60] if isinstance(value, str) else value, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def mistyped(field: str, expected: str, value: Any) -> InvalidRequest:
    return InvalidRequest(f"`{field}` must be {expected}, not {show(value)}.", field)


def as_integer(field: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise mistyped(field, "an integer", value)
    return value


def as_number(field: str, value: Any) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            if math.isfinite(value):
                return float(value)
        except OverflowError:
            pass
    raise mistyped(field, "a finite number", value)


def schema_grammar(field: str, schema: Any) -> Grammar:
    if not isinstance(schema, dict):
        raise mistyped(field, "a JSON Schema object", schema)
    try:
        source = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError):
        raise InvalidRequest(f"`{field}` holds a value that JSON does not have.", field) from None
    return bounded_grammar(field, Grammar("json_schema", source))


def bounded_grammar(field: str, grammar: Grammar) -> Grammar:
    if len(grammar.source.encode()) > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"`{field}` is over the limit of {MAX_GRAMMAR_BYTES // 1024} KiB.", field)
    return grammar


def _parse(name: str, field: str, raw: Any) -> Any:
    if name in _SPECIAL:
        return _SPECIAL[name](field, raw)
    if name in MAX_STRINGS:
        return _strings(field, raw, MAX_STRINGS[name])
    kind = TYPES[name]
    if get_origin(kind) is Literal:
        if raw not in get_args(kind):
            raise mistyped(field, "one of " + ", ".join(map(show, get_args(kind))), raw)
        return raw
    if kind is bool:
        if not isinstance(raw, bool):
            raise mistyped(field, "true or false", raw)
        return raw
    if kind is str:
        return _short_string(field, raw)

    value = as_integer(field, raw) if kind is int else as_number(field, raw)
    low, high = DECLARATIONS[name].minimum, DECLARATIONS[name].maximum
    if (low is not None and value < low) or (high is not None and value > high):
        raise mistyped(field, f"at least {low:g}" if high is None else f"from {low:g} to {high:g}", raw)
    if (name, value) == ("max_tokens", -1) or (field, value) == ("n_probs", 0):
        return None
    # Every integer setting counts tokens, so a larger value means the same, and kernels hold 32 bits.
    return max(-_INT32_MAX, min(value, _INT32_MAX)) if kind is int else value


def _short_string(field: str, raw: Any) -> str:
    if not isinstance(raw, str):
        raise mistyped(field, "text", raw)
    if len(raw) > MAX_STRING_CHARACTERS:
        raise InvalidRequest(f"`{field}` takes text of at most {MAX_STRING_CHARACTERS} characters.", field)
    return raw


def _strings(field: str, raw: Any, most: int) -> tuple[str, ...]:
    items = [raw] if isinstance(raw, str) else raw
    if not isinstance(items, list | tuple):
        raise mistyped(field, "a string or a list of strings", raw)
    if len(items) > most:
        raise InvalidRequest(f"`{field}` takes at most {most} strings, not {len(items)}.", field)
    return tuple(item for item in items if _short_string(field, item))


def _seed(field: str, raw: Any) -> int | None:
    seed = as_integer(field, raw)
    if not -(2**63) <= seed < 2**64:
        raise mistyped(field, "an integer of 64 bits", raw)
    return None if seed == -1 else seed % 2**64


def _samplers(field: str, raw: Any) -> tuple[str, ...]:
    if isinstance(raw, str):
        return parse_samplers(_short_string(field, raw))
    return parse_samplers(list(_strings(field, raw, 64)))


def _logit_bias(field: str, raw: Any) -> tuple[tuple[int, float], ...]:
    expected = "an object from token id to bias, or a list of [token id, bias] pairs"
    if not isinstance(raw, dict | list | tuple):
        raise mistyped(field, expected, raw)
    # Text stands for each of its tokens, so one may come twice. As in llama.cpp, biases add and a ban stays.
    biases: dict[int, float] = {}
    banned: set[int] = set()
    for pair in raw.items() if isinstance(raw, dict) else raw:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise mistyped(field, expected, pair)
        token, bias = pair
        if isinstance(token, str) and token.isascii() and token.isdigit() and len(token) <= 10:
            token = int(token)
        if type(token) is not int or not 0 <= token <= _INT32_MAX:
            raise InvalidRequest(f"`{field}` names {show(token)}, which is not a token id.", field)
        bias = BAN if bias is False else as_number(field, bias)
        if bias <= BAN:
            banned.add(token)
        biases[token] = min(biases.get(token, 0.0) + bias, sys.float_info.max)
    return tuple((token, BAN if token in banned else max(BAN, bias)) for token, bias in biases.items())


def _grammar(field: str, raw: Any) -> Grammar | None:
    if isinstance(raw, Grammar):
        return raw
    if field == "response_format":
        return _response_format(field, raw)
    if field == "json_schema":
        return schema_grammar(field, _from_json_text(field, raw) if isinstance(raw, str) else raw)
    if not isinstance(raw, str):
        raise mistyped(field, "text", raw)
    if not raw:
        return None
    if field == "regex":
        return bounded_grammar(field, Grammar("regex", raw))
    return bounded_grammar(field, Grammar("lark" if raw.startswith("%llguidance") else "gbnf", raw))


def _from_json_text(field: str, text: str) -> Any:
    bounded_grammar(field, Grammar("json_schema", text))
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # an escaped lone surrogate fails here
    except (ValueError, RecursionError):
        raise mistyped(field, "a JSON Schema object", text) from None
    return value


def _response_format(field: str, raw: Any) -> Grammar | None:
    if not isinstance(raw, dict):
        raise mistyped(field, "an object with a `type`", raw)
    kind = raw.get("type")
    if kind == "text" or not raw:
        return None
    if kind not in ("json_object", "json_schema"):
        raise InvalidRequest(
            f"`{field}.type` must be text, json_object or json_schema, not {show(kind)}.", field
        )
    # OpenAI nests the schema under `json_schema`; llama.cpp also takes it beside `type`.
    holder = raw.get("json_schema") if raw.get("json_schema") is not None else raw
    if not isinstance(holder, dict) or (kind == "json_schema" and holder.get("schema") is None):
        raise InvalidRequest(f"`{field}` of type json_schema needs `json_schema.schema`.", field)
    schema = holder.get("schema")
    return schema_grammar(field, {"type": "object"} if schema is None else schema)


_SPECIAL: dict[str, Callable[[str, Any], Any]] = {
    "seed": _seed,
    "samplers": _samplers,
    "logit_bias": _logit_bias,
    "grammar": _grammar,
}
