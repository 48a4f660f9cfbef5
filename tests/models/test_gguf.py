"""A GGUF file gives the model and the tokenizer of the checkpoint that it was made from."""

import gguf
import numpy as np
import pytest

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.gguf import file as gguf_file
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.tokenizer import load_tokenizer
from tests.decoders import open_decoder, random_tokens, run_sequence
from tests.dense import transformers_logits
from tests.models.gguf_files import finish, write_gguf
from tests.models.rotary_configs import LLAMA3, LONGROPE, ORIGINAL, scaled
from tests.tiny_models import write_tiny_model

TOKENS = random_tokens(70)
# Some settings have no key in GGUF, so these have the values that every published model has.
MODELS = {
    family: (family, {}) for family in ("mistral", "qwen3", "gpt_neox", "phi", "stablelm", "phi3", "mixtral")
} | {
    "llama": ("llama", {"attention_bias": True} | LLAMA3),
    "qwen2": ("qwen2", {"use_sliding_window": False} | scaled("yarn", **ORIGINAL)),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma3_text": (
        "gemma3_text",
        {"query_pre_attn_scalar": 32, "layer_types": None, "num_hidden_layers": 7} | scaled("linear"),
    ),
    "longrope": ("phi3", LONGROPE),
    "parallel stablelm": ("stablelm", {"use_parallel_residual": True}),
}
QUANTIZATIONS = [each.name for each in gguf.quants._type_traits]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tokenizer=True)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_equals_transformers_on_its_checkpoint(tmp_path, name):
    family, config = MODELS[name]
    folder = write_tiny_model(tmp_path / "model", family, **config)
    decoder = open_decoder(write_gguf(tmp_path / "m.gguf", folder), ctx_size=len(TOKENS))
    np.testing.assert_allclose(run_sequence(decoder, TOKENS), transformers_logits(folder, TOKENS), atol=3e-4)


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_every_quantization_decodes_in_slabs_as_it_does_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(gguf_file, "_SLAB_VALUES", 1024)
    stored = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[stored]
    # Bytes under 64 keep every scale finite.
    blocks = np.random.default_rng(0).integers(64, size=(2, 5, 512 // values * size), dtype=np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("experts", blocks, raw_dtype=stored)
    finish(writer)
    experts = gguf_file.read_gguf(tmp_path / "m.gguf").tensors["experts"].split()
    np.testing.assert_array_equal([expert.read() for expert in experts], gguf.dequantize(blocks, stored))


@pytest.mark.parametrize(
    ("stored", "default", "error"),
    [
        ("F16", None, 0.001),
        ("BF16", None, 0.005),
        ("Q8_0", "int8", 0.01),
        ("Q5_0", "int8", 0.06),
        ("Q4_0", "int4", 0.1),
    ],
)
def test_a_quantized_file_defaults_to_the_nearest_format(tmp_path, folder, stored, default, error):
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", folder, stored))
    assert checkpoint.default_format == default
    expected = open_checkpoint(folder).weights["layers.1.q"]
    assert (checkpoint.weights["layers.1.q"] - expected).norm() < error * expected.norm()


def test_a_split_model_is_read_from_all_its_files(tmp_path, folder):
    write_gguf(tmp_path / "m.gguf", folder, split_max_tensors=8)
    first, _, last = sorted(tmp_path.glob("m-*.gguf"))
    logits = run_sequence(open_decoder(resolve(str(first))), TOKENS)
    np.testing.assert_array_equal(logits, run_sequence(open_decoder(folder), TOKENS))
    last.unlink()
    with pytest.raises(StartError, match=f"lacks the file {last.name}"):
        resolve(str(first))


def test_the_tokenizer_and_template_come_from_the_file_alone(tmp_path, folder):
    extra = {"general.sampling.temp": 0.6, "tokenizer.ggml.eot_token_id": 5}
    ours, expected = (
        load_tokenizer(write_gguf(tmp_path / "m.gguf", folder, extra=extra)),
        load_tokenizer(folder),
    )
    chat = [{"role": "user", "content": "The object's 12345 naïve  methods\n\n 🦙 "}]
    tokens = ours.pretrained.apply_chat_template(chat)["input_ids"]
    assert tokens == expected.pretrained.apply_chat_template(chat)["input_ids"]
    assert ours.pretrained.decode(tokens, skip_special_tokens=True) == f"user\n{chat[0]['content']}\n"
    assert (ours.eos_ids, ours.vocab_size, ours.generation_defaults) == ({0, 2, 5}, 384, {"temperature": 0.6})


def test_a_file_cut_anywhere_is_refused_when_opened(tmp_path, folder):
    path = write_gguf(tmp_path / "m.gguf", folder, "Q8_0")
    content = path.read_bytes()
    for length in (*range(8, 12000, 397), len(content) // 2, len(content) - 40):
        path.write_bytes(content[:length])
        for load in (open_checkpoint, load_tokenizer):
            with pytest.raises(StartError, match=r"m\.gguf is truncated"):
                load(path)


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (b"", "not a GGUF file"),
        (b"<html>", "not a GGUF file"),
        (b"GGUF\x09\0\0\0", "version 9"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 24, "truncated or damaged"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, start, reason):
    (tmp_path / "m.gguf").write_bytes(start)
    with pytest.raises(StartError, match=reason):
        open_checkpoint(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, "holds no model"),
        ({"llama.attention.clamp_kqv": 8.0}, r"llama\.attention\.clamp_kqv"),
        ({"llama.attention.causal": False}, "causal"),
        ({"llama.attention.head_count_kv": [1, 2]}, "head_count_kv has a value for each layer"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.block_count": 3}, r"lacks the tensor blk\.2\."),
        ({"tokenizer.ggml.pre": "deepseek-llm"}, "'deepseek-llm' is not supported"),
        ({"tokenizer.ggml.model": "t5"}, "'t5' is not supported"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tmp_path, folder, extra, reason):
    path = write_gguf(tmp_path / "m.gguf", folder, extra=extra)
    with pytest.raises(StartError, match=reason):
        load_tokenizer(path)
        open_checkpoint(path)


def test_a_type_that_cannot_be_decoded_is_refused_by_name(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_tensor("counts", np.zeros(8, np.int32))
    finish(writer)
    with pytest.raises(StartError, match="counts has the type I32"):
        open_checkpoint(tmp_path / "m.gguf")
