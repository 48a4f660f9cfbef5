"""The tools that a request offers, and the ways in which models write a call."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from serve_app.generation.chat.messages import Message, leading_system

TOOL_NAME = r"[A-Za-z0-9_.:-]{1,128}"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # the schema that arguments are held to
    strict: bool
    definition: dict[str, Any]  # as the sender wrote it, for the prompt


@dataclass(frozen=True, slots=True)
class ToolUse:
    offered: tuple[Tool, ...] = ()  # the model is told of these
    allowed: tuple[Tool, ...] = ()  # and may call these
    required: bool = False
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a family of models writes tool calls.

    `first`, `further` and `last` are Lark for the first call, each later call and the ending.
    They may use the rule `call` and the markers `{opener}` and `{closer}`.
    """

    opener: str  # where text ends and calls begin
    first: str
    further: str = ""
    closer: str = ""
    last: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # the opener is the call's own beginning, and counts only at the start of an answer


TAGGED = CallFormat(
    "<tool_call>",
    first=r'"\n" call "\n" {closer}',
    further=r'"\n" {opener} "\n" call "\n" {closer}',
    closer="</tool_call>",
)
LISTED = CallFormat("[TOOL_CALLS]", first='" "? "[" call', further='", " call', last='"]"')
BARE = CallFormat('{"name": "', first="call", arguments_key="parameters", bare=True)


def native_format(template: str) -> CallFormat | None:
    """The format that a chat template teaches, if it is one that can be held to a JSON schema."""
    if "tools" not in template or "<function=" in template or "[ARGS]" in template:
        return None
    if TAGGED.opener in template and "tool_calls" in template:
        return TAGGED
    if LISTED.opener in template:
        return LISTED
    return BARE if "ipython" in template and '"parameters"' in template else None


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse a call's id unless it is nine letters or digits."""

    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    shortened = [dict(message) for message in messages]
    for message in shortened:
        if message["role"] == "tool":
            message["tool_call_id"] = shorten(message.get("tool_call_id", ""))
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]
    return shortened


def spell_out(messages: list[Message], tools: list[Any]) -> list[Message]:
    """For a template that knows no tools: they go in the system prompt, and calls and results in text."""
    spelled: list[Message] = []
    after_result = False
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if not after_result:  # one turn for all results, since templates may insist that roles alternate
                spelled.append({"role": "user", "content": []})
            spelled[-1]["content"].append(result)
        else:
            calls = [_tagged(call["function"]) for call in message.get("tool_calls", ())]
            others = {key: value for key, value in message.items() if key != "tool_calls"}
            spelled.append(others | {"content": [message["content"], *calls]})
        after_result = message["role"] == "tool"

    if tools:
        if not leading_system(spelled):
            spelled.insert(0, {"role": "system", "content": []})
        spelled[0]["content"] += [
            "You can call these functions:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            "To call one, answer in this form. Its result then arrives in <tool_response> tags.",
            _tagged({"name": "function_name", "arguments": {"argument_name": "value"}}),
        ]
    return [message | {"content": "\n".join(filter(None, message["content"]))} for message in spelled]


def _tagged(function: dict[str, Any]) -> str:
    return f"{TAGGED.opener}\n{json.dumps(function, ensure_ascii=False)}\n{TAGGED.closer}"
