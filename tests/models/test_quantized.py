"""A quantized checkpoint gives the very weights that its own library decodes."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve_description
from model_runtime.models.gguf.blocks import BLOCK_TYPES
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.cpu.published_layout import Layout
from slotwise_kernels.layers.quantized import Quantized, as_floats
from tests.decoders import mean_kl, open_decoder, random_tokens, run_sequence
from tests.dense import transformers_logits
from tests.models.gguf_files import write_gguf
from tests.models.test_gguf import MODELS
from tests.tiny_models import edit_json, write_tiny_model

WRITTEN = Path(__file__).with_name("quantized")  # by the formats' own tools; see its README
FOLDERS = sorted(path.parent.name for path in WRITTEN.glob("*/config.json"))
TOKENS = list(range(1, 17))


def random_blocks(kind, rows, inputs):
    """Any bytes, but for those that would make a scale infinite."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(40 * rows * inputs // values, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    return blocks[(peaks < 1e5) & (peaks > 1e-30)][: rows * inputs // values].reshape(rows, -1, size)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_gguf_blocks_keep_exactly_the_values_that_the_library_decodes(name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind, 5, 512)
    matrix = BLOCK_TYPES[name].unpack(blocks)
    np.testing.assert_array_equal(matrix.values(), gguf.dequantize(blocks.reshape(5, -1), kind))
    assert Layout.of(matrix).panel_bytes(8) * 8 / (16 * 512) == BLOCK_TYPES[name].held_bits


@pytest.mark.parametrize(
    "name", ["llama", "phi3", "gpt_neox", "glm", "qwen3_5_moe_text", "gemma4_text", "gpt_oss"]
)
def test_a_gguf_files_rows_and_columns_are_put_back_without_decoding(tmp_path, name):
    family, config = MODELS[name]
    path = write_gguf(tmp_path / "m.gguf", write_tiny_model(tmp_path / "model", family, **config), "Q5_1")
    checkpoint = open_checkpoint(path)
    matrices = [
        name for name, shape in checkpoint.spec.shapes().items() if len(shape) == 2 and "conv" not in name
    ]
    stored = {name: checkpoint.weights.stored(name) for name in matrices}
    assert all(isinstance(stored[name], Quantized) for name in ("embed", "layers.0.v", "layers.0.o"))
    for name, matrix in stored.items():
        assert torch.equal(as_floats(matrix), checkpoint.weights[name]), name


def test_a_gguf_type_without_a_kernel_is_widened_with_a_notice(tmp_path):
    folder = write_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m.gguf", folder, "TQ2_0"))
    widened, decoded = checkpoint.weights.stored("layers.0.up"), checkpoint.weights["layers.0.up"]
    assert widened.bits == 8 and (widened.values() - decoded).norm() < 0.004 * decoded.norm()
    assert "The TQ2_0 tensors" in checkpoint.notice and "MB in memory" in checkpoint.notice
    assert open_checkpoint(write_gguf(tmp_path / "q.gguf", folder, "Q4_0")).notice is None


def test_a_file_from_llama_cpps_quantizer_keeps_its_types_and_its_size():
    path = WRITTEN / "Q4_K_M.gguf"
    weights = open_checkpoint(path).weights
    assert [weights.stored(name).bits for name in ("embed", "layers.0.q", "layers.0.v")] == [6, 4, 6]
    with closing(open_decoder(path, "cpu", "published")) as cpu:
        assert mean_kl(run_sequence(open_decoder(path), TOKENS), run_sequence(cpu, TOKENS)) < 0.005
        assert cpu.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.parametrize("name", FOLDERS)
def test_a_checkpoint_gives_the_logits_of_its_own_librarys_weights(name):
    path, expected = WRITTEN / name, np.load(WRITTEN / name / "logits.npy")
    checkpoint = open_checkpoint(path)
    assert checkpoint.is_quantized and isinstance(checkpoint.weights.stored("layers.0.o"), Quantized)
    assert (checkpoint.weights.stored("layers.0.o").order is not None) == ("ordered" in name)
    np.testing.assert_allclose(run_sequence(open_decoder(path), TOKENS), expected, atol=1e-4)
    with closing(open_decoder(path, "cpu", "published")) as cpu:
        assert mean_kl(expected, run_sequence(cpu, TOKENS)) < 0.005


