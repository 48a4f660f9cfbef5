"""The grammar of a tool's arguments, in the model's own notation and in any order.

llguidance's `%json` knows only JSON, with the keys in the schema's order. So objects, arrays and unions are
built here, and `%json` gets the single values, and the JSON whose keywords are beyond this file.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.grammar import MAX_GRAMMAR_BYTES
from serve_app.generation.chat.arguments import PYTHON_SPELLINGS
from serve_app.generation.chat.formats import JSON_SPACE, ArgumentTags, CallFormat
from serve_app.generation.chat.lark import ANY, Rules, either, literal
from serve_app.generation.chat.schemas import (
    Schema,
    alternatives,
    listed_values,
    own_types,
    referenced,
)
from serve_app.generation.chat.tools import Tool

_PARAMETER_BITS = 64  # of a parametric rule, which has one for each key that was written
# Few tools are written for constrained decoding. Unless one is strict, what cannot be enforced is skipped.
_LENIENT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}
_LONGEST_KEY = 256  # characters, where keys are not JSON: the reply's parser must find the end of one
_BARE_KEY = rf"/[\w$@.-]{{1,{_LONGEST_KEY}}}/"
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_STRING_KEYWORDS = {"minLength", "maxLength", "pattern", "format"}
_UNIONS = {"$ref", "anyOf", "oneOf", "allOf"}
# The constraints that the rules of this file do not enforce.
_OTHER_KEYWORDS = _UNIONS | {
    "patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies",
    "dependentRequired", "dependentSchemas", "unevaluatedProperties", "prefixItems", "additionalItems",
    "unevaluatedItems", "uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else",
}  # fmt: skip
_CONSTRAINTS = _OTHER_KEYWORDS | _NUMBER_KEYWORDS | _STRING_KEYWORDS | {
    "type", "enum", "const", "properties", "required", "additionalProperties", "items", "minItems",
    "maxItems",
}  # fmt: skip


def arguments_rule(rules: Rules, form: CallFormat, tool: Tool) -> str:
    """Raises InvalidRequest."""
    grammar = _ArgumentGrammar(rules, form, tool)
    if form.has_json_arguments and rules.size + len(json.dumps(tool.parameters)) > MAX_GRAMMAR_BYTES // 4:
        return grammar.json_rule(tool.parameters)  # several times shorter, but in the schema's order
    return grammar.build()


class _ArgumentGrammar:
    def __init__(self, rules: Rules, form: CallFormat, tool: Tool) -> None:
        self._rules, self._form, self._tool, self._root = rules, form, tool, tool.parameters
        self._space = f"{rules.terminal(f'/{JSON_SPACE}/')}?"
        # Each schema's rule, so that a recursive one ends. Holding the schema keeps its `id` unique.
        self._names: dict[int, tuple[str, Any]] = {}
        self._unbuilt: list[tuple[str, Any]] = []

    def build(self) -> str:
        tags = self._form.tags
        start = self._tagged(tags) if tags else self._value(self._root)
        while self._unbuilt:  # a queue, since references can nest deeper than Python's stack
            name, schema = self._unbuilt.pop()
            self._rules.define(name, self._value_body(schema))
        return start

    def json_rule(self, schema: Any) -> str:
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = _rerooted(schema) | {"$defs": {"root": _rerooted(self._root)}}
        text = json.dumps(schema if self._tool.strict else schema | _LENIENT, separators=(",", ":"))
        self._rules.steps.take(len(text) // 4)
        return self._rules.rule(f"%json {text}")

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = (self._rules.new_name(), schema)
            self._unbuilt.append(self._names[id(schema)])
        return self._names[id(schema)][0]

    def _value_body(self, schema: Any) -> str:
        if self._rules.size > MAX_GRAMMAR_BYTES:
            raise self._refusal(f"makes the tools' grammar larger than {MAX_GRAMMAR_BYTES // 1024} KiB")
        if not isinstance(schema, dict):
            if schema is not True:
                raise self._refusal("has a schema that is not an object, or that no value fits")
            schema = {}
        if branches := self._branches(schema):
            return either(map(self._value, branches))
        if not self._form.quote and not (self._is_plain(schema) and {"properties", "items"} & set(schema)):
            return self.json_rule({key: value for key, value in schema.items() if key != "description"})
        if self._form.quote:
            self._check_enforceable(schema)
        return either(self._typed_values(schema))

    def _branches(self, schema: Schema) -> list[Any]:
        """The members of a schema that is only a reference or a union."""
        keywords = _CONSTRAINTS & set(schema)
        if schema is self._root and "$ref" in schema:
            keywords -= {"type"}  # which every tool's schema is given
        if keywords == {"$ref"}:
            if (target := referenced(schema["$ref"], self._root)) is None:
                raise self._refusal("has a `$ref` that points to nothing in its schema")
            return [target]
        if len(keywords) == 1 and isinstance(members := schema[keyword := keywords.pop()], list):
            lenient_one_of = keyword == "oneOf" and not self._tool.strict
            if keyword == "anyOf" or lenient_one_of or (keyword == "allOf" and len(members) == 1):
                return members
        return []

    def _is_plain(self, schema: Schema) -> bool:
        """Whether the rules of this file enforce all of it."""
        required, bounds = schema.get("required", []), (schema.get("minItems", 0), schema.get("maxItems", 0))
        return (
            not _OTHER_KEYWORDS & set(schema)
            and isinstance(schema.get("properties", {}), dict)
            and isinstance(schema.get("items", {}), dict)
            and isinstance(required, list)
            and len(required) <= _PARAMETER_BITS
            and all(isinstance(key, str) for key in required)
            and all(type(bound) is int and bound >= 0 for bound in bounds)
        )

    def _check_enforceable(self, schema: Schema) -> None:
        if self._tool.strict and not self._is_plain(schema):
            keywords = ", ".join(sorted(_OTHER_KEYWORDS & set(schema))) or "its schema"
            raise self._refusal(f"is strict, but {keywords} cannot be enforced in this model's format")

    def _typed_values(self, schema: Schema) -> Iterator[str]:
        if (values := listed_values(schema)) is not None:
            yield from map(self._constant, values)
            return
        for kind in sorted(own_types(schema)):
            if kind == "object":
                yield self._object(schema)
            elif kind == "array":
                yield self._array(schema)
            elif kind == "string" and self._form.quote:
                quote = self._form.quote
                yield f"{self._rules.text(quote)} {self._rules.until(quote, self._string(schema))}"
            elif kind == "null" and self._form.quote:
                yield '"null" | "None"'
            else:
                limits = {key: schema[key] for key in schema if key in _NUMBER_KEYWORDS | _STRING_KEYWORDS}
                yield self.json_rule({"type": kind, **limits})

    def _constant(self, value: Any) -> str:
        if not self._form.quote:
            return self.json_rule({"const": value})
        if isinstance(value, str):
            quote = self._rules.text(self._form.quote)
            return f"{quote} {self._rules.until(self._form.quote, literal(value))}"
        if isinstance(value, dict):
            members = (f'{literal(key)} ":" {self._constant(item)}' for key, item in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return either(map(literal, _spellings(value)))

    def _array(self, schema: Schema) -> str:
        schema = schema if self._is_plain(schema) else {}
        item, space = self._value(schema.get("items", True)), self._space
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        further = f'("," {space} {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        items = "" if most == 0 else f"({item} {'' if most == 1 else further} {space}){'' if fewest else '?'}"
        return f'"[" {space} {items} "]"'

    def _object(self, schema: Schema) -> str:
        space, is_json = self._space, not self._form.quote
        members = self._members(
            schema,
            spell_key=lambda key: json.dumps(key, ensure_ascii=False) if is_json else key,
            other_key=r'/"[^"\\\x00-\x1f\x7f]*"/' if is_json else _BARE_KEY,
            member=lambda key, value: f'{key} ":" {space} {self._value(value)}',
            separator=f'"," {space}',
        )
        return f'"{{" {space} {members} {space} "}}"'

    def _tagged(self, tags: ArgumentTags) -> str:
        rules = self._rules
        before_key, before_value = (
            rules.rule(rules.text(text)) if text else "" for text in (tags.before_key, tags.before_value)
        )

        def member(key: str, schema: Any) -> str:
            if tags.raw_strings:
                return f"{before_key} {key} {self._raw_value(schema, tags)}"
            return f"{before_key} {key} {before_value} {self._value(schema)} {rules.text(tags.after_value)}"

        choices = []
        for schema in alternatives(self._root, self._root, rules.steps) or [{}]:
            self._check_enforceable(schema)
            choices.append(self._members(schema, str, _BARE_KEY, member, rules.text(tags.separator)))
        return rules.rule(either(choice or '""' for choice in choices))

    def _raw_value(self, schema: Any, tags: ArgumentTags) -> str:
        """A string as it is, or any other value as JSON, with the tags around it."""
        rules, strings, constants, others = self._rules, [], [], []
        if isinstance(schema, dict) and not self._branches(schema) and _UNIONS & set(schema):
            self._check_enforceable(schema)
        for branch in alternatives(schema, self._root, rules.steps):
            types, values = own_types(branch), listed_values(branch)
            if values is None:
                values = [True, False] * ("boolean" in types) + [None] * ("null" in types)
                if "string" in types:
                    self._check_enforceable(branch)
                    strings.append(self._string(branch))
                if rest := types - {"string", "boolean", "null"}:
                    others.append(branch | {"type": sorted(rest)})
            strings += [literal(value) for value in values if isinstance(value, str)]
            constants += [
                literal(t) for value in values if not isinstance(value, str) for t in _spellings(value)
            ]
        rules.steps.take(sum(map(len, strings + constants)) // 16)
        if not tags.before_other_value:  # they compete for the same text, so they must be one terminal
            strings, constants = strings + constants, []
            if f"/{ANY}/" in strings:
                strings, others = [f"/{ANY}/"], []

        before_string, before_other, closer = (
            rules.rule(rules.text(text))
            for text in (tags.before_value, tags.before_other_value or tags.before_value, tags.after_value)
        )
        choices = [f"{before_other} {self._value(other)} {closer}" for other in others]
        for before, texts in ((before_string, strings), (before_other, constants)):
            if texts:
                choices.append(f"{before} {rules.until(tags.after_value, either(texts))}")
        if not choices:
            raise self._refusal("has a parameter that no value fits")
        return rules.rule(either(choices))

    def _string(self, schema: Schema) -> str:
        """A terminal for a raw string."""
        from llguidance import regex_to_lark

        if self._tool.strict and "format" in schema:
            raise self._refusal("is strict, but `format` cannot be enforced in this model's format")
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
        if type(shortest) is not int or (longest != "" and type(longest) is not int):
            raise self._refusal("has a `minLength` or `maxLength` that is not an integer")
        terms = [f"/(?s:.{{{shortest},{longest}}})/" if shortest or longest != "" else f"/{ANY}/"]
        if isinstance(pattern := schema.get("pattern"), str):
            before, after = "" if pattern[:1] == "^" else ANY, "" if pattern[-1:] == "$" else ANY
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            terms.append(f"/{before}(?:{inner}){after}/")
        return " & ".join(terms)

    def _members(
        self,
        schema: Schema,
        spell_key: Callable[[str], str],
        other_key: str,
        member: Callable[[str, Any], str],
        separator: str,
    ) -> str:
        """An object's members in any order: each at most once, and all that are required."""
        if not self._is_plain(schema):
            schema = {key: schema[key] for key in ("properties", "required") if key in schema}
            schema = schema if self._is_plain(schema) else {}
        rules, properties = self._rules, schema.get("properties", {})
        additional = schema.get("additionalProperties", True)
        required = list(dict.fromkeys(schema.get("required", ())))
        keys = required + [key for key in properties if key not in required and properties[key] is not False]
        rules.steps.take(8 * (len(properties) + len(required)) + sum(map(len, keys)) // 16)
        if not self._form.has_json_arguments and max(map(len, keys), default=0) > _LONGEST_KEY:
            raise self._refusal(f"has a parameter whose name is longer than {_LONGEST_KEY} characters")
        one, rest = rules.new_name(), rules.new_name()

        choices = []
        for bit, key in enumerate(keys):
            then = f"set_bit({bit}) %if bit_clear({bit})" if bit < _PARAMETER_BITS else "_"
            written = member(literal(spell_key(key)), properties.get(key, additional))
            choices.append(f"{written} {rest}::{then}")
        if_complete = f" %if is_ones([0:{len(required)}])" if required else ""
        if additional is not False:
            # Only after the required ones, or a weak model invents keys until its tokens run out.
            known = [literal(spell_key(key)) for key in {*properties, *required}]
            key = rules.terminal(f"{other_key} & ~{either(sorted(known))}" if known else other_key)
            choices.append(f"{member(key, additional)} {rest}::_{if_complete}")
        if not choices:
            return ""
        is_finite = additional is False and len(keys) <= _PARAMETER_BITS
        may_go_on = f" %if not(is_ones([0:{len(keys)}]))" if is_finite else ""
        rules.define(f"{one}::_", "\n | ".join(choices))
        rules.define(f"{rest}::_", f'""{if_complete}\n | {separator} {one}::_{may_go_on}')
        return rules.rule(f"{one}::0x0") + ("" if required else "?")

    def _refusal(self, cause: str) -> InvalidRequest:
        return InvalidRequest(f"The tool `{self._tool.name}` {cause}.", "tools")


def _spellings(value: Any) -> list[str]:
    """How a constant that is not a string may be written."""
    text = json.dumps(value, ensure_ascii=False)
    return [text, *(python for python, spelled in PYTHON_SPELLINGS.items() if spelled == text)]


def _rerooted(schema: Any) -> Any:
    """A copy whose references hold once the whole schema has moved to `$defs/root`."""
    if isinstance(schema, list):
        return list(map(_rerooted, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
