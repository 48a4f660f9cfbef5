"""Backends build each layer from its `LayerSpec`, whatever other tensors the weights hold."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.cpu import decoder as cpu
from slotwise_kernels.layers.spec import Experts, KeysValues, Mlp
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import NUM_BLOCKS, logprob_error, random_tokens, run_sequence
from tests.tiny_models import write_tiny_model


@pytest.fixture
def gemma(tmp_path):
    """It has every optional norm."""
    return open_checkpoint(write_tiny_model(tmp_path / "model", "gemma3_text"))


def with_last_layer(spec, **changes):
    return replace(spec, layers=(*spec.layers[:-1], replace(spec.layers[-1], **changes)))


def logits(backend, spec, weights):
    with closing(backend(spec, weights, DecoderOptions("fp32"))) as decoder:
        decoder.allocate(NUM_BLOCKS)
        return run_sequence(decoder, random_tokens(20))


@pytest.mark.parametrize(
    "changes",
    [
        {"norms": ("attn_norm", "mlp_norm")},
        {"parallel_residual": True},
        {"parallel_residual": True, "norms": ("attn_norm", "k_norm", "post_attn_norm")},
    ],
)
def test_both_backends_follow_a_change_to_one_layer(gemma, changes):
    spec = with_last_layer(gemma.spec, **changes)
    expected = logits(ReferenceDecoder, spec, gemma.weights)
    assert logprob_error(expected, logits(ReferenceDecoder, gemma.spec, gemma.weights)) > 0.1
    np.testing.assert_allclose(logits(cpu.CpuDecoder, spec, gemma.weights), expected, atol=2e-4)


def test_weights_packed_for_one_spec_are_not_served_to_another(gemma, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr("slotwise_kernels.cpu.weight_cache.cache_root", lambda: tmp_path)
    layers = tuple(replace(layer, feed_forward=Mlp(128, gated=False)) for layer in gemma.spec.layers)
    for spec in (gemma.spec, replace(gemma.spec, layers=layers), gemma.spec):
        expected = logits(ReferenceDecoder, spec, gemma.weights)
        np.testing.assert_allclose(logits(cpu.CpuDecoder, spec, gemma.weights), expected, atol=2e-4)
    assert len(list(tmp_path.glob("weights/*.packed"))) == 2


def test_a_mixture_may_have_dense_layers(tmp_path):
    spec = open_checkpoint(write_tiny_model(tmp_path, "qwen3_moe", mlp_only_layers=[0])).spec
    assert [layer.feed_forward for layer in spec.layers] == [Mlp(128), Experts(4, 2, 64, renormalize=False)]


def test_layers_of_one_kind_with_different_heads_are_refused(gemma):
    with pytest.raises(ValueError, match="one shape"):
        with_last_layer(gemma.spec, mixer=gemma.spec.layers[0].mixer, cache=KeysValues(1, 32))
