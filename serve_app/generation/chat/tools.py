"""The tools that a request offers."""

from dataclasses import dataclass
from typing import Any

NAME_CHARACTERS = "A-Za-z0-9_.:-"
TOOL_NAME = f"[{NAME_CHARACTERS}]{{1,128}}"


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
