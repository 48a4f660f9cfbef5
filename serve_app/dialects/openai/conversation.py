"""The fields that make a chat's prompt: its messages, its tools and the template's options."""

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PrivateAttr, model_validator

from serve_app.config.validation import JsonObject, validate, wrong_value
from serve_app.dialects.fields import Unchecked, UncheckedItems, UncheckedValues, Unsupported, refused
from serve_app.dialects.openai.messages import Messages
from serve_app.dialects.tools import MAX_TOOLS, TOOL_LIMITS, ObjectSchema, ToolName, choose_tools, make_tool
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.tools import Tool, ToolUse
from serve_app.generation.workers import checked


class FunctionDefinition(JsonObject):
    name: ToolName
    description: str | None = None
    parameters: ObjectSchema | None = None
    strict: bool = False


class ToolDefinition(JsonObject):
    type: Literal["function"] = "function"
    function: FunctionDefinition


def _read_tool(given: Any) -> Tool:
    function = ToolDefinition.model_validate(given).function
    return make_tool(function.name, function.description, function.parameters, function.strict, given)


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
        TOOL_LIMITS,
    ]
    parallel_tool_calls: bool = True
    tool_choice: Annotated[ToolChoice, PlainValidator(_read_tool_choice, ToolChoice)] = "auto"

    def tool_use(self) -> ToolUse:
        """Raises InvalidRequest if `tools` and `tool_choice` do not fit together."""
        choose, choice = partial(choose_tools, self.tools, "function.name"), self.tool_choice
        if isinstance(choice, NamedTool):
            return choose("required", [choice.function.name], parallel=False)
        if isinstance(choice, AllowedToolsChoice):
            items = checked(choice.allowed_tools.tools)
            names = (validate(NamedTool, item, "tool_choice").function.name for item in items)
            return choose(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return choose(choice, None, self.parallel_tool_calls)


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
