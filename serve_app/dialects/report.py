"""What every dialect tells about a finished generation: usage, timings, the finish reason and our report."""

from collections.abc import Mapping, Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from model_runtime.request import StopReason
from serve_app.dialects.fields import Unchecked
from serve_app.generation.events import End, Usage

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(TypedDict):
    """llama.cpp's timings. `prompt_n` counts the tokens that were computed, and `cache_n` the others."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    queue_ms: float


class Report(TypedDict):
    """`adjusted` has each value that was clamped, and `ignored` each field that had no effect."""

    seed: int
    stop_reason: StopReason
    shifts: int
    dropped_tokens: int
    truncated_tokens: int
    truncated_messages: Sequence[tuple[int, int]]
    adjusted: Mapping[str, int]
    ignored: list[str]
    replica: str
    tokens: NotRequired[Unchecked[Sequence[int]]]


class Reported(TypedDict, total=False):
    """The two fields of a response, or of a stream's last event, that describe a finished choice."""

    timings: Timings
    slotwise: Report


def finish_reason(end: End) -> FinishReason:
    if end.finish.reason not in ("eos", "stop"):
        return "length"
    return "tool_calls" if end.ends_with_tool_call else "stop"


def token_usage(usage: Usage) -> TokenUsage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def reported(end: End, ignored: list[str]) -> Reported:
    finish, computed = end.finish, end.finish.prompt_tokens - end.finish.cached_tokens
    timings: Timings = {
        "cache_n": finish.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": round(finish.prompt_s * 1000, 3),
        "prompt_per_token_ms": _ratio(finish.prompt_s * 1000, computed),
        "prompt_per_second": _ratio(computed, finish.prompt_s),
        "predicted_n": finish.output_tokens,
        "predicted_ms": round(finish.output_s * 1000, 3),
        "predicted_per_token_ms": _ratio(finish.output_s * 1000, finish.output_tokens),
        "predicted_per_second": _ratio(finish.output_tokens, finish.output_s),
        "queue_ms": round(finish.queue_s * 1000, 3),
    }
    report: Report = {
        "seed": end.seed,
        "stop_reason": finish.reason,
        "shifts": finish.shifts,
        "dropped_tokens": finish.dropped_tokens,
        "truncated_tokens": end.truncated_tokens,
        "truncated_messages": end.truncated_messages,
        "adjusted": end.adjusted,
        "ignored": ignored,
        "replica": finish.replica,
    }
    if end.tokens is not None:
        report["tokens"] = end.tokens
    return {"timings": timings, "slotwise": report}


def _ratio(amount: float, per: float) -> float:
    return round(amount / per, 3) if amount > 0 and per > 0 else 0.0
