"""Tokenize plain prompts (text, token ids or a mixture), and hold every prompt to the window."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from model_runtime.context import ANCHOR_TOKENS, ContextPolicy, resolve_context
from model_runtime.errors import InvalidRequest
from model_runtime.request import Picture
from model_runtime.settings import Settings
from serve_app.generation.token_memo import Memo
from serve_app.generation.tokenizing import Codec, collect, encode_slices

MAX_MIXED_STRINGS = 4096  # each costs a call to the tokenizer

PromptContent = str | list[Any]
"""Text, or a list of token ids and texts. The ids are checked against the model's vocabulary later."""


@dataclass(frozen=True, slots=True)
class PlainPrompts:
    """Prompts to continue as they are, without a chat template."""

    contents: Sequence[PromptContent]
    param: str  # the field that errors name
    echo: bool = False  # the response repeats the prompts, so it needs them as text
    score: bool = False  # if log probabilities are on, report those of the prompts too


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    sent_text: str | None = None  # None if it was not sent as text, or was truncated
    decoded_text: str = ""  # the tokens as text, only for `PlainPrompts.echo`
    default_keep: int = ANCHOR_TOKENS  # `n_keep`, unless the request sets it
    truncated_tokens: int = 0  # that the model does not see as it begins to answer
    truncated_messages: Sequence[tuple[int, int]] = ()  # of a chat, as the first and the last of each run
    checkpoints: tuple[int, ...] = ()  # as in `GenerationRequest`, as is the next
    pictures: tuple[Picture, ...] = ()

    @property
    def text(self) -> str:
        return self.decoded_text if self.sent_text is None else self.sent_text


class PromptLimit:
    """How long a request's prompts may be, and what happens to longer ones."""

    def __init__(self, settings: Settings, window: int, max_prompt_tokens: int, memo: Memo) -> None:
        self.settings, self.window = settings, window
        self.n_ctx = min(settings.n_ctx or window, window)
        self.may_truncate = settings.truncation == "auto"
        self.may_shift = settings.truncation == "shift" and settings.context_shift
        self.max_tokens = max(self.n_ctx, max_prompt_tokens) if self.may_shift else self.n_ctx
        self.memo = memo if self.may_shift else None

    def exceeded(self, param: str, num_tokens: int | None) -> InvalidRequest:
        size = "far more tokens" if num_tokens is None else f"{num_tokens} tokens"
        if self.may_shift:
            advice = "That is the server's --max-prompt-tokens, which holds even with shifts."
        elif self.may_truncate:
            advice = "That is without every turn that can be dropped."
        elif self.settings.truncation == "shift":
            advice = 'With `context_shift` false, `truncation: "shift"` cannot work.'
        else:
            advice = 'Shorten it, or set `truncation` to "shift" or "auto".'
        message = (
            f"This model's maximum context length is {self.max_tokens} tokens, but the prompt has {size}."
        )
        return InvalidRequest(f"{message} {advice}", param, "context_length_exceeded")

    def shifted_out(self, num_tokens: int, default_keep: int = ANCHOR_TOKENS) -> range:
        """The positions that the last of a prompt's tokens no longer sees."""
        policy, _ = resolve_context(self.settings, self.window, num_tokens, default_keep)
        return range(policy.n_keep, policy.n_keep + policy.dropped(num_tokens - 1))


def encode_plain(given: PlainPrompts, codec: Codec, limit: PromptLimit) -> list[Prompt]:
    prompts = [_encode_one(content, given.param, codec, limit) for content in given.contents]
    return [replace(p, decoded_text=codec.decode(p.tokens)) for p in prompts] if given.echo else prompts


def encode_mixed(
    codec: Codec, content: PromptContent, param: str, add_special: bool, memo: Memo | None = None
) -> Iterator[list[int]]:
    """As in llama.cpp, a beginning-of-text token is added only before text, never before ids."""
    parts: list[Any] = [content] if isinstance(content, str) else content
    strings = [index for index, part in enumerate(parts) if isinstance(part, str)]
    if len(strings) > MAX_MIXED_STRINGS:
        raise InvalidRequest(f"`{param}` may mix at most {MAX_MIXED_STRINGS} strings with its ids.", param)
    start = 0
    for index in [*strings, len(parts)]:
        if ids := parts[start:index]:
            codec.check_ids(ids, param)
            yield ids
        if index < len(parts):
            is_start = add_special and index == 0
            pieces = encode_slices(codec.backend, parts[index], is_start, memo)
            yield from codec.with_start(pieces) if is_start else pieces
        start = index + 1


def truncation_target(n_ctx: int) -> int:
    """A shortened prompt leaves room for the start of an answer."""
    return n_ctx - n_ctx // 8


def truncate_tokens(tokens: list[int], policy: ContextPolicy) -> list[int]:
    """Drop tokens after `n_keep` in large steps, so that a growing prompt keeps its cached prefix."""
    room = max(1, truncation_target(policy.n_ctx) - policy.n_keep)
    step = max(1, room // 2)
    excess = len(tokens) - policy.n_keep - room
    return tokens[: policy.n_keep] + tokens[policy.n_keep + -(-excess // step) * step :]


def _encode_one(content: PromptContent, param: str, codec: Codec, limit: PromptLimit) -> Prompt:
    pieces = encode_mixed(codec, content, param, add_special=True, memo=limit.memo)
    tokens = (
        [t for piece in pieces for t in piece] if limit.may_truncate else collect(pieces, limit.max_tokens)
    )
    if tokens is None or (len(tokens) > limit.max_tokens and not limit.may_truncate):
        raise limit.exceeded(param, len(tokens) if tokens else None)
    if len(tokens) > limit.max_tokens:
        kept = truncate_tokens(tokens, resolve_context(limit.settings, limit.window, len(tokens))[0])
        return Prompt(kept, truncated_tokens=len(tokens) - len(kept))

    if not tokens:
        # Empty text asks for the start of a document.
        start = codec.vocabulary.pretrained.bos_token_id
        start = min(codec.vocabulary.eos_ids, default=None) if start is None else start
        if content != "" or start is None:
            raise InvalidRequest(f"`{param}` holds no tokens.", param)
        tokens = [start]
    return Prompt(
        tokens,
        content if isinstance(content, str) else None,
        truncated_tokens=len(limit.shifted_out(len(tokens))),
    )
