"""`thinking_budget`: once a thought has spent it, masks make the model close the thought.

The closing tokens are drawn like any others, so they are streamed, billed and resumed like any others.
"""

from collections.abc import Iterable
from typing import NamedTuple

from model_runtime.request import ThinkingLimit
from model_runtime.sampling.bans import TokenSearch
from model_runtime.text.thought import ThoughtState
from slotwise_kernels.sampling import Draw


class ThinkingProgress(NamedTuple):
    thought: ThoughtState
    num_forced: int = 0  # how many of the closing tokens the output ends with


class ThinkingRule:
    """What the choices of one request share. Their progress is immutable, so that drafts can run ahead."""

    def __init__(self, limit: ThinkingLimit, search: TokenSearch) -> None:
        self._limit, self._token_bytes = limit, search.token_bytes
        self._mask_bytes = 4 * -(-len(search.token_bytes) // 32)
        self._continuations = sum(1 << token for token in search.continuation_bytes)

    def progress(self, output: Iterable[int]) -> ThinkingProgress:
        progress = ThinkingProgress(self._limit.markers.start)
        for token in output:
            progress = self.after(progress, token)
        return progress

    def after(self, progress: ThinkingProgress, token: int) -> ThinkingProgress:
        num_forced = progress.num_forced + 1 if token == self._forced(progress) else 0
        return ThinkingProgress(
            self._limit.markers.after(progress.thought, self._token_bytes[token]), num_forced
        )

    def restrict(self, draw: Draw, progress: ThinkingProgress) -> None:
        """Narrow the draw's mask, if the budget is spent. A grammar that allows none of that has its way."""
        forced = self._forced(progress)
        if forced is None and not self._is_spent(progress.thought):
            return
        allowed = self._continuations if forced is None else 1 << forced
        if draw.mask is not None:
            allowed &= int.from_bytes(draw.mask, "little")
        if allowed:
            draw.mask = allowed.to_bytes(self._mask_bytes, "little")
            if forced is not None:
                draw.bias = None  # `logit_bias` and `bad_words` cannot keep a thought open

    def _is_spent(self, thought: ThoughtState) -> bool:
        return thought.phase == "inside" and thought.num_tokens >= self._limit.budget

    def _forced(self, progress: ThinkingProgress) -> int | None:
        """The closing token that is due. A character that has begun is finished first, byte by byte."""
        thought, num_forced = progress
        closing = self._limit.closing_tokens
        if num_forced:
            return closing[num_forced] if num_forced < len(closing) else None
        if not self._is_spent(thought) or (self._continuations and thought.is_within_character):
            return None
        return closing[0]
