"""Tell the model of its tools, so that the chat template loses nothing of their definitions."""

import json
from typing import Any

from serve_app.generation.chat.capabilities import ToolSupport
from serve_app.generation.chat.messages import Message, leading_system
from serve_app.generation.chat.schemas import Schema, referenced

_MAX_INLINED_CHARACTERS, _MAX_INLINED_DEPTH = 16 * 1024, 4  # for each tool


def fit_tool(tool: dict[str, Any], support: ToolSupport) -> dict[str, Any]:
    """A definition for a template that lists tools itself."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    if support.needs_whole_tools:
        function.setdefault("description", "")
        function["parameters"] = {"type": "object", "properties": {}} | function.get("parameters", {})
    parameters = function.get("parameters", {})
    if isinstance(properties := parameters.get("properties"), dict):
        for key in support.hidden_parameters:
            if key in properties:
                required = parameters.get("required")
                need = "Required" if isinstance(required, list) and key in required else "Optional"
                note = f"{need} parameter {key}: {json.dumps(properties[key], ensure_ascii=False)}"
                function["description"] = f"{function.get('description', '')}\n{note}".lstrip()
        if support.fails_on_null_type or not support.follows_references:
            function["parameters"] = _Simplifier(parameters, support).simplify(parameters)
    return tool | {"function": function}


class _Simplifier:
    """Rewrites a schema for a template that reads only some of its keywords."""

    def __init__(self, root: Schema, support: ToolSupport) -> None:
        self._root, self._support = root, support
        self._room = _MAX_INLINED_CHARACTERS

    def simplify(self, schema: Any, references: tuple[str, ...] = ()) -> Any:
        """`references` are those that were followed to reach `schema`."""
        if not isinstance(schema, dict):
            return schema
        schema = dict(schema)
        match schema.get("anyOf"):
            case [{"type": "null"}, dict() as other] | [dict() as other, {"type": "null"}]:
                other, references = self._inlined(other, references)
                if isinstance(other.get("type"), str):
                    del schema["anyOf"]
                    schema = other | schema | {"type": [other["type"], "null"]}
        schema, references = self._inlined(schema, references)
        schema = self._with_nullable(schema)
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {
                key: self.simplify(value, references) for key, value in properties.items()
            }
        for key in {"items", "additionalProperties"} & set(schema):
            schema[key] = self.simplify(schema[key], references)
        if {"enum", "oneOf"} & set(schema) and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])  # gpt-oss's template joins this to a string
        return schema

    def _inlined(self, schema: Schema, references: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """Put what a `$ref` points to in its place, unless it is recursive or there is no more room."""
        reference = schema.get("$ref")
        if self._support.follows_references or self._room < 0 or len(references) == _MAX_INLINED_DEPTH:
            return schema, references
        if reference in references or not isinstance(target := referenced(reference, self._root), dict):
            return schema, references
        self._room -= len(json.dumps(target))
        own = {key: value for key, value in schema.items() if key != "$ref"}
        return target | own, (*references, schema["$ref"])

    def _with_nullable(self, schema: Schema) -> Schema:
        """Say with OpenAPI's `nullable` that a value may be null."""
        given = schema.get("type")
        kinds = given if isinstance(given, list) else [given]
        if "null" not in kinds:
            return schema
        others = [kind for kind in kinds if kind != "null"]
        if len(others) == 1 and (
            self._support.fails_on_null_type or others[0] in ("string", "array", "object")
        ):
            return schema | {"type": others[0], "nullable": True}
        # Other templates print a list of types whole, which does for types that have no details.
        return schema | {"type": others, "nullable": True} if self._support.fails_on_null_type else schema


def with_tools_described(messages: list[Message], tools: list[Any], support: ToolSupport) -> list[Message]:
    """For a template that does not list tools: they go at the end of the first system message."""
    results = "" if support.writes_results else " Its result then arrives in <tool_response> tags."
    first, *rest = messages if leading_system(messages) else [{"role": "system", "content": ""}, *messages]
    lines = [
        first["content"],
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        f"To call one, answer in this form.{results}",
        support.example,
    ]
    return [first | {"content": "\n".join(filter(None, lines))}, *rest]
