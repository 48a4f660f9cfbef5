"""Tokenizers from folders and from GGUF metadata, against transformers' and SentencePiece's own."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.gguf.file import read_gguf
from model_runtime.models.gguf.splits import SPLITS
from model_runtime.models.gguf.tokenizer import gguf_tokenizer
from model_runtime.models.tokenizer import load_tokenizer
from tests.resources import SMOL, real_text, shared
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


def real_vocabulary(name):
    return shared(f"data/vocabularies/ggml-vocab-{name}.gguf")


@pytest.mark.parametrize("is_old", [False, True], ids=["named", "old"])
@pytest.mark.parametrize("name", ["deepseek-coder", "llama-spm", "starcoder"])
def test_real_gguf_vocabularies_give_their_known_ids(name, is_old):
    path = real_vocabulary(name)
    metadata = read_gguf(path).metadata
    if is_old:
        del metadata["tokenizer.ggml.pre"]
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [[*map(int, line.split())] for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert gguf_tokenizer(metadata)(texts, add_special_tokens=False)["input_ids"] == expected


@pytest.mark.parametrize("architecture", ["gptneox", "stablelm"])
def test_an_old_file_with_gpt_neoxs_vocabulary_equals_pythias_tokenizer(architecture):
    metadata = read_gguf(real_vocabulary("gpt-neox")).metadata | {"general.architecture": architecture}
    expected = AutoTokenizer.from_pretrained(resolve("EleutherAI/pythia-70m"))
    assert gguf_tokenizer(metadata)(TEXTS)["input_ids"] == expected(TEXTS)["input_ids"]


@pytest.mark.parametrize(
    ("name", "text", "pieces"),
    [
        ("qwen35", "नमस्ते 12", ["नमस्ते", " ", "1", "2"]),
        ("deepseek-v3", "x.py 12345日本", ["x", ".py", " ", "123", "45", "日本"]),
        ("deepseek-llm", "Hi, é 123\n", ["Hi", ",", " é", " ", "123", "\n"]),
        ("falcon", "a+b 1234", ["a", "+", "b", " ", "123", "4"]),
        ("kimi-k2", "It's中文aB", ["It's", "中文", "a", "B"]),
    ],
)
def test_each_split_cuts_where_its_model_does(name, text, pieces):
    split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(each), "isolated") for each in SPLITS[name]])
    assert [piece for piece, _ in split.pre_tokenize_str(text)] == pieces


def train_sentencepiece(space_prefix=True, vocab_size=800):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(real_text().split(". ")),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}])
def test_a_checkpoint_with_only_a_sentencepiece_model_is_read(tmp_path, config):
    model = train_sentencepiece()
    (write_tiny_model(tmp_path, vocab_size=800) / "tokenizer.model").write_bytes(model)
    if config:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours = load_tokenizer(resolve(str(tmp_path))).pretrained.backend_tokenizer
    for text in map(str.lstrip, TEXTS):  # transformers takes a leading space for the one that it adds
        expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text, add_bos=True)
        assert ours.encode(text).ids == expected
        assert ours.decode(expected) == text


@pytest.mark.parametrize("space_prefix", [True, False])
def test_a_gguf_vocabulary_with_scores_equals_sentencepiece(space_prefix):
    expected = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(space_prefix))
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
