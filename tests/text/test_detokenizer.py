"""The vocabulary against real decoders, and the detokenizer against decoding all at once."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from model_runtime.models.checkpoint import resolve
from model_runtime.models.tokenizer import load_tokenizer
from model_runtime.text.detokenizer import Detokenizer
from model_runtime.text.vocabulary import Vocabulary
from tests.engine.fakes import CONTROL, EOS, FIRST_BYTE, VOCABULARY, encode, noise
from tests.resources import SMOL

SAMPLE = "Grüße,  世界! 🙂\n\n        indented\ttext <|im_end|> é"


def detokenize(vocabulary, tokens, **options):
    detokenizer, pieces = Detokenizer(vocabulary, **options), []
    for token in tokens:
        pieces.append(detokenizer.push(token))
        if detokenizer.stop_text is not None:
            break
    return [*pieces, detokenizer.flush()], detokenizer.stop_text


@pytest.mark.parametrize("model", [SMOL, "EleutherAI/pythia-70m"])
def test_text_equals_the_tokenizers_own(model):
    vocabulary = Vocabulary(load_tokenizer(resolve(model)))
    assert len(vocabulary.token_bytes) == vocabulary.size
    for tokens in (vocabulary.encode(SAMPLE), noise(500), list(range(vocabulary.size))):
        pieces, _ = detokenize(vocabulary, tokens)
        assert "".join(pieces) == vocabulary.pretrained.backend_tokenizer.decode(tokens)


def test_sentence_pieces_keep_their_spaces_and_fall_back_to_bytes():
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(["<s>"])
    pretrained = SimpleNamespace(backend_tokenizer=backend)
    vocabulary = Vocabulary(SimpleNamespace(pretrained=pretrained, vocab_size=300, eos_ids=frozenset()))
    assert "".join(detokenize(vocabulary, [0, *vocabulary.encode("ab 世\n a"), 299])[0]) == " ab 世\n a"


@given(st.binary(max_size=30))
def test_any_bytes_decode_as_they_would_at_once(data):
    pieces, _ = detokenize(VOCABULARY, [FIRST_BYTE + byte for byte in data])
    assert "".join(pieces) == data.decode(errors="replace")


@given(st.text("ab世🙂", max_size=25), st.lists(st.text("ab世🙂", max_size=4), max_size=4))
def test_text_ends_before_the_first_stop_string_and_is_held_no_longer_than_it_must(text, stops):
    pieces, stop_text = detokenize(VOCABULARY, encode(text), stops=stops)
    matches = [(text.index(s) + len(s), text.index(s), s) for s in stops if s and s in text]
    if matches:
        _, start, stop = min(matches)
        assert ("".join(pieces), stop_text) == (text[:start], stop)
    else:
        assert ("".join(pieces), stop_text) == (text, None)
        assert not pieces[-1] or any(stop.startswith(pieces[-1]) for stop in stops)


def test_a_stop_string_may_end_inside_a_token():
    vocabulary = SimpleNamespace(token_bytes=[b"one ST", b"OP two"], special_ids=(), eos_ids=())
    assert detokenize(vocabulary, [0, 1], stops=["two", "STOP"]) == (["one ", "", ""], "STOP")


def test_control_tokens_are_hidden_unless_asked_for_and_can_stop():
    tokens = [*encode("a"), CONTROL, *encode("b"), EOS]
    assert "".join(detokenize(VOCABULARY, tokens)[0]) == "ab"
    assert "".join(detokenize(VOCABULARY, tokens, visible=frozenset({CONTROL}))[0]) == "a<tool>b"
    assert detokenize(VOCABULARY, tokens, stops=["<tool>", "ax"]) == (["", "a", ""], "<tool>")
