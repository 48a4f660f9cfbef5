"""A checkpoint is read whole and right, or refused in one line that names the cause."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from model_runtime.errors import StartError
from model_runtime.models.checkpoint import resolve
from model_runtime.models.kind import checkpoint_kind
from model_runtime.models.loading import open_checkpoint
from model_runtime.models.tokenizer import load_tokenizer
from slotwise_kernels.reference.rounding import round_to_format
from tests.activation_rounding import run_with_rounding_of
from tests.decoders import mean_kl, open_decoder, random_tokens, run_sequence
from tests.dense import load_transformers
from tests.tiny_models import edit_json, write_tiny_model

TOKENS = random_tokens(40)


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model", tokenizer=True)


def refusal(model):
    with pytest.raises(StartError) as raised:
        open_checkpoint(resolve(str(model)))
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_shards_give_what_one_file_gives(folder):
    expected, model = run_sequence(open_decoder(folder), TOKENS), load_transformers(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="150KB")
    assert checkpoint_kind(resolve(str(folder))) == "decoder"
    np.testing.assert_array_equal(run_sequence(open_decoder(folder), TOKENS), expected)
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    assert f"lacks the file {shard.name}" in refusal(folder)


def test_each_format_of_the_reference_backend_is_coarser_than_the_last(folder):
    formats = ("fp32", "bf16", "int8", "int4")
    exact, *rounded = (run_sequence(open_decoder(folder, weights=each), TOKENS) for each in formats)
    bf16, int8, int4 = (mean_kl(exact, logits) for logits in rounded)
    assert 0 < bf16 < int8 < 0.002 < int4 < 0.2


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_the_reference_rounds_weights_as_the_cpu_backend_does(monkeypatch, folder, weights):
    # The CPU backend looks tokens up in bf16 and the reference in int8, so the table must suit both.
    tensors = load_file(folder / "model.safetensors")
    table = round_to_format(tensors["model.embed_tokens.weight"], "int8")
    save_file(tensors | {"model.embed_tokens.weight": table}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with closing(open_decoder(folder, "cpu", weights)) as decoder:
        logits = run_sequence(decoder, TOKENS)
        exact, rounded = (
            run_with_rounding_of(decoder, open_decoder(folder, weights=each), TOKENS, monkeypatch)
            for each in ("fp32", weights)
        )
    assert mean_kl(rounded, logits) < mean_kl(exact, logits) / 2


def test_no_page_of_the_checkpoint_stays_mapped(folder):
    weights = open_checkpoint(folder).weights
    held = [weights["embed"], weights["final_norm"]]
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert held[0].shape == (384, 64)


def test_the_fingerprint_follows_the_weights_and_the_config(folder):
    seen = [open_checkpoint(folder).weights.fingerprint]
    assert open_checkpoint(folder).weights.fingerprint == seen[0]
    edit_json(folder / "config.json", tie_word_embeddings=True)
    seen.append(open_checkpoint(folder).weights.fingerprint)
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert open_checkpoint(folder).weights.fingerprint not in seen
    assert seen[0] != seen[1]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' is not supported; these are: llama"),
        ("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ("llama", {"hidden_act": "relu2"}, "relu2"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section"),
        ("llama", {"rope_parameters": {"rope_theta": -1.0}}, "rope_theta"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        (
            "llama",
            {"intermediate_size": 96},
            "gate_proj.weight is [128, 64], but the config makes it [96, 64]",
        ),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ("llama", {"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("stablelm", {"qk_layernorm": True}, "qk_layernorm"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "lacks the tensor model.layers.1.mlp.gate_proj.weight"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "at least one layer with attention"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate: false"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_5_moe_text", {"moe_intermediate_size": 32}, "experts.0.gate_proj.weight is [64, 64]"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        (
            "gemma4_text",
            {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}},
            "rms_norm_eps in per_layer_config",
        ),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func: "softmax"'),
        ("deepseek_v3", {"n_group": 5}, "n_group"),
        ("deepseek_v3", {"topk_group": 0}, "topk_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "between 1 and 6"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier"),
        (
            "llama",
            {"model_type": "mistral3", "text_config": {"model_type": "mamba"}},
            "are: mistral, ministral3",
        ),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, family, changes, reason):
    edit_json(write_tiny_model(tmp_path, family, tokenizer=True) / "config.json", **changes)
    assert reason in refusal(tmp_path)


def test_bad_files_are_refused(folder):
    weights = folder / "model.safetensors"
    assert "not a .gguf file" in refusal(weights)
    assert "is not a folder" in refusal(folder / "typo")
    assert "does not exist" in refusal(folder / "typo.gguf")
    (folder / "tokenizer.json").rename(folder / "aside")
    assert "no tokenizer.json" in refusal(folder)
    (folder / "aside").rename(folder / "tokenizer.json")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors is truncated" in refusal(folder)
    weights.rename(folder / "pytorch_model.bin")
    assert "pickled weights" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "cannot read" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)


def test_integer_weights_are_refused_when_opened(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each.to(torch.int8) for name, each in tensors.items()}, folder / "model.safetensors")
    assert "the type I8" in refusal(folder)


def test_a_checkpoints_own_code_never_runs(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    edit_json(
        folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    assert open_checkpoint(folder).spec.vocab_size == load_tokenizer(folder).vocab_size
