"""Embeddings equal those of the sentence-transformers library."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from model_runtime.errors import InvalidRequest, StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.kind import checkpoint_kind
from model_runtime.pooling import encoder
from model_runtime.pooling.embedding import EmbeddingModel
from model_runtime.pooling.inputs import PoolingOptions, RefusedInput
from tests.resources import real_text
from tests.tiny_models import edit_json, randomize

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sat on the mat.", real_text()[:500], "", "  Naïve 日本語 🦙\n", "Dogs bark"]


@pytest.fixture(scope="module")
def minilm():
    return EmbeddingModel(resolve(MINILM))


def write_tiny_embedder(folder, pooling="mean", heads=(), family="bert", **options):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=30522,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    randomize(transformers.AutoModel.from_config(config)).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained(resolve(MINILM)).save_pretrained(folder / "encoder")
    stages = [modules.Transformer(str(folder / "encoder")), modules.Pooling(16, pooling), *heads]
    model = SentenceTransformer(modules=stages, device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model


def test_minilm_equals_sentence_transformers(minilm, monkeypatch):
    monkeypatch.setattr(encoder, "_BATCH_TOKENS", 40)
    library = SentenceTransformer(str(resolve(MINILM)), device="cpu")
    token_ids = library.tokenizer(TEXTS)["input_ids"]
    vectors, tokens = minilm.embed(TEXTS, PoolingOptions())
    assert checkpoint_kind(resolve(MINILM)) == "embedding"
    assert (vectors.dtype, tokens) == (np.float32, sum(map(len, token_ids)))
    np.testing.assert_allclose(vectors, library.encode(TEXTS), atol=1e-5)
    np.testing.assert_array_equal(minilm.embed(token_ids, PoolingOptions())[0], vectors)
    shortened = library.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(minilm.embed(TEXTS, PoolingOptions(32))[0], shortened, atol=1e-5)


def test_a_vector_does_not_depend_on_its_batch(minilm):
    many = [real_text()[at : at + at % 700] for at in range(37, 4000, 97)]  # more than one step's tokens
    together = minilm.embed(many, PoolingOptions())[0]
    for index in 0, 7, -1:
        np.testing.assert_array_equal(minilm.embed([many[index]], PoolingOptions())[0][0], together[index])


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet"])
def test_the_cpu_kernels_equal_transformers(tmp_path, family):
    path, library = write_tiny_embedder(tmp_path, family=family)
    for kernels in "cpu", "reference":
        model = EmbeddingModel(path, kernels=kernels)
        assert bool(model._encoder._layers) == (kernels == "cpu" and family != "mpnet")
        np.testing.assert_allclose(model.embed(TEXTS, PoolingOptions())[0], library.encode(TEXTS), atol=1e-4)


def test_every_pooling_a_dense_head_and_a_default_prompt_equal_sentence_transformers(tmp_path):
    torch.manual_seed(0)
    modes = modules.Pooling.POOLING_MODES[::-1]
    heads = [modules.Dense(16 * len(modes), 24)]
    prompts = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    path, library = write_tiny_embedder(tmp_path, modes, heads, **prompts)
    np.testing.assert_allclose(
        EmbeddingModel(path).embed(TEXTS, PoolingOptions())[0], library.encode(TEXTS), atol=1e-4
    )


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (["fine", "word " * 255], "input 1 has 257 tokens.* at most 256"),
        ([[]], "empty"),
        ([[101, 30522]], "outside 0 to 30521.*check_embedding_ctx_length=False"),
        ([[5], [-1]], "input 1 .*outside"),
        ([[5] * 257], "257 tokens.*check_embedding_ctx_length=False"),
    ],
)
def test_a_bad_input_is_refused_by_its_index(minilm, inputs, reason):
    with pytest.raises(RefusedInput, match=reason):
        minilm.embed(inputs, PoolingOptions())


def test_too_many_dimensions_are_refused(minilm):
    with pytest.raises(InvalidRequest, match="between 1 and 384"):
        minilm.embed(["fine"], PoolingOptions(385))


def test_a_long_input_is_cut_as_sentence_transformers_cuts_it(minilm):
    library, texts = SentenceTransformer(str(resolve(MINILM)), device="cpu"), [real_text()[:3000], "Short"]
    vectors, tokens = minilm.embed(texts, PoolingOptions(truncate=True))
    np.testing.assert_allclose(vectors, library.encode(texts), atol=1e-5)
    assert tokens == 256 + 3
    library.max_seq_length = 20
    np.testing.assert_allclose(
        minilm.embed(texts, PoolingOptions(max_tokens=20))[0], library.encode(texts), atol=1e-5
    )


def test_code_pickles_and_missing_weights_are_refused(tmp_path):
    path, _ = write_tiny_embedder(tmp_path)
    stages = json.loads((path / "modules.json").read_text())

    def pickle_weights():
        torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()

    for damage, reason in [
        (lambda: edit_json(path / "config.json", num_hidden_layers=3), r"lacks the tensor encoder\.layer\.2"),
        (pickle_weights, r"model\.safetensors"),
        (lambda: edit_json(path / "config.json", auto_map={"AutoModel": "own.Model"}), "never run"),
        (
            lambda: (path / "modules.json").write_text(json.dumps([stages[0] | {"type": "own.Transformer"}])),
            "own.Transformer",
        ),
    ]:
        damage()
        with pytest.raises(StartError, match=reason):
            EmbeddingModel(path)
