"""Tokenizers from folders and from GGUF metadata, against transformers' and SentencePiece's own."""

import io
import subprocess
import sys

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.gguf.tokenizer import gguf_tokenizer
from model_runtime.models.tokenizer import load_tokenizer
from tests.resources import SMOL, real_text
from tests.tiny_models import edit_json, write_tiny_model

TEXTS = [real_text()[:3000], " two  spaces\n\n\tx = 1234567;", "naïve 日本語 🦙", "I'LL don't"]


@pytest.mark.parametrize("model", [SMOL, "EleutherAI/pythia-70m"])
def test_tokens_equal_those_of_transformers(model):
    path = resolve(model)
    ours, expected = load_tokenizer(path), AutoTokenizer.from_pretrained(path)
    assert ours.pretrained(TEXTS)["input_ids"] == expected(TEXTS)["input_ids"]
    assert ours.pretrained.chat_template == expected.chat_template
    assert ours.eos_ids == {expected.eos_token_id}


def test_the_ingress_finds_a_model_and_its_tokenizer_without_pytorch():
    program = (
        "import sys; from model_runtime.models import checkpoint, tokenizer;"
        "path = checkpoint.resolve(sys.argv[1]); assert 'transformers' not in sys.modules;"
        "tokenizer.load_tokenizer(path); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, SMOL], check=True)


def test_every_declared_end_token_counts_and_so_does_the_templates(tmp_path):
    path = write_tiny_model(tmp_path, tokenizer=True)
    edit_json(path / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit_json(path / "config.json", eos_token_id=7)
    edit_json(path / "generation_config.json", eos_token_id=[8, 9, 100000], top_k=20)
    loaded = load_tokenizer(path)
    assert loaded.eos_ids == {0, 2, 7, 8, 9}
    assert loaded.generation_defaults["top_k"] == 20


def test_truncation_left_in_the_file_cuts_no_prompt(tmp_path):
    file = str(write_tiny_model(tmp_path, tokenizer=True) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(file)
    expected = tokenizer.encode(TEXTS[0]).ids
    tokenizer.enable_truncation(8)
    tokenizer.save(file)
    assert load_tokenizer(tmp_path).pretrained.backend_tokenizer.encode(TEXTS[0]).ids == expected


def test_a_damaged_tokenizer_is_refused(tmp_path):
    (write_tiny_model(tmp_path, tokenizer=True) / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(StartError, match="cannot load the tokenizer"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_gguf_vocabulary_with_scores_equals_sentencepiece(space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(real_text().split(". ")),
        model_writer=model,
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * 541]
    keys = {
        "model": "llama",
        "tokens": [expected.id_to_piece(token) for token in range(800)],
        "scores": [expected.get_score(token) for token in range(800)],
        "token_type": types,
        "bos_token_id": 1,
        "add_space_prefix": space_prefix,
    }
    ours = gguf_tokenizer(
        {"general.architecture": "llama"} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    )
    for text in TEXTS:
        assert ours.encode(text) == expected.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
