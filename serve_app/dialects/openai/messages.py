"""OpenAI's chat messages, and their translation to the form that chat templates expect."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, TypeAdapter, ValidateAs

from model_runtime.errors import InvalidRequest
from serve_app.config.validation import FieldError, JsonObject, show, wrong_value
from serve_app.dialects.fields import TEXT_ONLY, Unchecked, Unsupported, refused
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


def _part_text(part: Any) -> str:
    checkpoint()
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "refusal":
        return RefusalPart.model_validate(part).refusal
    if isinstance(kind, str) and kind != "text":
        complaint = f"is of type {show(kind)}, but {TEXT_ONLY}, not images, audio or files"
        raise FieldError(complaint, "unsupported_content")
    return TextPart.model_validate(part).text


_PARTS = TypeAdapter(Annotated[list[Annotated[str, PlainValidator(_part_text)]], Field(fail_fast=True)])


def _content_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise wrong_value("a string or a list of content parts", content)
    return "\n".join(_PARTS.validate_python(content))


Content = Annotated[str, PlainValidator(_content_text, str | list[str | TextPart | RefusalPart])]


class PastFunctionCall(JsonObject):
    name: str = Field(max_length=MAX_CALL_NAME_CHARACTERS)
    arguments: Unchecked[str | dict[str, Any] | None] = None


class PastToolCall(JsonObject):
    type: Literal["function"] = "function"
    function: PastFunctionCall
    id: str = ""

    def for_template(self) -> dict[str, Any]:
        checkpoint()
        arguments = {} if self.function.arguments is None else self.function.arguments
        if isinstance(text := arguments, str):
            try:
                arguments = parse_json(text.encode() or b"{}")
            except InvalidRequest:
                arguments = text.strip()  # a call that was cut short is still part of the history
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class _BaseMessage(JsonObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    audio: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    images: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    function_call: Annotated[Unsupported, refused("use `tool_calls`")] = None
    name: str | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class ChatMessage(_BaseMessage):
    content: Content


class AssistantMessage(_BaseMessage):
    role: Literal["assistant"]
    refusal: str = ""
    reasoning: Unchecked[str | None] = None  # another name for `reasoning_content`; passed over unless text
    content: Content | None = None
    tool_calls: list[Annotated[Any, ValidateAs(PastToolCall, PastToolCall.for_template)]] | None = Field(
        None, fail_fast=True
    )


def _read_message(given: Any) -> Message:
    checkpoint()
    is_assistant = isinstance(given, dict) and given.get("role") == "assistant"
    sent = AssistantMessage.model_validate(given) if is_assistant else ChatMessage.model_validate(given)
    fields = vars(sent)
    message = {"role": sent.role, "content": fields["refusal"] if sent.content is None else sent.content}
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
