"""The whole decoder against the reference's, through buckets, placeholders and adapters."""

import numpy as np
import pytest
import torch

from model_runtime.context import ContextPolicy
from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu import step as packing
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.layers.spec import Adapter, Experts
from slotwise_kernels.reference.decoder import ReferenceDecoder
from slotwise_kernels.sampling import Draw
from tests.decoders import (
    NUM_BLOCKS,
    Feed,
    log_softmax,
    logprob_error,
    mean_kl,
    open_decoder,
    random_tokens,
    run_together,
)
from tests.dense import dense_logits
from tests.engine.rig import Rig
from tests.gpu.helpers import RandomWeights, small_spec
from tests.tiny_models import write_tiny_model

SHIFT_AND_EXTEND = ContextPolicy(n_ctx=14, n_keep=3, n_discard=4, group=2, neighbours=6)
SPEC = small_spec(2, 1)


def build(decoder_class, weights="fp32", spec=SPEC, **options):
    torch.manual_seed(0)
    decoder = decoder_class(spec, RandomWeights(spec), DecoderOptions(weights, 64, **options))
    decoder.allocate(NUM_BLOCKS)
    return decoder


def random_adapter(rank):
    weights = RandomWeights(SPEC)
    shapes = {
        name: weights[name].shape for name in weights if name.startswith("layers") and "norm" not in name
    }
    return Adapter(
        {name: (torch.randn(rank, i) / 8, torch.randn(o, rank) / 4) for name, (o, i) in shapes.items()}
    )


# Between them: head norms, biases, both norms, all activations, partial rotary, two kinds of layer, a
# parallel residual, and a mixture. tests/models holds the reference to transformers on every family.
@pytest.mark.parametrize(
    ("family", "config"),
    [("gemma3_text", {"sliding_window": 9}), ("gpt_neox", {}), ("qwen3_moe", {"num_hidden_layers": 1})],
    ids=["gemma3", "gpt_neox", "qwen3_moe"],
)
def test_families_equal_the_reference_under_shift_and_self_extend(tmp_path, family, config):
    path = write_tiny_model(tmp_path, family, num_attention_heads=2, num_key_value_heads=2, **config)
    actual, expected = (
        run_together(
            open_decoder(path, backend, max_step_tokens=64),
            [Feed(random_tokens(19), SHIFT_AND_EXTEND)],
            (14, 4),
        )
        for backend in ("gpu", "reference")
    )
    assert logprob_error(actual[0], expected[0]) < 1e-4


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_narrow_weights_stay_close_to_float32(weights):
    actual, expected = (
        run_together(decoder, [Feed(random_tokens(36, SPEC.vocab_size))], (35, 1))[0]
        for decoder in (build(GpuDecoder, weights), build(ReferenceDecoder))
    )
    assert actual.dtype == np.float32 and 0 < mean_kl(expected, actual) < 1e-3


@pytest.mark.parametrize("mode", ["graphs", "no graphs", "too many graphs", "tables too long for a graph"])
def test_a_bucket_serves_steps_that_differ_in_all_but_size(monkeypatch, mode):
    """A step of 4 tokens, then one of 3 after a shift: its padding must not be the earlier step's token."""
    if mode == "too many graphs":
        monkeypatch.setattr("slotwise_kernels.gpu.runner.MAX_GRAPHS", 1)
    if mode.startswith("tables"):
        monkeypatch.setattr(packing, "TABLE_ENTRIES", 1)

    def run(decoder):
        feeds = [Feed(random_tokens(9, 96, 1), ContextPolicy(8, 1, 2)), Feed(random_tokens(5, 96, 2))]
        return np.concatenate(run_together(decoder, feeds, (6, 1, 2, 2, 1, 2)))

    actual = run(build(GpuDecoder, cuda_graphs=mode != "no graphs"))
    assert logprob_error(actual, run(build(ReferenceDecoder))) < 1e-4


