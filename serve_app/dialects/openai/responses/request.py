"""The body of a Responses request."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, PrivateAttr, model_validator

from model_runtime.errors import InvalidRequest
from model_runtime.settings import Grammar
from serve_app.config.constraints import CONSTRAINTS
from serve_app.config.fields import ShortText
from serve_app.config.validation import FieldError, JsonObject, TrackedObject, must_be
from serve_app.dialects.fields import UncheckedValues, Unsupported, refused
from serve_app.dialects.generating import OneAnswerBody
from serve_app.dialects.openai.conversation import FunctionDefinition, FunctionName
from serve_app.dialects.openai.messages import MAX_MESSAGES
from serve_app.dialects.openai.responses.inputs import HostedItem, Input, merge_turns
from serve_app.dialects.tools import MAX_TOOLS, TOOL_LIMITS, ToolMode, choose_tools, make_tool, passed_over
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.chat.messages import Message
from serve_app.generation.chat.tools import Tool, ToolUse
from serve_app.generation.planning import Plan

_LOGPROBS = "message.output_text.logprobs"


class FunctionTool(FunctionDefinition):
    type: Literal["function"] = "function"


class HostedTool(JsonObject):
    """A tool of any other type, such as `web_search`. It is passed over, and reported."""

    type: str


def _read_tool(given: Any) -> Tool | None:
    if isinstance(given, dict) and isinstance(given.get("type"), str) and given["type"] != "function":
        return None
    tool = FunctionTool.model_validate(given)
    return make_tool(tool.name, tool.description, tool.parameters, tool.strict)


class FunctionChoice(FunctionName):
    type: Literal["function"]


class AllowedFunctions(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[UncheckedValues[Any]] = Field(max_length=MAX_TOOLS, fail_fast=True)


_ToolChoice = Annotated[
    ToolMode | FunctionChoice | AllowedFunctions,
    must_be("none, auto, required or an object that names functions"),
]


class TextOptions(TrackedObject):
    format: UncheckedValues[Any] | None = Field(
        None, description="As `response_format`, with `schema` beside `type`."
    )

    def grammar(self) -> Grammar | None:
        try:
            return CONSTRAINTS["response_format"].read(self.format or {})
        except FieldError as error:
            raise InvalidRequest(
                f"`text.format` {error}.".replace("json_schema.schema", "schema"), "text.format"
            ) from None


class ReasoningOptions(TrackedObject):
    effort: ShortText | None = None


class ResponsesRequest(OneAnswerBody):
    takes_pictures = True

    background: Annotated[Unsupported, refused("use a stream, or a batch")] = None
    conversation: Annotated[Unsupported, refused("use `previous_response_id`")] = None
    prompt: Annotated[Unsupported, refused("no prompts are stored; use `instructions`")] = None
    input: Input = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: ShortText | None = None
    store: bool = True
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = Field(
        default_factory=dict, max_length=16
    )
    include: list[ShortText] = Field(default_factory=list, max_length=16)
    tools: Annotated[
        list[Annotated[Tool | None, PlainValidator(_read_tool, FunctionTool | HostedTool)]],
        Field(max_length=MAX_TOOLS, default_factory=list),
        TOOL_LIMITS,
    ]
    tool_choice: _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: UncheckedValues[Any] | None = None

    _tool_use: ToolUse = PrivateAttr()
    _format: Grammar | None = PrivateAttr()
    _passed_over: list[str] = PrivateAttr()
    _origins: list[int] = PrivateAttr()
    _history: list[Message] = PrivateAttr()

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        """Here, since a large body is validated off the event loop."""
        choose, choice = partial(choose_tools, self.tools, "name"), self.tool_choice
        if isinstance(choice, FunctionChoice):
            self._tool_use = choose("required", [choice.name], parallel=False)
        elif isinstance(choice, AllowedFunctions):
            names = [str(tool.get("name")) for tool in choice.tools if tool.get("type") == "function"]
            self._tool_use = choose(choice.mode, names, self.parallel_tool_calls)
        else:
            self._tool_use = choose(choice, None, self.parallel_tool_calls)
        self._format = self.text.grammar() if self.text else None
        _check_length(len(self.input))
        hosted = [f"input[{index}]" for index, item in enumerate(self.input) if isinstance(item, HostedItem)]
        self._passed_over = passed_over(self.tools) + hosted
        return self

    @property
    def history(self) -> list[Message]:
        """The conversation without `instructions`, which a later request does not inherit."""
        return self._history

    def continue_from(self, earlier: list[Message], referenced: dict[str, Message]) -> None:
        """Call this before `to_input`, with what the request names of stored responses."""
        own = (
            (index, item if isinstance(item, dict) else referenced[item.id])
            for index, item in enumerate(self.input)
            if not isinstance(item, HostedItem)
        )
        self._history, self._origins = merge_turns(chain(((0, message) for message in earlier), own))
        _check_length(len(self._history))
        if not (self._history or self.instructions):
            raise InvalidRequest("`input` is required.", "input")

    def to_input(self) -> Chat:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Chat(
            messages=system + self._history,
            origins=[0] * len(system) + self._origins + [len(self.input)],
            param="input",
            tools=self._tool_use,
            template_variables=self.chat_template_kwargs or {},
            reasoning_effort=self.reasoning and self.reasoning.effort,
        )

    def nested_settings(self) -> Iterator[tuple[str, str, Any]]:
        if self._format:
            yield "grammar", "text.format", self._format

    def settings(self) -> dict[str, Any]:
        return ({"top_logprobs": 0} if _LOGPROBS in self.include else {}) | super().settings()

    def ignored_fields(self, plan: Plan) -> Iterator[str]:
        assert plan.conversation
        yield from self._passed_over
        yield from (f"include.{name}" for name in self.include if name != _LOGPROBS)
        yield from (f"chat_template_kwargs.{name}" for name in plan.conversation.unused_variables)
        if self.text:
            yield from (f"text.{name}" for name in self.text.unknown_fields())
        if self.reasoning:
            unused = () if plan.uses_effort(self.spellings()) else ("effort",)
            yield from (f"reasoning.{name}" for name in self.reasoning.unknown_fields(*unused))
        yield from self.unknown_fields()


def _check_length(count: int) -> None:
    if count > MAX_MESSAGES:
        raise InvalidRequest(f"A conversation takes at most {MAX_MESSAGES} items.", "input")
