"""OpenAI's chat messages, and their translation to the form that chat templates expect."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, ValidateAs

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import JsonObject
from serve_app.dialects.content import PicturePart, join_content
from serve_app.dialects.fields import (
    TEXT_ONLY,
    Unchecked,
    Unsupported,
    refused,
    text_or_parts,
    unsupported_content,
)
from serve_app.generation.chat.messages import Message
from serve_app.generation.workers import checkpoint
from serve_app.http.body import parse_json

MAX_MESSAGES = 16384
MAX_CALL_NAME_CHARACTERS = 1024  # some templates repeat the name beside each result

# Each item of a list is translated as soon as it is validated, so that a huge list never exists as models.


class TextPart(JsonObject):
    type: Literal["text"]
    text: str


class RefusalPart(JsonObject):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(JsonObject):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(JsonObject):
    type: Literal["image_url"]
    image_url: ImageUrl


def _read_part(part: Any) -> str | PicturePart:
    match part:
        case {"type": "image_url", "image_url": str() as url}:
            return PicturePart(url)
        case {"type": "image_url"}:
            image = ImagePart.model_validate(part).image_url
            return PicturePart(image.url, image.detail == "low")
    return _part_text(part)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "refusal":
        return RefusalPart.model_validate(part).refusal
    if isinstance(kind, str) and kind != "text":
        raise unsupported_content(kind)
    return TextPart.model_validate(part).text


def join_parts(texts: list[str]) -> str:
    return "\n".join(texts)


_Text = Annotated[str, text_or_parts(_part_text, str | TextPart | RefusalPart), AfterValidator(join_parts)]
_Content = Annotated[
    Any, text_or_parts(_read_part, str | TextPart | RefusalPart | ImagePart), AfterValidator(join_content)
]


class PastFunctionCall(JsonObject):
    name: str = Field(max_length=MAX_CALL_NAME_CHARACTERS)
    arguments: Unchecked[str | dict[str, Any] | None] = None


class PastToolCall(JsonObject):
    type: Literal["function"] = "function"
    function: PastFunctionCall
    id: str = ""

    def for_template(self) -> dict[str, Any]:
        return past_call(self.id, self.function.name, self.function.arguments)


def past_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """A call in the form that templates expect. `arguments` may be JSON text."""
    checkpoint()
    if isinstance(text := arguments, str):
        try:
            arguments = parse_json(text.encode() or b"{}")
        except InvalidRequest:
            arguments = text.strip()  # a call that was cut short is still part of the history
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {"id": call_id, "type": "function", "function": function}


class _BaseMessage(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    images: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    function_call: Annotated[Unsupported, refused("use `tool_calls`")] = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class ChatMessage(_BaseMessage):
    content: _Content


class AssistantMessage(_BaseMessage):
    role: Literal["assistant"]
    refusal: str = ""
    reasoning: Unchecked[str | None] = None  # another name for `reasoning_content`; passed over unless text
    content: _Text | None = None
    tool_calls: list[Annotated[Any, ValidateAs(PastToolCall, PastToolCall.for_template)]] | None = Field(
        None, fail_fast=True
    )


def _read_message(given: Any) -> Message:
    checkpoint()
    is_assistant = isinstance(given, dict) and given.get("role") == "assistant"
    sent = AssistantMessage.model_validate(given) if is_assistant else ChatMessage.model_validate(given)
    fields = vars(sent)
    message = {"role": sent.role, "content": fields["refusal"] if sent.content is None else sent.content}
    if not is_assistant:
        message |= fields["content"].fields()
    for name in ("name", "tool_call_id", "reasoning_content", "tool_calls"):
        if value := fields.get(name):
            message[name] = value
    if isinstance(reasoning := fields.get("reasoning"), str) and reasoning:
        message.setdefault("reasoning_content", reasoning)
    return message


Messages = Annotated[
    list[Annotated[Message, PlainValidator(_read_message, ChatMessage | AssistantMessage)]],
    Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
]
