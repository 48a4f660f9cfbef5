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
from tests.tiny_models import FAMILIES, GEMMA4_MIXTURE, write_tiny_model


def with_rotary(family, **changes):
    return {"rope_parameters": FAMILIES[family]["rope_parameters"] | changes}


TOKENS = random_tokens(70)
# Some settings have no key in GGUF, so these have the values that every published model has.
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "llama": ("llama", {"attention_bias": True} | LLAMA3),
    "qwen2": ("qwen2", {"use_sliding_window": False} | scaled("yarn", **ORIGINAL)),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma3_text": (
        "gemma3_text",
        {"query_pre_attn_scalar": 32, "layer_types": None, "num_hidden_layers": 7} | scaled("linear"),
    ),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma4 mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "qwen3_next": ("qwen3_next", {"mlp_only_layers": []}),
    "deepseek_v3": ("deepseek_v3", with_rotary("deepseek_v3", mscale=0.7)),
    "ministral3": ("ministral3", with_rotary("ministral3", mscale=1.0, mscale_all_dim=0.8)),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    "yarn amplitude": ("llama", scaled("yarn", **ORIGINAL, attention_factor=1.4)),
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


def fuse(tensors, name, *parts, axis=0):
    for prefix in {each.removesuffix(f"{parts[0]}.weight") for each in tensors if f".{parts[0]}.w" in each}:
        halves = [tensors.pop(f"{prefix}{part}.weight") for part in parts]
        tensors[f"{prefix}{name}.weight"] = np.concatenate(halves, axis)


def fuse_projections(tensors):
    fuse(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    fuse(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    fuse(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    tensors |= {name: data[0] for name, data in tensors.items() if "inp_shexp" in name}


def join_latent_halves(tensors):
    tensors |= {name: data.swapaxes(1, 2) for name, data in tensors.items() if "attn_k_b" in name}
    fuse(tensors, "attn_kv_b", "attn_k_b", "attn_v_b", axis=1)
    tensors |= {name: data.reshape(-1, 32).copy() for name, data in tensors.items() if "attn_kv_b" in name}


def add_drafting_layer(tensors):
    tensors["blk.2.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen3_5_moe_text", {}, {"edit": fuse_projections}),
        ("qwen3_5_text", {}, {"extra": {"qwen35.attention.recurrent_layers": [True, False, True]}}),
        ("deepseek_v2", {}, {"edit": join_latent_halves}),
        (
            "glm4_moe",
            {},
            {
                "edit": add_drafting_layer,
                "extra": {"glm4moe.block_count": 3, "glm4moe.nextn_predict_layers": 1},
            },
        ),
        ("smollm3", {}, {"extra": {"smollm3.attention.rope_pattern": [True, False]}}),
        ("llama", {"num_key_value_heads": 4}, {"architecture": "baichuan"}),
        ("mistral", {"sliding_window": None}, {"architecture": "mistral3"}),
        ("qwen3", scaled("yarn", **ORIGINAL, attn_factor=0.8), {}),
    ],
)
def test_the_layouts_of_older_and_newer_converters_give_the_same_model(tmp_path, family, config, options):
    folder = write_tiny_model(tmp_path / "model", family, **config)
    ours, expected = (
        open_decoder(path) for path in (write_gguf(tmp_path / "m.gguf", folder, **options), folder)
    )
    np.testing.assert_allclose(run_sequence(ours, TOKENS), run_sequence(expected, TOKENS), atol=1e-4)


def test_baichuan_with_alibi_is_refused(tmp_path, folder):
    path = write_gguf(
        tmp_path / "m.gguf", folder, extra={"baichuan.block_count": 40}, architecture="baichuan"
    )
    with pytest.raises(StartError, match="13B has ALiBi"):
        open_checkpoint(path)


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
    ("stored", "error"), [("F16", 0.001), ("BF16", 0.005), ("Q8_0", 0.01), ("Q5_0", 0.06), ("Q4_0", 0.1)]
)
def test_a_file_says_whether_it_is_quantized(tmp_path, folder, stored, error):
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", folder, stored))
    assert checkpoint.is_quantized == stored.startswith("Q")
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
        ({"llama.attention.head_count_kv": [1, 2]}, "head_count_kv with a value for each layer"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.block_count": 3}, r"lacks the tensor blk\.2\."),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor without YaRN"),
        ({"tokenizer.ggml.pre": "chameleon"}, "'chameleon' is not supported"),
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
