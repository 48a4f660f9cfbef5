"""A made-up byte-level tokenizer, so that the engine's work on text and on grammars is measured too."""

import functools
import itertools
import string
from collections.abc import Iterator

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from model_runtime.models.tokenizer import ModelTokenizer

_END = "<|end_of_text|>"
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_SPACE = "Ġ"  # as byte-level BPE spells it


def character_token(character: str) -> int:
    """The token of one visible ASCII character."""
    return _BYTES.index(character)


@functools.cache
def made_up_tokenizer(vocab_size: int) -> ModelTokenizer:
    """A token for each byte, which can spell any JSON; then short words; then the end of text."""
    pieces = [*itertools.islice(itertools.chain(_BYTES, _words()), vocab_size - 1), _END]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pretrained = transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token=_END)
    return ModelTokenizer(pretrained, frozenset({vocab_size - 1}), vocab_size, {})


def _words() -> Iterator[str]:
    for length in itertools.count(2):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield from ("".join(letters), _SPACE + "".join(letters))
