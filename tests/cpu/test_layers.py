"""Each kind of layer on the CPU, in sizes that fill no vector, panel or group. Real models fill them all."""

import zlib
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from model_runtime.context import ContextPolicy
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import Chunk
from slotwise_kernels.cpu.decoder import CpuDecoder
from slotwise_kernels.cpu.formats import FP16, INT16
from slotwise_kernels.cpu.target import host
from slotwise_kernels.layers import spec as s
from slotwise_kernels.reference.decoder import ReferenceDecoder
from tests.decoders import NUM_BLOCKS, NUM_STATES, Feed, mean_kl, random_tokens, run_sequence, run_together

POLICY = ContextPolicy(n_ctx=280, n_keep=21, n_discard=18, group=2, neighbours=70)
TOKENS = random_tokens(310)
FULL = s.AttentionKind((1.0, 0.3, 0.05, 0.002, 0.0), amplitude=1.1, query_growth=0.3, query_period=40)
SLIDING = s.AttentionKind((0.7, 0.1, 0.01), window=23)
MLP, NET = s.Mlp(70), s.DeltaNet(2, 6, key_dim=22, value_dim=18, conv_width=4)
EVERY_NORM = ("attn_norm", "mlp_norm", "q_norm", "k_norm", "v_norm", "post_attn_norm", "post_mlp_norm")


def decoder_spec(*layers, **fields):
    return s.DecoderSpec(389, 75, layers, (FULL, SLIDING), trained_tokens=2048, **fields)


def hybrid():
    experts = s.Experts(19, 3, 40, renormalize=True, shared=s.Mlp(50), shared_gate=True)
    recurrent = s.LayerSpec(NET, NET.state, experts)
    return decoder_spec(
        recurrent, s.LayerSpec(s.Attention(6, 0.2, gated=True), s.KeysValues(2, 22), MLP), recurrent
    )


def shared_caches():
    full = s.Attention(4, 0.3, values_from_keys=True)
    sliding = s.Attention(6, 0.5, kind=1, softcap=2.0)
    experts = s.Experts(5, 2, 40, renormalize=True, scaled=True, shared=MLP)
    split = ("router_norm", "experts_norm", "post_experts_norm", "post_shared_norm")
    layers = [
        (sliding, s.KeysValues(3, 10), MLP, EVERY_NORM),
        (full, s.KeysValues(1, 36), experts, EVERY_NORM + split),
        (sliding, s.SharedCache(0, 3, 10), s.Mlp(140), EVERY_NORM[:3]),
        (full, s.SharedCache(1, 1, 36), MLP, EVERY_NORM[:3]),
    ]
    layers = [s.LayerSpec(*layer, input_size=13, scaled=True) for layer in layers]
    return decoder_spec(
        *layers, activation="gelu_tanh", embedding_scale=3.0, logit_softcap=3.0, tied_head=True
    )


def sinks():
    experts = s.Experts(33, 4, 70, renormalize=False, swiglu=s.ClampedSwiglu(1.702, 0.8))
    heads = [s.Attention(4, 0.3, kind, sinks=True, norms_span_heads=True) for kind in (1, 0)]
    return decoder_spec(*(s.LayerSpec(each, s.KeysValues(2, 18), experts, EVERY_NORM[2:]) for each in heads))


def latent():
    experts = s.Experts(24, 3, 40, True, "sigmoid", True, s.ExpertGroups(4, 2, ranked_by=2), True, shared=MLP)
    heads = [s.Attention(7, 0.2, latent=s.LatentHeads(21, 19, query_rank=rank)) for rank in (0, 30)]
    return decoder_spec(*map(s.LayerSpec, heads, [s.Latent(10, 67)] * 2, (MLP, experts)))


