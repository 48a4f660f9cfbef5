"""The tools that a request offers, and the ways in which models write a call."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from model_runtime.request import InvalidRequest
from serve_app.config.fields import mistyped, schema_grammar, show
from serve_app.generation.chat.messages import Message, leading_system
from serve_app.http.body import Fields

MAX_TOOLS = 128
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
    """`first` and `further` are Lark, over the rule `call` and the markers `{opener}` and `{closer}`."""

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


def read_tools(body: Fields) -> ToolUse:
    body.refuse("functions", "use `tools`")
    body.refuse("function_call", "use `tool_choice`")
    given = body.take("tools", list, [])
    if len(given) > MAX_TOOLS:
        raise InvalidRequest(f"`tools` takes at most {MAX_TOOLS} tools.", "tools")
    schema_grammar("tools", {"tools": given})  # for its limits on size and values
    tools: dict[str, Tool] = {}
    for index, item in enumerate(given):
        tool = _read_tool(item, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"Two tools are named {show(tool.name)}.", f"tools[{index}].function.name")

    offered = tuple(tools.values())
    parallel = body.take("parallel_tool_calls", bool, True)
    choice = body.take("tool_choice", object, "auto")
    if choice == "none":
        return ToolUse(offered)
    if choice in ("auto", "required"):
        use = ToolUse(offered, offered, choice == "required", parallel)
    elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        subset = Fields(choice, "tool_choice").inner("allowed_tools")
        allowed = {
            tool.name: tool for tool in (_named(item, tools) for item in subset.require("tools", list))
        }
        required = subset.choose("mode", "auto", "required") == "required"
        use = ToolUse(offered, tuple(allowed.values()), required, parallel)
    elif isinstance(choice, dict):
        use = ToolUse(offered, (_named(choice, tools),), required=True, parallel=False)
    else:
        raise mistyped("tool_choice", "none, auto, required or an object that names a function", choice)
    if use.required and not use.allowed:
        raise InvalidRequest("`tool_choice` requires a call, but there is no tool to call.", "tool_choice")
    return use


def _read_tool(item: Any, path: str) -> Tool:
    fields = Fields(item, path)
    fields.choose("type", "function")
    function = fields.inner("function")
    name = function.require("name", str)
    if not re.fullmatch(TOOL_NAME, name):
        raise mistyped(function.param("name"), "up to 128 letters, digits or the signs _ . : -", name)
    function.take("description", str)
    parameters = function.take("parameters", dict) or {"properties": {}, "additionalProperties": False}
    if parameters.get("type", "object") != "object":
        raise InvalidRequest("A tool's `parameters` must describe an object.", function.param("parameters"))
    return Tool(name, parameters | {"type": "object"}, function.take("strict", bool, False), item)


def _named(choice: Any, tools: dict[str, Tool]) -> Tool:
    name = Fields(choice, "tool_choice").inner("function").require("name", str)
    if name not in tools:
        raise InvalidRequest(f"`tool_choice` names {show(name)}, which is not in `tools`.", "tool_choice")
    return tools[name]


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
