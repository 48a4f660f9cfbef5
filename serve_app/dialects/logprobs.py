"""Log probabilities, as each dialect writes them."""

import math
from collections.abc import Sequence
from typing import Any

from model_runtime.request import TokenLogprobs

_FLOOR = -9999.0  # OpenAI's stand-in for a probability of zero, since JSON has no infinity


def finite(logprob: float) -> float:
    return logprob if logprob > _FLOOR else _FLOOR


def token_text(piece: bytes) -> str:
    """Part of a character is spelled out as OpenAI does, which keeps different tokens apart."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(token_bytes: Sequence[bytes], scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        piece = token_bytes[token]
        return {"token": token_text(piece), "logprob": finite(logprob), "bytes": list(piece)}

    content = [entry(s.token, s.logprob) | {"top_logprobs": [entry(*top) for top in s.top]} for s in scores]
    return {"content": content, "refusal": None}


def llama_logprobs(
    token_bytes: Sequence[bytes], scores: Sequence[TokenLogprobs], as_probabilities: bool
) -> list[dict[str, Any]]:
    key = "prob" if as_probabilities else "logprob"

    def entry(token: int, logprob: float) -> dict[str, Any]:
        piece = token_bytes[token]
        value = math.exp(finite(logprob)) if as_probabilities else finite(logprob)
        return {"id": token, "token": token_text(piece), "bytes": list(piece), key: value}

    return [entry(s.token, s.logprob) | {f"top_{key}s": [entry(*top) for top in s.top]} for s in scores]


class CompletionLogprobs:
    """The parallel lists of /v1/completions for one choice, with offsets that run on from chunk to chunk."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.offset = 0  # in characters
        self._token_bytes = token_bytes
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add_unscored(self, token: int) -> None:
        """A prompt's first token, which nothing predicts."""
        self._add(token, None, None)

    def add(self, scores: Sequence[TokenLogprobs]) -> None:
        for score in scores:
            top: dict[str, float] = {}
            # The chosen token is always among them. Of two that are spelled alike, the likelier stays.
            for token, logprob in (*score.top, (score.token, score.logprob)):
                top.setdefault(token_text(self._token_bytes[token]), finite(logprob))
            self._add(score.token, finite(score.logprob), top)

    def take(self) -> dict[str, Any]:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, token: int, logprob: float | None, top: dict[str, float] | None) -> None:
        piece = self._token_bytes[token]
        self._rows.append((token_text(piece), logprob, top, self.offset))
        self.offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # bytes that begin a character