SPECS = {build.__name__: build() for build in (hybrid, shared_caches, sinks, latent)}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class RandomWeights(dict):
    fingerprint = "random"

    def __init__(self, spec):
        for name, shape in spec.shapes().items():
            values = noise(name, *shape)
            self[name] = 1 + 0.2 * values if len(shape) == 1 else values / shape[-1] ** 0.5
            if name.endswith("decay_rate"):
                self[name] *= 0.05  # a memory that lasts for many tokens
            if spec is SPECS["sinks"] and name.endswith(("router", "gate", "up", "down", ".q", ".o")):
                self[f"{name}.bias"] = 0.3 * noise(f"{name}.bias", shape[0])


@contextmanager
def opened(backend, spec, weights="fp32", tensors=None, **options):
    options = DecoderOptions(weights, max_step_outputs=512, **options)
    with closing(backend(spec, tensors or RandomWeights(spec), options)) as decoder:
        decoder.allocate(NUM_BLOCKS, num_states=NUM_STATES)
        yield decoder


def random_adapter(spec):
    matrices = {}
    for name, shape in spec.shapes().items():
        if name.count(".") == 2 and name.rpartition(".")[2] in s.ADAPTABLE:
            *heads, outputs, inputs = shape
            down, up = noise(f"{name}.a", *heads, 3, inputs), noise(f"{name}.b", *heads, outputs, 3)
            matrices[name] = (down / inputs**0.5, 0.2 * up)
    return s.Adapter(matrices)


@each_spec
def test_float32_equals_the_reference_through_shifts_and_with_an_adapter(spec):
    results = []
    for backend in (ReferenceDecoder, CpuDecoder):
        with opened(backend, spec) as decoder:
            decoder.add_adapter("tuned", random_adapter(spec))
            feeds = [Feed(TOKENS, POLICY), Feed(TOKENS[:90], adapter="tuned")]
            results.append(run_together(decoder, feeds, [70, 1, 80]))
    (plain, adapted), _ = results
    assert np.abs(adapted[:20] - plain[:20]).max() > 0.1
    for expected, logits in zip(*results, strict=True):
        np.testing.assert_allclose(logits, expected, atol=3e-4)


@pytest.mark.parametrize("name", ["hybrid", "shared_caches", "sinks"])
@pytest.mark.parametrize(("dtype", "error"), [(FP16, 2e-3), (INT16, 5e-4)], ids=["fp16", "int16"])
def test_a_16_bit_cache_stays_near_float32_through_shifts_and_gives_the_same_bits_in_any_batch(
    monkeypatch, name, dtype, error
):
    if dtype == INT16 and not host().multiplies_words:
        pytest.skip("this processor keeps float16")
    with opened(CpuDecoder, SPECS[name]) as decoder:
        expected = run_sequence(decoder, TOKENS, POLICY, [200])
    monkeypatch.setattr("slotwise_kernels.cpu.decoder.cache_format", lambda *_: dtype)
    with opened(CpuDecoder, SPECS[name], threads=3) as decoder:
        alone = run_sequence(decoder, TOKENS, POLICY, [200])
        _, beside = run_together(
            decoder, [Feed(TOKENS[::-2]), Feed(TOKENS, POLICY)], [1, 7, 2, 33, 1], seed=5
        )
    # Not the largest error, since rounding now and then tips the choice of an expert.
    assert 0 < np.quantile(np.abs(alone - expected).mean(axis=1), 0.9) < error
    np.testing.assert_array_equal(beside, alone)


@each_spec
@pytest.mark.parametrize("weights", ["int8", "int4", "bf16"])
def test_a_packed_format_stays_near_the_reference_with_the_same_rounded_weights(spec, weights):
    with opened(ReferenceDecoder, spec, weights) as reference, opened(CpuDecoder, spec, weights) as cpu:
        expected, logits = (run_sequence(each, TOKENS[:80], chunk_sizes=[70]) for each in (reference, cpu))
    # The median, since rounding now and then tips the choice of an expert.
    assert np.median([mean_kl(*rows) for rows in zip(expected, logits, strict=True)]) < 0.01