def test_a_step_takes_its_tokens_from_one_whose_result_is_unread():
    prompts = [Chunk([5, 6], 0, [0], num_outputs=1), Chunk([7], 0, [1], num_outputs=1)]
    draws = [Draw(seed, 0, 0) for seed in (1, 2)]

    def second_step(first, second):
        return [Chunk([second], 1, [1], 1), Chunk([9], 0, [2]), Chunk([first], 2, [0], 1)]

    gpu, reference = build(GpuDecoder), build(ReferenceDecoder)
    steps = [gpu.launch(prompts, draws), gpu.launch(second_step(-1, -2), draws)]
    expected = [reference.launch(prompts, draws)]
    tokens = [drawn.token for drawn in expected[0].result()]
    expected.append(reference.launch(second_step(*tokens), draws))

    assert tokens[0] != tokens[1]
    for step, wanted in zip(steps, expected, strict=True):
        assert [drawn.token for drawn in step.result()] == [drawn.token for drawn in wanted.result()]
        assert all(logprob_error(step.logits(row), wanted.logits(row)) < 1e-4 for row in (0, 1))


def test_a_step_without_outputs_only_writes_keys():
    logits = []
    for decoder in (build(GpuDecoder), build(ReferenceDecoder)):
        assert decoder.launch([Chunk([1, 2], 0, [3])], []).result() == []
        logits.append(decoder.launch([Chunk([3], 2, [3], 1)], []).logits(0))
    assert logprob_error(*logits) < 1e-4


def test_adapters_mix_in_a_batch_and_change_under_the_same_graph():
    adapters = [random_adapter(rank) for rank in (2, 8, 3)]

    def run(decoder):
        def step():
            return run_together(decoder, [Feed([4], adapter=name) for name in ("a", None, "b")])

        assert decoder.add_adapter("a", adapters[0]) > 0
        decoder.add_adapter("b", adapters[1])
        before = step()
        decoder.remove_adapter("a")
        decoder.add_adapter("a", adapters[2])
        return np.concatenate(before + step())

    actual = run(build(GpuDecoder))
    assert logprob_error(actual, run(build(ReferenceDecoder))) < 1e-4
    assert min(logprob_error(actual[0], other) for other in actual[1:4]) > 0.1


def test_new_shapes_with_adapters_are_captured_some_steps_apart(monkeypatch):
    monkeypatch.setattr("slotwise_kernels.gpu.runner.STEPS_BETWEEN_CAPTURES", 2)
    decoder, logits, captured = build(GpuDecoder), [], []
    decoder.add_adapter("a", random_adapter(2))
    for tokens in ([4], [4, 5], [4, 5]):
        logits.append(decoder.launch([Chunk(tokens, 0, [0], 1, adapter="a")], []).logits(0))
        captured.append(sum(bool(shape.adapter_tiles) for shape in decoder._runner._graphs))
    assert captured == [1, 1, 2]
    assert logprob_error(logits[1], logits[2]) < 1e-6


def test_deterministic_logits_are_the_same_bits_in_any_batch(rows_alike):
    spec = small_spec(2, 1, experts=Experts(3, 2, 32, renormalize=True))
    decoder, tokens = build(GpuDecoder, "bf16", spec, deterministic=True), random_tokens(19, 96)
    alone = run_together(decoder, [Feed(tokens, SHIFT_AND_EXTEND)], (64,))
    feeds = [Feed(random_tokens(34, 96, seed=1)), Feed(tokens, SHIFT_AND_EXTEND)]
    together = run_together(decoder, feeds, (34, 13, 1, 4), seed=1)
    assert np.array_equal(alone[0], together[1])


def test_a_prompt_read_across_shifts_and_a_block_from_the_host_give_the_same_answer(tmp_path, rows_alike):
    model = write_tiny_model(tmp_path, tokenizer=True, num_hidden_layers=1)
    options = RuntimeOptions(
        model=str(model), kernels="gpu", weights="fp32", ctx_size=32, kv_tokens=256, slots=1, kv_offload_mb=1,
        deterministic=True, speculation=False, reference_sampler=True,
    )  # fmt: skip
    rig, prompt = Rig(build_core(options)), random_tokens(70, 96)
    fields = {"truncation": "shift", "n_discard": 9, "max_tokens": 2}
    cold = rig.generate(prompt, **fields)
    rig.evict_cache()
    loaded = rig.generate(prompt, **fields)
    rig.core.close()
    assert (loaded.finish.cached_tokens, loaded.scored) == (64, cold.scored)
    dense = log_softmax(dense_logits(model, prompt + cold.tokens[:1], cold.request.context, last=2))
    np.testing.assert_allclose([score for _, score in cold.scored], dense[[0, 1], cold.tokens], atol=1e-3)
