"""Remove from a JSON schema the keywords that are malformed, or that no grammar can follow."""

import re
from typing import Any

from serve_app.generation.chat.schemas import JSON_TYPES, Schema, referenced
from serve_app.generation.workers import checkpoint

_ANNOTATIONS = {"description", "title", "examples", "default", "$comment"}  # they only make a grammar large
_BOUNDS = (
    ("minimum", "maximum"),
    ("minLength", "maxLength"),
    ("minItems", "maxItems"),
    ("minProperties", "maxProperties"),
)
_COUNTS = {keyword for pair in _BOUNDS[1:] for keyword in pair}
_NUMBERS = {*_BOUNDS[0], "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ONE_SCHEMA = {"items", "additionalProperties"}
_LISTS_OF_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED_SCHEMAS = {"properties", "$defs", "definitions"}
# Look-around, back-references and word boundaries, which a regular language does not have.
_IRREGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)(?:\\\\)*\\[1-9kbB]")


def mended(root: Schema) -> tuple[Schema, list[str]]:
    """A copy that allows at least as much, and the path of each keyword that it lacks."""
    removed: list[str] = []

    def mend(schema: Any, path: str) -> Any:
        checkpoint()
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                removed.append(path)
            return schema if isinstance(schema, bool) else {}
        crossed = {key for pair in _BOUNDS if _is_crossed(*map(schema.get, pair)) for key in pair}
        copy: Schema = {}
        for key, value in schema.items():
            here = f"{path}.{key}"
            if key in crossed or not _is_usable(key, value, root):
                removed.append(here)
            elif key in _ONE_SCHEMA:
                copy[key] = mend(value, here)
            elif key in _LISTS_OF_SCHEMAS:
                copy[key] = [mend(each, f"{here}[{index}]") for index, each in enumerate(value)]
            elif key in _NAMED_SCHEMAS:
                copy[key] = {name: mend(each, f"{here}.{name}") for name, each in value.items()}
            elif key not in _ANNOTATIONS:
                copy[key] = value
        return copy

    return mend(root, "") | {"type": "object"}, removed


def _is_crossed(low: Any, high: Any) -> bool:
    return _is_number(low) and _is_number(high) and low > high


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_usable(keyword: str, value: Any, root: Schema) -> bool:
    if keyword == "$ref":
        return isinstance(referenced(value, root), dict | bool)
    if keyword == "pattern":
        return isinstance(value, str) and not _IRREGULAR.search(value)
    if keyword == "type":
        kinds = value if isinstance(value, list) else [value]
        return bool(kinds) and all(isinstance(kind, str) and kind in JSON_TYPES for kind in kinds)
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    if keyword == "enum" or keyword in _LISTS_OF_SCHEMAS:
        return isinstance(value, list) and bool(value)
    if keyword in _COUNTS:
        return type(value) is int and value >= 0
    if keyword in _NAMED_SCHEMAS:
        return isinstance(value, dict)
    return keyword not in _NUMBERS or _is_number(value)