@each_spec
@pytest.mark.parametrize("weights", ["int8", "fp32"])
def test_logits_are_the_same_bits_whatever_the_chunks_neighbours_and_threads(spec, weights):
    with opened(CpuDecoder, spec, weights) as decoder:
        alone = run_sequence(decoder, TOKENS, POLICY, [200])
    with opened(CpuDecoder, spec, weights, threads=3) as decoder:
        decoder.add_adapter("tuned", random_adapter(spec))
        feeds = [Feed(random_tokens(150, seed=1), adapter="tuned"), Feed(TOKENS, POLICY)]
        _, beside = run_together(decoder, feeds, [1, 7, 2, 1, 33, 3, 1, 1, 16], seed=5)
    np.testing.assert_array_equal(beside, alone)


@each_spec
def test_tokens_without_logits_still_fill_every_cache(spec):
    with opened(CpuDecoder, spec, "int8") as decoder:
        expected = run_sequence(decoder, TOKENS[:21])[-1]
        decoder.launch([Chunk(TOKENS[:20], 0, [40, 41], state_targets=[(19, 5)])], [])
        step = decoder.launch([Chunk(TOKENS[20:21], 20, [40, 41], 1, state_source=5)], [])
        np.testing.assert_array_equal(step.logits(0), expected)


def test_a_chunk_stores_each_state_that_it_names_even_over_its_source():
    with opened(CpuDecoder, SPECS["hybrid"], "int8") as decoder:
        expected = run_sequence(decoder, TOKENS[:12])
        decoder.launch([Chunk(TOKENS[:4], 0, [0], state_targets=[(3, 2)])], [])
        targets = [(0, 3), (1, 2), (5, 4), (6, 5)]
        decoder.launch([Chunk(TOKENS[4:11], 4, [0], state_source=2, state_targets=targets)], [])
        for index, entry in targets:
            at = 5 + index
            step = decoder.launch([Chunk(TOKENS[at : at + 1], at, [0], 1, state_source=entry)], [])
            np.testing.assert_array_equal(step.logits(0), expected[at])


@each_spec
def test_a_nan_harms_neither_its_neighbour_nor_the_next_owner_of_its_memory(spec):
    spec = replace(spec, tied_head=False)
    tensors = RandomWeights(spec)
    tensors["embed"][7, 3] = float("nan")

    def chunk(tokens, place):
        return Chunk(tokens, 0, [place], 1, state_targets=[(len(tokens) - 1, place)])

    with opened(CpuDecoder, spec, "int8", tensors) as decoder:
        clean = decoder.launch([chunk([1, 2], 0)], []).logits(0)
        step = decoder.launch([chunk([5, 5, 5, 7, 5], 0), chunk([1, 2], 1)], [])
        assert np.isnan(step.logits(0)).all() and np.isfinite(clean).all()
        np.testing.assert_array_equal(step.logits(1), clean)
        np.testing.assert_array_equal(decoder.launch([chunk([1, 2], 0)], []).logits(0), clean)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("hybrid", {"state_source": NUM_STATES}),
        ("hybrid", {"state_targets": [(0, -2)]}),
        ("sinks", {"sliding_blocks": [NUM_BLOCKS]}),
    ],
)
def test_an_entry_outside_its_pool_never_reaches_compiled_code(name, fields):
    with opened(CpuDecoder, SPECS[name]) as decoder, pytest.raises(ValueError, match="outside the pool"):
        decoder.launch([Chunk([1], 0, [0], **fields)], [])


def test_a_block_holds_the_latent_once_and_nothing_for_a_shared_cache():
    with opened(CpuDecoder, SPECS["latent"], "int8") as decoder:
        assert decoder.block_bytes == 2 * 16 * (10 + 80) * 2  # layers, tokens, the padded vector, float16
    with opened(CpuDecoder, SPECS["shared_caches"], "int8") as decoder:
        scale = 4 * host().multiplies_words
        # Heads, keys and values, tokens, and the padded vector.
        assert decoder.sliding_block_bytes == 3 * 2 * 16 * (16 * 2 + scale)
        assert decoder.block_bytes - decoder.sliding_block_bytes == 2 * 16 * (48 * 2 + scale)
