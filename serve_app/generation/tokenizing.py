"""Text to tokens and back, in bounded memory. All of it runs off the event loop."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from model_runtime.errors import InvalidRequest
from model_runtime.text.vocabulary import Vocabulary
from serve_app.config.validation import show
from serve_app.generation.token_memo import Memo, TokenMemo
from serve_app.generation.workers import checked, checkpoint

# A tokenizer needs over a hundred times its input in memory, so long text goes through it in slices,
# cut where no token can span the cut.
_SLICE_CHARACTERS = 64 * 1024
_LONGEST_SLICE = 8 * _SLICE_CHARACTERS
_CUTS = (re.compile(r"(?<=[^\W_])(?= \w)"), re.compile(r"(?<=\n)(?=\w)"))
_MEMO_CHARACTERS = 2048
_ANY_CUT = (re.compile("|".join(pattern.pattern for pattern in _CUTS)),)


def _without_word_cache(backend: Any) -> Any:
    """Turn off the tokenizer's word cache: each thread would fill one of about 5 MB, and never free it."""
    if resize := getattr(backend.model, "_resize_cache", None):
        resize(0)
    return backend


class Codec:
    """Encodes plain prompts, in which control tokens are real."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.memo = vocabulary, TokenMemo()
        self.backend = _without_word_cache(vocabulary.pretrained.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        probe = self.backend.encode("a", add_special_tokens=True)
        # What the tokenizer puts before every text: usually a beginning-of-text token, or nothing.
        self.start_ids: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return [token for piece in encode_slices(self.backend, text, add_special) for token in piece]

    def encode_continuation(self, text: str) -> tuple[int, ...]:
        """The tokens of `text` within an output, without the space that SentencePiece puts before a text."""
        context, tokens = self.encode("\n"), self.encode(f"\n{text}")
        return tuple(tokens[len(context) :] if tokens[: len(context)] == context else self.encode(text))

    def with_start(self, pieces: Iterator[list[int]]) -> Iterator[list[int]]:
        """The slices of a text, beginning with `start_ids` exactly once, whether it had them or not."""
        first, start = next(pieces), self.start_ids
        if first[: 2 * len(start)] == 2 * start:
            first = first[len(start) :]
        yield first if first[: len(start)] == start else start + first
        yield from pieces

    def count(self, text: str) -> int:
        return sum(map(len, encode_slices(self.backend, text)))

    def decode(self, tokens: Iterable[int]) -> str:
        text = bytearray()  # `join` would hold the GIL, and take 80 bytes for each token
        for token in checked(tokens):
            text += self.vocabulary.token_bytes[token]
        return text.decode(errors="replace")

    def check_ids(self, tokens: Iterable[Any], param: str) -> None:
        size = self.vocabulary.size
        for token in checked(tokens):
            if type(token) is not int or not 0 <= token < size:
                message = f"`{param}` holds {show(token)}, but token ids go from 0 to {size - 1}."
                raise InvalidRequest(message, param)


class ControlTokens:
    """Keeps control tokens that a sender typed apart from those that a chat template writes.

    `escape` swaps typed ones for placeholders before templating. `encode` then gives exactly the tokens that
    the text would have if they had never been control tokens, and leaves the template's own real.
    """

    def __init__(self, backend: Any, texts: Sequence[str]) -> None:
        self._backend = backend
        self._texts = [*texts, ""]
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self._pattern = re.compile(_trie_pattern(texts) or "(?!)")
        beginnings = {text[:end] for text in texts for end in range(1, len(text))}
        self._ends_in_beginning = re.compile(f"(?:{_trie_pattern(beginnings) or '(?!)'})\\Z").search
        self._longest = max(map(len, self._texts))
        # Two random marks that no sender can guess. `_typed` is all digits, so that it survives a template's
        # filters. `_real` renames the template's own control tokens after rendering.
        self._typed = str(10**24 + secrets.randbelow(10**24))
        self._real = f"<{secrets.token_hex(16)}:"
        self._placeholder = re.compile(self._typed + r"(\d+)_")

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, with every string and key made harmless."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, dict):
            return {self._escape_text(key): self.escape(item) for key, item in checked(value.items())}
        if isinstance(value, list):
            return [self.escape(item) for item in checked(value)]
        return value

    def restore(self, text: str) -> str:
        return self._placeholder.sub(lambda match: self._texts[int(match[1])], text)

    def encode(self, escaped: str, memo: Memo | None = None) -> Iterator[list[int]]:
        if self._typed not in escaped:
            yield from encode_slices(self._backend, escaped, memo=memo)
            return
        tokenizer, original_ids = self._renamed_tokenizer
        renamed = self._pattern.sub(lambda match: self._secret_name(match[0]), escaped)
        for piece in encode_slices(tokenizer, self.restore(renamed), memo=memo):
            yield [original_ids.get(token, token) for token in piece]

    def encode_as_text(self, text: str) -> list[int]:
        return [token for piece in self.encode(self._escape_text(text)) for token in piece]

    def _escape_text(self, text: str) -> str:
        text = self._pattern.sub(self._placeholder_for, text)
        # A template may join two strings, and with them two halves of a control token.
        stripped = text.rstrip()
        if self._ends_in_beginning(stripped, max(len(stripped) - self._longest, 0)):
            return f"{stripped}{self._typed}{self._numbers['']}_{text[len(stripped) :]}"
        return text

    def _placeholder_for(self, match: re.Match[str]) -> str:
        return f"{self._typed}{self._numbers[match[0]]}_"

    def _secret_name(self, text: str) -> str:
        return f"{self._real}{self._numbers[text]}>"

    @cached_property
    def _renamed_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer with secret names for its control tokens, and their original ids."""
        description = json.loads(self._backend.to_str())
        for added in description["added_tokens"]:
            if added["content"] in self._numbers:
                added["content"] = self._secret_name(added["content"])
        tokenizer = _without_word_cache(type(self._backend).from_str(json.dumps(description)))
        return tokenizer, {
            tokenizer.token_to_id(added["content"]): added["id"] for added in description["added_tokens"]
        }


