"""Log probabilities, as each dialect writes them."""

import math
from collections.abc import Sequence
from typing import Any, NotRequired

from typing_extensions import TypedDict

from model_runtime.request import TokenLogprobs
from serve_app.generation.workers import checked

_FLOOR = -9999.0  # OpenAI's stand-in for a probability of zero, since JSON has no infinity


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]
    refusal: None


class LlamaLogprob(TypedDict):
    """With `post_sampling_probs` it has `prob` and `top_probs` in place of their logarithms."""

    id: int
    token: str
    bytes: list[int]
    logprob: NotRequired[float]
    top_logprobs: NotRequired[list["LlamaLogprob"]]
    prob: NotRequired[float]
    top_probs: NotRequired[list["LlamaLogprob"]]


class CompletionLogprobs(TypedDict):
    """Parallel lists, with one item for each token. An echoed prompt's first token has null scores."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR


def token_text(piece: bytes) -> str:
    """Part of a character is spelled out as OpenAI does, which keeps different tokens apart."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(token_bytes: Sequence[bytes], scores: Sequence[TokenLogprobs]) -> ChatLogprobs:
    def entry(token: int, logprob: float) -> TopLogprob:
        piece = token_bytes[token]
        return {"token": token_text(piece), "logprob": finite(logprob), "bytes": list(piece)}

    content: list[ChatLogprob] = [
        {**entry(s.token, s.logprob), "top_logprobs": [entry(*top) for top in s.top]} for s in checked(scores)
    ]
    return {"content": content, "refusal": None}


def llama_logprobs(
    token_bytes: Sequence[bytes], scores: Sequence[TokenLogprobs], as_probabilities: bool
) -> list[LlamaLogprob]:
    key = "prob" if as_probabilities else "logprob"

    def entry(token: int, logprob: float) -> Any:
        piece = token_bytes[token]
        value = math.exp(finite(logprob)) if as_probabilities else finite(logprob)
        return {"id": token, "token": token_text(piece), "bytes": list(piece), key: value}

    return [
        entry(s.token, s.logprob) | {f"top_{key}s": [entry(*top) for top in s.top]} for s in checked(scores)
    ]


class CompletionLogprobsBuilder:
    """Gathers one choice's `CompletionLogprobs`, with offsets that run on from chunk to chunk."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.offset = 0  # in characters
        self._token_bytes = token_bytes
        self._lists = _empty_lists()

    def add_unscored(self, token: int) -> None:
        """A prompt's first token, which nothing predicts."""
        self._add(token, None, None)

    def add(self, scores: Sequence[TokenLogprobs]) -> None:
        for score in checked(scores):
            top: dict[str, float] = {}
            # The chosen token is always among them. Of two that are spelled alike, the likelier stays.
            for token, logprob in (*score.top, (score.token, score.logprob)):
                top.setdefault(token_text(self._token_bytes[token]), finite(logprob))
            self._add(score.token, finite(score.logprob), top)

    def take(self) -> CompletionLogprobs:
        lists, self._lists = self._lists, _empty_lists()
        return lists

    def _add(self, token: int, logprob: float | None, top: dict[str, float] | None) -> None:
        piece = self._token_bytes[token]
        self._lists["tokens"].append(token_text(piece))
        self._lists["token_logprobs"].append(logprob)
        self._lists["top_logprobs"].append(top)
        self._lists["text_offset"].append(self.offset)
        self.offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # bytes that begin a character


def _empty_lists() -> CompletionLogprobs:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