def test_mxfp4_experts_equal_those_that_transformers_decodes(tmp_path):
    plain = write_tiny_model(tmp_path / "plain", "gpt_oss", intermediate_size=96)
    quantized, generator = shutil.copytree(plain, tmp_path / "mxfp4"), torch.Generator().manual_seed(0)
    floats = load_file(plain / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        scales = packed[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator).byte()
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    save_file(packed, quantized / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config={"quant_method": "mxfp4"})
    tokens = random_tokens(30)
    logits = run_sequence(open_decoder(quantized), tokens)
    np.testing.assert_allclose(logits, transformers_logits(plain, tokens), atol=3e-4)


def edited(tmp_path, name, change_tensors=None, **config):
    folder = shutil.copytree(WRITTEN / name, tmp_path / name)
    before = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=before | config)
    if change_tensors:
        save_file(change_tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_fp8_blocks_are_read_under_deepseeks_names_too(tmp_path):
    def renamed(tensors):
        return {name.replace("weight_scale", "weight_scale_inv"): tensor for name, tensor in tensors.items()}

    folder = edited(tmp_path, "fp8-block", renamed, quant_method="fp8", weight_block_size=[128, 128])
    logits = run_sequence(open_decoder(folder), TOKENS)
    np.testing.assert_allclose(logits, np.load(folder / "logits.npy"), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("awq", {"quant_method": "hqq"}, 'quant_method: "hqq", which is not supported; these are: awq, '),
        ("awq", {"version": "GEMV"}, 'version: "gemv"'),
        ("gptq-4-ordered", {"bits": 3}, "bits: 3, which is not supported; these are: 4, 8"),
        ("gptq-4-ordered", {"checkpoint_format": "marlin"}, 'checkpoint_format: "marlin"'),
        ("gptq-4-ordered", {"group_size": 20}, "groups of 20"),
        ("w8a8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("w8a8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("w8a8", {"config_groups": [1]}, "malformed"),
    ],
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(tmp_path, name, config, words):
    folder = edited(tmp_path, name, **config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartError, match=words):
        resolve_description(str(folder))


def each(suffix, change):
    def edit(tensors):
        changed = {
            name: change(tensor) if name.endswith(suffix) else tensor for name, tensor in tensors.items()
        }
        return {name: tensor for name, tensor in changed.items() if tensor is not None}

    return edit


@pytest.mark.parametrize(
    ("name", "change", "config", "words"),
    [
        (
            "awq",
            None,
            {"group_size": 64},
            r"qzeros is I32 \[\d+, \d+\], but should be .* awq with 4 bits in groups of 64",
        ),
        ("awq", None, {"quant_method": "gptq", "format": "gptq"}, "but should be .* gptq with 4 bits"),
        ("awq", None, {"quant_method": "fp8"}, "qweight is I32, which quantization_config does not declare"),
        (
            "awq",
            each("o_proj.scales", lambda _: None),
            {},
            "lacks the tensor model.layers.0.self_attn.o_proj.scales",
        ),
        ("w8a8", each("o_proj.weight", lambda t: t.byte()), {}, "o_proj.weight is U8"),
        ("w8a8", each("o_proj.weight", lambda t: t.bfloat16()), {}, "o_proj.weight is BF16, but has a scale"),
        (
            "gptq-4-ordered",
            each("o_proj.g_idx", torch.zeros_like),
            {},
            "o_proj.weight.*g_idx does not make groups",
        ),
    ],
)
def test_tensors_that_do_not_match_the_scheme_are_named(tmp_path, name, change, config, words):
    with pytest.raises(StartError, match=words):
        open_decoder(edited(tmp_path, name, change, **config))


def test_a_scheme_without_any_quantized_tensor_is_refused(tmp_path):
    edit_json(write_tiny_model(tmp_path) / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(StartError, match=r"declares fp8 .* but no tensor is stored so"):
        open_checkpoint(tmp_path)
