"""What the penalties and DRY need to know of the history.

Both states are immutable: `after` returns a new one. So choices can share the state after their prompt, and
a rejected draft leaves nothing to undo.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from model_runtime.sampling.chain import bounded
from model_runtime.settings import Settings
from slotwise_kernels.sampling import LOGIT_LIMIT, Edits

Tokens = NDArray[np.int32]


def _latest(tokens: Sequence[int], count: int) -> Tokens:
    return np.array(tokens[max(len(tokens) - count, 0) :], np.int32)


def _appended(array: NDArray[np.generic], value: int) -> NDArray:  # type: ignore[type-arg]
    longer = np.empty(len(array) + 1, array.dtype)
    longer[:-1] = array
    longer[-1] = value
    return longer


@dataclass(frozen=True, slots=True)
class SeenTokens:
    """The tokens that the penalties apply to, and how often each counts."""

    edits: Edits
    window: Tokens | None  # the latest tokens, if only those count
    window_size: int

    @staticmethod
    def of(prompt: Sequence[int], output: Sequence[int], settings: Settings, n_ctx: int) -> "SeenTokens":
        if settings.repeat_last_n is not None:
            size = n_ctx if settings.repeat_last_n < 0 else settings.repeat_last_n
            window = _latest([*prompt, *output], size)
            tokens, counts = np.unique(window, return_counts=True)
            return SeenTokens(Edits(tokens, counts.astype(np.float32)), window, size)
        # The prompt is subject to the repeat penalty alone, so its tokens count 0 times.
        generated = np.array(output, np.int32)
        tokens = np.union1d(np.array(prompt if settings.repeat_penalty != 1 else (), np.int32), generated)
        counts = np.bincount(np.searchsorted(tokens, generated), minlength=len(tokens))
        return SeenTokens(Edits(tokens, counts.astype(np.float32)), None, 0)

    def after(self, token: int) -> "SeenTokens":
        tokens, counts = self.edits
        index = tokens.searchsorted(np.int32(token))
        if index < len(tokens) and tokens[index] == token:
            counts = counts.copy()
            counts[index] += 1
        else:
            tokens = np.concatenate((tokens[:index], (token,), tokens[index:]), dtype=np.int32)
            counts = np.concatenate((counts[:index], (1,), counts[index:]), dtype=np.float32)
        if self.window is None:
            return SeenTokens(Edits(tokens, counts), None, 0)
        window = _appended(self.window, token)
        if len(window) > self.window_size:
            index, window = tokens.searchsorted(window[0]), window[1:]
            counts[index] -= 1
            if not counts[index]:
                remaining = counts > 0
                tokens, counts = tokens[remaining], counts[remaining]
        return SeenTokens(Edits(tokens, counts), window, self.window_size)


@dataclass(frozen=True, slots=True)
class DryRule:
    settings: Settings
    window_size: int
    breakers: NDArray[np.bool_]  # [vocab]: whether a token's text holds a sequence breaker

    def penalties(self, lengths: Tokens) -> NDArray[np.float32]:
        excess = lengths - self.settings.dry_allowed_length
        logs = math.log(bounded(self.settings.dry_multiplier)) + excess * math.log(self.settings.dry_base)
        return np.exp(np.minimum(logs, math.log(LOGIT_LIMIT))).astype(np.float32)


@dataclass(frozen=True, slots=True)
class Repeats:
    """DRY's state. The `matches[i]` tokens before `window[i]` equal the latest ones, and hold no breaker."""

    rule: DryRule
    window: Tokens
    matches: Tokens

    @staticmethod
    def of(history: Sequence[int], rule: DryRule) -> "Repeats":
        window = _latest(history, rule.window_size)
        breaks = np.flatnonzero(rule.breakers[window])
        unbroken = len(window) - 1 - breaks[-1] if len(breaks) else len(window)
        # Read backwards, a match with the history's end is a match with its start.
        backwards = _prefix_matches(window[::-1].tolist())
        return Repeats(rule, window, np.minimum(backwards[:0:-1], unbroken).astype(np.int32))

    def after(self, token: int) -> "Repeats":
        matches = np.zeros(len(self.window) + 1, np.int32)
        if not self.rule.breakers[token]:
            np.add(self.matches, 1, out=matches[1:], where=self.window == token)
        window = _appended(self.window, token)
        if len(window) > self.rule.window_size:
            window, matches = window[1:], matches[1:]
        return Repeats(self.rule, window, matches)

    @property
    def edits(self) -> Edits | None:
        allowed = min(self.rule.settings.dry_allowed_length, len(self.window))
        (places,) = (self.matches >= allowed).nonzero()
        if not len(places):
            return None
        # A match may have begun among tokens that have since left the window.
        tokens, lengths = self.window[places], np.minimum(self.matches[places], places).astype(np.int32)
        by_token = np.empty(len(self.rule.breakers), np.int32)  # only entries of `tokens` are touched
        by_token[tokens] = 0
        np.maximum.at(by_token, tokens, lengths)
        lengths = by_token[tokens]
        by_token[tokens] = places  # one of each token's places stays
        chosen = (by_token[tokens] == places) & (lengths >= allowed) & ~self.rule.breakers[tokens]
        return Edits(tokens[chosen], self.rule.penalties(lengths[chosen]))


def _prefix_matches(tokens: list[int]) -> list[int]:
    """The Z algorithm: for each i from 1 to len(tokens), how far `tokens[i:]` equals `tokens`."""
    size = len(tokens)
    lengths = [0] * (size + 1)
    start = end = 0  # the match that reaches furthest
    for i in range(1, size):
        length = min(end - i, lengths[i - start]) if i < end else 0
        while i + length < size and tokens[length] == tokens[i + length]:
            length += 1
        lengths[i] = length
        if i + length > end:
            start, end = i, i + length
    return lengths
