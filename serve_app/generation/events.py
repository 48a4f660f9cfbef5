"""What `GenerationService` gives back. Those made for every token are not frozen, which would be slower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from model_runtime.request import Finish, TokenLogprobs


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class ToolCall:
    """A call begins. `index` counts the calls of its choice."""

    index: int
    name: str


@dataclass(slots=True)
class ToolArguments:
    """More of the JSON text of a call's arguments."""

    index: int
    text: str


Content = Text | Reasoning | ToolCall | ToolArguments


@dataclass(frozen=True, slots=True, kw_only=True)
class End:
    """Why a choice ended, and under which values it ran."""

    finish: Finish
    seed: int
    truncated_tokens: int
    truncated_messages: Sequence[tuple[int, int]]
    adjusted: Mapping[str, int]  # each setting that was clamped, with the value in force
    tokens: Sequence[int] | None  # the whole output, if `return_tokens` asked for it
    num_tool_calls: int
    ends_with_tool_call: bool  # and that call is complete


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens of a whole request. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int = 0  # those of `output_tokens` that lie within a thought


@dataclass(slots=True)
class Update:
    """The events of one choice that arrived together. Prompt `p` has the choices from `p * n`."""

    choice: int
    content: list[Content]
    text: str  # the output as the model wrote it, before reasoning and tool calls were set apart
    tokens: Sequence[int]
    logprobs: Sequence[TokenLogprobs]  # one for each token, if asked for
    prompt_logprobs: Sequence[TokenLogprobs]  # from the prompt's second token on, in a choice's first update
    end: End | None = None  # in a choice's last update
    usage: Usage | None = None  # in the request's last update
