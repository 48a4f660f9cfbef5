"""The bytes that each token stands for."""

import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from model_runtime.models.tokenizer import ModelTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A tokenizer as a table, so that detokenizing is a look-up.

    `token_bytes` has an entry for each row of logits: a control token's is its own text, and a padding
    row's is empty. A token may hold part of a character. A leading space is kept, since output always
    continues a prompt.
    """

    def __init__(self, tokenizer: "ModelTokenizer") -> None:
        self.pretrained = tokenizer.pretrained
        self.size: int = tokenizer.vocab_size
        self.eos_ids: frozenset[int] = tokenizer.eos_ids
        backend = self.pretrained.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        self.special_ids: frozenset[int] = frozenset(
            token for token, entry in added.items() if entry.special and token < self.size
        )
        to_bytes = _piece_reader(backend.decoder)
        self.token_bytes: list[bytes] = [b""] * self.size
        for piece, token in backend.get_vocab(with_added_tokens=True).items():
            if token < self.size:
                self.token_bytes[token] = piece.encode() if token in self.special_ids else to_bytes(piece)

    def encode(self, text: str) -> list[int]:
        """The tokens of `text` alone, without a beginning-of-text token."""
        return list(self.pretrained.backend_tokenizer.encode(text, add_special_tokens=False).ids)


def _piece_reader(decoder: Any) -> Callable[[str], bytes]:
    """What the tokenizer's decoder does to one piece in the middle of a text."""
    stages = {stage["type"] for stage in _stages(json.loads(decoder.__getstate__()))} if decoder else set()
    if "ByteLevel" in stages:
        alphabet = _byte_alphabet()

        def read_byte_level(piece: str) -> bytes:
            try:
                return bytes(map(alphabet.__getitem__, piece))
            except KeyError:  # an added token, which is plain text
                return piece.encode()

        return read_byte_level

    def read_sentence_piece(piece: str) -> bytes:
        if "ByteFallback" in stages and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    return read_sentence_piece


def _stages(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield decoder
    for inner in decoder.get("decoders", ()):
        yield from _stages(inner)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others as characters from 256 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
