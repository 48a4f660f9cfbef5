"""The body of a Messages request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PrivateAttr, model_validator

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar
from serve_app.accounting.usage import as_label
from serve_app.config.constraints import CONSTRAINTS, ResponseFormat
from serve_app.config.fields import ShortText
from serve_app.config.validation import Integer, JsonObject, TrackedObject
from serve_app.dialects.anthropic.blocks import System, Turns
from serve_app.dialects.fields import UncheckedValues, Unsupported, refused
from serve_app.dialects.generating import OneAnswerBody
from serve_app.dialects.openai.messages import MAX_MESSAGES
from serve_app.dialects.tools import (
    MAX_TOOLS,
    TOOL_LIMITS,
    ObjectSchema,
    ToolMode,
    ToolName,
    choose_tools,
    make_tool,
    passed_over,
)
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.messages import Message
from serve_app.generation.chat.tools import Tool, ToolUse
from serve_app.generation.planning import Plan
from serve_app.generation.workers import checked

_MODES: dict[str, ToolMode] = {"none": "none", "auto": "auto", "any": "required", "tool": "required"}
_Format = Annotated[Grammar | None, PlainValidator(CONSTRAINTS["response_format"].read, ResponseFormat)]


class CustomTool(JsonObject):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: ObjectSchema | None = None
    strict: bool = False


class ServerTool(JsonObject):
    """A tool that Anthropic defines, such as `web_search_20250305`. It is passed over, and reported."""

    type: str


def _read_tool(given: Any) -> Tool | None:
    if isinstance(given, dict) and isinstance(given.get("type"), str) and given["type"] != "custom":
        return None
    tool = CustomTool.model_validate(given)
    return make_tool(tool.name, tool.description, tool.input_schema, tool.strict)


class MessagesToolChoice(JsonObject):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(TrackedObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[Integer, Field(ge=0, lt=2**31)] | None = None


class OutputConfig(TrackedObject):
    effort: ShortText | None = None
    format: _Format = None


class Metadata(JsonObject):
    user_id: str | None = None


class MessagesRequest(OneAnswerBody):
    takes_pictures = True

    mcp_servers: Annotated[Unsupported, refused("this server reaches nothing outside")] = None
    messages: Turns
    system: System = ""
    tools: Annotated[
        list[Annotated[Tool | None, PlainValidator(_read_tool, CustomTool | ServerTool)]],
        Field(max_length=MAX_TOOLS, default_factory=list),
        TOOL_LIMITS,
    ]
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: _Format = Field(None, description="Same as `output_config.format`.")
    metadata: Metadata | None = None
    chat_template_kwargs: UncheckedValues[Any] | None = None

    _tool_use: ToolUse = PrivateAttr()
    _messages: list[Message] = PrivateAttr()
    _origins: list[int] = PrivateAttr()
    _passed_over: list[str] = PrivateAttr()

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        """Here, since a large body is validated off the event loop."""
        choice = self.tool_choice or MessagesToolChoice()
        only = [choice.name] if choice.type == "tool" else None
        parallel = not (only or choice.disable_parallel_tool_use)
        self._tool_use = choose_tools(self.tools, "name", _MODES[choice.type], only, parallel)
        self._messages = [{"role": "system", "content": self.system}] if self.system else []
        self._origins = [0] * len(self._messages)
        for index, turn in enumerate(checked(self.messages)):
            self._messages += turn.to_messages()
            self._origins += [index] * (len(self._messages) - len(self._origins))
        self._origins.append(len(self.messages))
        if len(self._messages) > MAX_MESSAGES:
            raise InvalidRequest(
                f"`messages` takes at most {MAX_MESSAGES} turns and tool results.", "messages"
            )
        kinds = {kind: None for turn in checked(self.messages) for kind in turn.of_kind("passed over")}
        self._passed_over = passed_over(self.tools) + [f"messages.{kind}" for kind in kinds]
        if self.metadata and self.user is None:
            self.user = as_label(self.metadata.user_id)
        return self

    @property
    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort if self.output_config else None

    def to_input(self) -> Chat:
        return Chat(
            messages=self._messages,
            origins=self._origins,
            tools=self._tool_use,
            template_variables=self.chat_template_kwargs or {},
            reasoning_effort=self._effort,
            thinking=self.thinking is not None and self.thinking.type != "disabled",
        )

    def nested_settings(self) -> Iterator[tuple[str, str, Any]]:
        if self.output_config and self.output_config.format:
            yield "grammar", "output_config.format", self.output_config.format
        elif self.output_format:
            yield "grammar", "output_format", self.output_format
        if self.thinking and self.thinking.budget_tokens is not None:
            yield "thinking_budget", "thinking.budget_tokens", self.thinking.budget_tokens

    def ignored_fields(self, plan: Plan) -> Iterator[str]:
        assert plan.conversation
        yield from self._passed_over
        yield from (f"chat_template_kwargs.{name}" for name in plan.conversation.unused_variables)
        if self.thinking:
            yield from (f"thinking.{name}" for name in self.thinking.unknown_fields())
        if self.output_config:
            is_used = self._effort != "none" and plan.uses_effort(self.spellings())
            unknown = self.output_config.unknown_fields(*() if is_used else ("effort",))
            yield from (f"output_config.{name}" for name in unknown)
        cannot_think = self.thinking and self.thinking.type != "disabled" and not any(plan.thoughts)
        yield from self.unknown_fields(*("thinking",) if cannot_think else ())
