"""Check OpenAI's messages, and put them in the form that chat templates expect."""

from typing import Any

from model_runtime.request import InvalidRequest
from serve_app.config.fields import mistyped, show
from serve_app.http.body import Fields, parse_json

Message = dict[str, Any]

MAX_MESSAGES = 16384
ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_ROLES = ("system", "developer")
_TEXT_ONLY = "this server handles text only"


def read_messages(body: Fields) -> list[Message]:
    """Each has a role and one string of content; a tool call's arguments are an object."""
    given = body.require("messages", list)
    if not 1 <= len(given) <= MAX_MESSAGES:
        raise InvalidRequest(f"`messages` must hold from 1 to {MAX_MESSAGES} messages.", "messages")
    return [_read_message(Fields(item, f"messages[{index}]")) for index, item in enumerate(given)]


def leading_system(messages: list[Message]) -> int:
    """How many messages make up the system prompt."""
    others = (index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))


def _read_message(fields: Fields) -> Message:
    role = fields.require("role", str)
    if role not in ROLES:
        raise mistyped(fields.param("role"), "one of " + ", ".join(ROLES), role)
    fields.refuse("audio", _TEXT_ONLY)
    fields.refuse("images", _TEXT_ONLY)
    fields.refuse("function_call", "use `tool_calls`")
    if role == "assistant":
        content = fields.take("content", object, fields.take("refusal", str, ""))
    else:
        content = fields.require("content", object)
    message: Message = {"role": role, "content": _text(content, fields.param("content"))}

    for name in ("name", "tool_call_id", "reasoning_content"):
        if value := fields.take(name, str):
            message[name] = value
    if role == "assistant" and (calls := fields.take("tool_calls", list)):
        path = fields.param("tool_calls")
        message["tool_calls"] = [_read_call(Fields(call, f"{path}[{i}]")) for i, call in enumerate(calls)]
    return message


def _text(content: Any, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise mistyped(path, "a string or a list of content parts", content)
    texts = (part if isinstance(part, str) else _part(part, f"{path}[{i}]") for i, part in enumerate(content))
    return "\n".join(texts)


def _part(part: Any, path: str) -> str:
    fields = Fields(part, path)
    kind = fields.require("type", str)
    if kind not in ("text", "refusal"):
        message = f"Content of type {show(kind)} is not supported: {_TEXT_ONLY}, not images, audio or files."
        raise InvalidRequest(message, path, "unsupported_content")
    return fields.require(kind, str)


def _read_call(fields: Fields) -> dict[str, Any]:
    fields.choose("type", "function")
    function = fields.inner("function")
    arguments = function.take("arguments", object, {})
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments.encode() or b"{}")
        except InvalidRequest:
            arguments = arguments.strip()  # a call that was cut short is still part of the history
    return {
        "id": fields.take("id", str, ""),
        "type": "function",
        "function": {"name": function.require("name", str), "arguments": arguments},
    }
