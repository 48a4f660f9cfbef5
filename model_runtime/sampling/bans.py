"""Biases and bans: `logit_bias`, the end-of-text tokens and `bad_words`."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from model_runtime.errors import InvalidRequest
from model_runtime.sampling.chain import bounded
from model_runtime.settings import Settings
from slotwise_kernels.sampling import Edits

BANNING_BIAS = -100.0
MAX_BAD_WORD_BYTES = 16 * 1024  # in all

WordPrefixes = frozenset[bytes]
"""The prefixes of bad words with which the output currently ends."""


class TokenSearch:
    """Finds tokens by their text."""

    def __init__(self, token_bytes: Sequence[bytes], control_ids: frozenset[int] = frozenset()) -> None:
        self.token_bytes, self.control_ids = token_bytes, control_ids
        self.containing_any = lru_cache(maxsize=16)(self._containing_any)

    def _containing_any(self, texts: tuple[str, ...]) -> NDArray[np.bool_]:
        joined, tokens, lengths, ends = self._joined
        found = np.zeros(len(ends), bool)
        places = []
        for text in {encoded(text) for text in texts if text}:
            too_short = bisect_left(lengths, len(text))
            place = joined.find(text, ends[too_short - 1] if too_short else 0)
            while place >= 0:
                places.append(place)
                place = joined.find(text, place + len(text))
        found[tokens[np.searchsorted(ends, places, side="right")]] = True
        return found

    def starting_with(self, text: bytes) -> NDArray[np.int32]:
        texts, tokens = self.in_order
        return tokens[bisect_left(texts, text) : bisect_left(texts, text + b"\xff\xff")]

    @cached_property
    def in_order(self) -> tuple[list[bytes], NDArray[np.int32]]:
        tokens = sorted(range(len(self.token_bytes)), key=self.token_bytes.__getitem__)
        return [self.token_bytes[token] for token in tokens], np.array(tokens, np.int32)

    @cached_property
    def continuation_bytes(self) -> list[int]:
        """The tokens that are one byte of a UTF-8 character, other than its first."""
        texts = enumerate(self.token_bytes)
        return [token for token, text in texts if len(text) == 1 and 0x80 <= text[0] < 0xC0]

    @cached_property
    def _joined(self) -> tuple[bytes, NDArray[np.intp], NDArray[np.int64], NDArray[np.int64]]:
        """All tokens' texts, shortest first, so that a search can skip most. Their ids, lengths and ends."""
        lengths = np.array([len(text) for text in self.token_bytes], np.int64)
        tokens = lengths.argsort()
        # No UTF-8 text holds 0xff, so none is found across two tokens.
        joined = b"\xff".join(self.token_bytes[token] for token in tokens.tolist())
        return joined, tokens, lengths[tokens], np.cumsum(lengths[tokens] + 1)


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Bans:
    """A request's biases at any point of its output.

    A bad word is banned as text, however it is spelled in tokens: any token that completes it is banned.
    Control tokens, and the `markers` around reasoning and tool calls, are banned only by their whole
    spelling. Otherwise the bad word "end" would ban <|im_end|>, and no turn could end.
    """

    def __init__(
        self,
        settings: Settings,
        eos_ids: Iterable[int],
        search: TokenSearch,
        markers: frozenset[int] = frozenset(),
    ) -> None:
        self._search, self._eos_ids, self._markers = search, np.array(sorted(eos_ids), np.int32), markers
        biases: dict[int, float] = {}
        for token, bias in settings.logit_bias:
            if not 0 <= token < len(search.token_bytes):
                raise InvalidRequest(
                    f"logit_bias names token {token}, but ids run from 0 to {len(search.token_bytes) - 1}",
                    "logit_bias",
                )
            biases[token] = bounded(biases.get(token, 0.0) + bias)
        biases |= {token: -math.inf for token, bias in settings.logit_bias if bias <= BANNING_BIAS}

        words = {encoded(word) for word in settings.bad_words if word}
        if sum(map(len, words)) > MAX_BAD_WORD_BYTES:
            raise InvalidRequest(f"bad_words may hold {MAX_BAD_WORD_BYTES} bytes in all", "bad_words")
        self._words = sorted(word for word in words if len(word) > 1)
        if words:
            search.in_order  # noqa: B018 (sorted here, and not for the first draw)
            self._is_text = np.ones(len(search.token_bytes), bool)
            self._is_text[list(search.control_ids | markers)] = False
            for token in search.containing_any(settings.bad_words).nonzero()[0].tolist():
                if self._is_text[token] or search.token_bytes[token] in words:
                    biases[token] = -math.inf
        self._always = Edits(np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32))
        self._recent: dict[tuple[WordPrefixes, bool], Edits | None] = {}

    @property
    def follow_text(self) -> bool:
        """Whether the bans depend on the output so far."""
        return bool(self._words)

    def prefixes_after(self, prefixes: WordPrefixes, token: int) -> WordPrefixes:
        if token in self._markers:
            return frozenset()
        if token in self._search.control_ids:  # it is left out of the output, so the text around it joins
            return prefixes
        text = self._search.token_bytes[token]
        tails = [start + text for start in prefixes] + [text[i:] for i in range(len(text))]
        return frozenset(tail for tail in tails if tail and self._longer_words(tail))

    def _longer_words(self, start: bytes) -> range:
        """The places in `_words` of those that begin with `start`, and go on. No UTF-8 text holds 0xff."""
        return range(bisect_right(self._words, start), bisect_left(self._words, start + b"\xff"))

    def edits(self, prefixes: WordPrefixes, ban_eos: bool) -> Edits | None:
        key = (prefixes, ban_eos)
        try:
            return self._recent[key]
        except KeyError:
            if len(self._recent) >= 64:
                self._recent.clear()
        banned = [self._eos_ids if ban_eos else self._eos_ids[:0]]
        if prefixes:
            completes = np.zeros_like(self._is_text)
            words = self._words
            for ending in {words[at][len(start) :] for start in prefixes for at in self._longer_words(start)}:
                completes[self._search.starting_with(ending)] = True
            banned.append(np.flatnonzero(completes & self._is_text).astype(np.int32))
        edits = self._recent[key] = self._with_bans(np.concatenate(banned))
        return edits

    def _with_bans(self, banned: NDArray[np.int32]) -> Edits | None:
        tokens, values = self._always
        if not len(banned):
            return self._always if len(tokens) else None
        tokens, first = np.unique(np.concatenate((banned, tokens), dtype=np.int32), return_index=True)
        return Edits(tokens, np.concatenate((np.full(len(banned), -np.inf, np.float32), values))[first])
