"""Messages in the form that chat templates expect."""

from typing import Any

Message = dict[str, Any]
"""Has a `role` and one string of `content`, and may have `name`, `tool_call_id`, `reasoning_content` and
`tool_calls`. Calls have OpenAI's shape, except that their `arguments` are parsed. Its
`pictures` (see `dialects/content.py`) become marks in its content before it is rendered."""

SYSTEM_ROLES = ("system", "developer")


def leading_system(messages: list[Message]) -> int:
    """How many messages make up the system prompt."""
    others = (index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))


def with_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def with_thought_fields(message: Message) -> Message:
    """Templates read an assistant's thought under any of three names."""
    return message | dict.fromkeys(("reasoning", "thinking"), message["reasoning_content"])


def with_thought_block(message: Message) -> Message:
    """Mistral's templates read it from a part of the content."""
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    others = {key: value for key, value in message.items() if key != "reasoning_content"}
    return others | {"content": [thought, {"type": "text", "text": message["content"]}]}
