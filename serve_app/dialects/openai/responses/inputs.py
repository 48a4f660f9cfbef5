"""The items of a Responses request's `input`, and the messages that they make."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from serve_app.config.validation import FieldError, JsonObject
from serve_app.dialects.content import PicturePart, join_content
from serve_app.dialects.fields import Unsupported, refused, text_or_parts, unsupported_content
from serve_app.dialects.openai.messages import MAX_CALL_NAME_CHARACTERS, RefusalPart, join_parts, past_call
from serve_app.generation.chat.messages import Message
from serve_app.generation.workers import checked

_TEXT_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text")


class InputText(JsonObject):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "refusal":
        return RefusalPart.model_validate(part).refusal
    if isinstance(kind, str) and kind not in _TEXT_TYPES:
        raise unsupported_content(kind)
    return InputText.model_validate(part).text


class InputImage(JsonObject):
    type: Literal["input_image"]
    file_id: Annotated[Unsupported, refused("send the picture in `image_url`")] = None
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _read_part(part: Any) -> str | PicturePart:
    if isinstance(part, dict) and part.get("type") == "input_image":
        image = InputImage.model_validate(part)
        return PicturePart(image.image_url, image.detail == "low")
    return _part_text(part)


_Text = Annotated[str, text_or_parts(_part_text, InputText | RefusalPart), AfterValidator(join_parts)]
_Parts = Annotated[list[Any], text_or_parts(_read_part, InputText | RefusalPart | InputImage)]


class MessageItem(JsonObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts

    def to_message(self) -> Message:
        content = join_content(self.content)
        if content.pictures and self.role == "assistant":
            raise FieldError("holds a picture, which the role assistant cannot have", "unsupported_content")
        return {"role": self.role, **content.fields()}


class ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    content: _Text = ""
    summary: _Text = ""

    def to_message(self) -> Message:
        return {"role": "assistant", "content": "", "reasoning_content": self.content or self.summary}


class FunctionCallItem(JsonObject):
    type: Literal["function_call"]
    call_id: str
    name: str = Field(max_length=MAX_CALL_NAME_CHARACTERS)
    arguments: str = ""

    def to_message(self) -> Message:
        call = past_call(self.call_id, self.name, self.arguments)
        return {"role": "assistant", "content": "", "tool_calls": [call]}


class FunctionOutputItem(JsonObject):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts

    def to_message(self) -> Message:
        return {"role": "tool", **join_content(self.output, "output").fields(), "tool_call_id": self.call_id}


class ItemReference(JsonObject):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


@dataclass(frozen=True, slots=True)
class HostedItem:
    """The trace of a tool that OpenAI runs, such as a web search. It is passed over."""


InputItem = Message | ItemReference | HostedItem
_MODELS: dict[str, type[MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
}


def read_item(given: Any) -> InputItem:
    if isinstance(given, str):
        return {"role": "user", "content": given}
    kind = given.get("type") if isinstance(given, dict) else None
    if kind == "item_reference" or (isinstance(given, dict) and given.keys() == {"id"}):
        return ItemReference.model_validate(given)
    if not isinstance(kind, str):
        return MessageItem.model_validate(given).to_message()
    if kind in _MODELS:
        return _MODELS[kind].model_validate(given).to_message()
    if kind.startswith("mcp_") or kind.endswith(("_call", "_call_output")):
        return HostedItem()
    raise unsupported_content(kind)


Input = Annotated[
    list[Any],
    text_or_parts(
        read_item, MessageItem | ReasoningItem | FunctionCallItem | FunctionOutputItem | ItemReference
    ),
]


def merge_turns(parts: Iterable[tuple[int, Message]]) -> tuple[list[Message], list[int]]:
    """An assistant's thought, text and calls are an item each, and templates want them as one message.

    Each part comes with a number, and each message gets that of its first part.
    """
    messages: list[Message] = []
    origins: list[int] = []
    for origin, part in checked(parts):
        last = messages[-1] if messages else {}
        if part.get("reasoning_content") == "":  # only OpenAI can read its encrypted ones
            continue
        # A message holds its thought, then its text, then its calls. Anything out of that order begins
        # another.
        follows = not (
            "reasoning_content" in part or (part["content"] and (last.get("content") or "tool_calls" in last))
        )
        if last.get("role") == part["role"] == "assistant" and follows:
            last["content"] += part["content"]
            if "tool_calls" in part:
                last.setdefault("tool_calls", []).extend(part["tool_calls"])
        else:
            origins.append(origin)
            messages.append(part | ({"tool_calls": [*part["tool_calls"]]} if "tool_calls" in part else {}))
    return messages, origins
