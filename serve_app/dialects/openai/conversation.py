"""The fields that make a chat's prompt: its messages, its tools and the template's options."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, PrivateAttr, model_validator

from model_runtime.errors import InvalidRequest
from serve_app.config.fields import schema_grammar
from serve_app.config.validation import FieldError, JsonObject, must_be, show, validate, wrong_value
from serve_app.dialects.fields import Unchecked, UncheckedItems, UncheckedValues, Unsupported, refused
from serve_app.dialects.openai.messages import Messages
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.tools import TOOL_NAME, Tool, ToolUse
from serve_app.generation.workers import checked

MAX_TOOLS = 128


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise FieldError("must describe an object")
    return schema


class FunctionDefinition(JsonObject):
    name: Annotated[
        str, Field(pattern=f"^{TOOL_NAME}$"), must_be("up to 128 letters, digits or the signs _.:-")
    ]
    description: str | None = None
    parameters: Annotated[dict[str, Any], AfterValidator(_object_schema)] | None = None
    strict: bool = False


class ToolDefinition(JsonObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


def _read_tool(given: Any) -> Tool:
    function = ToolDefinition.model_validate(given).function
    parameters = function.parameters or {"properties": {}, "additionalProperties": False}
    return Tool(function.name, parameters | {"type": "object"}, function.strict, given)


def _within_grammar_limits(tools: Any) -> Any:
    if isinstance(tools, list) and len(tools) > MAX_TOOLS:
        raise FieldError(f"takes at most {MAX_TOOLS} tools")
    schema_grammar({"tools": tools})
    return tools


class FunctionName(JsonObject):
    name: str


class NamedTool(JsonObject):
    function: FunctionName


class AllowedTools(JsonObject):
    tools: UncheckedItems[NamedTool]  # a fault in one is reported for `tool_choice`, not for its place here
    mode: Literal["auto", "required"] = "auto"


class AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice


def _read_tool_choice(given: Any) -> Any:
    if isinstance(given, dict):
        return (AllowedToolsChoice if given.get("type") == "allowed_tools" else NamedTool).model_validate(
            given
        )
    if given not in ("none", "auto", "required"):
        raise wrong_value("none, auto, required or an object that names a function", given)
    return given


class ToolFields(JsonObject):
    functions: Annotated[Unsupported, refused("use `tools`")] = None
    function_call: Annotated[Unsupported, refused("use `tool_choice`")] = None
    tools: Annotated[
        list[Annotated[Tool, PlainValidator(_read_tool, ToolDefinition)]],
        Field(max_length=MAX_TOOLS, default_factory=list),
        BeforeValidator(_within_grammar_limits),
    ]
    parallel_tool_calls: bool = True
    tool_choice: Annotated[ToolChoice, PlainValidator(_read_tool_choice, ToolChoice)] = "auto"

    def tool_use(self) -> ToolUse:
        """Raises InvalidRequest if `tools` and `tool_choice` do not fit together."""
        offered, choice = tuple(self.tools), self.tool_choice
        by_name: dict[str, Tool] = {}
        for index, tool in enumerate(offered):
            if by_name.setdefault(tool.name, tool) is not tool:
                raise InvalidRequest(
                    f"Two tools are named {show(tool.name)}.", f"tools[{index}].function.name"
                )

        def find(named: NamedTool) -> Tool:
            if (name := named.function.name) not in by_name:
                raise InvalidRequest(
                    f"`tool_choice` names {show(name)}, which is not in `tools`.", "tool_choice"
                )
            return by_name[name]

        if choice == "none":
            return ToolUse(offered)
        if isinstance(choice, NamedTool):
            return ToolUse(offered, (find(choice),), required=True, parallel=False)
        allowed, required = offered, choice == "required"
        if isinstance(choice, AllowedToolsChoice):
            items = checked(choice.allowed_tools.tools)
            named = (find(validate(NamedTool, item, "tool_choice")) for item in items)
            allowed = tuple({tool.name: tool for tool in named}.values())
            required = choice.allowed_tools.mode == "required"
        if required and not allowed:
            raise InvalidRequest(
                "`tool_choice` requires a call, but there is no tool to call.", "tool_choice"
            )
        return ToolUse(offered, allowed, required, self.parallel_tool_calls)


class ConversationFields(ToolFields):
    messages: Messages
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Unchecked[str | None] = None  # checked only if the template has a use for it
    chat_template_kwargs: UncheckedValues[Any] | None = None

    _tool_use: ToolUse = PrivateAttr()

    @model_validator(mode="after")
    def _resolve_tools(self) -> Self:
        self._tool_use = self.tool_use()  # here, since a large body is validated off the event loop
        return self

    def to_chat(self, *, separate_reasoning: bool = True) -> Chat:
        return Chat(
            messages=self.messages,
            tools=self._tool_use,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning_effort,
            separate_reasoning=separate_reasoning,
        )
