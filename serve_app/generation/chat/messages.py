"""Messages in the form that chat templates expect."""

from typing import Any

Message = dict[str, Any]
"""Has a `role` and one string of `content`, and may have `name`, `tool_call_id`, `reasoning_content` and
`tool_calls`. Calls have OpenAI's shape, except that their `arguments` are parsed."""

SYSTEM_ROLES = ("system", "developer")


def leading_system(messages: list[Message]) -> int:
    """How many messages make up the system prompt."""
    others = (index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    return next(others, len(messages))
