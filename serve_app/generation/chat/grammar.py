"""The grammar of an answer that may hold a thought, tool calls or JSON, in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar
from serve_app.generation.chat.conversation import Conversation
from serve_app.generation.chat.reply import END_THINK, THINK, ReplyShape, Thinking
from serve_app.generation.chat.tools import CallFormat, Tool, ToolUse

_ANY = "(?s:.*)"
# Few tools are written for constrained decoding. Unless one is strict, what cannot be enforced is skipped.
_LENIENT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}


def shape_reply(
    conversation: Conversation, thinking: Thinking, own: Grammar | None, param: str
) -> tuple[ReplyShape, Grammar | None]:
    """What the reply parser should expect, and the grammar that ensures it, if one is needed.

    `own` is the request's grammar, which the new one replaces, and `param` is its field.
    """
    use = conversation.tools
    if own and use.allowed and own.kind != "json_schema":
        raise InvalidRequest(
            f'`{param}` cannot be combined with `tools`, unless `tool_choice` is "none".', param
        )
    calls = conversation.call_format if use.allowed else None
    shape = ReplyShape(thinking, calls, text_before_calls=not (own or (calls and calls.bare)))
    if calls or (own and thinking != "never"):
        lark = reply_grammar(shape, use, own.source if own else None, conversation.template.marker_ids)
        return shape, Grammar("lark", lark)
    return shape, None


def reply_grammar(shape: ReplyShape, use: ToolUse, schema: str | None, marker_ids: Mapping[str, int]) -> str:
    """`marker_ids` holds the markers that are single tokens; others are spelled out as text."""
    rules: dict[str, str] = {}
    space = "SPACE? " if shape.thinking != "never" else ""
    answers = []
    if schema and not use.required:
        rules["answer_json"] = f"%json {schema}"
        answers.append(f"{space}answer_json")
    if shape.calls:
        rules |= _call_rules(shape.calls, use, marker_ids)
        opener = "" if shape.calls.bare else _symbol(shape.calls.opener, marker_ids)
        if use.required or schema:
            answers.append(f"{space}{opener} calls")
        else:
            rules["TEXT"] = _free_text(shape, marker_ids)
            if shape.calls.bare or shape.calls.opener in marker_ids:
                answers += ["TEXT", "calls" if shape.calls.bare else f"TEXT {opener} calls"]
            else:
                rules["text_and_opener[lazy]"] = f"TEXT {opener}"
                answers += ["TEXT", "text_and_opener calls"]

    thought = {"never": "", "may": "thought? ", "begun": "thought "}[shape.thinking]
    if thought:
        rules |= _thought_rules(shape.thinking, marker_ids)
    rules = {"start": f"{thought}({' | '.join(answers)})", **rules}
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


def _call_rules(form: CallFormat, use: ToolUse, marker_ids: Mapping[str, int]) -> dict[str, str]:
    further = f" ({form.further})*" if form.further and use.parallel else ""
    markers = {"opener": _symbol(form.opener, marker_ids), "closer": _symbol(form.closer, marker_ids)}
    rules = {
        "calls": f"{form.first}{further} {form.last}".format(**markers),
        "call": " | ".join(f"call_{index}" for index in range(len(use.allowed))),
    }
    for index, tool in enumerate(use.allowed):
        head = f'{{"name": "{tool.name}", "{form.arguments_key}": '
        rules[f"call_{index}"] = f'{json.dumps(head)} arguments_{index} "}}"'
        rules[f"arguments_{index}"] = f"%json {json.dumps(_schema(tool), separators=(',', ':'))}"
    return rules


def _schema(tool: Tool) -> dict[str, Any]:
    return tool.parameters if tool.strict else tool.parameters | _LENIENT


def _free_text(shape: ReplyShape, marker_ids: Mapping[str, int]) -> str:
    """Text in which the parser will find no marker, so that it and the grammar never disagree."""
    assert shape.calls
    excluded = [rf"\s*{_pattern(THINK)}{_ANY}"] if shape.thinking == "may" else []
    if shape.calls.bare:
        excluded.append(rf"\s*{_pattern(shape.calls.opener)}{_ANY}")
    elif shape.calls.opener in marker_ids:
        excluded.append(f"{_ANY}{_pattern(shape.calls.opener)}{_ANY}")
    return " & ".join([f"/{_ANY}/", *(f"~/{pattern}/" for pattern in excluded)])


def _thought_rules(thinking: Thinking, marker_ids: Mapping[str, int]) -> dict[str, str]:
    rules = {"SPACE": r"/\n{1,2}/"}
    if THINK in marker_ids and END_THINK in marker_ids:
        opening = _symbol(THINK, marker_ids) if thinking == "may" else ""
        rules["THOUGHT"] = f"/{_ANY}/ & ~/{_ANY}{_pattern(END_THINK)}{_ANY}/"
        return rules | {"thought": f"{opening} THOUGHT {_symbol(END_THINK, marker_ids)}"}
    opening = _pattern(THINK) if thinking == "may" else ""
    return rules | {"thought[lazy]": f"/{opening}{_ANY}{_pattern(END_THINK)}/"}


def _symbol(marker: str, marker_ids: Mapping[str, int]) -> str:
    return f"<[{marker_ids[marker]}]>" if marker in marker_ids else json.dumps(marker)


def _pattern(text: str) -> str:
    return re.sub(r"[\[\]{}/]", r"\\\g<0>", text)
