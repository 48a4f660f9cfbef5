"""A response of the Responses API, and the events of its stream."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from serve_app.dialects.logprobs import ChatLogprob
from serve_app.dialects.report import CompletionTokensDetails, Reported

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[None]
    logprobs: list[ChatLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class _OutputItem(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(_OutputItem):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(_OutputItem):
    type: Literal["reasoning"]
    summary: list[None]
    content: list[ReasoningText]


class OutputFunctionCall(_OutputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: CompletionTokensDetails
    total_tokens: int


class ResponseObject(Reported):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    store: bool
    # The rest repeat the request.
    instructions: str | None
    previous_response_id: str | None
    metadata: dict[str, str]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[Literal["format"], dict[str, Any]]
    reasoning: dict[Literal["effort", "summary"], str | None]
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    truncation: Literal["auto", "disabled"]
    service_tier: Literal["default", "flex"]


class ResponseEvent(TypedDict):
    """`type` says which of the other fields it has."""

    type: str
    sequence_number: int
    response: NotRequired[ResponseObject]
    output_index: NotRequired[int]
    item: NotRequired[OutputItem]
    item_id: NotRequired[str]
    content_index: NotRequired[int]
    part: NotRequired[OutputText | ReasoningText]
    delta: NotRequired[str]
    text: NotRequired[str]
    logprobs: NotRequired[list[ChatLogprob]]
    name: NotRequired[str]
    arguments: NotRequired[str]
