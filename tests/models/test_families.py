"""Every family and option equals transformers, and the dense reference under shift and Self-Extend."""

import re

import numpy as np
import pytest
import torch

from model_runtime.context import ContextPolicy
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import (
    NO_SHIFT,
    NUM_BLOCKS,
    NUM_STATES,
    Feed,
    logprob_error,
    open_decoder,
    random_tokens,
    run_sequence,
    run_together,
)
from tests.dense import dense_logits, transformers_logits
from tests.models.rotary_configs import LLAMA3, LONGROPE, ORIGINAL, YARN_OPTIONS, scaled
from tests.tiny_models import FAMILIES, GEMMA4_MIXTURE, edit_json, write_tiny_model

TOKENS = random_tokens(90)
POLICIES = [
    ContextPolicy(n_ctx=37, n_keep=5, n_discard=7),
    ContextPolicy(n_ctx=4096, n_keep=4, n_discard=12, group=3, neighbours=10),
    ContextPolicy(n_ctx=41, n_keep=19, n_discard=8, group=4, neighbours=18),
]
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "biases, untied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "odd sizes": ("llama", {"hidden_size": 120, "num_attention_heads": 3, "num_key_value_heads": 3}
                  | {"intermediate_size": 100, "vocab_size": 389}),
    "linear": ("llama", scaled("linear")),
    "llama3": ("llama", LLAMA3),
    "yarn": ("qwen2", scaled("yarn", **ORIGINAL)),
    "yarn options": ("llama", scaled("yarn", **YARN_OPTIONS, **ORIGINAL)),
    "partial yarn": ("gpt_neox", scaled("yarn", **ORIGINAL) | {"rotary_pct": 0.5}),
    "serial neox": ("gpt_neox", {"use_parallel_residual": False}),
    "phi qk norm": ("phi", {"qk_layernorm": True}),
    "parallel stablelm": ("stablelm", {"use_parallel_residual": True}),
    "sliding phi3": ("phi3", {"sliding_window": 20}),
    "scaled gemma": ("gemma3_text", scaled("linear")),
    "dense among experts": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "gemma4 mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "biased hybrid": ("qwen3_5_text", {"attention_bias": True, "tie_word_embeddings": True}),
    "plain latent": ("deepseek_v3", {"rope_interleave": False, "attention_bias": True}
                     | {"norm_topk_prob": False}),
}  # fmt: skip


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """A checkpoint, with its expected logits: plain, then under each policy."""
    family, config = MODELS[request.param]
    path = write_tiny_model(tmp_path_factory.mktemp("model"), family, **config)
    return path, transformers_logits(path, TOKENS), [dense_logits(path, TOKENS, each) for each in POLICIES]


def test_logits_equal_transformers(model, decoder_for):
    path, expected, _ = model
    np.testing.assert_allclose(run_sequence(decoder_for(path), TOKENS), expected, atol=2e-4)


def test_shift_and_self_extend_equal_the_dense_reference_in_one_batch(model, decoder_for):
    path, _, expected = model
    results = run_together(decoder_for(path), [Feed(TOKENS, policy) for policy in POLICIES])
    for logits, dense in zip(results, expected, strict=True):
        assert logprob_error(logits, dense) < 1e-3


@pytest.mark.parametrize(
    "family", ["llama", "gpt_neox", "gemma3_text", "qwen3_next", "deepseek_v3", "gpt_oss"]
)
def test_the_dense_reference_is_transformers_until_a_policy_applies(tmp_path, family):
    path = write_tiny_model(tmp_path, family)
    plain = transformers_logits(path, TOKENS)
    assert logprob_error(dense_logits(path, TOKENS, NO_SHIFT), plain) < 1e-4
    for policy in POLICIES:
        assert logprob_error(dense_logits(path, TOKENS, policy), plain) > 0.1


@pytest.mark.parametrize(
    ("family", "config", "length", "trained"),
    [
        ("phi3", LONGROPE, 60, 64),
        ("phi3", LONGROPE, 90, 256),
        ("llama", scaled("dynamic") | {"max_position_embeddings": 64}, 60, 64),
        ("llama", scaled("dynamic") | {"max_position_embeddings": 64}, 90, 90),
    ],
)
def test_tables_that_depend_on_length_are_fixed_for_the_window(
    tmp_path, decoder_for, family, config, length, trained
):
    path, tokens = write_tiny_model(tmp_path, family, **config), TOKENS[:length]
    assert open_checkpoint(path, length).spec.trained_tokens == trained
    logits = run_sequence(decoder_for(path, ctx_size=length), tokens)
    np.testing.assert_allclose(logits, transformers_logits(path, tokens), atol=2e-4)


@pytest.mark.parametrize("spelling", ["attn_factor", "yarn_attn_factor"])
def test_attn_factor_multiplies_the_amplitude_of_yarn(tmp_path, spelling):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which cancels the amplitude that its factor of 4 implies."""
    path = write_tiny_model(tmp_path, "qwen3", **scaled("yarn", attention_factor=1.0, **ORIGINAL))
    expected = transformers_logits(path, TOKENS)
    edit_json(path / "config.json", rope_parameters=None, **scaled("yarn", **ORIGINAL))
    assert logprob_error(run_sequence(open_decoder(path), TOKENS), expected) > 0.1
    edit_json(path / "config.json", **scaled("yarn", **ORIGINAL, **{spelling: 0.8782488562869419}))
    np.testing.assert_allclose(run_sequence(open_decoder(path), TOKENS), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gpt_oss", {"swiglu_limit": 100.0}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("deepseek_v2", {"topk_method": "greedy"}),
        ("deepseek_v3", {"topk_group": 4}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}),
        ("qwen3_next", {"norm_topk_prob": False}),
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("granite", {"rms_norm_eps": 0.0009}),  # as if the residual's scale had not reached the epsilon
    ],
    ids=str,
)
def test_the_tiny_models_show_a_wrong_option(tmp_path, model, changes):
    path = write_tiny_model(tmp_path, model)
    right = run_sequence(open_decoder(path), TOKENS[:30])
    edit_json(path / "config.json", **changes)
    assert np.abs(run_sequence(open_decoder(path), TOKENS[:30]) - right).max() > 0.01


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "deepseek_v3"])
def test_the_tiny_models_show_a_wrong_order_in_any_tensor(tmp_path, family):
    checkpoint = open_checkpoint(write_tiny_model(tmp_path, family))
    spec, tensors = checkpoint.spec, {name: checkpoint.weights[name] for name in checkpoint.spec.shapes()}

    def logits(changes):
        decoder = ReferenceDecoder(spec, tensors | changes, DecoderOptions("fp32"))
        decoder.allocate(NUM_BLOCKS, num_states=NUM_STATES)
        return run_sequence(decoder, TOKENS[:12], chunk_sizes=[12])

    right = logits({})
    for name in {name.rpartition(".")[2]: name for name in tensors}.values():  # one of each sort
        # An expert's is changed in every expert, since some are never chosen.
        pattern = re.sub(r"experts\.\d+", r"experts.\\d+", name)
        swapped = {each: tensor.flip(0) for each, tensor in tensors.items() if re.fullmatch(pattern, each)}
        if not torch.equal(swapped[name], tensors[name]):
            assert np.abs(logits(swapped) - right).max() > 0.01, name
