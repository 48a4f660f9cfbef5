"""Tools and the choice among them, in the form that all dialects share."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from model_runtime.errors import InvalidRequest
from serve_app.config.constraints import has_more_values
from serve_app.config.validation import FieldError, must_be, show
from serve_app.generation.chat.tools import TOOL_NAME, Tool, ToolUse

MAX_TOOLS = 512
MAX_TOOLS_BYTES = 2**20

ToolMode = Literal["none", "auto", "required"]
ToolName = Annotated[
    str, Field(pattern=f"^{TOOL_NAME}$"), must_be("up to 128 letters, digits or the signs _.:-")
]


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    kinds = schema.get("type") or "object"
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise FieldError("must describe an object")
    return schema


ObjectSchema = Annotated[dict[str, Any], AfterValidator(_object_schema)]


def _within_limits(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    if len(tools) > MAX_TOOLS:
        raise FieldError(f"takes at most {MAX_TOOLS} tools")
    too_large = FieldError(f"is over the limit of {MAX_TOOLS_BYTES // 2**20} MiB")
    if has_more_values({"tools": tools}, MAX_TOOLS_BYTES // 8):  # writing it out would hold the GIL for long
        raise too_large
    try:
        written = [
            json.dumps(tool, ensure_ascii=False, allow_nan=False, separators=(",", ":")) for tool in tools
        ]
    except ValueError:
        raise FieldError("holds a value that JSON does not have") from None
    if sum(len(text.encode()) for text in written) > MAX_TOOLS_BYTES:
        raise too_large
    return tools


TOOL_LIMITS = BeforeValidator(_within_limits)


def make_tool(
    name: str,
    description: str | None,
    parameters: dict[str, Any] | None,
    strict: bool,
    definition: dict[str, Any] | None = None,
) -> Tool:
    """Templates expect a `definition` in the shape of OpenAI's chat. Other dialects get one made."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    written = {
        "type": "function",
        "function": {key: each for key, each in function.items() if each is not None},
    }
    schema = parameters or {"properties": {}, "additionalProperties": False}
    return Tool(name, schema | {"type": "object"}, strict, definition or written)


def choose_tools(
    tools: Sequence[Tool | None], name_field: str, mode: ToolMode, only: Iterable[str] | None, parallel: bool
) -> ToolUse:
    """None stands for a tool that is passed over. `only` names those that may be called, if not all may.

    Raises InvalidRequest. `name_field` is the path of a name within a tool.
    """
    by_name: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        if tool and by_name.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"Two tools are named {show(tool.name)}.", f"tools[{index}].{name_field}")
    offered = tuple(by_name.values())
    if mode == "none":
        return ToolUse(offered)
    allowed: dict[str, Tool] = {}
    for name in by_name if only is None else only:
        if name not in by_name:
            raise InvalidRequest(f"`tool_choice` names {show(name)}, which is not in `tools`.", "tool_choice")
        allowed[name] = by_name[name]
    if mode == "required" and not allowed:
        raise InvalidRequest("`tool_choice` requires a call, but there is no tool to call.", "tool_choice")
    return ToolUse(offered, tuple(allowed.values()), mode == "required", parallel)


def passed_over(tools: Sequence[Tool | None]) -> list[str]:
    return [f"tools[{index}]" for index, tool in enumerate(tools) if tool is None]
