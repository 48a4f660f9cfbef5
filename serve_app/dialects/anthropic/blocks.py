"""Anthropic's messages and content blocks, and their translation to the form that chat templates expect."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator

from serve_app.config.validation import FieldError, JsonObject
from serve_app.dialects.content import Content, PicturePart, join_content
from serve_app.dialects.fields import UncheckedValues, text_or_parts, unsupported_content
from serve_app.dialects.openai.messages import MAX_CALL_NAME_CHARACTERS, MAX_MESSAGES, join_parts, past_call
from serve_app.generation.chat.messages import Message

_BILLING_HEADER = "x-anthropic-billing-header:"


class TextBlock(JsonObject):
    type: Literal["text"]
    text: str


class TextSource(JsonObject):
    type: Literal["text"]
    data: str


class DocumentBlock(JsonObject):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""


class ToolReferenceBlock(JsonObject):
    type: Literal["tool_reference"]
    tool_name: str


def _text_of(block: Any) -> str:
    if isinstance(block, str):
        return block
    kind = block.get("type") if isinstance(block, dict) else None
    match block:
        case {"type": "document", "source": {"type": "text"}}:
            document = DocumentBlock.model_validate(block)
            return join_parts([*filter(None, (document.title, document.context)), document.source.data])
        case {"type": "search_result"}:
            result = SearchResultBlock.model_validate(block)
            return join_parts([result.title, result.source, result.content])
        case {"type": "tool_reference"}:
            return ToolReferenceBlock.model_validate(block).tool_name
    if isinstance(kind, str) and kind != "text":
        raise unsupported_content(kind)
    return TextBlock.model_validate(block).text


_Text = Annotated[str, text_or_parts(_text_of, TextBlock | DocumentBlock), AfterValidator(join_parts)]


class Base64Source(JsonObject):
    type: Literal["base64"]
    data: str


class UrlSource(JsonObject):
    type: Literal["url"]
    url: str


class ImageBlock(JsonObject):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]


def _read_content(block: Any) -> str | PicturePart:
    if isinstance(block, dict) and block.get("type") == "image":
        source = ImageBlock.model_validate(block).source
        return PicturePart(source.url if isinstance(source, UrlSource) else f"data:;base64,{source.data}")
    return _text_of(block)


class SearchResultBlock(JsonObject):
    type: Literal["search_result"]
    title: str
    source: str
    content: _Text


def _system_text(block: Any) -> str:
    """Some agents begin with a line for Anthropic's billing.

    It differs each time, and would spoil the cache.
    """
    text = _text_of(block)
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text


System = Annotated[
    str,
    text_or_parts(_system_text, TextBlock),
    AfterValidator(lambda texts: join_parts([*filter(None, texts)])),
]


class ThinkingBlock(JsonObject):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str = Field(max_length=MAX_CALL_NAME_CHARACTERS)
    input: UncheckedValues[Any] = Field(default_factory=dict)


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Any,
        text_or_parts(_read_content, TextBlock | DocumentBlock | ImageBlock),
        AfterValidator(join_content),
    ] = Field(default_factory=Content)
    is_error: bool = False

    def to_message(self, place: str) -> Message:
        """No template has a field for a tool's failure, so the text tells of it."""
        is_unmarked = self.is_error and "error" not in self.content.text[:32].lower()
        return {
            "role": "tool",
            **self.content.within(place).fields("Error: " * is_unmarked),
            "tool_call_id": self.tool_use_id,
        }


Block = tuple[Literal["content", "reasoning_content", "tool_calls", "result", "passed over"], Any]


def _read_block(block: Any) -> Block:
    match block:
        case {"type": "thinking"}:
            return "reasoning_content", ThinkingBlock.model_validate(block).thinking
        case {"type": "tool_use"}:
            call = ToolUseBlock.model_validate(block)
            return "tool_calls", past_call(call.id, call.name, call.input)
        case {"type": "tool_result"}:
            return "result", ToolResultBlock.model_validate(block)
        # Only Anthropic can read the first, and the others are the traces of tools that it runs.
        case {"type": str() as kind} if kind == "redacted_thinking" or kind.endswith(
            ("_tool_use", "_tool_result")
        ):
            return "passed over", kind
    return "content", _read_content(block)


class Turn(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Any],
        text_or_parts(
            _read_block,
            TextBlock | DocumentBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
        ),
    ]

    def of_kind(self, wanted: str) -> list[Any]:
        return [value for kind, value in self.content if kind == wanted]

    def to_messages(self) -> Iterator[Message]:
        """A turn's tool results come before its text, each as a message of its own."""
        results, texts = self.of_kind("result"), self.of_kind("content")
        for index, (kind, value) in enumerate(self.content):
            if kind == "result":
                yield value.to_message(f".content[{index}]")
        content = join_content(value if kind == "content" else None for kind, value in self.content)
        message: Message = {"role": self.role, **content.fields()}
        if thought := join_parts(self.of_kind("reasoning_content")):
            message["reasoning_content"] = thought
        if calls := self.of_kind("tool_calls"):
            message["tool_calls"] = calls
        if texts or not results:
            yield message


def _read_turn(given: Any) -> Turn:
    turn = Turn.model_validate(given)
    misplaced = ("result",) if turn.role == "assistant" else ("tool_calls", "reasoning_content")
    shows = turn.role == "assistant" and any(isinstance(value, PicturePart) for _, value in turn.content)
    if shows or any(kind in misplaced for kind, _ in turn.content):
        raise FieldError(f"holds a block that the role {turn.role} cannot have")
    return turn


Turns = Annotated[
    list[Annotated[Turn, PlainValidator(_read_turn, Turn)]],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
]
