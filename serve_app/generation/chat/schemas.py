"""What the grammar and the parser of a tool's arguments need to know of a JSON schema."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from model_runtime.errors import InvalidRequest

Schema = dict[str, Any]

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


# Following a schema's references and unions can take the square of its size. This is under a second.
MAX_STEPS = 500_000


class StepLimit:
    """Counts the work on one request's schemas: about a step for each keyword or value that is read."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def take(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            message = "The tools' schemas are too large once their references are followed."
            raise InvalidRequest(message, "tools")


@dataclass(frozen=True, slots=True)
class ArgumentTypes:
    """The JSON types that each of a tool's parameters may have."""

    by_key: Mapping[str, Set[str]] = field(default_factory=dict)
    others: Set[str] = JSON_TYPES


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def referenced(reference: Any, root: Schema) -> Any:
    """What a `$ref` points to within `root`, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def alternatives(schema: Any, root: Schema, steps: StepLimit) -> list[Schema]:
    """Schemas of which a value fits at least one, with references and unions taken apart."""
    found: list[Schema] = []
    seen, waiting = set(), [schema]
    while waiting:
        schema = waiting.pop()
        steps.take(_weight(schema))
        if id(schema) in seen or schema is False:
            continue
        seen.add(id(schema))
        if not isinstance(schema, dict):
            found.append({})
        elif "$ref" in schema:
            waiting.append(referenced(schema["$ref"], root))
        elif "type" not in schema and isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
            waiting += reversed(union)
        elif "type" not in schema and isinstance(parts := schema.get("allOf"), list) and len(parts) == 1:
            waiting += parts
        else:
            found.append(schema)
    return found


def _weight(schema: Any) -> int:
    """The steps that it takes to read a schema, without those of the schemas within it."""
    if not isinstance(schema, dict):
        return 1
    lengths = (
        len(schema[key]) for key in ("enum", "type", "$ref") if isinstance(schema.get(key), list | str)
    )
    return 1 + len(schema) + sum(lengths)


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def own_types(schema: Schema) -> frozenset[str]:
    """The types that one of `alternatives` allows."""
    if (values := listed_values(schema)) is not None:
        return frozenset(map(type_of, values))
    given = schema.get("type")
    if given is None:
        return JSON_TYPES
    return frozenset(
        kind for kind in (given if isinstance(given, list) else [given]) if isinstance(kind, str)
    )


def argument_types(parameters: Schema, steps: StepLimit) -> ArgumentTypes:
    def types_of(schema: Any) -> set[str]:
        types = set().union(*map(own_types, alternatives(schema, parameters, steps)))
        return types | {"integer"} if "number" in types else types

    by_key: dict[str, set[str]] = {}
    others: set[str] = set()
    for whole in alternatives(parameters, parameters, steps):
        others |= types_of(whole.get("additionalProperties", True))
        properties = whole.get("properties")
        for key, schema in properties.items() if isinstance(properties, dict) else ():
            by_key.setdefault(key, set()).update(types_of(schema))
    return ArgumentTypes(by_key, others)
