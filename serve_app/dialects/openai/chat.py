"""POST /v1/chat/completions"""

import secrets
from collections.abc import Iterator
from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from model_runtime.models.kind import ModelKind
from serve_app.dialects.fields import TEXT_ONLY, Unchecked, Unsupported, refused
from serve_app.dialects.generating import answer
from serve_app.dialects.logprobs import ChatLogprobs, chat_logprobs
from serve_app.dialects.openai.conversation import ConversationFields
from serve_app.dialects.openai.writer import OpenAIBody, OpenAIChunk, OpenAIResponse, OpenAIWriter
from serve_app.dialects.report import FinishReason, finish_reason
from serve_app.generation.chat.conversation import Chat
from serve_app.generation.events import Content, Reasoning, Text, ToolCall, Update
from serve_app.generation.planning import Plan
from serve_app.generation.service import Generation
from serve_app.http.context import RequestContext
from serve_app.http.routing import Routes

routes = Routes()


class ChatRequest(ConversationFields, OpenAIBody):
    takes_pictures = True

    audio: Annotated[Unsupported, refused(TEXT_ONLY)] = None
    modalities: Annotated[Unsupported, refused(TEXT_ONLY, unless=["text"])] = None
    web_search_options: Annotated[Unsupported, refused("this server reaches nothing outside")] = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"

    def to_input(self) -> Chat:
        return self.to_chat(separate_reasoning=self.reasoning_format != "none")

    def unused_parts(self, plan: Plan) -> tuple[Iterator[str], list[str]]:
        assert plan.conversation
        variables = (f"chat_template_kwargs.{name}" for name in plan.conversation.unused_variables)
        return variables, [] if plan.uses_effort(self.spellings()) else ["reasoning_effort"]


class FunctionCall(TypedDict):
    name: NotRequired[str]
    arguments: str


class ChatToolCall(TypedDict):
    """In a stream, a call's first piece has its `id`, `type` and name, and every piece has its `index`."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class ReplyMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str
    tool_calls: list[ChatToolCall]


class ChatChoice(TypedDict):
    index: int
    message: ReplyMessage
    logprobs: Unchecked[ChatLogprobs | None]
    finish_reason: FinishReason


class ChatResponse(OpenAIResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatChunkChoice(TypedDict):
    index: int
    delta: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunk(OpenAIChunk):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


@routes.post(
    "/v1/chat/completions", ChatRequest, ChatResponse,
    events=ChatChunk, model=ModelKind.GENERATING, metered=True, id_prefix="chatcmpl",
)  # fmt: skip
async def chat_completions(context: RequestContext, body: ChatRequest) -> None:
    """Answer a conversation, with tools, reasoning and structured output."""
    await answer(context, body, _ChatWriter, stream=body.stream)


class _ChatWriter(OpenAIWriter):
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._without_role = set(range(self.plan.num_choices))

    def streamed_choices(self, update: Update) -> list[ChatChunkChoice]:
        index, end = update.choice, update.end
        deltas = list(map(_delta, update.content))
        if update.logprobs and not deltas:
            deltas = [{}]
        if index in self._without_role:
            # The role has its own chunk, or OpenAI's client would count the first log probabilities twice.
            self._without_role.remove(index)
            deltas.insert(0, {"role": "assistant", "content": None})
        choices: list[ChatChunkChoice] = [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas
        ]
        if update.logprobs:
            choices[-1]["logprobs"] = chat_logprobs(self.token_bytes, update.logprobs)
        if end:
            last: ReplyMessage = {} if end.num_tool_calls else {"content": ""}  # an empty answer is not null
            choices.append(
                {"index": index, "delta": last, "logprobs": None, "finish_reason": finish_reason(end)}
            )
        return choices

    def whole(self, choices: list[Update]) -> ChatResponse:
        written = [self._whole_choice(update) for update in choices]
        return ChatResponse(object="chat.completion", choices=written, **self.response_fields())

    def _whole_choice(self, update: Update) -> ChatChoice:
        assert update.end
        content = None if update.end.num_tool_calls else ""
        message: ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
        for event in update.content:
            if isinstance(event, Text):
                message["content"] = (message["content"] or "") + event.text
            elif isinstance(event, Reasoning):
                message["reasoning_content"] = message.get("reasoning_content", "") + event.text
            elif isinstance(event, ToolCall):
                message.setdefault("tool_calls", []).append(_new_call(event.name))
            else:
                message["tool_calls"][event.index]["function"]["arguments"] += event.text
        return {
            "index": update.choice,
            "message": message,
            "logprobs": chat_logprobs(self.token_bytes, update.logprobs) if self.has_logprobs else None,
            "finish_reason": finish_reason(update.end),
        }


def _delta(event: Content) -> ReplyMessage:
    if isinstance(event, Text):
        return {"content": event.text}
    if isinstance(event, Reasoning):
        return {"reasoning_content": event.text}
    if isinstance(event, ToolCall):
        return {"tool_calls": [{"index": event.index, **_new_call(event.name)}]}
    return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}


def _new_call(name: str) -> ChatToolCall:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": ""},
    }
