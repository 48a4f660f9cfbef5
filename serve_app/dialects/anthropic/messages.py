"""POST /v1/messages and POST /v1/messages/count_tokens"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NotRequired

from pydantic import BaseModel
from pydantic_core import from_json
from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from model_runtime.request import TokenLogprobs
from serve_app.dialects.anthropic.errors import ANTHROPIC_ERRORS
from serve_app.dialects.anthropic.request import MessagesRequest
from serve_app.dialects.generating import Writer, answer, count_prompt
from serve_app.dialects.items import Item, Items
from serve_app.dialects.logprobs import ChatLogprob, chat_logprobs
from serve_app.dialects.report import Reported
from serve_app.generation.events import End, Update
from serve_app.generation.service import Generation
from serve_app.http.context import RequestContext
from serve_app.http.encoding import encode_json, encode_large_named_event, encode_named_event
from serve_app.http.routing import Routes

routes = Routes()

Event = dict[str, Any]
StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]

_STOP_REASONS: dict[str, StopReason] = {
    "eos": "end_turn",
    "stop": "stop_sequence",
    "context_full": "model_context_window_exceeded",
}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # it is never checked, but some clients drop a thought that has none


class OutputBlock(TypedDict):
    """`type` says which of the other fields it has."""

    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]


class MessageUsage(TypedDict):
    """`input_tokens` leaves out those that were read from the cache."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageResponse(Reported):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    logprobs: NotRequired[list[ChatLogprob]]


class MessageEvent(Reported):
    """`type` says which of the other fields it has."""

    type: str
    message: NotRequired[MessageResponse]
    index: NotRequired[int]
    content_block: NotRequired[OutputBlock]
    delta: NotRequired[dict[str, str | None]]
    usage: NotRequired[MessageUsage]
    logprobs: NotRequired[list[ChatLogprob]]


@routes.post(
    "/v1/messages", MessagesRequest, MessageResponse,
    events=MessageEvent, model=ModelKind.GENERATING, metered=True, id_prefix="msg_", errors=ANTHROPIC_ERRORS,
)  # fmt: skip
async def create_message(context: RequestContext, body: MessagesRequest) -> None:
    """Answer a conversation, as Anthropic does."""
    context.response.headers["request-id"] = context.id
    await answer(context, body, lambda *arguments: _MessageWriter(context, *arguments), stream=body.stream)


class TokenCount(BaseModel):
    input_tokens: int


@routes.post(
    "/v1/messages/count_tokens",
    MessagesRequest,
    TokenCount,
    model=ModelKind.GENERATING,
    errors=ANTHROPIC_ERRORS,
)
async def count_tokens(context: RequestContext, body: MessagesRequest) -> TokenCount:
    """Count the tokens of a conversation's prompt."""
    return TokenCount(input_tokens=await count_prompt(context, body.to_input()))


class _MessageWriter(Writer):
    encode_event = staticmethod(encode_named_event)

    def __init__(self, context: RequestContext, body: MessagesRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._context, self._blocks, self._has_begun = context, Items(), False
        self._logprobs: list[TokenLogprobs] = []

    def events(self, update: Update) -> list[Event]:
        events: list[Event] = []
        if not self._has_begun:  # not before, since only the replica knows how much of the prompt was cached
            self._has_begun = True
            events.append({"type": "message_start", "message": self._message([], output_tokens=0)})
        self._logprobs += update.logprobs
        for change, block in self._blocks.extend_with(update.content):
            if change == "open":
                events.append(
                    {
                        "type": "content_block_start",
                        "index": block.index,
                        "content_block": self._written(block),
                    }
                )
            elif change == "grow":
                kind, field = _DELTAS[block.kind]
                events.append(_delta(block, {"type": kind, field: block.pieces[-1]}))
            else:
                events += _closing(block)
        if update.end and self._blocks:
            events += _closing(self._blocks[-1])
        return events

    async def last_events(self) -> bytes:
        def encode() -> bytes:
            end = self.generation.ends[0]
            usage = self._usage(end.finish.output_tokens)
            last = {"type": "message_delta", "delta": _stop(end), "usage": usage, **self._extras()}
            return encode_large_named_event(last) + encode_named_event({"type": "message_stop"})

        return await self._context.in_thread(encode) if self.has_logprobs else encode()

    def whole(self, choices: list[Update]) -> dict[str, Any]:
        self.events(choices[0])
        end = self.generation.ends[0]
        message = self._message([self._written(block) for block in self._blocks], end.finish.output_tokens)
        return message | _stop(end) | self._extras()

    def _message(self, content: list[dict[str, Any]], output_tokens: int) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(output_tokens),
        }

    def _usage(self, output_tokens: int) -> MessageUsage:
        generation = self.generation
        cached = generation.usage().cached_tokens if generation.finished else generation.cached_tokens
        return {
            "input_tokens": len(self.plan.prompts[0].tokens) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output_tokens,
        }

    def _extras(self) -> dict[str, Any]:
        logprobs = chat_logprobs(self.token_bytes, self._logprobs)["content"]
        return {**self.report(), **({"logprobs": logprobs} if self.has_logprobs else {})}

    def _written(self, block: Item) -> dict[str, Any]:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text,
                "signature": _SIGNATURE if block.pieces else "",
            }
        call_id = f"toolu_{self.id.removeprefix('msg_')}{block.index:x}"
        return {"type": "tool_use", "id": call_id, "name": block.name, "input": _arguments(block.text)}


def _delta(block: Item, delta: dict[str, str]) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _closing(block: Item) -> Iterator[Event]:
    if block.kind == "reasoning":
        yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
    yield {"type": "content_block_stop", "index": block.index}


def _stop(end: End) -> dict[str, str | None]:
    reason = _STOP_REASONS.get(end.finish.reason, "max_tokens")
    if end.ends_with_tool_call and reason in ("end_turn", "stop_sequence"):
        reason = "tool_use"
    return {
        "stop_reason": reason,
        "stop_sequence": end.finish.stop_text if reason == "stop_sequence" else None,
    }


def _arguments(text: str) -> Any:
    """Of a call that was cut short, the keys that are complete."""
    with suppress(ValueError):
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
        encode_json(arguments)  # fails on a number too large for a float
        return arguments
    return {}
