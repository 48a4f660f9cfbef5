"""The fields that constrain the output, as OpenAI, llama.cpp, vLLM and SGLang spell them.

Each gives the setting `grammar`.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import Field

from model_runtime.settings import Grammar
from serve_app.config.validation import FieldError, JsonObject, wrong_value

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_CHOICE_TEXTS = 4096
ANY_OBJECT = {"type": "object"}
_OVER_THE_LIMIT = f"is over the limit of {MAX_GRAMMAR_BYTES // 1024} KiB"
_LARK = "%llguidance"


def schema_grammar(schema: Any) -> Grammar:
    """Raises FieldError unless `schema` is a JSON object within the limit on size."""
    if not isinstance(schema, dict):
        raise wrong_value("a JSON Schema object", schema)
    if has_more_values(schema, MAX_GRAMMAR_BYTES // 2):  # writing it out would hold the GIL for long
        raise FieldError(_OVER_THE_LIMIT)
    try:
        source = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        source.encode()  # fails on a lone surrogate
    except (TypeError, ValueError):
        raise FieldError("holds a value that JSON does not have") from None
    return Grammar("json_schema", _bounded(source))


def _bounded(source: str) -> str:
    if len(source.encode()) > MAX_GRAMMAR_BYTES:
        raise FieldError(_OVER_THE_LIMIT)
    return source


def has_more_values(container: dict[str, Any], most: int) -> bool:
    """Whether there are over `most` values at all depths. It looks at no more than that many."""
    unvisited: list[Any] = [container]
    while unvisited:
        if isinstance(value := unvisited.pop(), dict | list):
            if (most := most - len(value)) < 0:
                return True
            unvisited += value.values() if isinstance(value, dict) else value
    return False


def _grammar(source: Any) -> Grammar | None:
    if isinstance(source, Grammar):  # a default that the server has parsed already
        return source
    if not isinstance(source, str):
        raise wrong_value("text", source)
    return Grammar("lark" if source.startswith(_LARK) else "gbnf", _bounded(source)) if source else None


def _json_schema(schema: Any) -> Grammar:
    if isinstance(schema, str):
        source = _bounded(schema)
        with suppress(ValueError, RecursionError):  # it stays text, and is refused as such
            schema = json.loads(source)
    return schema_grammar(schema)


class NamedSchema(JsonObject):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonObject):
    """OpenAI nests the schema under `json_schema`. llama.cpp also takes it beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")


def _response_format(given: Any) -> Grammar | None:
    # Only the part that counts is checked, and a fault in it is reported for the whole field.
    if isinstance(given, dict) and (not given or given.get("type") == "text"):
        return None
    if not isinstance(given, dict) or given.get("type") not in ("json_object", "json_schema"):
        raise FieldError("must be an object whose `type` is text, json_object or json_schema")
    holder = given if given.get("json_schema") is None else given["json_schema"]
    if not isinstance(holder, dict) or (given["type"] == "json_schema" and holder.get("schema") is None):
        raise FieldError("of type json_schema needs `json_schema.schema`")
    return schema_grammar(ANY_OBJECT if holder.get("schema") is None else holder["schema"])


def _regex(source: Any) -> Grammar | None:
    if not isinstance(source, str):
        raise wrong_value("a string", source)
    return Grammar("regex", _bounded(source)) if source else None


def _gbnf_or_lark(source: Any) -> Grammar | None:
    """vLLM takes either notation, and only GBNF has `::=`."""
    is_plain_lark = (
        isinstance(source, str) and source and "::=" not in source and not source.startswith(_LARK)
    )
    return _grammar(f"{_LARK} {{}}\n{source}" if is_plain_lark else source)


def _choice(texts: Any) -> Grammar:
    is_list = isinstance(texts, list) and 0 < len(texts) <= MAX_CHOICE_TEXTS
    if not (is_list and all(isinstance(text, str) for text in texts)):
        raise FieldError(f"must be a list of 1 to {MAX_CHOICE_TEXTS} strings")
    _bounded("".join(texts))
    return Grammar("regex", _bounded(f"(?:{'|'.join(map(escaped, texts))})"))


def escaped(text: str) -> str:
    """A regular expression for `text` that Python and llguidance read alike."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda sign: f"\\x{ord(sign[0]):02x}", text)


class StructuredOutputs(JsonObject):
    """vLLM's object. It holds one of these."""

    json_: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


def _structured_outputs(given: Any) -> Grammar | None:
    if not isinstance(given, dict):
        raise wrong_value("an object", given)
    readers: dict[str, Callable[[Any], Grammar | None]] = {
        "json": _json_schema,
        "regex": _regex,
        "choice": _choice,
        "grammar": _gbnf_or_lark,
        "json_object": lambda _: schema_grammar(ANY_OBJECT),
    }
    # vLLM's own clients send every key, most of them as null or false.
    sent = [key for key, value in given.items() if value not in (None, False) and key != "disable_fallback"]
    if len(sent) > 1 or (sent and sent[0] not in readers):
        raise FieldError(f"takes one of {', '.join(readers)}, and nothing else", "unsupported_parameter")
    return readers[sent[0]](given[sent[0]]) if sent else None


class Constraint(NamedTuple):
    read: Callable[[Any], Grammar | None]  # raises FieldError
    documented_as: Any
    description: str | None = None


CONSTRAINTS = {
    "grammar": Constraint(_grammar, str),
    "json_schema": Constraint(
        _json_schema, dict[str, Any] | str, "A JSON Schema that the output must follow."
    ),
    "regex": Constraint(_regex, str, "A regular expression that the output must match."),
    "response_format": Constraint(
        _response_format, ResponseFormat, "OpenAI's way to ask for JSON, with or without a schema."
    ),
    "guided_json": Constraint(_json_schema, dict[str, Any] | str, "Same as `json_schema`."),
    "guided_regex": Constraint(_regex, str, "Same as `regex`."),
    "guided_choice": Constraint(_choice, list[str], "The output is one of these texts."),
    "guided_grammar": Constraint(_gbnf_or_lark, str, "A grammar in GBNF or Lark."),
    "structured_outputs": Constraint(
        _structured_outputs, StructuredOutputs, "vLLM's way to give any of these."
    ),
    "ebnf": Constraint(_grammar, str),
}
