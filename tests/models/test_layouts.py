"""Checkpoints as they are published, and ones whose config disagrees with their tensors."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.loading import open_checkpoint
from tests.decoders import logprob_error, open_decoder, random_tokens, run_sequence
from tests.dense import load_transformers, transformers_logits
from tests.tiny_models import edit_json, randomize, write_tiny_model

TOKENS = random_tokens(30)
_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4}
MULTIMODAL = [
    ("gemma3", "gemma3_text", {"vision_config": _VISION}),
    ("gemma4", "gemma4_text", {"vision_config": _GEMMA4_VISION, "audio_config": _VISION}),
    ("gemma4_unified", "gemma4_unified_text", {"vision_config": {"mm_embed_dim": 8}, "audio_config": {}}),
    ("mistral3", "ministral3", {"vision_config": _VISION, "tie_word_embeddings": False}),
    ("mistral3", "mistral", {"vision_config": _VISION}),
    ("qwen3_5", "qwen3_5_text", {"vision_config": _QWEN_VISION}),
    ("qwen3_5_moe", "qwen3_5_moe_text", {"vision_config": _QWEN_VISION}),
]


def write_multimodal(folder, model_type, text_type, options):
    text = json.loads((write_tiny_model(folder / "text", text_type) / "config.json").read_text())
    config = transformers.AutoConfig.for_model(model_type, text_config=text | {"pad_token_id": 0}, **options)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(folder / "whole")
    return model


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_serves(folder, expected):
    np.testing.assert_allclose(run_sequence(open_decoder(folder), TOKENS), expected, atol=2e-4)


def our_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("model_runtime")]


@pytest.mark.parametrize("model", MULTIMODAL, ids=lambda model: model[1])
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, caplog, model):
    expected = transformers_logits(write_multimodal(tmp_path, *model), TOKENS)
    assert_serves(tmp_path / "whole", expected)
    assert our_warnings(caplog) == []


def test_an_adapter_that_also_changes_the_vision_model_applies_to_text(tmp_path):
    import peft

    model = write_multimodal(tmp_path, *MULTIMODAL[5])
    config = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("visual" in name for name in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    decoder, spec = open_decoder(tmp_path / "whole"), open_checkpoint(tmp_path / "whole").spec
    decoder.add_adapter("a", read_adapter(str(tmp_path / "adapter"), spec))
    logits = run_sequence(decoder, TOKENS, adapter="a")
    np.testing.assert_allclose(logits, transformers_logits(adapted, TOKENS), atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "deepseek_v3"])
def test_experts_may_be_stored_one_by_one_or_stacked(tmp_path, family):
    model = load_transformers(write_tiny_model(tmp_path / "single", family))
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    for layout, name in ("single", "0.up_proj.weight"), ("stacked", "gate_up_proj"):
        assert f"model.layers.1.mlp.experts.{name}" in load_file(tmp_path / layout / "model.safetensors")
        assert_serves(tmp_path / layout, transformers_logits(model, TOKENS))


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_text", "mtp.fc.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("glm4_moe_lite", "model.layers.2.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_norm.weight"),
    ],
)
def test_published_tensors_that_never_run_raise_no_warning(tmp_path, caplog, family, name):
    edit_tensors(write_tiny_model(tmp_path, family), lambda tensors: tensors.update({name: torch.ones(4)}))
    open_checkpoint(tmp_path)
    assert our_warnings(caplog) == []


def test_the_published_spellings_of_a_config_are_understood(tmp_path):
    """transformers writes other options than the models' authors did."""
    gemma = write_tiny_model(tmp_path / "gemma", "gemma4_unified_text")
    expected, settings = open_checkpoint(gemma).spec, json.loads((gemma / "config.json").read_text())
    del settings["per_layer_config"]
    settings |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    (gemma / "config.json").write_text(json.dumps(settings))
    assert open_checkpoint(gemma).spec == expected

    qwen = write_tiny_model(tmp_path / "qwen", "qwen3_5_text")
    expected, settings = open_checkpoint(qwen).spec, json.loads((qwen / "config.json").read_text())
    rotary = settings["rope_parameters"] | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    edit_json(qwen / "config.json", rope_parameters=rotary, attn_output_gate=True, mlp_only_layers=[])
    assert open_checkpoint(qwen).spec == expected


@pytest.mark.parametrize(
    ("family", "written", "claimed", "warning"),
    [
        (
            "llama",
            {"tie_word_embeddings": False},
            {"tie_word_embeddings": True},
            "lm_head.weight is not a copy",
        ),
        ("llama", {"attention_bias": True}, {"attention_bias": False}, "k_proj.bias has no place"),
        ("llama", {}, {"num_hidden_layers": 1}, "layers.1.input_layernorm.weight has no place"),
        ("glm4_moe", {}, {"use_qk_norm": False}, "k_norm.weight has no place"),
    ],
    ids=["head", "biases", "layers", "norms"],
)
def test_a_config_that_disagrees_is_read_as_transformers_reads_it(
    tmp_path, caplog, family, written, claimed, warning
):
    edit_json(write_tiny_model(tmp_path, family, **written) / "config.json", **claimed)
    assert_serves(tmp_path, transformers_logits(tmp_path, TOKENS))
    [message] = our_warnings(caplog)
    assert warning in message


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_table_may_be_stored_as_the_head(tmp_path, caplog, keeps_embedding):
    def store_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if not keeps_embedding:
            del tensors["model.embed_tokens.weight"]

    expected = transformers_logits(write_tiny_model(tmp_path), TOKENS)
    edit_tensors(tmp_path, store_head)
    assert open_checkpoint(tmp_path).spec.tied_head
    assert len(our_warnings(caplog)) == (not keeps_embedding)
    assert logprob_error(run_sequence(open_decoder(tmp_path), TOKENS), expected) < 2e-4