def encode_slices(
    backend: Any, text: str, add_special: bool = False, memo: Memo | None = None
) -> Iterator[list[int]]:
    """At least one slice. With a `memo` they are short, and only new ones are tokenized."""

    def encode(piece: str, special: bool = False) -> list[int]:
        checkpoint()
        # Unlike `encode`, the batch call lets go of the GIL.
        return list(backend.encode_batch_fast([piece], add_special_tokens=special)[0].ids)

    def encode_after(piece: str) -> list[int]:
        """SentencePiece puts a space before a text, so a slice is encoded after the character before it."""
        context, tokens = encode(piece[0]), encode(piece)
        return tokens[len(context) :] if tokens[: len(context)] == context else encode(piece[1:])

    cut = (
        partial(_cut, text, _MEMO_CHARACTERS, _ANY_CUT)
        if memo
        else partial(_cut, text, _SLICE_CHARACTERS, _CUTS)
    )
    end = cut(0)
    yield encode(text[:end], add_special)
    while end < len(text):
        start, end = end, cut(end)
        piece = text[start - 1 : end]
        yield memo(backend, piece, encode_after) if memo and end < len(text) else encode_after(piece)


def collect(pieces: Iterator[list[int]], most: int) -> list[int] | None:
    """Join the slices' tokens. Stops early and gives None if over `most` have come and more follow."""
    tokens: list[int] = []
    for piece in pieces:
        if len(tokens) > most:
            return None
        tokens += piece
    return tokens


def _cut(text: str, size: int, patterns: Sequence[re.Pattern[str]], start: int) -> int:
    if len(text) - start <= size:
        return len(text)
    for pattern in patterns:
        if match := pattern.search(text, start + size, start + _LONGEST_SLICE):
            return match.start()
    return min(len(text), start + _LONGEST_SLICE)


def _trie_pattern(texts: Iterable[str]) -> str:
    """Matches the longest of `texts`, at a cost that does not grow with their number."""
    endings: dict[str, list[str]] = {}
    for text in texts:
        endings.setdefault(text[:1], []).append(text[1:])
    may_end = endings.pop("", None) is not None
    branches = [re.escape(first) + _trie_pattern(rest) for first, rest in endings.items()]
    if not branches or (len(branches) == 1 and not may_end):
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' if may_end else ''}"
