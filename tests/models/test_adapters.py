"""Adapters equal PEFT's own output, and one that does not fit is refused."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from model_runtime.errors import StartError
from model_runtime.models.adapters.lora import read_adapter
from model_runtime.models.loading import open_checkpoint
from tests.decoders import Feed, logprob_error, open_decoder, random_tokens, run_sequence, run_together
from tests.dense import transformers_logits
from tests.models.gguf_files import write_gguf
from tests.tiny_models import edit_json, write_tiny_adapter, write_tiny_model

TOKENS = random_tokens(30)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# With an MLP among its targets, PEFT would also adapt a mixture's routed experts.
MIXERS = {"target_modules": r".*\.(\w+_attn\.\w*proj\w*|shared_expert_gate)"}
ALL_LAYERS = {"exclude_modules": ["per_layer_model_projection"]}
PATTERNS = {
    "rank_pattern": {"k_proj": 7},
    "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20},
    "use_rslora": True,
}


@pytest.fixture
def base(tmp_path):
    return write_tiny_model(tmp_path / "base")


@pytest.fixture
def adapter(tmp_path, base):
    write_tiny_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "k_proj"])
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "gpt_neox", "phi", "phi3", "gemma3_text", "qwen3_moe"),
        *("qwen3_5_text", "qwen3_next", "gemma4_text", "gpt_oss", "deepseek_v3", "granite", "glm4"),
    ],
)
def test_adapters_mixed_in_one_batch_equal_peft(tmp_path, decoder_for, family):
    path = write_tiny_model(tmp_path / "base", family)
    decoder, spec = decoder_for(path), open_checkpoint(path).spec
    targets = MIXERS if spec.experts else ALL_LAYERS if family == "gemma4_text" else {}
    expected = {None: transformers_logits(path, TOKENS)}
    for seed, options in enumerate([PATTERNS if family == "llama" else {}, {"r": 16}]):
        name = f"adapter{seed}"
        expected[name] = transformers_logits(
            write_tiny_adapter(tmp_path / name, path, seed, **targets, **options), TOKENS
        )
        assert logprob_error(expected[name], expected[None]) > 0.1
        assert decoder.add_adapter(name, read_adapter(str(tmp_path / name), spec)) > 0
    names = [None, "adapter0", "adapter0", "adapter1", "adapter0"]  # neighbours share their products
    results = run_together(decoder, [Feed(TOKENS, adapter=name) for name in names])
    np.testing.assert_allclose(results, [expected[name] for name in names], atol=2e-4)


def test_an_adapter_need_not_reach_a_last_layer_that_lacks_its_modules(tmp_path):
    path = write_tiny_model(tmp_path / "base", "qwen3_5_text")
    write_tiny_adapter(tmp_path / "adapter", path, **ATTENTION)
    adapter = read_adapter(str(tmp_path / "adapter"), open_checkpoint(path).spec)
    assert set(adapter.matrices) == {"layers.1.q", "layers.1.attn_gate", "layers.1.v"}


@pytest.mark.parametrize("module", ["mlp.gate", "mlp.experts", "mlp.experts.0.up_proj"])
def test_an_adapter_for_routed_experts_is_refused(tmp_path, adapter, module):
    spec = open_checkpoint(write_tiny_model(tmp_path / "mixture", "qwen3_moe")).spec
    name = f"base_model.model.model.layers.0.{module}.lora_A.weight"
    save_file({name: torch.ones(4, 64)}, adapter / "adapter_model.safetensors")
    with pytest.raises(StartError, match="a router and its experts cannot be adapted"):
        read_adapter(str(adapter), spec)


def test_an_adapter_for_some_layers_applies_to_a_gguf_of_its_base(tmp_path, base):
    adapted = write_tiny_adapter(tmp_path / "adapter", base, layers_to_transform=[0], **ATTENTION)
    path = write_gguf(tmp_path / "m.gguf", base)
    decoder = open_decoder(path)
    decoder.add_adapter("a", read_adapter(str(tmp_path / "adapter"), open_checkpoint(path).spec))
    logits = run_sequence(decoder, TOKENS, adapter="a")
    np.testing.assert_allclose(logits, transformers_logits(adapted, TOKENS), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("llama", {"num_key_value_heads": 1}, r"k_proj is \[32, 64\], not \[16, 64\]"),
        ("llama", {"num_hidden_layers": 1}, r"has no model\.layers\.1\."),
        ("llama", {"num_hidden_layers": 3}, "2 layers, not 3"),
        ("gpt_neox", {}, "gpt_neox model has no"),
    ],
)
def test_an_adapter_for_another_base_is_refused(tmp_path, adapter, family, config, reason):
    spec = open_checkpoint(write_tiny_model(tmp_path / "other", family, **config)).spec
    with pytest.raises(StartError, match=f"another base.*{reason}"):
        read_adapter(str(adapter), spec)


def test_the_name_tells_bases_of_one_shape_apart(base, adapter):
    spec = open_checkpoint(base).spec
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="mirror/Llama-3-8B-bnb-4bit")
    for served in ("meta/llama-3-8b", str(base)):
        assert read_adapter(str(adapter), spec, served).matrices
    for served in ("mistralai/Mistral-7B", "other/Llama-3-9B-bnb-4bit"):
        with pytest.raises(StartError, match=r"another base.*Llama-3-8B-bnb-4bit"):
            read_adapter(str(adapter), spec, served)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"an_option_of_the_future": 1},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_we_do_not_implement_is_refused_by_name(base, adapter, option):
    edit_json(adapter / "adapter_config.json", **option)
    with pytest.raises(StartError, match=f"option {next(iter(option))} "):
        read_adapter(str(adapter), open_checkpoint(base).spec)


def test_bad_adapter_files_are_refused(base, adapter):
    spec, file = open_checkpoint(base).spec, adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    first = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    for damage, reason in [
        (lambda: save_file(tensors | {first: tensors[first] * torch.nan}, file), "not finite"),
        (lambda: save_file(tensors | {first: tensors[first][:2]}, file), "configured rank"),
        (lambda: save_file({first: tensors[first]}, file), r"lora_B\.weight' is missing"),
        (lambda: save_file({"base_model.model.lm_head.lora_A.weight": tensors[first]}, file), "lm_head"),
        (lambda: file.write_bytes(file.read_bytes()[:-9]), "truncated"),
        (lambda: file.rename(file.with_suffix(".bin")), "pickled"),
    ]:
        damage()
        with pytest.raises(StartError, match=reason):
            read_adapter(str(adapter), spec)
